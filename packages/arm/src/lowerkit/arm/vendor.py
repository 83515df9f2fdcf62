"""The `Vendor` for Arm. It imports the toolchain lazily, so that `prepare` works without it."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, override

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from lowerkit.common.errors import ToolchainError, describe_missing_wheels
from lowerkit.common.lowering.vendor import Batches, Compiled, Job, Simulator, Vendor
from lowerkit.common.program.flatten import create_example_inputs
from lowerkit.common.program.state import get_mutable_buffers
from lowerkit.common.quantization.pt2e import quantize_module, quantize_pt2e
from lowerkit.common.rewrite import Passes, Pipeline
from lowerkit.common.rewrite.ops import get_canonical_op, get_op_name

from . import compat
from .pipeline import PHASES, PRE_COMPILATION_PASSES, PRE_QUANTIZATION_PASSES
from .targets import TARGETS, ArmTarget
from .workarounds.quantizer import RestoreOutputTypes

_ARGMAX_ADVICE = (
    "Ethos-U55 and U65 have no argmax. At the end of the model the CPU fallback is cheap; elsewhere it splits the "
    "delegate."
)


class Arm(Vendor):
    """Ethos-U55, U65 and U85 through Vela, and the TOSA profiles."""

    name = "arm"
    targets = TARGETS
    default_target = "ethos-u85-256"
    options: ClassVar = {"system_config": None, "memory_mode": None, "config_ini": None, "vela_flags": ()}
    cost_figure = "cycles"
    advice: ClassVar = {
        "argmax": _ARGMAX_ADVICE,
        "argmin": _ARGMAX_ADVICE,
        "embedding": "Only Ethos-U85 has a gather. At the start of the model the CPU fallback splits no delegate.",
        "bmm": "Ethos-U55 and U65 support a matmul of two activations only in 8 bits. Use 8a8w, or Ethos-U85.",
        "where": "Ethos-U55 and U65 do not support `where`. A mask that is a constant or an input does not need it.",
    }

    @override
    def precisions(self, target: ArmTarget) -> Sequence[str]:
        return target.precisions

    @override
    def can_raise_precision(self, node: Node, job: Job) -> bool:
        return job.target.has_matmul or get_op_name(get_canonical_op(node.target)) not in ("matmul", "mm", "bmm")

    @override
    def passes(self, job: Job) -> Passes:
        return PHASES

    @override
    def get_post_quantization_passes(self, job: Job) -> Passes:
        return [*PRE_QUANTIZATION_PASSES, RestoreOutputTypes, *PRE_COMPILATION_PASSES]

    @override
    def check_toolchain(self, job: Job) -> None:
        modules = {"tosa-tools": "tosa_reference_model"} | ({"ethos-u-vela": "ethosu"} if job.target.is_npu else {})
        if missing := [wheel for wheel, module in modules.items() if not importlib.util.find_spec(module)]:
            raise ToolchainError(
                f"Arm's toolchain is not installed: `lower` requires {' and '.join(missing)}, on Linux. "
                f"{describe_missing_wheels(missing)} `prepare` and the passes work without it."
            )
        from .toolchain.compile_spec import validate_options

        validate_options(job)

    @override
    def quantizer(self, job: Job) -> Any:
        from .quantization.quantizer import create_quantizer

        return create_quantizer(job)

    @override
    def quantize(self, program: ExportedProgram, calibration: Batches, job: Job) -> ExportedProgram:
        if not compat.QUANTIZES_MUTABLE_BUFFERS and (buffers := get_mutable_buffers(program)):
            raise ToolchainError(
                f"The model mutates the buffer '{min(buffers)}', which Arm's quantizer folds as a constant before "
                "ExecuTorch 1.6. Upgrade ExecuTorch, or make that tensor an input and an output of the model."
            )
        from .quantization.quantizer import MIN_INT16_SCALE, create_quantizer

        quantizer = create_quantizer(job, MIN_INT16_SCALE)
        quantized = quantize_pt2e(_run_passes(PRE_QUANTIZATION_PASSES, program, job), quantizer, calibration)
        return _run_passes([RestoreOutputTypes(program)], quantized, job)

    @override
    def compile(self, programs: Mapping[str, ExportedProgram], job: Job) -> Compiled:
        from .toolchain.compiler import compile_programs

        programs = {name: _run_passes(PRE_COMPILATION_PASSES, program, job) for name, program in programs.items()}
        return compile_programs(programs, job)

    @override
    def stock(self, program: ExportedProgram, calibration: Batches | None, job: Job) -> Compiled:
        from .quantization.quantizer import create_stock_quantizer
        from .toolchain.compiler import compile_with_retracing

        if job.context.quantized and calibration:
            module = quantize_module(program, create_stock_quantizer(job), calibration)
            program = torch.export.export(module, create_example_inputs(program))
        return compile_with_retracing({"forward": program}, job)

    @override
    def simulator(self, compiled: Any, job: Job, pte: Callable[[], bytes]) -> Simulator:
        from .toolchain.simulator import ReferenceModel

        return ReferenceModel(compiled.edge, compiled.tosa_graphs)


def _run_passes(passes: Passes, program: ExportedProgram, job: Job) -> ExportedProgram:
    return Pipeline(passes, job.context, job.journal)(program)


VENDOR = Arm()
