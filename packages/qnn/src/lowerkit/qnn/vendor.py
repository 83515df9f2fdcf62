"""The Qualcomm `Vendor`. The toolchain is imported only when `lower` needs it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, override

from torch.export import ExportedProgram

from lowerkit.common.lowering.vendor import Batches, Compiled, Job, Simulator, Vendor
from lowerkit.common.quantization.pt2e import quantize_module
from lowerkit.common.rewrite import Passes
from lowerkit.common.rewrite.qdq import is_quantized

from .compat import get_wheel_requirement
from .pipeline import PIPELINE
from .targets import QUANTIZED_PRECISIONS, TARGETS, Htp
from .toolchain.emulator import Emulator
from .workarounds.casts import FixInt64Casts


@dataclasses.dataclass
class _CompiledWithSharedWeights(Compiled):
    """Methods that share weights crash the emulator, so `programs` is kept to compile them again without sharing."""

    programs: Mapping[str, ExportedProgram] = dataclasses.field(default_factory=dict)


class Qualcomm(Vendor):
    name = "qnn"
    targets = TARGETS
    default_target = "SM8650"
    options: ClassVar[Mapping[str, Any]] = {"share_weights": False}
    cost_figure = "ddr_bytes"
    simulation_budget = 1e8
    advice: ClassVar[Mapping[str, str]] = {
        "copy_": "It stores a mutable buffer for the next run, and splits no delegate.",
        **dict.fromkeys(("sin", "cos"), "Precompute the table for all positions, and index it with the position."),
        "erf": "The HTP has GELU and tanh, but no erf. Use one of those.",
        "index": "Index one axis at a time, or flatten the axes and use index_select.",
        "prod": "Use mul for a few elements, or exp(log(x).sum()) for positive values.",
    }

    @override
    def precisions(self, target: Htp) -> Sequence[str]:
        return (*QUANTIZED_PRECISIONS, "fp16") if target.has_fp16 else QUANTIZED_PRECISIONS

    @override
    def passes(self, job: Job) -> Passes:
        return PIPELINE

    @override
    def get_post_quantization_passes(self, job: Job) -> Passes:
        return [FixInt64Casts]

    @override
    def requirements(self) -> list[str]:
        return [str(get_wheel_requirement())]

    @override
    def check_toolchain(self, job: Job) -> None:
        from .toolchain.backend import initialize_backend

        initialize_backend(job.target.name)

    @override
    def quantizer(self, job: Job) -> Any:
        from .quantization.quantizer import create_quantizer

        return create_quantizer(job)

    @override
    def compile(self, programs: Mapping[str, ExportedProgram], job: Job) -> Compiled:
        from .toolchain.compiler import compile_programs

        compiled = compile_programs(programs, job)
        if job.options["share_weights"] and len(programs) > 1:
            return _CompiledWithSharedWeights(compiled.edge, compiled.figures, compiled.reasons, programs)
        return compiled

    @override
    def stock(self, program: ExportedProgram, calibration: Batches | None, job: Job) -> Compiled:
        from .quantization.quantizer import create_stock_quantizer
        from .toolchain.compiler import compile_with_stock_flow

        if job.context.quantized and not is_quantized(program):
            module = quantize_module(program, create_stock_quantizer(job), calibration or ())
            return compile_with_stock_flow(module, program, job)
        return compile_with_stock_flow(program.module(check_guards=False), program, job)

    @override
    def simulator(self, compiled: Compiled, job: Job, pte: Callable[[], bytes]) -> Simulator:
        if isinstance(compiled, _CompiledWithSharedWeights):
            unshared_job = Job(job.context, {**job.options, "share_weights": False})
            return Emulator(self.serialize(self.compile(compiled.programs, unshared_job), unshared_job))
        return Emulator(pte())


VENDOR = Qualcomm()
