"""Combining attention masks, including the handling of fully masked rows."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..rewrite import Editor, Value, aten
from .softmax import SoftmaxMasks

_ABSORBING_MASK_VALUE = -1e8
"""Adding this value or a lower one to a float32 score rounds the score away."""


@dataclass(frozen=True)
class Mask:
    """A mask, separated from the scores that it applies to."""

    indicator: Value
    """1 at unmasked positions and 0 at masked ones."""
    value: float
    """The mask value of the model, such as `-inf`."""
    is_additive: bool
    """Whether `value` is added to a masked score instead of replacing it."""

    @property
    def preserves_scores(self) -> bool:
        """Whether masked scores retain their differences after the mask is applied."""
        return self.is_additive and self.value > _ABSORBING_MASK_VALUE


def intersect_masks(edit: Editor, masks: Sequence[Mask]) -> Value:
    """Return the indicator of the positions that none of `masks` masks."""
    return edit.fold(functools.reduce(edit.mul, [mask.indicator for mask in masks]))


def build_softmax_masks(edit: Editor, masks: Sequence[Mask], axis: int) -> SoftmaxMasks:
    """Combine `masks` for a softmax over the negative `axis`.

    A fully masked row has the probabilities that it has in eager mode: uniform if a finite mask value replaced or
    absorbed its scores, and the softmax of its scores if the mask value only shifted them. NaN becomes zero.
    """
    indicator = intersect_masks(edit, masks)
    if indicator.rank < -axis:
        indicator = edit.reshape(indicator, (1,) * (-axis - indicator.rank) + indicator.shape)
    if indicator.is_constant and indicator.constant.amax(axis).all():
        return SoftmaxMasks(indicator, indicator, has_fully_masked_rows=False)
    finite_masks = [mask for mask in masks if math.isfinite(mask.value)]
    infinite_masks = [mask for mask in masks if not math.isfinite(mask.value)]
    if not finite_masks:
        return SoftmaxMasks(indicator, indicator, has_fully_masked_rows=True)
    level = edit.reshape(_emit_mask_levels(edit, finite_masks, infinite_masks), indicator.shape)
    probability_mask = _emit_maximum_indicator(edit, level, level.rank + axis)
    if infinite_masks:
        probability_mask = edit.fold(edit.mul(probability_mask, intersect_masks(edit, infinite_masks)))
    return SoftmaxMasks(
        probability_mask if all(mask.preserves_scores for mask in finite_masks) else indicator,
        probability_mask,
        bool(infinite_masks),
    )


def emit_step_function(edit: Editor, x: Value) -> Value:
    """Emit a function that is 1 at `x == 0.75` and exactly 0 for `x <= -0.25`, also after quantization."""
    return edit.mul(edit.call(aten.relu, x), 4 / 3)


def _emit_mask_levels(edit: Editor, finite_masks: Sequence[Mask], infinite_masks: Sequence[Mask]) -> Value:
    """Emit integers with the order of the masked scores: additive masks accumulate, and the others overwrite."""
    level = finite_masks[0].indicator
    for mask in finite_masks[1:]:
        level = (edit.add if mask.is_additive else edit.mul)(level, mask.indicator)
    return edit.mul(edit.add(level, 1.0), intersect_masks(edit, infinite_masks)) if infinite_masks else level


def _emit_maximum_indicator(edit: Editor, level: Value, axis: int) -> Value:
    """Emit the indicator of the positions at which `level` is the maximum along `axis`."""
    # `1 - indicator` is avoided, because its calibrated range is empty if no calibration input masks a position.
    row_maximum = edit.call(aten.amax, level, [axis], True)
    return edit.fold(emit_step_function(edit, edit.sub(edit.add(level, 0.75), row_maximum)))
