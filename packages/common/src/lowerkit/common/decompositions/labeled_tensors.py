"""Tensors with labeled axes, which convert to a requested layout with the fewest reshapes and permutes."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..rewrite import Call, Editor, Value, aten, is_same_shape, is_same_size
from ..rewrite.shape_inference import Size
from .axes import RESHAPE_OPS, Shape, align_shape, emit_permute, get_non_unit_axes, remove_unit_sizes
from .einsum_equation import Labels

PERMUTE_OPS = (aten.permute, aten.transpose.int)
_DEFAULT_SIZE_HINT = 128
"""The size that is assumed for a dynamic axis without a hint."""


class LabeledTensor(NamedTuple):
    """A value of any shape, and the labels of its non-unit axes from outermost to innermost."""

    value: Value
    labels: Labels


class LabelSpace:
    """The labels of one computation, with their sizes."""

    def __init__(self, edit: Editor) -> None:
        self.edit = edit
        self.sizes: dict[int, Size] = {}

    def label_operands(self, operands: Sequence[Value], subscripts: Sequence[Sequence[int]]) -> list[LabeledTensor]:
        """Label `operands`, bypassing the permutes and broadcasts that the computation makes redundant."""
        tensors = [self.label_operand(x, labels) for x, labels in zip(operands, subscripts)]
        for index, (x, labels) in enumerate(zip(operands, subscripts)):
            other_labels = {label for tensor in tensors[:index] + tensors[index + 1 :] for label in tensor.labels}
            tensors[index] = self.label_operand(*_find_source(x, list(labels), other_labels))
        return tensors

    def label_operand(self, x: Value, labels: Sequence[int]) -> LabeledTensor:
        """Label the non-unit axes of `x`, and record their sizes."""
        shape = x.shape
        non_unit_axes = get_non_unit_axes(shape)
        for axis in non_unit_axes:
            self.sizes.setdefault(labels[axis], shape[axis])
        return LabeledTensor(x, tuple(labels[axis] for axis in non_unit_axes))

    def get_size(self, labels: Iterable[int]) -> Size:
        """Return the product of the sizes of `labels`."""
        return math.prod(self.sizes[label] for label in labels)

    def get_size_hint(self, labels: Iterable[int]) -> int:
        """Return the size to optimize a layout for. A dynamic size has its value in the example input."""
        size = self.get_size(labels)
        return size if isinstance(size, int) else size.node.hint or _DEFAULT_SIZE_HINT

    def emit_layout(self, tensor: LabeledTensor, *axes: Labels, shape: Shape | None = None) -> Value:
        """Emit `tensor` with one axis per label group in `axes`, or in `shape` if given. Absent labels have size 1."""
        groups = [[label for label in axis if label in tensor.labels] for axis in axes]
        order = [tensor.labels.index(label) for group in groups for label in group]
        shape = [self.get_size(group) for group in groups] if shape is None else shape
        return emit_permute(self.edit, tensor.value, [self.sizes[label] for label in tensor.labels], order, shape)


def get_permutation(call: Call) -> list[int]:
    """Return the permutation of a call to one of `PERMUTE_OPS`."""
    if call.is_a(aten.permute):
        return call.dims
    swapped = {call.dim0: call.dim1, call.dim1: call.dim0}
    return [swapped.get(axis, axis) for axis in range(call.input.rank)]


def _find_source(x: Value, labels: list[int], other_labels: set[int]) -> tuple[Value, list[int]]:
    """Return `x` and `labels` before any permutes, and before any expands along `other_labels`."""
    source = x, labels
    while call := x.produced_by(*PERMUTE_OPS, *RESHAPE_OPS, aten.expand):
        if call.is_a(aten.expand):
            input_shape = align_shape(call.input.shape, x.rank)
            expanded_labels = {
                label for label, old, new in zip(labels, input_shape, x.shape) if not is_same_size(old, new)
            }
            if not other_labels.issuperset(expanded_labels):
                break
            source = x, labels = call.input, labels[x.rank - call.input.rank :]
        elif call.is_a(*RESHAPE_OPS):
            if not is_same_shape(remove_unit_sizes(x.shape), remove_unit_sizes(call.input.shape)):
                break
            input_labels = {
                old: labels[new] for old, new in zip(get_non_unit_axes(call.input.shape), get_non_unit_axes(x.shape))
            }
            x, labels = call.input, [input_labels.get(axis, 0) for axis in range(call.input.rank)]
        elif x.has_one_user:
            source = x, labels = call.input, [label for _, label in sorted(zip(get_permutation(call), labels))]
        else:
            break
    return source
