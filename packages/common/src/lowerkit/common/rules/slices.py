"""Converting splits, selects and crops to slices, and hoisting slices toward their producer."""

import itertools
import math
from collections.abc import Sequence

import torch

from ..rewrite import Editor, Replacement, Value, aten, rule
from .mask_extraction import DEFINITE_MASK_THRESHOLD


@rule(aten.split, aten.split_with_sizes, aten.tensor_split, aten.chunk)
def convert_split_to_slices(edit: Editor, x: Value) -> Replacement:
    """Replace `split`, `chunk` or `tensor_split` with one slice per output."""
    axis = edit.root.dim
    boundaries = [0, *itertools.accumulate(part.shape[axis] for part in edit.root.node.meta["val"])]
    if boundaries[-1] != x.shape[axis]:
        return None
    return [edit.slice(x, axis, start, end) for start, end in itertools.pairwise(boundaries)]


@rule(aten.unbind, aten.select)
def convert_select_to_slice(edit: Editor, x: Value, axis: int) -> Replacement:
    """Replace `select` at a static index, and each output of `unbind`, with a slice and a reshape."""

    def emit_select(index: int) -> Value:
        return edit.reshape(edit.slice(x, axis, index, index + 1), x.shape[:axis] + x.shape[axis + 1 :])

    if edit.root.is_a(aten.unbind):
        return [emit_select(index) for index in range(x.shape[axis])]
    return emit_select(edit.root.index % x.shape[axis]) if isinstance(edit.root.index, int) else None


@rule(aten.index_select)
def convert_index_select_to_slice(edit: Editor, x: Value, axis: int, index: Value) -> Replacement:
    """Replace `index_select` with a slice if its indices are constant and consecutive."""
    if not (index.is_constant and index.numel and x.rank):
        return None
    indices = index.constant.reshape(-1).long()
    first = int(indices[0])
    is_consecutive = torch.equal(indices, torch.arange(first, first + index.numel))
    return edit.slice(x, axis, first, first + index.numel) if is_consecutive else None


@rule(aten.slice)
def clamp_slice_start(edit: Editor, x: Value, axis: int, start: int | None) -> Replacement:
    """Set a slice `start` below `-size` to 0, because backends wrap such an index around."""
    return edit.rebuild(edit.root, start=0) if isinstance(start, int) and start < -x.shape[axis] else None


@rule(aten.slice)
def hoist_slices_above_view(edit: Editor, x: Value, axis: int) -> Replacement:
    """Move slices above a permute or reshape of a linear's output features, if that view has only slices as users.

    This exposes a fused projection to `split_linear_at_slices`.
    """
    view, slices, source = x.producer, x.users, _find_source_axis(x, axis)
    if not (view and source and x.numel and _is_linear_feature_axis(x, axis)):
        return None
    if not all(
        slice_call.is_a(aten.slice) and slice_call.step == 1 and slice_call.dim == axis for slice_call in slices
    ):
        return None
    source_axis, stride = source
    for slice_call in slices:
        indices = range(x.shape[axis])[slice_call.start : slice_call.end]
        with edit.inserting_before(slice_call):
            sliced = edit.slice(view.input, source_axis, indices.start * stride, indices.stop * stride)
            replacement = (
                edit.rebuild(view, sliced) if view.is_a(aten.permute) else edit.reshape(sliced, slice_call.output.shape)
            )
        edit.replace(slice_call.output, replacement)
    return edit.root.output


@rule(aten.constant_pad_nd, aten.pad)
def convert_negative_pad_to_slice(edit: Editor, x: Value, pads: list[int]) -> Replacement:
    """Replace the negative amounts of a constant `pad` with slices, because kernels read the amounts as unsigned."""
    if min(pads, default=0) >= 0 or edit.root.bound.get("mode", "constant") != "constant":
        return None
    if max(pads) > 0:
        x = edit.rebuild(edit.root, x, [max(pad, 0) for pad in pads])
    for axis, before, after in zip(reversed(range(x.rank)), pads[::2], pads[1::2]):
        x = edit.slice(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
    return x


@rule(aten.constant_pad_nd, aten.pad)
def convert_out_of_range_pad_to_cat(edit: Editor, x: Value, pads: list[int]) -> Replacement:
    """Replace a quantized `pad` with `cat` if its value is outside the input's range, which the output would share."""
    value = edit.root.value
    if (
        not (edit.quantized and value and abs(value) < -DEFINITE_MASK_THRESHOLD and x.dtype.is_floating_point)
        or x.is_constant
    ):
        return None
    if x.range and min(x.range[0], 0) <= value <= max(x.range[1], 0):
        return None
    for axis, *amounts in zip(reversed(range(x.rank)), pads[::2], pads[1::2]):
        paddings = (
            torch.full([*x.shape[:axis], amount, *x.shape[axis + 1 :]], value, dtype=x.dtype) for amount in amounts
        )
        before, after = ([edit.constant(padding, shared=False)] if padding.numel() else [] for padding in paddings)
        x = edit.cat([*before, x, *after], axis)
    return x


@rule(aten.roll)
def convert_roll_to_slices(edit: Editor, x: Value, shifts: Sequence[int], axes: Sequence[int]) -> Replacement:
    """Replace `roll` with a `cat` of two slices for each axis."""
    if not (axes and x.numel) or x.is_constant:
        return None
    for shift, axis in zip(shifts, axes):
        if split_index := -shift % x.shape[axis]:
            x = edit.cat([edit.slice(x, axis, split_index, x.shape[axis]), edit.slice(x, axis, 0, split_index)], axis)
    return x


SLICE_RULES = (
    convert_split_to_slices,
    convert_select_to_slice,
    convert_index_select_to_slice,
    clamp_slice_start,
    hoist_slices_above_view,
    convert_negative_pad_to_slice,
    convert_out_of_range_pad_to_cat,
    convert_roll_to_slices,
)


def _find_source_axis(view: Value, axis: int) -> tuple[int, int] | None:
    """Return the input axis of `view` whose outermost factor is `axis`, and the input indices per index of `axis`."""
    call = view.produced_by(aten.permute, aten.reshape)
    if not (call and call.input.has_one_user):
        return None
    if call.is_a(aten.permute):
        return call.dims[axis], 1
    outer_size, size = math.prod(view.shape[:axis]), view.shape[axis]
    for source, length in enumerate(call.input.shape):
        if math.prod(call.input.shape[:source]) == outer_size and length % size == 0:
            return source, length // size
    return None


def _is_linear_feature_axis(x: Value, axis: int) -> bool:
    """Return whether `axis` of `x` derives, through views, from the output features of a linear."""
    while source := _find_source_axis(x, axis):
        x, axis = x.producer.input, source[0]  # type: ignore[union-attr]
    return bool(x.produced_by(aten.linear)) and axis == x.rank - 1
