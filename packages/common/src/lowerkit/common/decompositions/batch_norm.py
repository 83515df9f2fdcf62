"""An inference-mode batch norm as a scale and a shift for each channel."""

import math

import torch

from ..rewrite import Call, Editor, Value, aten


def has_constant_parameters(norm: Call) -> bool:
    """Return whether the weight, bias and running statistics of a batch norm are constant or absent."""
    return all(parameter is None or parameter.is_constant for parameter in norm.args[1:5])


def compute_scale_and_shift(norm: Call) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the per-channel scale and shift of a batch norm with constant parameters, in float64."""
    scale = (norm.running_var.constant.double() + norm.eps).rsqrt() * (norm.weight.constant if norm.weight else 1)
    return scale, (norm.bias.constant if norm.bias else 0) - norm.running_mean.constant * scale


def emit_depthwise_batch_norm(edit: Editor, norm: Call, *, core_aten: bool = False) -> Value:
    """Emit a batch norm with constant parameters as a depthwise convolution with a kernel of size 1.

    The convolution is `conv1d` or `conv2d`, or `convolution` with `core_aten`. An input whose rank is not 3 or 4 is
    reshaped to rank 3.
    """
    x = norm.input
    scale, shift = (vector.to(x.dtype) for vector in compute_scale_and_shift(norm))
    conv_input = x if x.rank in (3, 4) else edit.reshape(x, (*x.shape[:2], math.prod(x.shape[2:])))
    ones, zeros = [1] * (conv_input.rank - 2), [0] * (conv_input.rank - 2)
    arguments = conv_input, scale.view(-1, 1, *ones), shift, ones, zeros, ones
    if core_aten:
        output = edit.call(aten.convolution, *arguments, False, zeros, x.shape[1])
    else:
        output = edit.call(aten.conv2d if conv_input.rank == 4 else aten.conv1d, *arguments, x.shape[1])
    return edit.reshape(output, x.shape)
