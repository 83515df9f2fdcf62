"""Convolutions: their canonical float form, and the quantized kernel and weight layout for each target."""

import math
from collections.abc import Sequence

import torch

from lowerkit.common.patterns.scalars import get_scalar_value
from lowerkit.common.quantization.qparams import QuantParams
from lowerkit.common.rewrite import Call, Editor, Replacement, Value, aten, decline, rule
from lowerkit.common.rewrite.ops import expand_per_axis

from ..ops import QuantizedValue, cadence, rebuild_custom_op
from .pooling import TO_NCHW, TO_NHWC
from .quantized_fusion import emit_quantized_linear

CONV_NCHW = cadence.quantized_conv2d_nchw.per_tensor
CONV_NHWC = cadence.quantized_conv2d_nhwc.per_tensor
CHANNELS_FIRST_CONVOLUTIONS = (
    CONV_NCHW,
    cadence.quantized_conv1d_ncl.per_tensor,
    cadence.quantized_depthwise_conv1d_ncl.per_tensor,
)
_MAX_LANE_COUNT = 16
"""The depthwise kernel vectorizes over channels, so an average pool keeps up to this many filters."""


@rule(aten.convolution)
def fold_pad_into_convolution(edit: Editor, x: Value) -> Replacement:
    """Fold a symmetric zero `constant_pad_nd` of the spatial axes into a non-transposed convolution's `padding`."""
    root, pad = edit.root, x.produced_by(aten.constant_pad_nd)
    spatial_rank = x.rank - 2
    if not pad or root.transposed or pad.value != 0:
        return None
    if len(pad.pad) > 2 * spatial_rank or pad.pad[::2] != pad.pad[1::2]:
        return None
    extra_padding = [*pad.pad[::2], *[0] * spatial_rank][:spatial_rank][::-1]
    if min(extra_padding) < 0:
        return None
    padding = [a + b for a, b in zip(expand_per_axis(root.padding, spatial_rank), extra_padding)]
    return edit.rebuild(root, pad.input, padding=padding)


@rule(aten.convolution)
def decompose_conv_transpose(edit: Editor, x: Value, weight: Value, bias: Value | None) -> Replacement:
    """Replace a quantized 1-D or 2-D transposed convolution with a polyphase convolution and a pixel shuffle.

    No target has a quantized transposed convolution. The weight and bias must be constant.
    """
    root, spatial_rank = edit.root, x.rank - 2
    if not (root.transposed and edit.quantized and edit.target.has_quantized_kernels and spatial_rank <= 2):
        return None
    if not weight.is_constant or (bias and not bias.is_constant):
        name = "bias" if weight.is_constant else "weight"
        return decline(f"{name} is not constant, so the transposed convolution runs in float")
    stride, padding, dilation = (
        expand_per_axis(root.bound[name], spatial_rank) for name in ("stride", "padding", "dilation")
    )
    phase_weight = _compute_polyphase_weight(weight.constant, stride, dilation, root.groups)
    phase_bias = bias and bias.constant.repeat_interleave(math.prod(stride))
    full_padding, ones, zeros = [size - 1 for size in phase_weight.shape[2:]], [1] * spatial_rank, [0] * spatial_rank
    y = edit.call(aten.convolution, x, phase_weight, phase_bias, ones, full_padding, ones, False, zeros, root.groups)
    batch_size, channel_count, *output_size = root.output.shape
    phase_size = y.shape[2:]
    y = edit.reshape(y, (batch_size, channel_count, *stride, *phase_size))
    y = edit.permute(y, [0, 1, *(axis for i in range(spatial_rank) for axis in (2 + spatial_rank + i, 2 + i))])
    y = edit.reshape(y, (batch_size, channel_count, *(size * step for size, step in zip(phase_size, stride))))
    if any(start + size > length for start, size, length in zip(padding, output_size, y.shape[2:])):
        return decline(f"output_padding {list(root.output_padding)} extends past the last window")
    for axis, (start, size) in enumerate(zip(padding, output_size), 2):
        y = edit.slice(y, axis, start, start + size)
    return y


@rule(*CHANNELS_FIRST_CONVOLUTIONS)
def select_convolution_kernel(edit: Editor, x: Value, weight: Value) -> Replacement:
    """Convert a channels-first quantized convolution and its weight to the 2-D kernel in the target's layout."""
    root, target = edit.root, edit.target
    is_selected = x.rank == 4 and root.op is CONV_NCHW and not target.channels_last
    if is_selected or not target.has_kernel_family("quantized_conv2d_nchw"):
        return None
    geometry = {
        name: [identity, root.bound[name][-1]] if x.rank == 3 else expand_per_axis(root.bound[name], 2)
        for name, identity in (("stride", 1), ("padding", 0), ("dilation", 1))
    }
    batch_size, channel_count, *output_size = root.output.shape
    height, width = [1, *output_size][-2:]
    weight = edit.reshape(weight, (*weight.shape[:2], *[1, *weight.shape[2:]][-2:]))
    if not target.channels_last:
        nchw, shape = x if x.rank == 4 else edit.unsqueeze(x, 2), (batch_size, channel_count, height, width)
        y = rebuild_custom_op(edit, root, CONV_NCHW, shape, input=nchw, weight=edit.fold(weight), **geometry)
        return edit.reshape(y, root.output.shape)
    if 1 < root.groups == x.shape[1]:
        weight = edit.reshape(edit.permute(weight, (2, 3, 1, 0)), (*weight.shape[2:], channel_count))
    else:
        weight = edit.permute(weight, TO_NHWC)
    nhwc = edit.permute(x, TO_NHWC) if x.rank == 4 else edit.unsqueeze(edit.transpose(x), 1)
    shape = batch_size, height, width, channel_count
    y = rebuild_custom_op(edit, root, CONV_NHWC, shape, input=nhwc, weight=edit.fold(weight), **geometry)
    if x.rank == 4:
        return edit.permute(y, TO_NCHW)
    return edit.transpose(edit.reshape(y, (batch_size, width, channel_count)))


@rule(CONV_NHWC, CONV_NCHW)
def convert_convolution_to_linear(edit: Editor, x: Value, weight: Value) -> Replacement:
    """Replace an ungrouped, unpadded quantized convolution with `quantized_linear`.

    The kernel must cover the entire input, or be 1x1 with stride 1 in NHWC.
    """
    root = edit.root
    if root.groups != 1 or any(root.padding) or not edit.target.has_quantized_kernels:
        return None
    if weight.shape[1:] == x.shape[1:]:
        x = edit.reshape(x, (x.shape[0], math.prod(x.shape[1:])))
    elif not (root.op is CONV_NHWC and weight.shape[1:3] == (1, 1) and root.output.shape[:3] == x.shape[:3]):
        return None
    return _emit_linear_for_convolution(edit, root, x, weight)


@rule(CONV_NHWC, CONV_NCHW)
def deduplicate_avg_pool_filters(edit: Editor, x: Value, weight: Value, bias: Value) -> Replacement:
    """Reshape a depthwise convolution that computes a global average, so that it stores at most 16 filters.

    The weight and the bias must each be uniform.
    """
    root, channel_count = edit.root, edit.root.groups
    lane_count, pixel_count = math.gcd(channel_count, _MAX_LANE_COUNT), weight.numel // channel_count
    if lane_count in (1, channel_count) or x.shape[-1 if root.op is CONV_NHWC else 1] != channel_count:
        return None
    if root.output.numel != x.shape[0] * channel_count or x.numel != x.shape[0] * weight.numel:
        return None
    if any(root.padding) or get_scalar_value(weight) is None or get_scalar_value(bias) is None:
        return None
    batch_size, block_count = x.shape[0], channel_count // lane_count
    if root.op is CONV_NHWC:
        input_shape = [batch_size, pixel_count, block_count, lane_count]
        weight_shape, output_shape = [pixel_count, 1, lane_count], [batch_size, 1, block_count, lane_count]
    else:
        input_shape = [batch_size, lane_count, block_count, pixel_count]
        weight_shape, output_shape = [lane_count, 1, 1, pixel_count], [batch_size, lane_count, block_count, 1]
    overrides = {
        "input": edit.reshape(x, input_shape),
        "weight": weight.constant.flatten()[: pixel_count * lane_count].view(weight_shape),
        "bias": bias.constant[:lane_count],
        "stride": [1, 1],
        "dilation": [1, 1],
        "groups": lane_count,
    }
    return edit.reshape(rebuild_custom_op(edit, root, None, output_shape, **overrides), root.output.shape)


@rule(CONV_NHWC)
def convert_convolution_to_im2row(edit: Editor, x: Value, weight: Value) -> Replacement:
    """Replace an ungrouped NHWC convolution with `im2row` and `quantized_linear`, if the target has `im2row`."""
    root, im2row = edit.root, cadence.im2row.per_tensor
    if root.groups != 1 or not edit.target.has_kernel(im2row):
        return None
    shape = x.shape[0], math.prod(root.output.shape[1:3]), math.prod(weight.shape[1:])
    geometry = list(weight.shape[1:3]), root.dilation, root.padding, root.stride
    rows = edit.call_custom_op(im2row, shape, x.dtype, x, *geometry, root.input_zero_point, True)
    return _emit_linear_for_convolution(edit, root, rows, edit.permute(weight, TO_NCHW))


def _emit_linear_for_convolution(edit: Editor, call: Call, rows: Value, filters: Value) -> Value:
    matrix = edit.fold(edit.reshape(filters, (filters.shape[0], rows.shape[-1])))
    x = QuantizedValue(rows, QuantParams(1, call.input_zero_point))
    weight = QuantizedValue(matrix, QuantParams(1, call.weight_zero_point))
    y = emit_quantized_linear(edit, x, weight, call.bias, call.bias_scale / call.out_scale, call.out_zero_point)
    return edit.reshape(y, call.output.shape)


def _compute_polyphase_weight(
    weight: torch.Tensor, stride: Sequence[int], dilation: Sequence[int], groups: int
) -> torch.Tensor:
    """Return the weight of a non-transposed convolution with one output channel for each channel and stride phase."""
    extents = [spacing * (size - 1) + 1 for size, spacing in zip(weight.shape[2:], dilation)]
    tap_counts = [math.ceil(extent / step) for extent, step in zip(extents, stride)]
    dilated = weight.new_zeros(*weight.shape[:2], *(count * step for count, step in zip(tap_counts, stride)))
    dilated[:, :, *(slice(0, extent, spacing) for extent, spacing in zip(extents, dilation))] = weight
    phases = dilated.reshape(groups, -1, weight.shape[1], *(n for pair in zip(tap_counts, stride) for n in pair))
    tap_axes = list(range(3, phases.ndim, 2))
    phases = phases.flip(tap_axes).permute(0, 2, *(axis + 1 for axis in tap_axes), 1, *tap_axes)
    return phases.reshape(-1, weight.shape[0] // groups, *tap_counts)
