"""Workarounds for pooling."""

import math

import torch
import torch.nn.functional as F

from lowerkit.common.decompositions.axes import align_shape
from lowerkit.common.patterns.pooling import get_pool_geometry
from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule
from lowerkit.common.rewrite.ops import expand_per_axis

from .registry import affects

_MAX_SAFE_STRIDE = 3
_MAX_SAFE_KERNEL = 6


@affects(qnn_sdk=">=2.51")
@rule(aten.avg_pool2d)
def convert_avg_pool_to_depthwise_conv(edit: Editor, x: Value) -> Replacement:
    """Replace `avg_pool2d` with a depthwise convolution if it has a large stride, a divisor override, or padding.

    The HTP computes those at incorrect offsets. Padding is safe only with stride 1 and a centered odd kernel.
    """
    root, axes = edit.root, list(zip(*get_pool_geometry(edit.root)))
    if not x.dtype.is_floating_point:
        return None
    output_sizes = root.output.shape[-2:]
    end_paddings = [
        max((output_size - 1) * stride + kernel - input_size - padding, padding)
        for input_size, output_size, (kernel, stride, padding) in zip(x.shape[-2:], output_sizes, axes)
    ]
    has_safe_padding = all(
        end_padding == padding and (not padding or (kernel == 2 * padding + 1 and stride == 1))
        for end_padding, (kernel, stride, padding) in zip(end_paddings, axes)
    )
    has_large_stride = any(
        output_size > 1 and stride > (_MAX_SAFE_STRIDE if kernel <= _MAX_SAFE_KERNEL else 1)
        for output_size, (kernel, stride, _) in zip(output_sizes, axes)
    )
    if has_safe_padding and not (has_large_stride or root.divisor_override):
        return edit.rebuild(root, ceil_mode=False) if root.ceil_mode else None
    kernels, strides, (top, left) = map(list, zip(*axes))
    paddings, ones = [left, end_paddings[1], top, end_paddings[0]], torch.ones(1, *x.shape[-2:])
    padded = edit.call(aten.constant_pad_nd, x, paddings, 0.0) if any(paddings) else x
    nchw, channel_count = edit.reshape(padded, align_shape(padded.shape, 4)), x.shape[-3]
    weight = torch.full((channel_count, 1, *kernels), 1 / math.prod(kernels), dtype=x.dtype)
    pooled = edit.call(aten.conv2d.default, nchw, weight, None, strides, [0, 0], [1, 1], channel_count)
    pooled = edit.reshape(pooled, root.output.shape)
    scales = root.op(ones, *root.args[1:]) / F.avg_pool2d(F.pad(ones, paddings), kernels, strides)
    return pooled if torch.allclose(scales, torch.ones(())) else edit.mul(pooled, scales[0].to(x.dtype))


@affects(qnn_sdk=">=2.51")
@rule(aten.max_pool2d)
def decompose_ceil_mode_max_pool(edit: Editor, x: Value) -> Replacement:
    """Replace a `ceil_mode` max pool whose last window would start in the padding with one pool for each axis.

    PyTorch omits that window, but the HTP computes it.
    """
    root, axes = edit.root, list(zip(*get_pool_geometry(edit.root)))
    dilations = expand_per_axis(root.dilation, 2)
    remainders = [
        input_size + 2 * padding - dilation * (kernel - 1) - 1 - (output_size - 1) * stride
        for input_size, output_size, (kernel, stride, padding), dilation in zip(
            x.shape[-2:], root.output.shape[-2:], axes, dilations
        )
    ]
    if not root.ceil_mode or max(remainders) <= 0:
        return None
    for pooled_index, remainder in enumerate(remainders):
        geometry = zip(*(axis if index == pooled_index else (1, 1, 0) for index, axis in enumerate(axes)))
        x = edit.call(aten.max_pool2d, x, *map(list, geometry), dilations, remainder < 0)
    return x


@affects(qnn_sdk=">=2.51")
@rule(aten.max_pool2d)
def replicate_pad_before_max_pool(edit: Editor, x: Value) -> Replacement:
    """Replace a strided fp16 max pool that is padded or large with replicate padding and one pool for each axis.

    The HTP computes those windows at incorrect offsets, except for a padded kernel of size 3.
    """
    root, axes = edit.root, list(zip(*get_pool_geometry(edit.root)))
    if edit.quantized or root.ceil_mode or max(root.dilation) > 1:
        return None
    kernels, strides, _ = zip(*axes)
    is_large = min(kernels) > 1 and max(kernels) > _MAX_SAFE_KERNEL
    is_large_strided = is_large and max(strides) > 1 and root.output.shape[-2:] != (1, 1)
    if not is_large_strided and all(not padding or stride == 1 or kernel == 3 for kernel, stride, padding in axes):
        return None
    for axis, (kernel, stride, padding) in zip((-2, -1), axes):
        first, last = (edit.slice(x, axis, start, start + 1) for start in (0, x.shape[axis] - 1))
        axis_kernel, axis_stride = [1, 1], [1, 1]
        axis_kernel[axis], axis_stride[axis] = kernel, stride
        padded = edit.cat([*[first] * padding, x, *[last] * padding], axis)
        x = edit.call(aten.max_pool2d, padded, axis_kernel, axis_stride)
    return x


@affects(executorch=">=1.6")
@rule(aten.adaptive_avg_pool1d)
def convert_adaptive_pool1d_to_2d(edit: Editor, x: Value, output_size: list[int]) -> Replacement:
    """Replace `adaptive_avg_pool1d` with `adaptive_avg_pool2d`. The backend leaves its own views unquantized."""
    nchw = edit.reshape(x, align_shape([*x.shape[:-1], 1, x.shape[-1]], 4))
    return edit.reshape(edit.call(aten.adaptive_avg_pool2d, nchw, [1, *output_size]), edit.root.output.shape)
