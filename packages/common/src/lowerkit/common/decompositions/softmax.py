"""Quantized softmax in forms that contain no mask value, and whose result is independent of masked scores."""

import math
from dataclasses import dataclass

import torch

from ..rewrite import Editor, Value, aten

type Bounds = tuple[float, float]

MAX_PER_LAYER_MASK_NUMEL = 1 << 16
"""A layer may store its own mask of up to this many elements. Larger masks are shared by all layers."""
_MAX_UNSHIFTED_SCORE_RANGE = 3.5
"""8 bits resolve the exponentials of scores within this range, so the row maximum need not be subtracted."""


@dataclass(frozen=True)
class SoftmaxMasks:
    """Multiplicative masks of zeros and ones, which broadcast against the scores."""

    scores: Value
    """0 where the score is replaced with a constant."""
    probabilities: Value
    """0 where the probability is zero. It differs from `scores` only in fully masked rows."""
    has_fully_masked_rows: bool
    """Whether all probabilities of a row may be zero."""


def emit_native_softmax(edit: Editor, scores: Value, axis: int, masks: SoftmaxMasks, bounds: Bounds) -> Value:
    """Emit the target's softmax, with masked scores just low enough not to affect the other probabilities."""
    low, high = bounds
    margin = math.log(scores.shape[axis]) + (3 if edit.precision.has_integer_activations(8) else 9)
    masked_scores, _ = _replace_masked_scores(edit, scores, masks.scores, (low - margin, high))
    # For inputs outside the calibrated range, rounding alone does not zero every masked probability.
    return edit.mul(edit.call(aten.softmax.int, masked_scores, axis), masks.probabilities)


def emit_decomposed_softmax(
    edit: Editor, scores: Value, axis: int, masks: SoftmaxMasks | None, bounds: Bounds
) -> Value:
    """Emit `exp` times the reciprocal of its sum, for a target that requantizes after each operator."""
    low, high = bounds
    shape = scores.shape
    indicators = [masks.scores, masks.probabilities] if masks else []
    if axis == scores.rank - 1 > 2 and all(indicator.rank <= 2 for indicator in indicators):
        scores, axis = edit.reshape(scores, [math.prod(shape[:-2]), *shape[-2:]]), 2
    has_uniform_masks = not masks or (masks.scores == masks.probabilities and not masks.has_fully_masked_rows)
    if has_uniform_masks and high - low <= _MAX_UNSHIFTED_SCORE_RANGE and abs(high) <= _MAX_UNSHIFTED_SCORE_RANGE:
        edit.note(f"no row maximum, since the calibrated scores lie between {low:.2g} and {high:.2g}")
    else:
        scores = _replace_masked_scores(edit, scores, masks.scores, bounds)[0] if masks else scores
        scores = edit.sub(scores, edit.call(aten.amax, scores, [axis], True))
    exponentials = edit.call(aten.exp, scores)
    if masks:
        exponentials = edit.mul(exponentials, _scale_probability_mask(edit, exponentials, axis, masks))
    row_sum = edit.sum(exponentials, [axis], keepdim=True)
    if masks and masks.has_fully_masked_rows:
        # A row that is not fully masked contains its maximum, whose exponential is 1.
        row_sum = edit.call(aten.clamp.default, row_sum, 0.5)
    return edit.reshape(edit.mul(exponentials, edit.call(aten.reciprocal, row_sum)), shape)


def emit_masked_amax(
    edit: Editor, scores: Value, indicator: Value, bounds: Bounds, axes: list[int], keepdim: bool
) -> Value:
    """Emit the maximum of the unmasked scores, which is the lower bound for a fully masked row."""
    masked_scores, shift = _replace_masked_scores(edit, scores, indicator, bounds)
    maximum = edit.call(aten.amax, masked_scores, axes, keepdim)
    return edit.add(maximum, shift) if shift else maximum


def _replace_masked_scores(edit: Editor, scores: Value, indicator: Value, bounds: Bounds) -> tuple[Value, float]:
    """Emit `scores - shift` with each masked score at the lower bound, and return it with `shift`."""
    # An observer rounds the bounds of its range outward.
    margin = (bounds[1] - bounds[0]) / 100
    low, high = bounds[0] - margin, bounds[1] + margin
    if indicator.is_constant and indicator.numel <= MAX_PER_LAYER_MASK_NUMEL:
        return edit.call(aten.minimum, scores, torch.where(indicator.constant > 0, high, low)), 0
    if not indicator.is_constant and not all(sample.all() for sample in indicator.samples):
        return edit.call(aten.minimum, scores, edit.add(edit.mul(indicator, high - low), low)), 0
    # Every quantized range contains zero, so this is valid even if no calibration input masks a position.
    return edit.mul(edit.sub(scores, low), indicator), low


def _scale_probability_mask(edit: Editor, exponentials: Value, axis: int, masks: SoftmaxMasks) -> Value | torch.Tensor:
    """Return the probability mask times a per-row scale, which bounds the row sum and cancels in the softmax."""
    if masks.probabilities.is_constant:
        return (
            masks.probabilities
            if masks.has_fully_masked_rows
            else _scale_constant_mask(exponentials, axis, masks.probabilities)
        )
    if masks.scores == masks.probabilities or not exponentials.samples:
        return masks.probabilities
    # The exponentials of a fully masked row are all 1, so its sum is far above that of any calibrated row.
    mean_exponential = torch.stack(
        [sample * mask for sample, mask in zip(exponentials.samples, masks.scores.samples)]
    ).mean()
    min_scale = 2 / min(exponentials.shape[axis], 64)
    return edit.call(
        aten.maximum, masks.scores, edit.mul(masks.probabilities, min(max(float(mean_exponential), min_scale), 1.0))
    )


def _scale_constant_mask(exponentials: Value, axis: int, indicator: Value) -> Value | torch.Tensor:
    """Return the constant `indicator` times a per-row scale.

    Under a causal mask, the sum of the last row is many times that of the first, and all rows share one quantization
    scale. Dividing by the square root of the sum splits that ratio evenly between the exponentials and their sum.
    """
    if indicator.numel > MAX_PER_LAYER_MASK_NUMEL or not exponentials.samples:
        return indicator
    mask = indicator.constant
    row_shape = [1 if i == axis - exponentials.rank else mask.shape[i] for i in range(-mask.ndim, 0)]
    row_sums = [(sample * mask).sum(axis, keepdim=True) for sample in exponentials.samples]
    row_scale = torch.stack(row_sums).sum_to_size(row_shape).rsqrt()
    return mask * row_scale / row_scale.max()
