"""Rules that reshape the operands of matmuls, reductions and elementwise operators for the NPU."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lowerkit.common.decompositions.axes import align_shape
from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule

_LANE_COUNT = 16
"""The number of elements of the last axis that the NPU processes in parallel."""
_MIN_FLATTENED_NUMEL = 2048


@rule(aten.matmul, aten.mm)
def convert_matmul_to_bmm(edit: Editor, lhs: Value, rhs: Value) -> Replacement:
    """Replace a float `matmul` or `mm` with a `bmm`, since TOSA's MATMUL requires exactly one batch axis."""
    output = edit.root.output
    if output.is_constant or not output.dtype.is_floating_point or not (lhs.numel and rhs.numel):
        return None
    lhs = edit.unsqueeze(lhs, 0) if lhs.rank == 1 else lhs
    rhs = edit.unsqueeze(rhs, 1) if rhs.rank == 1 else rhs
    if math.prod(rhs.shape[:-2]) == 1:
        lhs, rhs = edit.reshape(lhs, [math.prod(lhs.shape[:-1]), lhs.shape[-1]]), edit.reshape(rhs, rhs.shape[-2:])
    batch_shape = torch.broadcast_shapes(lhs.shape[:-2], rhs.shape[:-2])
    lhs, rhs = (
        edit.reshape(edit.expand(x, [*batch_shape, *x.shape[-2:]]), [math.prod(batch_shape), *x.shape[-2:]])
        for x in (lhs, rhs)
    )
    return edit.reshape(edit.call(aten.bmm, lhs, rhs), output.shape)


@rule(aten.amax, aten.amin)
def transpose_last_axis_reduction(edit: Editor, x: Value, axes: Sequence[int]) -> Replacement:
    """Replace a quantized `amax` or `amin` over the last axis with a transpose and a reduction over another axis.

    A reduction over the last axis uses 1 of the NPU's 16 lanes. If the target fuses rescales, elementwise `maximum`
    or `minimum` first shortens the axis to 16.
    """
    if not (edit.quantized and edit.target.is_npu and x.dtype == torch.float32) or x.is_constant:
        return None
    if list(axes) != [x.rank - 1] or x.rank < 2 or x.shape[-1] < 8 or x.shape[-2] < 4:
        return None
    elementwise_op = aten.maximum if edit.root.is_a(aten.amax) else aten.minimum
    while edit.target.fuses_rescales and (length := x.shape[-1]) > _LANE_COUNT:
        half = math.ceil(length / 2 / _LANE_COUNT) * _LANE_COUNT
        x = edit.call(elementwise_op, edit.slice(x, -1, 0, half), edit.slice(x, -1, length - half, length))
    # Without the reshape, Arm's passes would fold the transpose into the reduction.
    transposed = edit.reshape(edit.transpose(x), [math.prod(x.shape[:-2]), 1, x.shape[-1], x.shape[-2]])
    return edit.reshape(edit.call(edit.root.op, transposed, [2], True), edit.root.output.shape)


@rule(aten.mul.Tensor)
def flatten_large_mask(edit: Editor, x: Value, mask: Value | float) -> Replacement:
    """Flatten a constant `mask` of at least 2048 elements in `mul(x, mask)` to one row, if constants are in flash.

    Vela reads a matrix from flash 8 times slower than the same data as one row.
    """
    if not (edit.target.weights_in_flash and isinstance(mask, Value) and mask.is_constant) or x.is_constant:
        return None
    if mask.rank < 2 or x.shape[-mask.rank :] != mask.shape or not mask.shape[-1] < mask.numel >= _MIN_FLATTENED_NUMEL:
        return None
    rows = edit.reshape(x, [x.numel // mask.numel, mask.numel])
    return edit.reshape(edit.mul(rows, edit.reshape(mask, [1, mask.numel])), x.shape)


@rule(aten.mul.Tensor)
def hoist_row_scale_above_reshape(edit: Editor, x: Value, scale: Value | float) -> Replacement:
    """Replace `mul(reshape(bmm), scale)` with `reshape(mul(bmm, scale))` if `scale` has one value per row.

    A transpose that follows can then have rank 3.
    """
    reshape = x.produced_by(aten.reshape)
    if not (reshape and reshape.input.produced_by(aten.bmm) and isinstance(scale, Value)):
        return None
    source = reshape.input
    if scale.shape != (*x.shape[:-1], 1) or source.shape[-1] != x.shape[-1]:
        return None
    return edit.reshape(edit.mul(source, edit.reshape(scale, (*source.shape[:-1], 1))), x.shape)


@rule(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.minimum, aten.maximum)
def merge_elementwise_batch_axis(edit: Editor, lhs: Any, rhs: Any) -> Replacement:
    """Reduce a rank-4 elementwise operator with a batch size above 1 to rank 3, if two adjacent axes can merge.

    Vela emits one NPU operation for each index of the batch axis.
    """
    root, shape = edit.root, edit.root.output.shape
    if not (edit.target.is_npu and len(shape) == 4 and shape[0] > 1 and root.output.numel) or root.output.is_constant:
        return None
    if not all(isinstance(x, Value) and x.is_tensor and x.rank for x in (lhs, rhs)):
        return None
    operand_shapes = [align_shape(x.shape, 4) for x in (lhs, rhs)]
    for axis in range(3):
        if all(tuple(sizes[axis : axis + 2]) in (shape[axis : axis + 2], (1, 1)) for sizes in operand_shapes):
            merged = [[*sizes[:axis], sizes[axis] * sizes[axis + 1], *sizes[axis + 2 :]] for sizes in operand_shapes]
            return edit.reshape(edit.rebuild(root, *map(edit.reshape, (lhs, rhs), merged)), shape)
    return None


LAYOUT_RULES = (
    merge_elementwise_batch_axis,
    convert_matmul_to_bmm,
    hoist_row_scale_above_reshape,
    transpose_last_axis_reduction,
    flatten_large_mask,
)
