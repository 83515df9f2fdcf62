"""Lowering masks to a form that each precision and target computes correctly."""

import itertools
from typing import Any, override

import torch

from ..decompositions.attention_masks import build_softmax_masks, intersect_masks
from ..decompositions.softmax import emit_decomposed_softmax, emit_masked_amax, emit_native_softmax
from ..decompositions.triangular_masks import can_mask_with_mul
from ..patterns.masks import get_where_operands
from ..patterns.scalars import get_scalar_value
from ..rewrite import Editor, GraphModulePass, Journal, Replacement, Value, aten, decline, rule
from ..rewrite.driver import apply_rules
from ..rewrite.region import Region
from .attention import decompose_sdpa, sink_softmax_normalization
from .dtypes import promote_where_operands
from .mask_extraction import DATA_MOVEMENT_OPS, DEFINITE_MASK_THRESHOLD, emit_indicator, extract_masks

SOFTMAX_OPS = (aten.softmax.int, aten._softmax, aten._safe_softmax)
_MASKING_OPS = (aten.masked_fill, aten.where, aten.add, aten.sub)
_FP16_MASK_VALUE = -30000.0
"""The sum of two such values is still finite in fp16."""
_LOWERED_SOFTMAX_KEY = "lowerkit_lowered_softmax"
_LOWER_BOUND_OPS = (aten.maximum, aten.max.other, aten.clamp)
_MASK_PROPAGATING_OPS = (
    aten.masked_fill,
    aten.where,
    aten.add,
    *_LOWER_BOUND_OPS,
    *DATA_MOVEMENT_OPS,
    aten.mul,
    aten.div,
    aten._to_copy,
)


@rule(*SOFTMAX_OPS)
def lower_masked_softmax(edit: Editor, x: Value, axis: int) -> Replacement:
    """Replace a quantized masked softmax with a form that has 0/1 masks, so that no observer sees the mask value.

    On a target without `has_softmax`, an unmasked softmax is decomposed too.
    """
    if not edit.quantized or edit.root.output.dtype != torch.float32 or not (x.rank and x.numel) or x.is_constant:
        return None
    if is_lowered_softmax(edit):
        return None
    masked = extract_masks(edit, x)
    if not masked.masks and edit.target.has_softmax:
        return None
    if not masked.bounds:
        return decline(f"scores of shape {list(x.shape)} have no calibration data, so their range is unknown")
    scores = edit.expand(edit.cast(masked.scores or edit.constant(0.0), torch.float32), x.shape)
    emit_softmax: Any = emit_native_softmax if edit.target.has_softmax else emit_decomposed_softmax
    result = emit_softmax(
        edit,
        scores,
        axis,
        build_softmax_masks(edit, masked.masks, axis - x.rank) if masked.masks else None,
        masked.bounds,
    )
    for node in edit.created:
        node.meta[_LOWERED_SOFTMAX_KEY] = True
    return result


@rule(aten.exp)
def lower_masked_exp(edit: Editor, x: Value) -> Replacement:
    """Replace a quantized `exp` of a masked tensor with `exp(scores) * indicator`."""
    if not edit.quantized or x.dtype != torch.float32 or x.is_constant or is_lowered_softmax(edit):
        return None
    masked = extract_masks(edit, x)
    if not (masked.masks and masked.scores):
        return None
    indicator = intersect_masks(edit, masked.masks)
    # Positive masked scores could dominate the range of the exponentials, or overflow.
    scores = masked.scores if masked.bounds and masked.bounds[1] <= 0 else edit.mul(masked.scores, indicator)
    return edit.expand(edit.mul(edit.call(aten.exp, scores), indicator), x.shape)


@rule(aten.amax)
def lower_masked_amax(edit: Editor, x: Value, axes: list[int], keepdim: bool) -> Replacement:
    """Replace the mask value below a quantized `amax` with the lower bound of the scores, if no row is fully masked."""
    if not edit.quantized or x.dtype != torch.float32 or x.is_constant or not x.produced_by(*_MASKING_OPS):
        return None
    masked = extract_masks(edit, x)
    # A maximum can output the mask value, so that must be far below every score.
    if not (masked.masks and masked.scores and masked.bounds) or any(
        mask.value > DEFINITE_MASK_THRESHOLD for mask in masked.masks
    ):
        return None
    indicator = intersect_masks(edit, masked.masks)
    indicator_samples = [indicator.constant] if indicator.is_constant else indicator.samples
    if not all(sample.expand(x.shape).amax(axes).all() for sample in indicator_samples):
        return decline(f"a row along axes {axes} is fully masked, so its maximum is the mask value")
    return emit_masked_amax(edit, edit.expand(masked.scores, x.shape), indicator, masked.bounds, axes, keepdim)


@rule(aten.masked_fill, aten.where)
def convert_where_to_mul(edit: Editor, *operands: Any) -> Replacement:
    """Replace a quantized `where` or `masked_fill` with `a * indicator + b * (1 - indicator)`.

    On a target with `has_select`, this applies only if the condition is constant and one operand is zero.
    """
    result = edit.root.output
    if len(operands) != 3 or not edit.quantized or result.dtype != torch.float32 or result.is_constant:
        return None
    condition, *branches = get_where_operands(edit.root)
    nonzero_branches = [(x, polarity) for x, polarity in zip(branches, (True, False)) if get_scalar_value(x) != 0]
    is_cheaper = condition.is_constant and len(nonzero_branches) == 1
    if not nonzero_branches or (edit.target.has_select and not is_cheaper):
        return None
    masked_branches = []
    for x, polarity in nonzero_branches:
        x = x if isinstance(x, Value) else edit.constant([x], torch.float32)
        if not can_mask_with_mul(edit, x) or abs(get_scalar_value(x) or 0) >= -DEFINITE_MASK_THRESHOLD:
            return decline(
                f"an operand of shape {list(x.shape)} is not finite or has a magnitude of at least "
                f"{-DEFINITE_MASK_THRESHOLD:g}, and no softmax or exp follows"
            )
        masked_branches.append(edit.mul(x, emit_indicator(edit, condition, polarity)))
    return edit.expand(masked_branches[0] if len(masked_branches) == 1 else edit.add(*masked_branches), result.shape)


@rule(aten.masked_fill, aten.where, aten.add, aten.mul, *_LOWER_BOUND_OPS, dynamic=True)
def clamp_mask_value_to_fp16(edit: Editor) -> Replacement:
    """In fp16, clamp a finite mask value that would overflow, so that a fully masked row does not become NaN."""
    root = edit.root
    if not edit.precision.is_half or not root.output.is_tensor or root.output.is_constant:
        return None
    clamped_arguments = {
        name: clamped for name, arg in root.bound.items() if (clamped := _clamp_mask_value(arg)) is not None
    }
    if not (clamped_arguments and _feeds_only_exponentials(root.output)):
        return None
    result = edit.rebuild(root, **clamped_arguments)
    for clamped in clamped_arguments.values() if root.is_a(aten.add) else ():
        # The original mask value absorbed the scores of a fully masked row, which made its probabilities uniform.
        if (
            isinstance(clamped, torch.Tensor)
            and clamped.ndim
            and (is_fully_masked := (clamped == _FP16_MASK_VALUE).all(-1, keepdim=True)).any()
        ):
            mask_value = torch.full([1] * result.rank, _FP16_MASK_VALUE, dtype=result.dtype)
            result = edit.call(aten.where.self, is_fully_masked, mask_value, result)
    return result


class LowerMasks(GraphModulePass):
    """Decomposes attention, and lowers masks so that masked scores affect neither the output nor its quantization."""

    stages = (
        (decompose_sdpa,),
        (
            lower_masked_softmax,
            lower_masked_exp,
            lower_masked_amax,
            sink_softmax_normalization,
            clamp_mask_value_to_fp16,
        ),
        (promote_where_operands, convert_where_to_mul),
    )
    """Each stage runs to a fixpoint: a softmax must still see its `where`, and one model run measures all scores."""
    rules = tuple(itertools.chain.from_iterable(stages))

    @override
    def apply(self, region: Region, journal: Journal) -> bool:
        return sum(apply_rules(region, stage, journal) for stage in self.stages) > 0


def is_lowered_softmax(edit: Editor) -> bool:
    """Return whether `lower_masked_softmax` emitted the root.

    Such nodes contain no mask value, and querying their ranges would run the model again.
    """
    return _LOWERED_SOFTMAX_KEY in edit.root.node.meta


def _clamp_mask_value(arg: Any) -> Any:
    """Return `arg` with its finite values clamped to the fp16 mask value, or None if it needs no change."""
    if isinstance(arg, float | int):
        return _FP16_MASK_VALUE if -torch.inf < arg < _FP16_MASK_VALUE else None
    if not (isinstance(arg, Value) and arg.is_constant and arg.is_tensor and arg.dtype.is_floating_point):
        return None
    overflows = arg.constant.isfinite() & (arg.constant < _FP16_MASK_VALUE)
    return arg.constant.masked_fill(overflows, _FP16_MASK_VALUE) if overflows.any() else None


def _feeds_only_exponentials(x: Value, depth: int = 8) -> bool:
    """Return whether `x` reaches the graph output only through a softmax or `exp`."""
    return depth > 0 and all(
        user.is_a(*SOFTMAX_OPS, aten.exp)
        or (user.is_a(*_MASK_PROPAGATING_OPS) and _feeds_only_exponentials(user.output, depth - 1))
        for user in x.users
    )
