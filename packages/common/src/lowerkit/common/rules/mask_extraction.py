"""Separating a masked tensor into scores and masks. A mask is recognized by its values, not by its operators."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch

from ..decompositions.attention_masks import Mask
from ..decompositions.mask_inputs import convert_mask_input_to_indicator
from ..decompositions.softmax import Bounds
from ..patterns.masks import get_where_operands, is_binary, match_binary_comparison, match_complement
from ..patterns.scalars import get_scalar_value, match_scalar_scale
from ..rewrite import Call, Editor, Value, aten, decline

MASKING_THRESHOLD = -80.0
"""A score this far below the others has a probability of about 1e-35."""
DEFINITE_MASK_THRESHOLD = -8000.0
"""No score or bias is this low, so a value at or below it is a mask value."""
_NEGLIGIBLE_SCORE = -20.0
DATA_MOVEMENT_OPS = (aten.reshape, aten.expand, aten.permute, aten.slice, aten.select)
_MAX_SEARCH_DEPTH = 12


@dataclass(frozen=True)
class MaskedScores:
    """The scores and masks of a tensor, each of which broadcasts to its shape."""

    scores: Value | None
    """The tensor without its masks, or None if that is all zeros."""
    masks: tuple[Mask, ...] = ()
    bounds: Bounds | None = (0.0, 0.0)
    """The calibrated range of the scores."""


def extract_masks(edit: Editor, x: Value, *, use_calibration: bool = True) -> MaskedScores:
    """Separate the masks from `x`.

    Without `use_calibration`, the model is not run and only constant masks are found.
    """
    masked = _MaskExtractor(edit, use_calibration).extract_from_value(x, 1.0, _MAX_SEARCH_DEPTH)
    if all(_is_effective_mask(mask, masked.bounds) for mask in masked.masks):
        return masked
    return MaskedScores(x, (), x.range if use_calibration else None)


def emit_indicator(edit: Editor, condition: Value, polarity: bool) -> Value:
    """Emit a float32 tensor that is 1 where `bool(condition) == polarity`, and 0 elsewhere."""
    if condition.is_constant:
        key = condition, polarity
        if key not in edit.memo or edit.memo[key].node._erased or not edit.memo[key].node.users:
            edit.memo[key] = edit.constant(_remove_repeated_leading_axes(condition.constant.bool() == polarity).float())
        return edit.memo[key]
    call = condition.producer
    if call and call.is_a(aten.logical_not, aten.bitwise_not) and condition.dtype == torch.bool:
        return emit_indicator(edit, call.input, not polarity)
    if (
        call
        and call.is_a(aten.eq, aten.ne, aten.gt, aten.lt)
        and (tests_nonzero := match_binary_comparison(call)) is not None
    ):
        return emit_indicator(edit, call.input, polarity == tests_nonzero)
    if call and (complemented := match_complement(call)) and is_binary(complemented):
        return emit_indicator(edit, complemented, not polarity)
    if call and call.is_a(aten._to_copy) and (condition.dtype == torch.bool or is_binary(call.input)):
        return emit_indicator(edit, call.input, polarity)
    if call and call.is_a(*DATA_MOVEMENT_OPS):
        return _apply_data_movement(edit, call, emit_indicator(edit, call.input, polarity))
    conjunction_ops = (
        (aten.logical_and, aten.bitwise_and, aten.__and__)
        if polarity
        else (aten.logical_or, aten.bitwise_or, aten.__or__)
    )
    if call and call.is_a(*conjunction_ops) and [x.dtype for x in call.operands] == [torch.bool] * 2:
        return edit.mul(*(emit_indicator(edit, x, polarity) for x in call.operands))
    # `where` keeps an integer condition on the accelerator, and a cast to float does not.
    prefers_cast = condition.dtype.is_floating_point or not edit.target.has_select
    if condition.dtype != torch.bool and prefers_cast and is_binary(condition):
        ones = edit.cast(condition, torch.float32)
        if polarity:
            return ones
        if condition.range == (0, 1):
            return edit.sub(torch.ones(1), ones)
    boolean_condition = edit.cast(condition, torch.bool)
    if edit.target.has_select:
        return edit.call(
            aten.where.self, boolean_condition, torch.tensor([float(polarity)]), torch.tensor([float(not polarity)])
        )
    return edit.cast(boolean_condition if polarity else edit.call(aten.logical_not, boolean_condition), torch.float32)


@dataclass(frozen=True)
class _MaskExtractor:
    """Walks up the producers of a tensor, and emits its scores and mask indicators."""

    edit: Editor
    use_calibration: bool

    def extract_from_value(self, x: Any, gain: float, depth: int) -> MaskedScores:
        """Separate `x`. `gain` is the scale between `x` and the softmax, which determines whether a value masks."""
        if not isinstance(x, Value):
            x = self.edit.constant(float(x))
        if x.is_constant:
            return self._extract_from_constant(x, gain)
        call = x.producer if depth and x.dtype.is_floating_point else None
        masked = self._extract_from_call(call, gain, depth - 1) if call else None
        if masked and masked.masks:
            return masked
        bounds = x.range if self.use_calibration else None
        if self.use_calibration and not x.producer and (masked := self._extract_from_input(x, gain)):
            return masked
        return MaskedScores(x, (), bounds)

    def _extract_from_call(self, call: Call, gain: float, depth: int) -> MaskedScores | None:
        if call.is_a(aten.masked_fill, aten.where) and len(call.args) == 3:
            return self._extract_from_where(call, gain, depth)
        if call.is_a(aten.add, aten.sub):
            scale = call.alpha * (-1 if call.is_a(aten.sub) else 1)
            first = self.extract_from_value(call.input, gain, depth)
            return self._add_parts(first, self._extract_scaled(call.other, scale, gain, depth))
        if scaled := match_scalar_scale(call):
            return self._extract_scaled(*scaled, gain, depth)
        if call.is_a(aten._to_copy) and call.input.dtype.is_floating_point:
            inner = self.extract_from_value(call.input, gain, depth)
            return dataclasses.replace(inner, scores=inner.scores and self.edit.cast(inner.scores, call.output.dtype))
        if call.is_a(aten.maximum, aten.max.other, aten.clamp, aten.clamp_min) and call.bound.get("max") is None:
            return self._apply_floor(
                self.extract_from_value(call.input, gain, depth), get_scalar_value(call.args[1]), gain
            )
        if call.is_a(*DATA_MOVEMENT_OPS) and (inner := self.extract_from_value(call.input, gain, depth)).masks:
            masks = [
                dataclasses.replace(mask, indicator=_apply_data_movement(self.edit, call, mask.indicator))
                for mask in inner.masks
            ]
            return MaskedScores(
                inner.scores and _apply_data_movement(self.edit, call, inner.scores), tuple(masks), inner.bounds
            )
        return None

    def _extract_from_constant(self, x: Value, gain: float) -> MaskedScores:
        values = x.constant.float() if x.numel else torch.zeros(1)
        is_masked = values <= MASKING_THRESHOLD / gain if gain > 0 else values >= MASKING_THRESHOLD / gain
        bias = values.masked_fill(is_masked, 0)
        if not is_masked.any() or float((bias * gain).min()) < MASKING_THRESHOLD / 4:
            return self._extract_from_graded_bias(x, values, gain)
        return self._split_constant(values, is_masked, bias)

    def _extract_from_graded_bias(self, x: Value, values: torch.Tensor, gain: float) -> MaskedScores:
        """Separate a gradually decreasing bias, such as ALiBi, in which only definite mask values count as masked."""
        is_masked = values * gain <= DEFINITE_MASK_THRESHOLD
        if is_masked.any():
            return self._split_constant(values, is_masked, values.masked_fill(is_masked, 0))
        return MaskedScores(x if values.any() else None, (), x.range)

    def _split_constant(self, values: torch.Tensor, is_masked: torch.Tensor, bias: torch.Tensor) -> MaskedScores:
        mask_values = values[is_masked]
        mask = Mask(
            self.edit.constant(_remove_repeated_leading_axes(~is_masked).float()),
            float(mask_values[mask_values.abs().argmin()]),
            is_additive=True,
        )
        scores = self.edit.constant(_remove_repeated_leading_axes(bias)) if bias.any() else None
        return MaskedScores(scores, (mask,), (float(bias.min()), float(bias.max())))

    def _extract_from_where(self, call: Call, gain: float, depth: int) -> MaskedScores | None:
        condition, if_true, if_false = get_where_operands(call)
        for scores, other, polarity in [(if_true, if_false, True), (if_false, if_true, False)]:
            mask_value = get_scalar_value(other)
            if (
                mask_value is not None
                and mask_value * gain <= MASKING_THRESHOLD
                and (self.use_calibration or condition.is_constant)
            ):
                inner = self.extract_from_value(scores, gain, depth)
                mask = Mask(emit_indicator(self.edit, condition, polarity), mask_value, is_additive=False)
                inner_masks = [
                    self._exclude_overwritten(inner_mask, mask, condition, polarity) for inner_mask in inner.masks
                ]
                return dataclasses.replace(inner, masks=(*inner_masks, mask))
        return None

    def _exclude_overwritten(self, earlier: Mask, later: Mask, condition: Value, polarity: bool) -> Mask:
        """Restrict an infinite mask `earlier` to the positions that a finite mask `later` does not overwrite."""
        if math.isfinite(earlier.value) or not math.isfinite(later.value):
            return earlier
        intersection = self.edit.mul(earlier.indicator, later.indicator)
        return dataclasses.replace(
            earlier, indicator=self.edit.add(intersection, emit_indicator(self.edit, condition, not polarity))
        )

    def _extract_scaled(self, x: Any, scale: float, gain: float, depth: int) -> MaskedScores:
        if (
            scale * gain <= MASKING_THRESHOLD
            and self.use_calibration
            and isinstance(x, Value)
            and not x.is_constant
            and is_binary(x)
        ):
            return MaskedScores(None, (Mask(emit_indicator(self.edit, x, False), scale, is_additive=True),))
        inner = self.extract_from_value(x, gain * scale, depth) if scale else MaskedScores(None)
        if scale == 1:
            return inner
        masks = tuple(dataclasses.replace(mask, value=mask.value * scale) for mask in inner.masks)
        bounds = inner.bounds and (min(b * scale for b in inner.bounds), max(b * scale for b in inner.bounds))
        return MaskedScores(inner.scores and self.edit.mul(inner.scores, scale), masks, bounds)

    def _add_parts(self, a: MaskedScores, b: MaskedScores) -> MaskedScores | None:
        if not (a.masks or b.masks):
            return None
        scores = self.edit.add(a.scores, b.scores) if a.scores and b.scores else a.scores or b.scores
        bounds = a.bounds and b.bounds and (a.bounds[0] + b.bounds[0], a.bounds[1] + b.bounds[1])
        return MaskedScores(scores, (*_get_masks_after_add(a, b), *_get_masks_after_add(b, a)), bounds)

    @staticmethod
    def _apply_floor(inner: MaskedScores, floor: float | None, gain: float) -> MaskedScores | None:
        """Apply `maximum(x, floor)` to the mask values of `inner`, if `floor` is itself a mask value."""
        if floor is None or gain <= 0 or floor * gain > DEFINITE_MASK_THRESHOLD:
            return None
        masks = [mask if mask.value > floor else Mask(mask.indicator, floor, is_additive=False) for mask in inner.masks]
        return dataclasses.replace(inner, masks=tuple(masks))

    def _extract_from_input(self, x: Value, gain: float) -> MaskedScores | None:
        """Recognize a graph input as an additive mask, from its calibration values."""
        values = torch.cat([sample.unique() for sample in x.samples] or [torch.zeros(1)]).unique().tolist()
        if gain <= 0 or values[0] * gain > DEFINITE_MASK_THRESHOLD:
            return None
        if values[1:] not in ([], [0]):
            raise decline(
                f"input {x.node.name} has the mask value {values[0]:g} and other nonzero values; "
                "pass the mask as a separate input"
            )
        mask_value = values[0]
        indicator = convert_mask_input_to_indicator(self.edit, x, mask_value)
        return MaskedScores(None, (Mask(indicator, mask_value, is_additive=True),))


def _get_masks_after_add(part: MaskedScores, other: MaskedScores) -> list[Mask]:
    """Return the masks of `part` after `other` is added.

    The masks of a constant bias become additive. The value of any other replacing mask rises by the bound of `other`.
    """
    if not part.scores or part.scores.is_constant:
        return [dataclasses.replace(mask, is_additive=True) for mask in part.masks]
    offset = other.bounds[1] if other.bounds else 0
    return [mask if mask.is_additive else dataclasses.replace(mask, value=mask.value + offset) for mask in part.masks]


def _is_effective_mask(mask: Mask, bounds: Bounds | None) -> bool:
    """Return whether the mask puts a masked score far below both zero and every unmasked score."""
    if not bounds:
        return mask.value <= DEFINITE_MASK_THRESHOLD
    low, high = bounds
    return mask.value + (high if mask.is_additive else 0) <= min(low, 0) + _NEGLIGIBLE_SCORE


def _apply_data_movement(edit: Editor, call: Call, part: Value) -> Value:
    """Apply the data-movement operator `call` to `part`, which only broadcasts to the input of `call`."""
    if call.is_a(aten.expand):
        return part
    input_shape, output_shape = call.input.shape, call.output.shape
    if call.is_a(aten.reshape) and part.rank <= min(len(input_shape), len(output_shape)):
        prefix_ranks = len(input_shape) - part.rank, len(output_shape) - part.rank
        if input_shape[prefix_ranks[0] :] == output_shape[prefix_ranks[1] :]:
            return part
    return edit.rebuild(call, edit.expand(part, input_shape))


def _remove_repeated_leading_axes(tensor: torch.Tensor) -> torch.Tensor:
    """Remove the leading axes along which `tensor` repeats."""
    while tensor.ndim > 2 and len(tensor) and torch.equal(tensor, tensor[0].expand_as(tensor)):
        tensor = tensor[0]
    return tensor
