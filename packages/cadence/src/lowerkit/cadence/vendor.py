"""Cadence's `Vendor` for the common lowering flow."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram

from lowerkit.common.lowering.vendor import Batches, Compiled, Job, Simulator, Vendor
from lowerkit.common.rewrite import Passes, Pipeline

from . import pipeline
from .aten_passes import CanonicalizeForQuantization, DecomposeFloatOps, FuseQuantizedOps
from .compat import EDGE_CONFIG
from .quantization.pt2e import MixedPrecisionQuantizer
from .quantization.quantizer import Quantize
from .registry import OPT_LEVELS
from .targets import TARGETS
from .toolchain import memory
from .toolchain.simulator import ReferenceSimulator


@dataclass
class PlannedProgram(Compiled):
    """A compile result with its `.pte`, which memory planning has already serialized."""

    pte: bytes = b""


class Cadence(Vendor):
    name = "cadence"
    targets = TARGETS
    default_target = "generic"
    options: ClassVar[Mapping[str, Any]] = {"opt_level": OPT_LEVELS[-1], "enable": (), "memory_sizes": None}
    cost_figure = "calls"
    delegates = False
    simulation_budget = float("inf")  # The reference kernels are as fast as eager.

    def precisions(self, target: Any) -> Sequence[str]:
        return "8a8w", "fp32a8w", "fp32"

    def passes(self, job: Job) -> Passes:
        return pipeline.PREPARE_PHASES

    def get_post_quantization_passes(self, job: Job) -> Passes:
        aten_passes = CanonicalizeForQuantization, FuseQuantizedOps, DecomposeFloatOps
        return [*aten_passes, *pipeline.get_registered_passes(), memory.ConvertSplitsToAliasedSlices]

    def create_job(self, target: str, precision: str | None, calibrated: bool = False, **options: Any) -> Job:
        job = super().create_job(target, precision, calibrated, **options)
        pipeline.select_passes(job.options["opt_level"], job.options["enable"])
        memory.require_memory_sizes(job.options["memory_sizes"])
        return job

    @contextlib.contextmanager
    def exporting(self) -> Iterator[None]:
        # The fast path exports a transformer layer as one operator.
        was_enabled = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(was_enabled)

    def quantizer(self, job: Job) -> Any:
        return MixedPrecisionQuantizer(job.precision, is_qat=job.is_qat)

    def quantize(self, program: ExportedProgram, calibration: Batches, job: Job) -> ExportedProgram:
        passes = CanonicalizeForQuantization, Quantize
        return Pipeline(passes, job.context, job.journal, calibration=calibration)(program)

    def compile(self, programs: Mapping[str, ExportedProgram], job: Job) -> Compiled:
        opt_level = job.options["opt_level"]
        passes = pipeline.select_passes(opt_level, job.options["enable"])
        edge_programs = {
            name: pipeline.lower_to_kernels(program, passes, job.context, job.journal)
            for name, program in programs.items()
        }
        return _plan_program(EdgeProgramManager(edge_programs, compile_config=EDGE_CONFIG), job, alias=opt_level >= 3)

    def stock(self, program: ExportedProgram, calibration: Batches | None, job: Job) -> Compiled:
        from .toolchain import baseline  # Only comparisons need the stock compiler, which imports every stock pass.

        edge = baseline.lower_with_stock(program, calibration if job.context.quantized else None)
        return _plan_program(edge, job, alias=True)

    def serialize(self, compiled: Any, job: Job) -> bytes:
        return compiled.pte

    def simulator(self, compiled: Compiled, job: Job, pte: Callable[[], bytes]) -> Simulator:
        return ReferenceSimulator(compiled.edge, job.target.name)


def _plan_program(edge: EdgeProgramManager, job: Job, *, alias: bool) -> PlannedProgram:
    planned = memory.plan_memories(edge, job, job.options["memory_sizes"], alias=alias)
    figures = memory.collect_metrics(edge, planned)
    figures["portable_kernels"] = [
        name for name in figures["kernels"] if name.startswith("aten::") and name not in job.target.own_kernels
    ]
    return PlannedProgram(edge, figures, pte=planned.buffer)


VENDOR = Cadence()
