"""Workarounds for convolutions and linear layers."""

import math

import torch

from lowerkit.common.decompositions.strides import emit_with_smaller_strides
from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule
from lowerkit.common.rewrite.ops import expand_per_axis
from lowerkit.common.rules.unbatched_inputs import CONVOLUTION_OPS

from .registry import affects

_MIN_SAFE_DEPTHWISE_CHANNELS = 8


@affects(qnn_sdk=">=2.51")
@rule(aten.conv1d.default, aten.conv2d.default)
def repeat_depthwise_channels(edit: Editor, x: Value, weight: Value) -> Replacement:
    """Replace a depthwise convolution's channel multiplier with repeated input channels.

    The HTP miscompiles a multiplier above 1 if the strides differ between axes or the kernel is dilated.
    """
    root, spatial_rank = edit.root, weight.rank - 2
    is_safe = len({*root.stride, *[1] * (spatial_rank == 1)}) == 1 and max(root.dilation) == 1
    if is_safe or weight.shape[1] != 1 or not 1 < root.groups < weight.shape[0]:
        return None
    batch_shape, spatial_shape = x.shape[: -spatial_rank - 1], x.shape[-spatial_rank:]
    channels = edit.reshape(x, [math.prod(batch_shape) * root.groups, 1, math.prod(spatial_shape)])
    repeated = edit.cat([channels] * (weight.shape[0] // root.groups), 1)
    repeated = edit.reshape(repeated, [*batch_shape, weight.shape[0], *spatial_shape])
    return edit.rebuild(root, repeated, groups=weight.shape[0])


@affects(qnn_sdk=">=2.51")
@rule(aten.conv_transpose1d, aten.conv_transpose2d)
def dilate_transposed_kernel(edit: Editor, x: Value, weight: Value) -> Replacement:
    """Replace the dilation of a quantized transposed convolution, which the HTP ignores, with zeros in the weight."""
    dilations = expand_per_axis(edit.root.dilation, weight.rank - 2)
    if not (edit.quantized and weight.is_constant) or set(dilations) == {1}:
        return None
    kernel_shape = [(size - 1) * dilation + 1 for size, dilation in zip(weight.shape[2:], dilations)]
    dilated = torch.zeros(*weight.shape[:2], *kernel_shape)
    dilated[tuple(slice(None, None, step) for step in [1, 1, *dilations])] = weight.constant
    return edit.rebuild(edit.root, x, dilated, dilation=[1] * len(dilations))


@affects(qnn_sdk=">=2.51")
@rule(aten.conv1d.default, aten.conv2d.default)
def convert_small_depthwise_to_dense(edit: Editor, x: Value, weight: Value) -> Replacement:
    """Replace a strided depthwise convolution of fewer than 8 channels with a dense one, for 8-bit activations.

    The HTP miscompiles some of these.
    """
    root, channel_count = edit.root, weight.shape[0]
    is_small_depthwise = 1 < root.groups == channel_count < _MIN_SAFE_DEPTHWISE_CHANNELS and weight.shape[1] == 1
    is_affected = is_small_depthwise and max(root.stride) > 1 and edit.precision.has_integer_activations(8)
    if not (is_affected and weight.is_constant):
        return None
    diagonal = torch.eye(channel_count).view(channel_count, channel_count, *[1] * (weight.rank - 2))
    return edit.rebuild(root, x, weight.constant * diagonal, groups=1)


@affects(qnn_sdk=">=2.51")
@rule(aten.conv2d.default)
def reduce_depthwise_stride(edit: Editor, x: Value, weight: Value) -> Replacement:
    """Replace a grouped convolution's stride with a smaller one and a `slice`, in fp16.

    The HTP miscompiles some strides that exceed both 2 and the kernel size.
    """
    root, strides = edit.root, expand_per_axis(edit.root.stride, 2)
    is_safe = all(stride <= max(size, 2) for stride, size in zip(strides, weight.shape[2:]))
    if edit.quantized or root.groups == 1 or is_safe:
        return None
    return emit_with_smaller_strides(edit, strides, [math.gcd(*strides, 2)] * 2)


@affects(executorch=">=1.5")
@rule(*CONVOLUTION_OPS)
def duplicate_shared_conv_weight(edit: Editor, x: Value, weight: Value) -> Replacement:
    """Copy a constant convolution weight that a different operator, or one with other `groups`, also uses.

    The backend converts a weight's layout once, for its first user.
    """
    root = edit.root
    if not weight.is_constant or weight.has_one_user:
        return None
    if all(user.op is root.op and (user.weight, user.groups) == (weight, root.groups) for user in weight.users):
        return None
    return edit.rebuild(root, x, edit.constant(weight.constant.clone(), shared=False))


@affects(qnn_sdk="<2.53")
@rule(aten.linear)
def convert_scalar_linear_to_mul(edit: Editor, x: Value, weight: Value, bias: Value | None) -> Replacement:
    """Replace a quantized `linear` whose input or weight has one element with `mul` and `add`.

    The HTP compiler miscompiles such a `linear`, or hangs.
    """
    if not edit.quantized or 1 not in (x.numel, weight.numel) or x.is_constant:
        return None
    y = edit.reshape(edit.mul(x, edit.reshape(weight, [weight.numel])), edit.root.output.shape)
    return edit.add(y, bias) if bias else y
