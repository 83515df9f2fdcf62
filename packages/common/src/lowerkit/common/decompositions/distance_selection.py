"""Selecting between explicit differences and the Gram form, which is cheaper but suffers from cancellation."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..rewrite import Precision
from ..rewrite.qdq import fake_quantize
from .distances import PointSets
from .labeled_tensors import LabeledTensor

type Rounding = Callable[[Tensor], Tensor]

_MIN_MULTIPLY_ADDS = 4096
_MIN_POINT_COUNT = 4
_MAX_SAMPLED_MULTIPLY_ADDS = 1 << 27
_MAX_SAMPLED_ROWS = 1024
_MAX_CHECKED_CODEBOOK_SIZE = 16384
_MAX_ERROR_RATIO = 10 ** (0.5 / 20)
"""0.5 dB, which is the noise of the comparison."""


class DistanceForm(NamedTuple):
    """The selected form of a distance, and the reason that the report gives."""

    uses_gram: bool
    reason: str
    centered: bool = True

    def __str__(self) -> str:
        form = ("the centered Gram form" if self.centered else "the Gram form") if self.uses_gram else "differences"
        return f"chose {form}, because {self.reason}"


def select_distance_form(points: PointSets, *, is_gram_requested: bool, is_order_only: bool) -> DistanceForm:
    """Select the form for Euclidean distances.

    `is_gram_requested` is set if `compute_mode` requests a matmul, and `is_order_only` if the users depend only on the
    order of the distances along the columns.
    """
    space, edit = points.space, points.space.edit
    if not (points.left.value.has_static_shape and points.right.value.has_static_shape):
        return DistanceForm(False, "the number of points is dynamic")
    if not (points.features and points.has_common_features):
        return DistanceForm(False, "the points have one feature, or are broadcast along the features")
    if is_gram_requested:
        return DistanceForm(True, "compute_mode requests it")
    min_point_count = min(
        space.get_size(points.columns), math.inf if points.has_codebook else space.get_size(points.rows)
    )
    if min_point_count < _MIN_POINT_COUNT or space.get_size(points.labels + points.features) < _MIN_MULTIPLY_ADDS:
        return DistanceForm(
            False,
            f"a matmul is not cheaper for {space.get_size(points.rows)} by {space.get_size(points.columns)} points",
        )
    if not edit.quantized and not (is_order_only and points.has_codebook and _has_separated_codebook(points)):
        return DistanceForm(False, f"in {edit.precision} cancellation makes the Gram form inaccurate for close points")
    a, b = _get_samples(points, points.left, points.rows), _get_samples(points, points.right, points.columns)
    if a is None or b is None:
        return DistanceForm(False, "the accuracy of the Gram form cannot be measured without calibration data")
    return _compare_forms(
        points, a, b.expand(len(a), -1, -1) if len(b) == 1 else b.repeat(len(a) // len(b), 1, 1), is_order_only
    )


def _get_samples(points: PointSets, tensor: LabeledTensor, point_labels: tuple[int, ...]) -> Tensor | None:
    """Return the calibration samples of `tensor` as [batch, points, features], or None if they are unusable."""
    space, x = points.space, tensor.value
    batches = [x.constant] if x.is_constant and tensor is points.right else x.samples
    if not batches or not all(batch.isfinite().all() and batch.shape == x.shape for batch in batches):
        return None
    stacked = torch.stack(batches).reshape(-1, *(space.sizes[label] for label in tensor.labels))
    order = [1 + tensor.labels.index(label) for label in points.batch + point_labels + points.features]
    return (
        stacked.permute(0, *order).reshape(-1, space.get_size(point_labels), space.get_size(points.features)).double()
    )


def _has_separated_codebook(points: PointSets) -> bool:
    """Return whether all codebook entries are far enough apart that cancellation cannot swap them for any query."""
    codebook = _get_samples(points, points.right, points.columns)
    if codebook is None or codebook.shape[1] > _MAX_CHECKED_CODEBOOK_SIZE:
        return False
    entries = (codebook[0] - codebook[0].mean(0)).float()
    nearest_distances = (
        torch.cdist(chunk, entries).topk(2, largest=False).values[:, 1].amin() for chunk in entries.split(512)
    )
    return bool(2 * min(nearest_distances) > entries.norm(dim=-1).amax())


def _compare_forms(points: PointSets, a: Tensor, b: Tensor, is_order_only: bool) -> DistanceForm:
    """Compare both forms with simulated rounding, on the nearest, an arbitrary and the farthest point of each row."""
    precision = points.space.edit.precision
    round_activation, round_weight = _create_rounding_functions(precision)
    center = b.mean(1, keepdim=True)
    centered = bool(center.square().mean() * 8 > (b - center).square().mean())
    a, b, center = _sample_pairs(a, b, center, skip_diagonal=points.zeroes_diagonal)
    exact = (a - b).square().sum(-1)

    left, right = round_activation(a), round_activation(b)
    difference_squares = round_activation(round_activation(round_activation(left - right).square()).sum(-1))
    right = b if points.has_codebook else right
    if centered:
        left = round_activation(left - center)
        right = right - center if points.has_codebook else round_activation(right - center)
    if points.has_codebook:
        scores = round_activation(right.square().sum(-1) - 2 * (left * round_weight(right)).sum(-1))
        gram_squares = (
            scores
            if is_order_only
            else round_activation(scores + round_activation(round_activation(left.square()).sum(-1)))
        )
    else:
        left_norms, right_norms = (round_activation(round_activation(x.square()).sum(-1)) for x in (left, right))
        gram_squares = round_activation(
            round_activation(right_norms if is_order_only else left_norms + right_norms)
            - 2 * round_activation((left * right).sum(-1))
        )

    if is_order_only:
        # An error that is constant within a row does not change the order.
        errors = [(x - exact)[:2].diff(dim=0).norm() for x in (gram_squares, difference_squares)]
        error_ratio = errors[0] / errors[1]
    else:
        errors = [
            (round_activation(x.relu().sqrt()) - exact.sqrt()).norm(dim=(1, 2))
            for x in (gram_squares, difference_squares)
        ]
        # The nearest distance is ignored if explicit differences cannot resolve it either.
        is_nearest_resolved = errors[1][0] <= exact[0].sum().sqrt() / 4
        error_ratio = (errors[0] / errors[1]).nan_to_num(1, math.inf)[0 if is_nearest_resolved else 1 : 2].amax()
    if not error_ratio <= _MAX_ERROR_RATIO:
        return DistanceForm(
            False, f"in {precision} the Gram form has {error_ratio:.2g} times their error on the calibration data"
        )
    return DistanceForm(True, f"in {precision} it is as accurate as differences on the calibration data", centered)


def _sample_pairs(a: Tensor, b: Tensor, center: Tensor, skip_diagonal: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return sampled rows as [batch, rows, features], paired points as [3, batch, rows, features], and centers."""
    max_row_count = max(min(_MAX_SAMPLED_ROWS, _MAX_SAMPLED_MULTIPLY_ADDS // b[0].numel()), 16)
    step = -(-len(a) // max_row_count)
    a, b, center = a[::step], b[::step], center[::step]
    rows = torch.arange(0, a.shape[1], -(-a.shape[1] * len(a) // max_row_count))
    distances = torch.cdist(a[:, rows] - center, b - center)
    farthest = distances.argmax(-1)
    if skip_diagonal:
        distances[:, torch.arange(len(rows)), rows] = math.inf
    arbitrary = (rows + 1 + torch.arange(len(rows)) % (b.shape[1] - 1)) % b.shape[1]
    paired_indices = torch.stack([distances.argmin(-1), arbitrary.expand_as(farthest), farthest])
    return a[:, rows], b[torch.arange(len(b))[:, None], paired_indices], center


def _create_rounding_functions(precision: Precision) -> tuple[Rounding, Rounding]:
    """Return the functions that simulate the rounding of activations and of weights in `precision`."""
    if not precision.is_quantized:
        dtype = torch.float16 if precision.is_half else torch.float32
        return (lambda x: x.to(dtype).double(),) * 2

    def round_to_span(x: Tensor, span: Tensor, bits: int) -> Tensor:
        return fake_quantize(x, span / (2**bits - 1)) if span else x

    return (
        lambda x: round_to_span(x, x.amax().clamp(min=0) - x.amin().clamp(max=0), precision.activation_bits),
        lambda x: round_to_span(x, 2 * x.abs().amax(), precision.weight_bits),
    )
