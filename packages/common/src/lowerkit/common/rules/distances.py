"""Lowering distance operators and their hand-written equivalents to the cheapest accurate form."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..decompositions.axes import align_shape, get_non_unit_axes
from ..decompositions.contraction import is_foldable_constant
from ..decompositions.contraction_plan import filter_labels
from ..decompositions.distance_selection import DistanceForm, select_distance_form
from ..decompositions.distances import (
    PointSets,
    emit_cosine_similarity,
    emit_difference_distances,
    emit_gram_distances,
    emit_similarity_scores,
)
from ..decompositions.labeled_tensors import LabeledTensor
from ..decompositions.norms import FP16_INFO, is_fp16, is_lowered_norm
from ..errors import InputError
from ..patterns.scalars import match_power
from ..rewrite import Editor, GraphModulePass, Replacement, Value, aten, rule
from .distance_users import DistanceUsers

_USE_MM, _DO_NOT_USE_MM = 1, 2
_ROWS, _COLUMNS, _FEATURES = -3, -2, -1
_MAX_SLICE_COUNT = 64


@rule(aten.cdist, aten._cdist_forward, dynamic=True)
def lower_cdist(edit: Editor, a: Value, b: Value, p: float, compute_mode: int | None) -> Replacement:
    """Replace `cdist` with the norm of a broadcast difference, or with a matmul where that is as accurate."""
    if not p >= 0:
        raise InputError(f"cdist only supports non-negative p values, but p={p}")
    result = edit.root.output
    if a.is_empty or b.is_empty:
        return edit.call(aten.full, list(result.shape), 0, dtype=result.dtype)
    batch = list(range(result.rank - 2))
    subscripts = [
        [*batch[result.rank - x.rank :], point_label, _FEATURES] for x, point_label in [(a, _ROWS), (b, _COLUMNS)]
    ]
    points = PointSets.from_operands(edit, a, b, subscripts, [_FEATURES])
    output = filter_labels((*batch, _ROWS, _COLUMNS), points.labels)
    return _lower_distance(points, p, DistanceUsers(result, output), compute_mode)


@rule(aten.pdist, aten._pdist_forward)
def lower_pdist(edit: Editor, x: Value, p: float) -> Replacement:
    """Replace `pdist` with the upper triangle of the distances from the point set to itself."""
    if not p >= 0:
        raise InputError(f"pdist only supports non-negative p values, but p={p}")
    result, point_count = edit.root.output, x.shape[0]
    if x.is_empty or result.is_empty:
        return edit.call(aten.full, list(result.shape), 0, dtype=result.dtype)
    points = PointSets.from_operands(edit, x, x, [(_ROWS, _FEATURES), (_COLUMNS, _FEATURES)], [_FEATURES])
    powers, exponent, gain = _emit_distances(
        points, p, _select_form(points, p, None, is_order_only=False), needs_root=True
    )
    # The matrix is symmetric, so its axis order does not matter.
    flat = edit.reshape(powers.value, (1, point_count * point_count))
    if point_count > _MAX_SLICE_COUNT and edit.target.has_gather:
        rows, columns = torch.triu_indices(point_count, point_count, 1)
        upper = edit.call(aten.index_select, flat, 1, (rows * point_count + columns).int())
    else:
        upper = edit.cat(
            [edit.slice(flat, 1, i * point_count + i + 1, (i + 1) * point_count) for i in range(point_count - 1)], 1
        )
    return edit.reshape(DistanceUsers(result, None, scale=1 / gain).emit_end_value(edit, upper, exponent), result.shape)


@rule(aten.pairwise_distance, dynamic=True)
def lower_pairwise_distance(edit: Editor, a: Value, b: Value, p: float, eps: float) -> Replacement:
    """Replace `pairwise_distance` with the norm of `a - b + eps`, if `p` is not negative."""
    rank = max(a.rank, b.rank)
    if p < 0 or not rank or not _are_point_sets(a, b):
        return None
    # An `eps` far below the quantization scale has no effect.
    low, high = (a.range if edit.quantized else None) or (0, 0)
    return _lower_broadcast_distance(edit, a, b, [rank - 1], p, shift=0 if abs(eps) < (high - low) * 2**-20 else eps)


@rule(aten.linalg_vector_norm, aten.linalg_norm.default, aten.norm.ScalarOpt_dim, dynamic=True)
def lower_norm_of_difference(edit: Editor, x: Value, p: Any, axes: list[int] | None) -> Replacement:
    """Lower a vector norm of `a - b` as a distance, if `p` is not negative."""
    axes, operands = axes or list(range(x.rank)), _match_difference(x)
    is_matrix_norm = edit.root.is_a(aten.linalg_norm) and p is not None and len(axes) == 2
    p = 2 if p is None else p
    return _lower_broadcast_distance(edit, *operands, axes, p) if operands and not is_matrix_norm and p >= 0 else None


@rule(aten.dist, dynamic=True)
def lower_dist(edit: Editor, a: Value, b: Value, p: float) -> Replacement:
    """Replace `dist(a, b, p)` with `vector_norm(a - b, p)`."""
    return edit.call(aten.linalg_vector_norm, edit.sub(a, b), p)


@rule(aten.sum.dim_IntList, aten.mean.dim, aten.amax, dynamic=True)
def lower_sum_of_powers(edit: Editor, x: Value, axes: list[int] | None) -> Replacement:
    """Lower `sum`, `mean` or `amax` of `|a - b| ** p` as a distance, if `a - b` is pairwise or a root follows."""
    root = edit.root
    base, p = (x.has_one_user and match_power(x.producer)) or (x, 1)
    abs_call = base.produced_by(aten.abs) if base.has_one_user else None
    operands = _match_difference(abs_call.input if abs_call else base)
    if not (operands and axes) or (not abs_call and p % 2) or is_lowered_norm(root.output):
        return None
    # A variance is not a distance, and a sum of squares between paired rows is already in its cheapest form.
    left_axes, right_axes = ({*get_non_unit_axes(align_shape(operand.shape, x.rank))} for operand in operands)
    has_root = not root.is_a(aten.amax) and DistanceUsers(root.output, None).follow_unary_users().exponent < 1
    if not (left_axes ^ right_axes).isdisjoint(axes) or not (
        has_root or (left_axes - right_axes and right_axes - left_axes)
    ):
        return None
    if root.is_a(aten.amax):
        return _lower_broadcast_distance(edit, *operands, axes, math.inf, exponent=p)
    count = math.prod(x.shape[axis] for axis in axes) if root.is_a(aten.mean) else 1
    return (
        _lower_broadcast_distance(edit, *operands, axes, p, exponent=p, scale=count ** (-1 / p))
        if isinstance(count, int)
        else None
    )


@rule(aten.cosine_similarity, dynamic=True)
def lower_cosine_similarity(edit: Editor, a: Value, b: Value, axis: int, eps: float) -> Replacement:
    """Replace `cosine_similarity` with the dot product of unit vectors, which is a matmul where they broadcast."""
    rank, result = max(a.rank, b.rank), edit.root.output
    a, b = (edit.cast(x, result.dtype) for x in (a, b))
    if not rank or not _are_point_sets(a, b):
        return None
    axis %= rank
    points = PointSets.from_operands(edit, a, b, [range(rank - x.rank, rank) for x in (a, b)], [axis])
    min_norms = [max(eps, _get_min_norm(edit, x, axis - rank)) for x in (a, b)]
    output = tuple(label for label in range(rank) if label != axis)
    return points.space.emit_layout(emit_cosine_similarity(points, min_norms, output), output, shape=result.shape)


CDIST_RULES = (lower_cdist,)


class LowerDistances(GraphModulePass):
    """Lowers distance operators and hand-written distances to the cheapest form for their precision and users."""

    rules = (
        *CDIST_RULES,
        lower_pdist,
        lower_pairwise_distance,
        lower_norm_of_difference,
        lower_dist,
        lower_sum_of_powers,
        lower_cosine_similarity,
    )


def _are_point_sets(a: Any, b: Any) -> bool:
    are_tensors = all(isinstance(x, Value) and x.is_tensor for x in (a, b))
    return are_tensors and a.dtype == b.dtype and a.dtype.is_floating_point and not (a.is_empty or b.is_empty)


def _match_difference(x: Value) -> tuple[Value, Value] | None:
    """Return `(a, b)` if `x` is `a - b` of two point sets and has one user."""
    call = x.produced_by(aten.sub.Tensor) if x.has_one_user and not x.is_constant else None
    return (call.input, call.other) if call and call.alpha == 1 and _are_point_sets(call.input, call.other) else None


def _lower_broadcast_distance(
    edit: Editor,
    a: Value,
    b: Value,
    axes: Sequence[int],
    p: float,
    shift: float = 0,
    exponent: float = 1,
    scale: float = 1,
) -> Value | None:
    """Lower the root, which is `(scale * norm(a - b + shift)) ** exponent` over `axes`."""
    rank, result = max(a.rank, b.rank), edit.root.output
    points = PointSets.from_operands(edit, a, b, [range(rank - x.rank, rank) for x in (a, b)], axes)
    # The feature axes are merged into one, which cannot be partially broadcast.
    if result.dtype != a.dtype or (len(points.features) > 1 and not points.has_common_features):
        return None
    return _lower_distance(points, p, DistanceUsers(result, tuple(sorted(points.labels)), exponent, scale), None, shift)


def _lower_distance(
    points: PointSets, p: float, users: DistanceUsers, compute_mode: int | None, shift: float = 0
) -> Value:
    """Emit the distances between `points` and replace `users`. Return the replacement of the root."""
    edit, root, output = points.space.edit, users.end, users.labels or ()
    sorted_label = users.follow_unary_users().sorted_label
    if not shift and (
        sorted_label in points.rows or (sorted_label is None and is_foldable_constant(points.left.value))
    ):
        points = points.swap_sets()
    is_order_only = sorted_label in points.columns and (points.has_codebook or not is_fp16(edit, root))
    form = _select_form(points, p, _DO_NOT_USE_MM if shift else compute_mode, is_order_only)
    if form.uses_gram and is_order_only:
        scores = points.space.emit_layout(
            emit_similarity_scores(points.amplify_points()[0], centered=form.centered), output, shape=root.shape
        )
        replacements = users.emit_index_replacements(edit, scores)
    else:
        needs_root = bool(users.ordering_users) or users.exponent < p or users.scale != 1
        powers, exponent, gain = _emit_distances(points, p, form, needs_root, shift)
        users.scale /= gain
        replacements = users.emit_replacements(
            edit, points.space.emit_layout(powers, output, shape=root.shape), exponent
        )
    for old, new in replacements:
        if old == root:
            return new
        edit.replace(old, new)
    return root


def _select_form(points: PointSets, p: float, compute_mode: int | None, is_order_only: bool) -> DistanceForm:
    if p != 2:
        form = DistanceForm(False, f"p={p:g} has no Gram form")
    elif compute_mode == _DO_NOT_USE_MM:
        form = DistanceForm(False, "compute_mode or a nonzero eps requires them")
    else:
        form = select_distance_form(points, is_gram_requested=compute_mode == _USE_MM, is_order_only=is_order_only)
    points.space.edit.note(str(form))
    return form


def _emit_distances(
    points: PointSets, p: float, form: DistanceForm, needs_root: bool, shift: float = 0
) -> tuple[LabeledTensor, float, float]:
    """Emit `(gain * distance) ** exponent`, and return it with `exponent` and `gain`."""
    points, gain = points.amplify_points() if p > 1 else (points, 1)
    if form.uses_gram:
        return *emit_gram_distances(points, centered=form.centered), gain
    return *emit_difference_distances(points, p, needs_root=needs_root, shift=shift * gain), gain


def _get_min_norm(edit: Editor, x: Value, axis: int) -> float:
    """Return the minimum norm to divide a vector of `x` by, so that a zero vector has similarity zero."""
    if is_fp16(edit, x):
        return FP16_INFO.tiny
    if not edit.quantized or x.rank < -axis or not x.samples:
        return 0
    # If the data has zero vectors, `1 / eps` would dominate the calibrated range of the reciprocal.
    norms = torch.cat([batch.norm(dim=axis).flatten() for batch in x.samples])
    return 0 if norms.all() or not norms.any() else float(norms[norms > 0].amin()) / 2
