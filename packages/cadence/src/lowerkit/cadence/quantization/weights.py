"""Quantizing weights: with one scale for an integer kernel, or one per output channel for a float kernel."""

from typing import NamedTuple

import torch

from lowerkit.common.quantization.algorithms.gptq import compute_bias_correction, round_weight
from lowerkit.common.quantization.layers import InputStatistics
from lowerkit.common.quantization.qparams import QuantParams
from lowerkit.common.rewrite import Call, aten

_SYMMETRIC_LIMIT = 127
_MIN_GPTQ_ROW_COUNT = 16
"""The correlations of fewer input rows are sampling noise, so only their mean is used."""


class QuantizedWeight(NamedTuple):
    """An int8 weight that represents `qparams.dequantize(values) * channel_scales`, and its layer's bias."""

    values: torch.Tensor
    qparams: QuantParams
    channel_scales: torch.Tensor | None
    """Broadcastable to `values`. It is None for a weight with one scale."""
    bias: torch.Tensor | None

    def dequantize(self) -> torch.Tensor:
        weight = self.qparams.dequantize(self.values)
        return weight if self.channel_scales is None else weight * self.channel_scales


def quantize_weight(
    call: Call, *, is_per_channel: bool, statistics: InputStatistics | None = None, can_add_bias: bool = False
) -> QuantizedWeight:
    """Quantize the weight of a linear layer, convolution or embedding.

    Args:
        call: The layer.
        is_per_channel: Whether each slice of the first axis has its own scale.
        statistics: Of the layer's input, for GPTQ and bias correction. Without any, rounding is to nearest.
        can_add_bias: Whether a layer without a bias gets one for the correction.
    """
    weight, bias = call.weight.constant, x.constant if (x := call.bound.get("bias")) else None
    if is_per_channel:
        magnitudes = weight.abs().amax(list(range(1, weight.ndim)), keepdim=True)
        qparams, channel_scales = QuantParams(1.0), (magnitudes / _SYMMETRIC_LIMIT).clamp(torch.finfo().tiny)
    else:
        # HiFi's fast convolutions require symmetric weights.
        is_symmetric = call.is_a(aten.convolution)
        qparams = QuantParams.from_range(float(weight.min()), float(weight.max()), symmetric=is_symmetric)
        channel_scales = None
    scales = 1 if channel_scales is None else channel_scales
    has_bias, rounded = bias is not None or can_add_bias, weight
    if statistics and statistics.row_count >= _MIN_GPTQ_ROW_COUNT:
        low, high = (torch.tensor(limit - qparams.zero_point) for limit in qparams.limits)
        steps = torch.as_tensor(scales * qparams.scale).reshape(-1, 1)
        rounded = round_weight(weight, steps, (low, high), statistics, has_bias)
    result = QuantizedWeight(qparams.quantize(rounded / scales), qparams, channel_scales, bias)
    if statistics and statistics.row_count and has_bias:
        correction = compute_bias_correction(weight, result.dequantize(), statistics)
        return result._replace(bias=correction if bias is None else bias + correction)
    return result
