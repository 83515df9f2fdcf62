"""Keeping biases within int32, whose scale is that of the layer's input times that of its weight."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule
from torchao.quantization.pt2e import DerivedObserverOrFakeQuantize, MinMaxObserver, PerChannelMinMaxObserver

_MAX_QUANTIZED_BIAS = 2**30
"""Half of the int32 range, which leaves room for the accumulated products and for bias correction."""


def widen_weight_scales(observed: GraphModule) -> None:
    """Increase the scale of each weight channel of the calibrated `observed` whose bias would overflow.

    Such a bias is much larger than the channel's products, so their added rounding error is negligible.
    """
    for node in observed.graph.nodes:
        operands: list[Any] = [arg for arg in node.args[1:3] if getattr(arg, "op", None) == "call_module"]
        if len(operands) != 2 or operands[1].args[0].op != "get_attr":
            continue
        weight_observer, bias_observer = (observed.get_submodule(operand.target) for operand in operands)
        if not isinstance(bias_observer, DerivedObserverOrFakeQuantize) or not isinstance(
            weight_observer, MinMaxObserver | PerChannelMinMaxObserver
        ):
            continue
        bias = operator.attrgetter(operands[1].args[0].target)(observed)
        factors = bias.abs().nan_to_num(0, 0, 0) / (bias_observer.calculate_qparams()[0] * _MAX_QUANTIZED_BIAS)
        if not (factors > 1).any():
            continue
        scales = weight_observer.calculate_qparams()[0]
        factors = factors if factors.shape == scales.shape else factors.max()
        level_count = weight_observer.quant_max - weight_observer.quant_min
        bounds = torch.where(factors > 1, scales * factors * level_count / 2, 0).view_as(weight_observer.max_val)
        weight_observer.min_val.clamp_(max=-bounds)
        weight_observer.max_val.clamp_(min=bounds)
