"""Averaging the spatial dimensions of a feature map without leaving the channels-last layout."""

from collections.abc import Sequence

import torch

from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule

_MAX_KERNEL_SIZE = 512
"""The weights of a larger kernel would need a scale below the observer's minimum."""
_MAX_KERNEL_WIDTH = 64
_MAX_SEARCH_DEPTH = 4
_MIN_ELEMENT_COUNT = 8192
"""For a smaller feature map, the transposes take fewer cycles than the convolution."""


@rule(aten.mean.dim)
def convert_spatial_mean_to_depthwise_conv(edit: Editor, x: Value, axes: Sequence[int] | None) -> Replacement:
    """Replace a quantized `mean` over the height and width of a convolution's result with depthwise convolutions.

    Arm's backend would transpose the whole feature map to NCHW for the `mean`.
    """
    if not (edit.quantized and edit.target.is_npu and x.rank == 4 and sorted(axes or ()) == [2, 3]):
        return None
    _, channel_count, height, width = x.shape
    if x.dtype != edit.root.output.dtype or not 0 < min(x.shape) <= max(height, width) <= _MAX_KERNEL_SIZE:
        return None
    if x.is_constant or x.numel < _MIN_ELEMENT_COUNT or not _follows_convolution(x, _MAX_SEARCH_DEPTH):
        return None

    def emit_average(source: Value, kernel_height: int, kernel_width: int) -> Value:
        weight = torch.full((channel_count, 1, kernel_height, kernel_width), 1 / (kernel_height * kernel_width))
        weight_value = edit.constant(weight, shared=False)
        return edit.call(aten.conv2d.default, source, weight_value, None, [1, 1], [0, 0], [1, 1], channel_count)

    if height * width <= _MAX_KERNEL_SIZE and width <= _MAX_KERNEL_WIDTH:
        return edit.reshape(emit_average(x, height, width), edit.root.output.shape)
    columns = edit.reshape(emit_average(x, height, 1), [*x.shape[:2], width, 1])
    return edit.reshape(emit_average(columns, width, 1), edit.root.output.shape)


def _follows_convolution(x: Value, depth: int) -> bool:
    """Return whether a `conv2d` computes `x`, through at most `depth` operators that keep its shape."""
    if not (call := x.producer) or x.dtype != torch.float32:
        return False
    return call.is_a(aten.conv2d) or (
        depth > 0 and any(_follows_convolution(y, depth - 1) for y in call.operands if y.shape == x.shape)
    )
