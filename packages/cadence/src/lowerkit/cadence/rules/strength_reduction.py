"""Replacing operators with fewer or cheaper ones."""

import math
from typing import Any

import torch

from lowerkit.common.rewrite import Call, Editor, Replacement, Value, aten, rule

from ..ops import EIGHT_BIT_DTYPES, cadence, match_dequantize, rebuild_custom_op


@rule(aten.mul)
def fold_mul_by_zero(edit: Editor, *operands: Any) -> Replacement:
    """Replace `x * 0` with `full(0)` if `x` is integer or dequantized. Other floats can be infinite or NaN."""
    y = edit.root.output
    for x, other in operands, operands[::-1]:
        is_zero = other.is_constant and not other.constant.any() if isinstance(other, Value) else other == 0
        if is_zero and isinstance(x, Value) and (not x.dtype.is_floating_point or match_dequantize(x)):
            return edit.call(aten.full, list(y.shape), 0, dtype=y.dtype)
    return None


@rule(aten.constant_pad_nd)
def remove_noop_pad(edit: Editor, x: Value, pad: list[int]) -> Replacement:
    """Replace `constant_pad_nd(x, pad)` with `x` if every element of `pad` is 0."""
    return None if any(pad) else x


@rule(aten.where.self)
def fold_not_into_where(edit: Editor, condition: Value, a: Value, b: Value) -> Replacement:
    """Replace `where(~c, a, b)` with `where(c, b, a)` for a boolean `c`."""
    negation = condition.produced_by(aten.logical_not, aten.bitwise_not)
    return edit.call(aten.where.self, negation.input, b, a) if negation and negation.input.dtype == torch.bool else None


@rule(aten.pow.Tensor_Scalar)
def convert_square_to_mul(edit: Editor, x: Value, exponent: float) -> Replacement:
    """Replace `x ** 2` with `x * x`, and `x ** 1` with `x`. A higher exponent would need more calls than `pow`."""
    if x.dtype != edit.root.output.dtype or exponent not in (1, 2):
        return None
    return x if exponent == 1 else edit.mul(x, x)


@rule(aten.select.int)
def convert_unit_select_to_reshape(edit: Editor, x: Value, axis: int) -> Replacement:
    """Replace `select` on an axis of size 1 with `reshape`."""
    return edit.reshape(x, edit.root.output.shape) if x.shape[axis] == 1 else None


@rule(aten.slice, aten.select.int)
def merge_slices_into_split(edit: Editor, x: Value, axis: int) -> Replacement:
    """Replace the slices and selects of `x` with one `split_with_sizes`, if they partition `axis`."""
    if _get_index_range(edit.root).start != 0 or x.is_constant:
        return None
    siblings = {
        _get_index_range(call): call for call in x.users if call.is_a(aten.slice, aten.select.int) and call.dim == axis
    }
    spans_by_start = {span.start: span for span in siblings if span and span.step == 1 and len(span) < x.shape[axis]}
    spans, end = [], 0
    while end in spans_by_start:
        spans.append(spans_by_start[end])
        end = spans[-1].stop
    if end != x.shape[axis] or not spans:
        return None
    with edit.inserting_before(min((siblings[span] for span in spans), key=lambda call: call.node)):
        for span, chunk in zip(spans, edit.call(aten.split_with_sizes, x, list(map(len, spans)), axis)):
            edit.replace(siblings[span].output, edit.reshape(chunk, siblings[span].output.shape))
    return edit.root.output


@rule(aten.split_with_sizes)
def fuse_consecutive_splits(edit: Editor, x: Value, sizes: list[int], axis: int) -> Replacement:
    """Merge a split into the split that produces `x`, if both use `axis` and `x` has no other user."""
    outer = x.produced_by(aten.split_with_sizes)
    if not outer or outer.item is None or outer.dim != axis or not x.has_one_user:
        return None
    before, after = slice(outer.item), slice(outer.item + 1, None)
    with edit.inserting_before(outer):
        chunks = edit.rebuild(outer, split_sizes=[*outer.split_sizes[before], *sizes, *outer.split_sizes[after]])
    for original, chunk in zip([*outer.outputs[before], *edit.root.outputs, *outer.outputs[after]], chunks):
        if original:
            edit.replace(original, chunk)
    return edit.root.output


@rule(aten.split_with_sizes)
def convert_split_to_slice(edit: Editor, x: Value, sizes: list[int], axis: int) -> Replacement:
    """Replace a split that has one used output with a `slice`, which copies only that output."""
    used_outputs = [y for y in edit.root.outputs if y]
    return emit_slices_for_split(edit, x, sizes, axis) if len(used_outputs) == 1 else None


@rule(cadence.quantized_linear.per_tensor)
def convert_linear_to_fully_connected(edit: Editor, x: Value) -> Replacement:
    """Replace an 8-bit `quantized_linear` whose input has one row with `quantized_fully_connected`."""
    op = cadence.quantized_fully_connected.per_tensor
    if math.prod(x.shape[:-1]) != 1 or x.rank == 1 or x.dtype not in EIGHT_BIT_DTYPES or not edit.target.has_kernel(op):
        return None
    return rebuild_custom_op(edit, edit.root, op)


@rule(aten.permute)
def convert_permute_to_transpose(edit: Editor, x: Value, dims: list[int]) -> Replacement:
    """Replace a float32 `permute` that swaps two axes with `transpose`, if the target has its own, faster kernel."""
    swapped_axes = [axis for axis, source in enumerate(dims) if axis != source]
    if len(swapped_axes) != 2 or x.dtype != torch.float32 or not edit.target.has_own_kernel(aten.transpose.int):
        return None
    return edit.call_custom_op(aten.transpose.int, edit.root.output.shape, x.dtype, x, *swapped_axes)


def emit_slices_for_split(edit: Editor, x: Value, sizes: list[int], axis: int) -> list[Value | None]:
    """Emit a slice for each used output of the root split."""
    slices, start = list[Value | None](), 0
    for size, y in zip(sizes, edit.root.outputs):
        slices.append(y and edit.slice(x, axis, start, start + size))
        start += size
    return slices


def _get_index_range(call: Call) -> range:
    indices = range(call.input.shape[call.dim])
    if call.is_a(aten.select):
        return range(indices[call.index], indices[call.index] + 1)
    return indices[call.start : call.end : call.step]
