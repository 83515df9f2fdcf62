"""Post-training quantization with a vendor's PT2E quantizer."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from ..program.lift import lift_module
from ..program.state import clone_mutable_buffers, get_mutable_buffers
from .bias_range import widen_weight_scales
from .clamp_fusion import fuse_clamps_into_ranges
from .weight_rounding import WeightRounder


@torch.no_grad()
def quantize_module(program: ExportedProgram, quantizer: Any, calibration: Iterable[tuple[Any, ...]]) -> GraphModule:
    """Prepare, calibrate and convert `program`, as the stock flow does."""
    with _observe(program, quantizer) as observed:
        for batch in calibration:
            observed(*batch)
    return convert_pt2e(observed)


@torch.no_grad()
def quantize_pt2e(program: ExportedProgram, quantizer: Any, calibration: Iterable[tuple[Any, ...]]) -> ExportedProgram:
    """Quantize the flat `program` with GPTQ rounding and bias correction, and without retracing."""
    with _observe(program, quantizer) as observed:
        with fuse_clamps_into_ranges(observed):
            rounder = WeightRounder(observed, get_mutable_buffers(program))
            rounder.calibrate(calibration)
        widen_weight_scales(observed)
        rounder.round_weights()
    return lift_module(convert_pt2e(observed), program)


@contextlib.contextmanager
def _observe(program: ExportedProgram, quantizer: Any) -> Iterator[GraphModule]:
    """Yield `program` as a module with observers. Mutable buffers persist across batches, and are then reset."""
    with torch.no_grad():  # A quantizer's passes run the graph, which cannot update a buffer that requires a gradient.
        observed = prepare_pt2e(clone_mutable_buffers(program).module(check_guards=False), quantizer)
        yield observed
        for name, initial_value in get_mutable_buffers(program).items():
            # Look the buffer up by name, since a quantizer's passes may have copied the tensor.
            module_path, _, attribute = name.rpartition(".")
            getattr(observed.get_submodule(module_path), attribute).copy_(initial_value)
