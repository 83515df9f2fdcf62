"""Rewriting the users of a distance tensor: a square cancels the root, and a sort or an extremum needs none."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..decompositions.axes import RESHAPE_OPS, get_non_unit_axes, remove_unit_sizes
from ..decompositions.einsum_equation import Labels
from ..decompositions.labeled_tensors import PERMUTE_OPS, get_permutation
from ..decompositions.norms import emit_power
from ..patterns.scalars import match_power
from ..rewrite import Call, Editor, Value, aten, is_same_shape

_VALUE_OPS = (aten.amin, aten.amax, aten.min.default, aten.max.default)
_INDEX_OPS = (aten.argmin, aten.argmax, aten.argsort)
_VALUE_AND_INDEX_OPS = (aten.min.dim, aten.max.dim, aten.topk, aten.sort)


@dataclass
class DistanceUsers:
    """The chain of users from a distance tensor to `end`, which is `sign * (scale * distance) ** exponent`."""

    end: Value
    labels: Labels | None
    """The labels of the non-unit axes of `end`, or None if a view has merged or split them."""
    exponent: float = 1
    scale: float = 1
    sign: int = 1
    views: list[Call] = field(default_factory=list)

    def follow_unary_users(self) -> DistanceUsers:
        """Advance `end` while its only user is a view, a power or a negation."""
        while call := self.end.only_user():
            if self.sign > 0 and (power := match_power(call)):
                self.exponent *= power[1]
            elif call.is_a(aten.neg):
                self.sign = -self.sign
            elif call.is_a(*RESHAPE_OPS, *PERMUTE_OPS, aten.select.int) and len(call.node.all_input_nodes) == 1:
                self.labels = self.labels and _propagate_labels(call, self.labels)
                self.views.append(call)
            else:
                break
            self.end = call.output
        return self

    @property
    def ordering_users(self) -> list[Call]:
        """The users of `end` if all of them are sorts, top-k or extrema, and an empty list otherwise."""
        users = self.end.users
        is_matchable = not self.end.region.mutated_aliases or all(call.output.producer for call in users)
        return (
            users
            if is_matchable and all(call.is_a(*_VALUE_OPS, *_INDEX_OPS, *_VALUE_AND_INDEX_OPS) for call in users)
            else []
        )

    @property
    def sorted_label(self) -> int | None:
        """The label of the sorted axis, if the users depend only on the order of the distances."""
        calls, non_unit_axes = self.ordering_users, get_non_unit_axes(self.end.shape)
        if not all(
            call.is_a(*_INDEX_OPS) or (call.is_a(*_VALUE_AND_INDEX_OPS) and not call.outputs[0]) for call in calls
        ):
            return None
        axes = {non_unit_axes[0] if call.dim is None and len(non_unit_axes) == 1 else call.dim for call in calls}
        return (
            self.labels[non_unit_axes.index(axes.pop())]
            if self.labels and len(axes) == 1 and axes <= set(non_unit_axes)
            else None
        )

    def emit_end_value(self, edit: Editor, x: Value, exponent: float) -> Value:
        """Emit the value of `end` from `x`, which is `distance ** exponent`.

        The scale is applied at the lower of the two exponents, where it changes the range least.
        """
        lower_exponent = min(exponent, self.exponent)
        x = emit_power(edit, x, lower_exponent / exponent)
        x = x if self.scale == 1 else edit.mul(x, self.scale**lower_exponent)
        return self._apply_sign(edit, emit_power(edit, x, self.exponent / lower_exponent))

    def emit_replacements(self, edit: Editor, powers: Value, exponent: float) -> Sequence[tuple[Value, Value]]:
        """Return `(old, new)` for each output of the users, given `powers`, which is `distance ** exponent`."""
        powers = self._apply_views(edit, powers)
        if not self.ordering_users:
            return [(self.end, self.emit_end_value(edit, powers, exponent))]
        powers = self._apply_sign(edit, powers)
        replacements: list[tuple[Value | None, Value]] = []
        for call in self.ordering_users:
            selected = edit.rebuild(call, powers)
            values, indices = selected if call.is_a(*_VALUE_AND_INDEX_OPS) else (selected, selected)
            if not call.is_a(*_INDEX_OPS):
                values = self.emit_end_value(edit, self._apply_sign(edit, values), exponent)
            replacements += zip(call.outputs if call.is_a(*_VALUE_AND_INDEX_OPS) else [call.output], (values, indices))
        return [(old, new) for old, new in replacements if old]

    def emit_index_replacements(self, edit: Editor, similarity: Value) -> Sequence[tuple[Value, Value]]:
        """Return `(old, new)` for users that output only indices, given scores that decrease with the distance."""
        scores, is_reversed, replacements = self._apply_views(edit, similarity), self.sign > 0, []
        for call in self.ordering_users:
            if call.is_a(aten.topk):
                indices = edit.rebuild(call, scores, largest=bool(call.largest) != is_reversed)[1]
            elif call.is_a(aten.sort, aten.argsort):
                indices = edit.rebuild(call, scores, descending=bool(call.descending) != is_reversed)
                indices = indices[1] if call.is_a(aten.sort) else indices
            else:
                op = aten.argmax if call.is_a(aten.argmax, aten.max) != is_reversed else aten.argmin
                indices = edit.call(op, scores, call.dim, call.keepdim)
            replacements.append((call.outputs[1] if call.is_a(*_VALUE_AND_INDEX_OPS) else call.output, indices))
        return [(old, new) for old, new in replacements if old]

    def _apply_sign(self, edit: Editor, x: Value) -> Value:
        return x if self.sign > 0 else edit.call(aten.neg, x)

    def _apply_views(self, edit: Editor, x: Value) -> Value:
        for call in self.views:
            x = edit.rebuild(call, x)
        return x


def _propagate_labels(view: Call, labels: Labels) -> Labels | None:
    """Return the labels of the output of `view`, or None if it merges or splits non-unit axes."""
    input_shape, output_shape = view.input.shape, view.output.shape
    non_unit_axes = get_non_unit_axes(input_shape)
    if view.is_a(*PERMUTE_OPS):
        return tuple(labels[non_unit_axes.index(axis)] for axis in get_permutation(view) if axis in non_unit_axes)
    return labels if is_same_shape(remove_unit_sizes(input_shape), remove_unit_sizes(output_shape)) else None
