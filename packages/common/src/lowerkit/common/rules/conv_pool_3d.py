"""Decomposing 3-D convolutions and pools into 2-D ones."""

import functools
import math
import operator

from ..rewrite import Editor, Replacement, Value, aten, rule
from ..rewrite.ops import expand_per_axis
from .core_aten import resolve_conv_padding


@rule(aten.conv3d, aten.convolution)
def decompose_conv3d(edit: Editor, x: Value, weight: Value, bias: Value | None) -> Replacement:
    """Replace `conv3d` with the sum of one `conv2d` per depth index of the kernel.

    On a target with `has_conv3d`, this applies only with groups, or where a window lies entirely in the padding.
    """
    root = edit.root
    has_oversized_padding = not isinstance(root.padding, str) and any(
        map(operator.ge, expand_per_axis(root.padding, 3), weight.shape[2:])
    )
    if weight.rank != 5 or root.bound.get("transposed"):
        return None
    if (edit.target.has_conv3d and root.groups == 1 and not has_oversized_padding) or not x.numel:
        return None
    x, (depth_padding, *padding) = resolve_conv_padding(edit, x)
    (stride, *strides), (depth_dilation, *dilations) = (
        expand_per_axis(root.stride, 3),
        expand_per_axis(root.dilation, 3),
    )
    batch, (channels, depth, *spatial_sizes) = math.prod(x.shape[:-4]), x.shape[-4:]
    planes = edit.transpose(edit.reshape(x, [batch, channels, depth, math.prod(spatial_sizes)]), 1, 2)
    planes = (
        edit.call(aten.constant_pad_nd, planes, [0, 0, 0, 0, depth_padding, depth_padding], 0.0)
        if depth_padding
        else planes
    )
    output_channels, output_depth = root.output.shape[-4:-2]
    partial_outputs = []
    for kernel_index in range(weight.shape[2]):
        input_planes = edit.call(
            aten.slice,
            planes,
            1,
            kernel_index * depth_dilation,
            kernel_index * depth_dilation + (output_depth - 1) * stride + 1,
            stride,
        )
        operands = (
            edit.reshape(input_planes, [batch * output_depth, channels, *spatial_sizes]),
            edit.call(aten.select.int, weight, 2, kernel_index),
        )
        partial_outputs.append(
            edit.call(aten.conv2d, *operands, None if kernel_index else bias, strides, padding, dilations, root.groups)
        )
    total = functools.reduce(edit.add, partial_outputs)
    total = edit.reshape(total, [batch, output_depth, output_channels, math.prod(total.shape[2:])])
    return edit.reshape(edit.transpose(total, 1, 2), root.output.shape)


@rule(aten.avg_pool3d, aten.max_pool3d, aten.max_pool3d_with_indices)
def decompose_pool3d(
    edit: Editor, x: Value, kernel_size: list[int], stride: list[int], padding: list[int]
) -> Replacement:
    """Replace a 3-D pool with a 2-D pool over height and width, followed by a pool along the depth."""
    root = edit.root
    has_indices = root.is_a(aten.max_pool3d_with_indices)
    result, indices = root.outputs if has_indices else (root.output, None)
    if root.bound.get("divisor_override") or indices or not (result and x.numel):
        return None
    geometry, options = [kernel_size, stride or kernel_size, padding], [root.ceil_mode]
    if root.is_a(aten.avg_pool3d):
        op, options = aten.avg_pool2d, [*options, root.count_include_pad]
    else:
        op, geometry = aten.max_pool2d, [*geometry, root.dilation]
    geometry, (channels, depth, *spatial_sizes) = [expand_per_axis(sizes, 3) for sizes in geometry], x.shape[-4:]
    planes = edit.reshape(x, [math.prod(x.shape[:-4]), channels * depth, *spatial_sizes])
    pooled = edit.call(op, planes, *(sizes[1:] for sizes in geometry), *options)
    columns = edit.reshape(pooled, [planes.shape[0], channels, depth, math.prod(pooled.shape[2:])])
    pooled = edit.call(
        op, columns, *([sizes[0], identity] for sizes, identity in zip(geometry, (1, 1, 0, 1))), *options
    )
    pooled = edit.reshape(pooled, result.shape)
    return (pooled, None) if has_indices else pooled


CONV_POOL_3D_RULES = (decompose_conv3d, decompose_pool3d)
