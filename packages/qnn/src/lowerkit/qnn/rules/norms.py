"""Recognition and legalization of normalization layers."""

import math
from collections.abc import Sequence

import torch

from lowerkit.common.patterns.norms import match_rms_norm
from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule


@rule(aten.mul.Tensor, aten.div.Tensor)
def recognize_rms_norm(edit: Editor) -> Replacement:
    """Replace `x * rsqrt(mean(x ** 2) + eps)`, and a following `mul` by a constant weight, with `rms_norm`.

    Inside that operator, the squares neither overflow fp16 nor are quantized.
    """
    if not (match := match_rms_norm(edit.root)):
        return None
    x, eps = match
    mul = edit.root.output.only_user(aten.mul.Tensor)
    weights = [
        operand for operand in (mul.operands if mul else []) if operand.is_constant and operand.shape == x.shape[-1:]
    ]
    if not (mul and weights and weights[0].dtype == x.dtype):
        return edit.call(aten.rms_norm, x, x.shape[-1:], torch.ones(x.shape[-1]), eps)
    edit.replace(mul.output, edit.call(aten.rms_norm, x, x.shape[-1:], weights[0].constant, eps))
    return edit.root.output


@rule(aten.layer_norm, aten.rms_norm)
def merge_normalized_axes(edit: Editor, x: Value, normalized_shape: Sequence[int]) -> Replacement:
    """Replace a norm over several axes with one over their merged axis. The HTP normalizes only the last axis."""
    if len(normalized_shape) == 1:
        return None
    size, arguments = math.prod(normalized_shape), edit.root.bound
    affine = {name: edit.reshape(arguments[name], [size]) for name in ("weight", "bias") if arguments.get(name)}
    merged = edit.reshape(x, [*x.shape[: -len(normalized_shape)], size])
    return edit.reshape(edit.rebuild(edit.root, merged, [size], **affine), x.shape)


@rule(aten.layer_norm)
def add_default_layer_norm_weight(
    edit: Editor, x: Value, normalized_shape: Sequence[int], weight: Value | None
) -> Replacement:
    """Add a weight of ones to a `layer_norm` that has none. The HTP requires a weight with 16-bit activations."""
    if weight or not edit.precision.has_integer_activations(16):
        return None
    return edit.rebuild(edit.root, weight=torch.ones(normalized_shape))
