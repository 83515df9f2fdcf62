"""Distances between two point sets, from explicit differences or from a matmul (the Gram form)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from ..rewrite import Editor, Value, aten
from .axes import PREFERRED_RANK
from .contraction import contract_labeled_tensors, is_foldable_constant
from .contraction_plan import filter_labels
from .einsum_equation import Labels
from .labeled_tensors import LabeledTensor, LabelSpace
from .norms import FP16_INFO, emit_clamp, emit_power, emit_vector_norm, is_fp16

_VECTOR_WIDTH = 32
_AMPLIFIED_MAGNITUDE = 8
_MAX_DIAGONAL_MASK_SIZE = 1024


@dataclass(frozen=True)
class PointSets:
    """Two point sets. Within each `batch`, every point in `rows` is paired with every point in `columns`."""

    space: LabelSpace
    left: LabeledTensor
    right: LabeledTensor
    features: Labels
    max_magnitude: float = 0
    """The largest coordinate difference that the calibrated ranges allow; 0 in a float precision."""

    @staticmethod
    def from_operands(
        edit: Editor, a: Value, b: Value, subscripts: Sequence[Sequence[int]], features: Sequence[int]
    ) -> PointSets:
        space = LabelSpace(edit)
        left, right = space.label_operands([a, b], subscripts)
        ranges = (left.value.range, right.value.range) if edit.quantized else (None, None)
        max_magnitude = max(ranges[0][1] - ranges[1][0], ranges[1][1] - ranges[0][0]) if ranges[0] and ranges[1] else 0
        return PointSets(
            space, left, right, filter_labels(tuple(dict.fromkeys(left.labels + right.labels)), features), max_magnitude
        )

    @cached_property
    def batch(self) -> Labels:
        return tuple(x for x in filter_labels(self.left.labels, self.right.labels) if x not in self.features)

    @cached_property
    def rows(self) -> Labels:
        return tuple(x for x in self.left.labels if x not in self.batch + self.features)

    @cached_property
    def columns(self) -> Labels:
        return tuple(x for x in self.right.labels if x not in self.batch + self.features)

    @property
    def labels(self) -> Labels:
        return self.batch + self.rows + self.columns

    @property
    def has_common_features(self) -> bool:
        """Whether neither set is broadcast along a feature axis."""
        return all(set(self.features) <= set(tensor.labels) for tensor in (self.left, self.right))

    @property
    def has_codebook(self) -> bool:
        """Whether the right set is constant and has no batch axis."""
        return is_foldable_constant(self.right.value) and not self.batch and not self.space.edit.is_edge

    @property
    def zeroes_diagonal(self) -> bool:
        """Whether the Gram form sets the distance from each point to itself to zero."""
        left, right = self.left, self.right
        return (
            left.value == right.value
            and len(self.rows) == len(self.columns) == 1
            and left.labels.index(*self.rows) == right.labels.index(*self.columns)
            and filter_labels(left.labels, right.labels) == filter_labels(right.labels, left.labels)
            and self.space.edit.quantized
            and self.space.get_size(self.rows) <= _MAX_DIAGONAL_MASK_SIZE
        )

    def swap_sets(self) -> PointSets:
        return PointSets(self.space, self.right, self.left, self.features, self.max_magnitude)

    def amplify_points(self) -> tuple[PointSets, float]:
        """Return scaled points and their gain, which is above 1 if their squares would underflow the smallest scale."""
        if not 0 < self.max_magnitude < 1:
            return self, 1
        gain = 2.0 ** math.ceil(math.log2(_AMPLIFIED_MAGNITUDE / self.max_magnitude))
        scaled = {x: self.space.edit.mul(x, gain) for x in dict.fromkeys((self.left.value, self.right.value))}
        left, right = (LabeledTensor(scaled[x], labels) for x, labels in (self.left, self.right))
        return PointSets(self.space, left, right, self.features, self.max_magnitude * gain), gain

    def emit_matrices(self) -> tuple[Value, Value]:
        """Emit both sets as [batch, points, features]."""
        left = self.space.emit_layout(self.left, self.batch, self.rows, self.features)
        return left, self.space.emit_layout(self.right, self.batch, self.columns, self.features)


def emit_difference_distances(
    points: PointSets, p: float, *, needs_root: bool, shift: float = 0
) -> tuple[LabeledTensor, float]:
    """Emit `distance ** exponent` from explicit differences, and return it with `exponent`. No cancellation occurs."""
    space, edit = points.space, points.space.edit
    rows, columns = points.rows, points.columns
    outer_axes, inner_axes = [points.batch, rows, columns], []
    if edit.target.sums_any_axis:
        # The vector unit operates along the last axis, and is underused if that axis is small.
        if space.get_size_hint(columns) < min(_VECTOR_WIDTH, space.get_size_hint(rows)):
            rows, columns = columns, rows
        if space.get_size_hint(columns) >= space.get_size_hint(points.features):
            outer_axes, inner_axes = [points.batch], [rows, columns]
    outer_axes, inner_axes = [()] * 3 + list(filter(None, outer_axes)), list(filter(None, inner_axes))
    axes, axis = [*outer_axes, points.features, *inner_axes][-PREFERRED_RANK:], PREFERRED_RANK - 1 - len(inner_axes)
    differences = edit.sub(space.emit_layout(points.left, *axes), space.emit_layout(points.right, *axes))
    differences = edit.add(differences, shift) if shift else differences
    result, exponent = emit_vector_norm(
        edit, differences, [axis], p, needs_root=needs_root, max_magnitude=points.max_magnitude
    )
    labels = tuple(label for group in axes for label in group if label not in points.features)
    return LabeledTensor(result, labels), exponent


def emit_gram_distances(points: PointSets, *, centered: bool) -> tuple[LabeledTensor, float]:
    """Emit Euclidean `distance ** exponent` from |a|² + |b|² - 2ab, and return it with `exponent`."""
    edit = points.space.edit
    a, b = _emit_centered_matrices(points) if centered else points.emit_matrices()
    scale = _emit_max_magnitude(edit, a, b) if is_fp16(edit, a) else None
    if scale:
        a, b = edit.div(a, scale), edit.div(b, scale)
    if points.has_codebook and not scale:
        squares = edit.add(_emit_codebook_linear(edit, a, b, -2), _emit_squared_norms(edit, a))
    else:
        left_norms = _emit_squared_norms(edit, a)
        right_norms = left_norms if a == b else _emit_squared_norms(edit, b)
        norms = edit.add(left_norms, edit.reshape(right_norms, (b.shape[0], 1, b.shape[1])))
        squares = edit.add(norms, _emit_dot_products(points, a, edit.mul(b, -2.0)))
    squares = edit.call(aten.relu, squares)
    if points.zeroes_diagonal:
        squares = edit.mul(squares, 1 - torch.eye(a.shape[1], dtype=a.dtype)[None])
    if scale:
        return LabeledTensor(edit.mul(emit_power(edit, squares, 0.5), scale), points.labels), 1
    return LabeledTensor(squares, points.labels), 2


def emit_similarity_scores(points: PointSets, *, centered: bool) -> LabeledTensor:
    """Emit ab - |b|²/2, which decreases along the columns as the distance increases. |a|² does not affect the order."""
    edit = points.space.edit
    a, b = _emit_centered_matrices(points) if centered else points.emit_matrices()
    if points.has_codebook:
        # With this gain, no score exceeds the magnitude of the points.
        max_l1_norm = float(b.constant.abs().sum(-1).amax())
        return LabeledTensor(
            _emit_codebook_linear(edit, a, b, 1, gain=0.5 ** math.frexp(2 * max_l1_norm)[1]), points.labels
        )
    norms = edit.reshape(edit.mul(_emit_squared_norms(edit, b), -0.5), (b.shape[0], 1, b.shape[1]))
    return LabeledTensor(edit.add(_emit_dot_products(points, a, b), norms), points.labels)


def emit_cosine_similarity(points: PointSets, min_norms: Sequence[float], output: Labels) -> LabeledTensor:
    """Emit the cosine similarities. The norms of each set are clamped to its entry in `min_norms`."""
    points, gain = points.amplify_points()
    space, edit, features = points.space, points.space.edit, points.features
    vectors, norms = [], []
    for tensor, point_labels, min_norm in zip((points.left, points.right), (points.rows, points.columns), min_norms):
        x = (
            space.emit_layout(tensor, points.batch, point_labels, features)
            if point_labels
            else space.emit_layout(tensor, (), points.batch, features)
        )
        x = edit.expand(x, (*x.shape[:2], space.get_size(features)))
        powers, exponent = emit_vector_norm(edit, x, [2], 2)
        vectors.append(LabeledTensor(x, points.batch + point_labels + features))
        norms.append(emit_clamp(edit, emit_power(edit, powers, 1 / exponent), min_norm * gain))
    # For paired points, dividing after the dot product is cheaper, but in fp16 the dot product may overflow.
    if points.rows or points.columns or is_fp16(edit, x):
        unit_vectors = [LabeledTensor(edit.div(x, norm), labels) for (x, labels), norm in zip(vectors, norms)]
        return contract_labeled_tensors(space, unit_vectors, output)
    dots = edit.sum(edit.mul(*(x for x, _ in vectors)), [2], keepdim=True)
    return LabeledTensor(edit.div(dots, edit.mul(*norms)), points.batch)


def _emit_dot_products(points: PointSets, a: Value, b: Value) -> Value:
    batch, features = points.batch, points.features
    tensors = [LabeledTensor(a, batch + points.rows + features), LabeledTensor(b, batch + points.columns + features)]
    return points.space.emit_layout(
        contract_labeled_tensors(points.space, tensors, points.labels), batch, points.rows, points.columns
    )


def _emit_codebook_linear(edit: Editor, a: Value, codebook: Value, factor: float, gain: float = 1) -> Value:
    """Emit `factor * gain * (ab - |b|²/2)` as one linear, with the norms of `codebook` in its bias."""
    weight = codebook.constant[0].double()
    bias = weight.square().sum(-1) * -0.5
    return edit.linear(a, (weight * factor * gain).to(a.dtype), (bias * factor * gain).to(a.dtype))


def _emit_squared_norms(edit: Editor, x: Value) -> Value:
    return emit_vector_norm(edit, x, [2], 2, needs_root=False)[0]


def _emit_centered_matrices(points: PointSets) -> tuple[Value, Value]:
    """Emit both sets minus the mean of the right set, so that no norm is much larger than a distance."""
    edit = points.space.edit
    a, b = points.emit_matrices()
    center = edit.fold(edit.call(aten.mean.dim, _zero_nonfinite_values(edit, b), [1], True))
    centered_a = edit.sub(a, center)
    return centered_a, centered_a if a == b else edit.sub(b, center)


def _emit_max_magnitude(edit: Editor, a: Value, b: Value) -> Value:
    """Emit the largest finite magnitude in `a` and `b`, for each batch."""
    magnitudes = [
        edit.call(aten.amax, edit.call(aten.abs, _zero_nonfinite_values(edit, x)), [1, 2], True) for x in (a, b)
    ]
    return emit_clamp(edit, edit.call(aten.maximum, *magnitudes), FP16_INFO.tiny)


def _zero_nonfinite_values(edit: Editor, x: Value) -> Value:
    """Replace infinities and NaN with zero, so that they do not affect the distances between other points."""
    if edit.quantized:
        return x
    max_finite = torch.tensor(FP16_INFO.max if is_fp16(edit, x) else torch.finfo(x.dtype).max, dtype=x.dtype)
    is_finite = edit.call(aten.le.Tensor, edit.call(aten.abs, x), max_finite)
    return edit.call(aten.where.self, is_finite, x, torch.zeros(1, dtype=x.dtype))
