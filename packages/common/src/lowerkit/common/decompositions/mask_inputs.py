"""Converting an additive mask that is a graph input to an indicator, in a form that a stock quantizer handles.

A quantizer observes each float input before any node can transform it. An infinite mask value is then ignored or
becomes NaN, and the lowest float overflows the scale.
"""

import math
from typing import override

import torch
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec

from ..rewrite import Editor, Value, aten
from .attention_masks import emit_step_function

_MIN_OBSERVABLE_MASK_VALUE = -1e12
_SATURATED_MASK_VALUE = -1e4


class MaskObserver(MinMaxObserver):
    """Saturates the mask value as quantization will, for this observer and for those downstream."""

    @override
    def forward(self, x_orig: torch.Tensor) -> torch.Tensor:
        super().forward(torch.tensor([_SATURATED_MASK_VALUE, 0.0]))
        return x_orig.clamp(min=_SATURATED_MASK_VALUE)


def convert_mask_input_to_indicator(edit: Editor, mask: Value, mask_value: float) -> Value:
    """Emit a tensor that is 1 where `mask` is zero, and 0 where it is `mask_value`."""
    if mask_value > _MIN_OBSERVABLE_MASK_VALUE:
        return _emit_threshold(edit, mask, mask_value)
    if (activation_qspec := edit.target.get_activation_qspec(edit.precision)) and mask.node.op == "placeholder":
        dtype, quant_min, quant_max = activation_qspec
        spec = QuantizationSpec(
            dtype, MaskObserver, quant_min=quant_min, quant_max=quant_max, qscheme=torch.per_tensor_affine
        )
        edit.set_metadata(mask, "quantization_annotation", QuantizationAnnotation(output_qspec=spec, _annotated=True))
        return _emit_threshold(edit, mask, _SATURATED_MASK_VALUE)
    if math.isfinite(mask_value):
        # No rescale multiplier can represent a scale this large, but a lookup table can.
        return emit_step_function(edit, edit.add(edit.call(aten.tanh, mask), 0.75))
    mask = edit.reshape(mask, mask.shape or [1])
    # The operands of a `cat` share one observer, which thus sees a finite mask value besides the infinite one.
    concatenated = edit.cat([mask, edit.constant(torch.full(mask.shape, _SATURATED_MASK_VALUE), shared=False)], 0)
    return edit.slice(_emit_threshold(edit, concatenated, _SATURATED_MASK_VALUE), 0, 0, mask.shape[0])


def _emit_threshold(edit: Editor, mask: Value, mask_value: float) -> Value:
    return emit_step_function(edit, edit.add(edit.mul(mask, -1 / mask_value), 0.75))
