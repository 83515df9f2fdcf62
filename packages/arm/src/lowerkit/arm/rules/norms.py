"""Decompositions of normalization layers whose intermediate tensors remain accurate in 8 bits."""

import math
from collections.abc import Sequence

import torch

from lowerkit.common.patterns.norms import match_mean_square
from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule

_MIN_MEAN_SQUARE = 0.05
"""A smaller mean square would need a quantization scale below the observer's `eps`."""
_OUTLIER_RATIO = 100
"""If the largest square exceeds the mean square by this ratio, most other squares round to zero in 8 bits."""
_ROW_MAGNITUDE_RATIO = 5
"""If row magnitudes differ by this ratio, the smallest mean square spans only a few 8-bit levels."""
_MAX_GRAM_ROW_COUNT = 64


@rule(aten.layer_norm)
def decompose_layer_norm(edit: Editor, x: Value, shape: Sequence[int]) -> Replacement:
    """Decompose a quantized `layer_norm` into one subtraction of the mean, an RMS normalization, `mul` and `add`."""
    if not _is_quantized_activation(edit, x):
        return None
    rows = _flatten_normalized_axes(edit, x, shape)
    # A `linear` for the mean would make Vela copy the input, which has other users.
    mean = edit.mul(edit.sum(rows, [-1], keepdim=True), 1 / rows.shape[-1])
    return _emit_affine_rms_norm(edit, edit.sub(rows, mean), edit.root.eps)


@rule(aten.rms_norm)
def decompose_rms_norm(edit: Editor, x: Value, shape: Sequence[int]) -> Replacement:
    """Decompose a quantized `rms_norm` into a mean square computed by `linear`, `rsqrt` and `mul`."""
    if not _is_quantized_activation(edit, x):
        return None
    eps = torch.finfo(x.dtype).eps if edit.root.eps is None else edit.root.eps
    return _emit_affine_rms_norm(edit, _flatten_normalized_axes(edit, x, shape), eps)


@rule(aten.instance_norm)
def convert_instance_norm_to_group_norm(
    edit: Editor, x: Value, weight: Value | None, bias: Value | None
) -> Replacement:
    """Replace an `instance_norm` without running statistics with a `group_norm` that has one group per channel."""
    root = edit.root
    if not root.use_input_stats or root.running_mean or root.running_var:
        return None
    return edit.call(aten.group_norm, x, x.shape[1], weight, bias, root.eps)


@rule(aten.rsqrt)
def lower_rsqrt_of_mean_square(edit: Editor, mean_square: Value) -> Replacement:
    """Replace a quantized `rsqrt(mean(x ** 2, -1) + eps)`, and its `mul` with `x`, with the nodes of `rms_norm`."""
    match = match_mean_square(mean_square)
    if not (match and _is_quantized_activation(edit, mean_square)):
        return None
    mul = edit.root.output.only_user(aten.mul.Tensor)
    if mul and match.input in mul.args:
        edit.replace(mul.output, _emit_rms_norm(edit, match.input, match.eps))
        return edit.root.output
    return _emit_inverse_rms(edit, match.input, match.eps)


def _is_quantized_activation(edit: Editor, x: Value) -> bool:
    return edit.quantized and x.dtype == torch.float32 and x.numel > 0 and not x.is_constant


def _flatten_normalized_axes(edit: Editor, x: Value, shape: Sequence[int]) -> Value:
    return edit.reshape(x, [*x.shape[: -len(shape)], math.prod(shape)])


def _emit_mean(edit: Editor, x: Value, feature_count: int, offset: float) -> Value:
    """Emit `sum(x, -1) / feature_count + offset` as one `linear`."""
    weight = edit.constant(torch.full((1, x.shape[-1]), 1 / feature_count), shared=False)
    return edit.linear(x, weight, torch.tensor([offset]) if offset else None)


def _emit_affine_rms_norm(edit: Editor, rows: Value, eps: float) -> Value:
    """Emit the RMS normalization of `rows`, followed by the root's weight and bias."""
    root = edit.root
    output = edit.reshape(_emit_rms_norm(edit, rows, eps), root.output.shape)
    output = edit.mul(output, root.weight) if root.weight else output
    return edit.add(output, root.bias) if root.bound.get("bias") else output


def _emit_rms_norm(edit: Editor, x: Value, eps: float) -> Value:
    """Emit `x * rsqrt(mean(x ** 2, -1) + eps)`."""
    magnitudes = torch.stack(x.samples).abs().mean(-1) + eps**0.5 if x.samples else torch.ones(1)
    has_uneven_rows = magnitudes.max() > _ROW_MAGNITUDE_RATIO * magnitudes.min() > 0
    if not (edit.precision.has_integer_activations(8) and has_uneven_rows):
        return edit.mul(x, _emit_inverse_rms(edit, x, eps))
    edit.note(f"rows are divided by their mean magnitude first, since those differ by over {_ROW_MAGNITUDE_RATIO}x")
    # Magnitudes span the square root of the range of the squares. The normalization cancels any error in `row_scale`.
    min_divisor = max(eps**0.5, float(magnitudes.min()) / 4)
    row_scale = edit.call(aten.reciprocal, _emit_mean(edit, edit.call(aten.abs, x), x.shape[-1], min_divisor))
    scaled = edit.mul(x, row_scale)
    row_eps = edit.mul(edit.mul(row_scale, row_scale), eps) if eps else None
    return edit.mul(scaled, _emit_inverse_rms(edit, scaled, 0, row_eps))


def _emit_inverse_rms(edit: Editor, x: Value, eps: float, row_eps: Value | None = None) -> Value:
    """Emit `rsqrt(mean(x ** 2, -1) + eps + row_eps)`."""
    squares = torch.stack(x.samples).square() if x.samples else torch.ones(1)
    median_mean_square = float(squares.mean(-1).median()) + eps
    gain = median_mean_square**-0.5 if 0 < median_mean_square < _MIN_MEAN_SQUARE else 1.0
    scaled = x if gain == 1 else edit.mul(x, gain)
    if edit.precision.has_integer_activations(8) and squares.max() > _OUTLIER_RATIO * median_mean_square:
        edit.note(f"squares are summed by a bmm, since the largest exceeds the mean square by over {_OUTLIER_RATIO}x")
        terms = _emit_gram_diagonal(edit, scaled)
    elif edit.target.fuses_rescales:
        terms = edit.mul(scaled, scaled)
    else:
        terms = edit.call(aten.pow.Tensor_Scalar, scaled, 2)
    mean = edit.reshape(_emit_mean(edit, terms, x.shape[-1], eps * gain**2), [*x.shape[:-1], 1])
    inverse = edit.call(aten.rsqrt, edit.add(mean, edit.mul(row_eps, gain**2)) if row_eps else mean)
    return inverse if gain == 1 else edit.mul(inverse, gain)


def _emit_gram_diagonal(edit: Editor, x: Value) -> Value:
    """Emit the sum of squares of each row as the diagonal of a Gram matrix, which is rounded only after the sum."""
    *batch_shape, feature_count = x.shape
    row_count = math.prod(batch_shape)
    # Without a matmul unit each multiplication takes a cycle, so off-diagonal elements are not computed.
    max_block_size = _MAX_GRAM_ROW_COUNT if edit.target.has_matmul else 1
    block_size = max(size for size in range(1, max_block_size + 1) if row_count % size == 0)
    blocks = edit.reshape(x, [row_count // block_size, block_size, feature_count])
    gram = edit.call(aten.bmm, blocks, edit.transpose(blocks))
    return edit.mul(gram, torch.eye(block_size)) if block_size > 1 else gram
