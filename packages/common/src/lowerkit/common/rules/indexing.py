"""Lowering indexed reads and writes to the operators that accelerators support: slice, cat and gather."""

import math
from collections.abc import Sequence

import torch

from ..patterns.views import get_slice_indices
from ..rewrite import Editor, Replacement, Value, aten, decline, rule


@rule(aten.index.Tensor)
def convert_constant_index_to_gather(edit: Editor, x: Value, indices: Sequence[Value | None]) -> Replacement:
    """Replace `index` with constant indices on any axes by one `index_select` on those axes, flattened."""
    indices_by_axis = {axis: index for axis, index in enumerate(indices) if index is not None}
    if x.is_constant or not x.numel or not edit.root.output.numel:
        return None
    if not all(index.is_constant and index.dtype in (torch.int32, torch.int64) for index in indices_by_axis.values()):
        return (
            decline(f"the indices on axes {list(indices_by_axis)} are not constant, and a gather indexes one axis")
            if len(indices_by_axis) > 1
            else None
        )
    axes = list(indices_by_axis)
    sizes = [x.shape[axis] for axis in axes]
    gather_indices = torch.arange(math.prod(sizes)).view(sizes)[
        tuple(index.constant for index in indices_by_axis.values())
    ]
    other_axes = [axis for axis in range(x.rank) if axis not in indices_by_axis]
    # Non-adjacent indexed axes come first in the output.
    output_axis = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    grouped = edit.permute(x, other_axes[:output_axis] + axes + other_axes[output_axis:])
    flat = edit.reshape(
        grouped, [*grouped.shape[:output_axis], math.prod(sizes), *grouped.shape[output_axis + len(axes) :]]
    )
    return edit.reshape(_emit_gather(edit, flat, output_axis, gather_indices), edit.root.output.shape)


@rule(aten.select_scatter)
def convert_select_scatter_to_slice_scatter(edit: Editor, x: Value, row: Value, axis: int, index: int) -> Replacement:
    """Replace `select_scatter` with a `slice_scatter` of length 1."""
    index %= x.shape[axis]
    return edit.call(aten.slice_scatter, x, edit.unsqueeze(row, axis), axis, index, index + 1)


@rule(aten.slice_scatter)
def convert_slice_scatter_to_cat(edit: Editor, x: Value, source: Value, axis: int) -> Replacement:
    """Replace `slice_scatter` with a `cat` of the kept and new parts, and a gather if `step` is not 1.

    The quantized range of a `cat` covers both parts, so neither is clipped.
    """
    root, size = edit.root, x.shape[axis]
    written_indices = get_slice_indices(root)
    source = edit.cast(source, x.dtype)
    if not written_indices:
        return x
    if written_indices.step == 1:
        spans = (0, written_indices.start), (written_indices.stop, size)
        before, after = ([edit.slice(x, axis, start, end)] if start < end else [] for start, end in spans)
        return edit.cat([*before, source, *after], axis)
    return _emit_overwrite(edit, x, source, axis, list(written_indices))


@rule(aten.index_copy.default, aten.index_put.default)
def decompose_constant_index_write(edit: Editor, x: Value) -> Replacement:
    """Replace `index_copy` or `index_put` at constant indices with `slice_scatter`, or with `cat` and a gather."""
    write = normalize_index_write(edit)
    if not (write and write[1].is_constant and x.numel and write[1].numel):
        return None
    axis, index, source = write
    rows = torch.arange(x.shape[axis])[index.constant].tolist()
    if rows == list(range(rows[0], rows[-1] + 1)):
        return edit.call(aten.slice_scatter, x, source, axis, rows[0], rows[-1] + 1)
    return _emit_overwrite(edit, x, source, axis, rows)


@rule(aten.unfold)
def convert_unfold_to_gather(edit: Editor, x: Value, axis: int, size: int, step: int) -> Replacement:
    """Replace `unfold` with `index_select` and a permute."""
    if not x.rank or not edit.root.output.numel:
        return None
    gather_indices = torch.arange(x.shape[axis]).unfold(0, size, step)
    windows = edit.reshape(
        _emit_gather(edit, x, axis, gather_indices), [*x.shape[:axis], *gather_indices.shape, *x.shape[axis + 1 :]]
    )
    return edit.permute(windows, [*range(axis + 1), *range(axis + 2, x.rank + 1), axis + 1])


@rule(aten.diagonal)
def convert_diagonal_to_gather(edit: Editor, x: Value, offset: int, axis1: int, axis2: int) -> Replacement:
    """Replace `diagonal` with `index_select` on the flattened matrix."""
    if x.is_constant or not edit.root.output.numel:
        return None
    axes = [axis1 % x.rank, axis2 % x.rank]
    permuted = edit.permute(x, [*(axis for axis in range(x.rank) if axis not in axes), *axes])
    size = math.prod(permuted.shape[-2:])
    gather_indices = torch.arange(size).view(permuted.shape[-2:]).diagonal(offset)
    return _emit_gather(edit, edit.reshape(permuted, [*permuted.shape[:-2], size]), x.rank - 2, gather_indices)


@rule(aten.stack)
def convert_stack_to_cat(edit: Editor, tensors: Sequence[Value], axis: int) -> Replacement:
    """Replace `stack` with `cat`.

    A quantizer may give a `stack` the range of its first operand, which clips the others.
    """
    return edit.cat([edit.unsqueeze(edit.cast(tensor, edit.root.output.dtype), axis) for tensor in tensors], axis)


@rule(aten.pad)
def convert_pad_to_gather(edit: Editor, x: Value, amounts: Sequence[int], mode: str) -> Replacement:
    """Replace `pad` in replicate or circular mode with `index_select`, and remove a `pad` whose amounts are all 0."""
    if not any(amounts):
        return x
    if mode not in ("replicate", "circular"):
        return None
    for axis, before, after in zip(reversed(range(x.rank)), amounts[::2], amounts[1::2]):
        if before or after:
            row = torch.arange(x.shape[axis], dtype=torch.float64).view(1, 1, -1)
            x = _emit_gather(edit, x, axis, torch.nn.functional.pad(row, (before, after), mode).long())
    return x


INDEXING_RULES = (
    convert_constant_index_to_gather,
    convert_select_scatter_to_slice_scatter,
    convert_slice_scatter_to_cat,
    decompose_constant_index_write,
    convert_unfold_to_gather,
    convert_diagonal_to_gather,
    convert_stack_to_cat,
    convert_pad_to_gather,
)


def normalize_index_write(edit: Editor) -> tuple[int, Value, Value] | None:
    """Return the axis, 1-D index and expanded source of the root `index_copy`, or of an equivalent `index_put`."""
    root, x = edit.root, edit.root.input
    if root.is_a(aten.index_copy):
        indices_by_axis, source = {root.dim: root.index}, root.bound["source"]
    else:
        indices_by_axis = {axis: index for axis, index in enumerate(root.indices) if index is not None}
        source = root.values
    (axis, index), *others = indices_by_axis.items()
    if others or root.bound.get("accumulate") or not x.rank or index.rank != 1:
        return None
    if index.dtype not in (torch.int32, torch.int64) or source.rank > x.rank:
        return None
    return axis, index, edit.expand(edit.cast(source, x.dtype), [*x.shape[:axis], index.numel, *x.shape[axis + 1 :]])


def _emit_overwrite(edit: Editor, x: Value, source: Value, axis: int, rows: list[int]) -> Value:
    """Emit `x` with `source` written at the indices `rows` of `axis`, as a `cat` and a gather."""
    gather_indices = list(range(x.shape[axis]))
    for offset, row in enumerate(rows):
        gather_indices[row] = x.shape[axis] + offset
    return _emit_gather(edit, edit.cat([x, source], axis), axis, torch.tensor(gather_indices))


def _emit_gather(edit: Editor, x: Value, axis: int, gather_indices: torch.Tensor) -> Value:
    return edit.call(aten.index_select, x, axis, gather_indices.flatten().int())
