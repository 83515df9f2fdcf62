"""Stock ExecuTorch's Cadence flow, as the baseline of comparisons. `prepare` and `lower` do not use it."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from executorch.backends.cadence.aot import compiler
from executorch.backends.cadence.aot.pass_utils import CompileMode
from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram

from lowerkit.common.program.flatten import create_example_inputs
from lowerkit.common.program.state import clone_mutable_buffers


class _ProgramModule(torch.nn.Module):
    """Wraps a program for the stock compiler, which calls `eval()`. An exported module raises on that call."""

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__()
        self.exported = clone_mutable_buffers(program).module(check_guards=False)

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.exported(*inputs)

    def train(self, mode: bool = True) -> Self:
        return self


def quantize_to_edge(program: ExportedProgram, calibration: Iterable[Any], quantizer: Any = None) -> EdgeProgramManager:
    """Quantize a flat program with `quantizer` (default: the stock one) and convert it to Edge, with no Edge pass."""
    model, inputs = _ProgramModule(program), create_example_inputs(program)
    return compiler.quantize_and_export_to_edge(model, inputs, quantizer, calibration_data=calibration)


def lower_with_stock(program: ExportedProgram, calibration: Iterable[Any] | None) -> EdgeProgramManager:
    """Run the stock flow in `CompileMode.DEFAULT`: quantized with `calibration`, and in float without."""
    if calibration is None:
        edge = compiler.export_to_edge(_ProgramModule(program), create_example_inputs(program))
    else:
        edge = quantize_to_edge(program, calibration)
    return compiler.apply_exir_ops_passes(CompileMode.DEFAULT, edge)
