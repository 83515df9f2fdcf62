"""Decomposing transposed convolutions into zero insertion and a convolution."""

import math

from ..decompositions.axes import align_shape
from ..rewrite import Editor, Replacement, Value, aten, rule
from ..rewrite.ops import expand_per_axis


@rule(aten.conv_transpose1d, aten.conv_transpose2d)
def decompose_grouped_conv_transpose(edit: Editor, x: Value, weight: Value, bias: Value | None) -> Replacement:
    """Replace a grouped transposed convolution that has a constant weight with zero insertion and a convolution.

    Accelerators reject or miscompile a grouped transposed convolution.
    """
    return None if edit.root.groups == 1 else emit_zero_insertion_convolution(edit, x, weight, bias)


def emit_zero_insertion_convolution(edit: Editor, x: Value, weight: Value, bias: Value | None) -> Value | None:
    """Emit the root, a transposed convolution, as a convolution of its input with zeros inserted between elements."""
    root, spatial_rank = edit.root, weight.rank - 2
    if not weight.is_constant:
        return None
    strides, dilations, paddings = (
        expand_per_axis(sizes, spatial_rank) for sizes in (root.stride, root.dilation, root.padding)
    )
    x, pad_amounts = edit.reshape(x, align_shape(x.shape, weight.rank)), list[int]()
    for axis, stride, dilation, padding in zip(range(2, weight.rank), strides, dilations, paddings):
        x = _insert_zeros(edit, x, axis, stride) if stride > 1 else x
        kernel_extent = dilation * (weight.shape[axis] - 1)
        pad_amounts = [
            kernel_extent - padding,
            root.output.shape[axis - weight.rank] + padding - x.shape[axis],
            *pad_amounts,
        ]
    flipped = (
        weight.constant.unflatten(0, (root.groups, -1))
        .transpose(1, 2)
        .flatten(0, 1)
        .flip(list(range(-spatial_rank, 0)))
    )
    padded = edit.call(aten.pad, x, pad_amounts, "constant", 0.0)
    conv_op = aten.conv1d if spatial_rank == 1 else aten.conv2d
    output = edit.call(conv_op, padded, flipped, bias, [1] * spatial_rank, [0] * spatial_rank, dilations, root.groups)
    return edit.reshape(output, root.output.shape)


def _insert_zeros(edit: Editor, x: Value, axis: int, stride: int) -> Value:
    """Insert `stride - 1` zeros after each index of `axis`."""
    inner = math.prod(x.shape[axis + 1 :])
    rows = edit.reshape(x, [1, math.prod(x.shape[: axis + 1]), inner])
    padded = edit.call(aten.pad, rows, [0, inner * (stride - 1)], "constant", 0.0)
    return edit.reshape(padded, [*x.shape[:axis], x.shape[axis] * stride, *x.shape[axis + 1 :]])
