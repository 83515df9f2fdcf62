"""Workarounds for Qualcomm's quantizer."""

import torch
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation

from lowerkit.common.rewrite import ANY, Editor, Replacement, Value, aten, rule
from lowerkit.common.rules.unbatched_inputs import CONVOLUTION_OPS

from ..quantization.ranges import MIN_INT4_CLIP_RATIO, compute_quantized_span
from .registry import affects

_FP16_MAX = torch.finfo(torch.float16).max
_HADAMARD_TOLERANCE = 2e-4


@affects(executorch=">=1.5")
@rule(aten.argmax, aten.argmin)
def skip_annotation_of_integer_argmax(edit: Editor, x: Value) -> Replacement:
    """Mark `argmax` or `argmin` of a non-float tensor as annotated. The quantizer would otherwise quantize `x`."""
    if not edit.quantized or x.dtype.is_floating_point or "quantization_annotation" in edit.root.node.meta:
        return None
    output = edit.rebuild(edit.root)
    edit.set_metadata(output, "quantization_annotation", QuantizationAnnotation(_annotated=True))
    return output


@affects(executorch=">=1.5")
@rule(aten.matmul, aten.mm, aten.bmm)
def duplicate_matmul_rhs(edit: Editor, lhs: Value, rhs: Value) -> Replacement:
    """Insert a barrier before the `rhs` of a 16-bit matmul if it is also `lhs`, or a graph input with several users.

    The quantizer gives `rhs` a signed dtype, which the tensor's other uses cannot share.
    """
    is_shared_input = rhs.node.op == "placeholder" and not (rhs.is_constant or rhs.has_one_user)
    is_shared_float = (lhs == rhs or is_shared_input) and rhs.dtype.is_floating_point
    if not (edit.precision.has_integer_activations(16) and is_shared_float):
        return None
    return edit.rebuild(edit.root, lhs, edit.insert_barrier(rhs))


@affects(executorch=">=1.5")
@rule(aten.linear, aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)
def convert_large_bias_to_add(edit: Editor, x: Value, weight: Value, bias: Value | None) -> Replacement:
    """Replace the bias of a 16-bit layer with an `add` if it exceeds half of `span(x) * max(abs(weight))`.

    Such a bias can overflow its quantized range.
    """
    if not edit.precision.has_integer_activations(16):
        return None
    if not (bias and bias.is_constant and weight.is_constant and x.range):
        return None
    max_weights = weight.constant.reshape(weight.shape[0], -1).abs().amax(1)
    if edit.precision.weight_bits == 4:
        # The HTP expands 4-bit weights to 8 bits, so only clipping makes the bias scale smaller than with 8 bits.
        max_weights = max_weights * MIN_INT4_CLIP_RATIO
    if (bias.constant.abs() <= compute_quantized_span(*x.range) * max_weights / 2).all():
        return None
    return edit.add(edit.rebuild(edit.root, bias=None), bias.constant.reshape(-1, *[1] * (weight.rank - 2)))


@affects(executorch=">=1.5")
@rule(aten.linear, aten.conv2d.default, aten.matmul)
def prevent_hadamard_annotation(edit: Editor, x: Value, weight: Value) -> Replacement:
    """Add a zero bias to a quantized layer whose square weight has nearly uniform magnitude, or is tiny.

    Without a bias, the quantizer replaces the layer with a Hadamard transform, which the HTP then rejects.
    """
    root, size = edit.root, weight.shape[0]
    is_square = weight.rank > 1 and weight.shape[1] == size and weight.numel == size**2 and size.bit_count() == 1
    if not (edit.quantized and is_square and weight.is_constant) or root.bound.get("bias"):
        return None
    spreads = (torch.sub(*values.abs().aminmax()).abs() for values in (weight.constant[0], weight.constant))
    if any(spread > _HADAMARD_TOLERANCE for spread in spreads) or (root.is_a(aten.matmul) and weight.rank > 2):
        return None
    bias = torch.zeros(size, dtype=weight.dtype)
    return edit.linear(x, weight.constant.T, bias) if root.is_a(aten.matmul) else edit.rebuild(root, bias=bias)


@affects(executorch=">=1.5")
@rule(ANY, dynamic=True)
def copy_extreme_constants(edit: Editor) -> Replacement:
    """Replace a constant that exceeds the fp16 range with a copy, before quantization.

    The quantizer overwrites such values in place, which would modify the caller's model.
    """
    for x in edit.root.operands if edit.quantized else ():
        if x.is_stored and x.dtype.is_floating_point and x.numel and x not in edit.memo:
            edit.memo[x] = True
            low, high = torch.aminmax(x.constant)
            if not -_FP16_MAX < low <= high < _FP16_MAX and not x.node.meta.get("lowerkit_private"):
                edit.replace(x, edit.constant(x.constant.clone(), shared=False))
    return edit.root.output if edit.has_changes else None


@affects(executorch=">=1.5")
@rule(aten.linear, *CONVOLUTION_OPS)
def duplicate_shared_bias(edit: Editor, x: Value, weight: Value, bias: Value | None) -> Replacement:
    """Copy a constant bias that several quantized layers share.

    The quantizer gives it one scale, but the HTP reads it with each layer's `input_scale * weight_scale`.
    """
    if not (edit.quantized and bias and bias.is_constant) or bias.has_one_user:
        return None
    return edit.rebuild(edit.root, bias=edit.constant(bias.constant.clone(), shared=False))
