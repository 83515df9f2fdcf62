"""Workarounds for casts, 64-bit outputs and integer division."""

import operator
from typing import Any, override

import torch

from lowerkit.common.decompositions.axes import align_shape
from lowerkit.common.rewrite import ANY, Editor, GraphModulePass, Journal, Replacement, Value, aten, rule
from lowerkit.common.rewrite.region import Region
from lowerkit.common.rules.dtypes import emit_cpu_cast

from .registry import affects

_MAX_LUT_SIZE = 4096
_CPU_ONLY_RANK = 6
_ROUNDING_OPS = (aten.trunc, aten.floor, aten.ceil, aten.round)


@affects(executorch=">=1.5")
@rule(aten._to_copy)
def lower_int_to_float_cast(edit: Editor, x: Value) -> Replacement:
    """Replace a quantized cast from an integer with a lookup table over its calibrated range.

    The cast runs on the CPU if that range has more than 4096 values. Before ExecuTorch 1.7, the backend's cast
    ignores scale and zero point. In 1.7, the cast of a 0-d int64 tensor splits the delegate.
    """
    output = edit.root.output
    if not (edit.quantized and _is_integer(x) and output.dtype.is_floating_point) or x.is_constant:
        return None
    low, high = (int(min(x.range[0], 0)), int(max(x.range[1], 1))) if x.range else (0, _MAX_LUT_SIZE)
    if high - low >= _MAX_LUT_SIZE:
        return emit_cpu_cast(edit, x, output.dtype)
    first, last = (torch.tensor([bound], dtype=torch.int32) for bound in (low, high))
    flattened = edit.reshape(edit.cast(x, torch.int32), [x.numel])
    indices = edit.call(aten.minimum, edit.call(aten.maximum, flattened, first), last)
    table = torch.arange(low, high + 1, dtype=output.dtype)[:, None]
    return edit.reshape(edit.call(aten.embedding, table, edit.sub(indices, first) if low else indices), output.shape)


@affects(executorch="<1.7")
@rule(aten._to_copy)
def cast_uint8_through_int32(edit: Editor, x: Value) -> Replacement:
    """Insert a cast to int32 before a cast from uint8 to float, which the HTP computes as if its input were boolean."""
    dtype = edit.root.output.dtype
    if x.dtype != torch.uint8 or not dtype.is_floating_point or x.is_constant:
        return None
    # The `maximum` changes no value. It keeps the backend from fusing the two casts.
    zero = torch.zeros([1] * x.rank, dtype=torch.int32)
    return edit.cast(edit.call(aten.maximum, edit.cast(x, torch.int32), zero), dtype)


@affects(executorch=">=1.5")
@rule(aten._to_copy)
def lower_float_to_int_cast(edit: Editor, x: Value) -> Replacement:
    """Move a cast from a quantized tensor to an integer onto the CPU. In fp16, insert `trunc` before it.

    The HTP's cast ignores scale and zero point, and in fp16 it may round to nearest.
    """
    output = edit.root.output
    if not (x.dtype.is_floating_point and _is_integer(output)) or x.is_constant:
        return None
    if edit.quantized:
        return emit_cpu_cast(edit, x, output.dtype)
    view = x.produced_by(aten.reshape)
    if (view.input if view else x).produced_by(*_ROUNDING_OPS):
        return None
    return edit.cast(edit.call(aten.trunc, x), output.dtype)


@affects(executorch="<1.7")
@rule(aten.floor_divide, aten.div.Tensor_mode, aten.remainder)
def floor_divide_integers_on_cpu(edit: Editor, dividend: Any, divisor: Any) -> Replacement:
    """Replace integer `//` with one of rank 6, and integer `%` with `fmod`, both of which stay on the CPU.

    The backend divides integers in fp16, which is inexact from 2048 on.
    """
    root = edit.root
    if root.bound.get("rounding_mode") == "trunc" or not _is_runtime_integer(root.output):
        return None
    if root.is_a(aten.floor_divide) and root.output.rank == _CPU_ONLY_RANK:
        return None
    dividend, divisor = _cast_to_output_dtype(edit, dividend, divisor)
    if root.is_a(aten.remainder):
        return edit.call(aten.fmod, edit.add(edit.call(aten.fmod, dividend, divisor), divisor), divisor)
    return _emit_cpu_floor_divide(edit, dividend, divisor)


@affects(executorch=">=1.5")
@rule(aten.div.Tensor_mode)
def trunc_divide_integers_on_cpu(edit: Editor, dividend: Any, divisor: Any) -> Replacement:
    """Replace integer `div(a, b, rounding_mode="trunc")` with `(a - fmod(a, b)) // b` on the CPU.

    The backend computes this division in fp16, which is inexact from 2048 on.
    """
    if edit.root.bound.get("rounding_mode") != "trunc" or not _is_runtime_integer(edit.root.output):
        return None
    dividend, divisor = _cast_to_output_dtype(edit, dividend, divisor)
    return _emit_cpu_floor_divide(edit, edit.sub(dividend, edit.call(aten.fmod, dividend, divisor)), divisor)


@affects(executorch="<1.7")
@rule(aten._to_copy)
def cast_to_float64_on_cpu(edit: Editor, x: Value) -> Replacement:
    """Move a cast to a float64 graph output onto the CPU. The backend would write float32 data into that output."""
    output = edit.root.output
    return emit_cpu_cast(edit, x, output.dtype) if output.dtype == torch.float64 and output.is_output else None


@affects(executorch=">=1.5")
@rule(ANY)
def cast_output_to_int64_on_cpu(edit: Editor) -> Replacement:
    """Add a CPU cast to an int64 graph output that is a `clone` or has rank 5.

    The backend computes in int32 and casts outputs back, but omits that cast for a `clone`, and its rank-5 cast
    crashes the compiler.
    """
    root, output = edit.root, edit.root.output
    if not (output.is_tensor and output.is_output and output.dtype == torch.int64) or output.is_constant:
        return None
    if root.is_a(aten.clone):
        return emit_cpu_cast(edit, root.input, torch.int64)
    if output.rank != 5 or root.is_a(aten.prod, operator.getitem):
        return None
    return emit_cpu_cast(edit, edit.rebuild(root), torch.int64)


@affects(executorch="<1.7")
@rule(aten._to_copy, torch.ops.dim_order_ops._to_dim_order_copy)
def cast_rank5_int64_on_cpu(edit: Editor, x: Value) -> Replacement:
    """Move a rank-5 cast from or to int64 onto the CPU. The backend delegates it, and the compiler then fails."""
    dtype = edit.root.output.dtype
    return emit_cpu_cast(edit, x, dtype) if x.rank == 5 and torch.int64 in (x.dtype, dtype) else None


class FixInt64Casts(GraphModulePass):
    """Runs among the backend's Edge passes, after `I64toI32` has inserted a cast for every int64 input."""

    rules = (cast_rank5_int64_on_cpu,)

    def __init__(self) -> None:  # The backend passes a value for every constructor parameter.
        super().__init__()


@affects(executorch=">=1.5")
class PreserveConstantOutputs(GraphModulePass):
    """Replaces a constant int64 output with an int32 constant and a CPU cast. The backend would return int32."""

    @override
    def apply(self, region: Region, journal: Journal) -> bool:
        output = region.graph.output_node()
        edit = Editor(region, output, {})
        for x in edit.root.operands:
            if x.is_stored and x.dtype == torch.int64 and torch.equal(x.constant.int(), x.constant):
                output.replace_input_with(x.node, emit_cpu_cast(edit, edit.constant(x.constant.int()), x.dtype).node)
        return bool(edit.created)


def _is_integer(x: Value) -> bool:
    return not (x.dtype.is_floating_point or x.dtype.is_complex or x.dtype == torch.bool)


def _is_runtime_integer(x: Value) -> bool:
    return _is_integer(x) and not x.is_constant


def _cast_to_output_dtype(edit: Editor, *operands: Any) -> list[Value]:
    dtype = edit.root.output.dtype
    return [edit.cast(x, dtype) if isinstance(x, Value) else edit.constant(x, dtype) for x in operands]


def _emit_cpu_floor_divide(edit: Editor, dividend: Value, divisor: Value) -> Value:
    output = edit.root.output
    shape = align_shape([output.numel], _CPU_ONLY_RANK)
    dividend, divisor = (edit.reshape(edit.expand(x, output.shape), shape) for x in (dividend, divisor))
    return edit.reshape(edit.call(aten.floor_divide, dividend, divisor), output.shape)
