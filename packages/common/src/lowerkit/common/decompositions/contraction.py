"""A contraction of any number of tensors, as matmuls and linears of rank 4 at most."""

import collections
from collections.abc import Sequence

import torch

from ..rewrite import Editor, Value, aten, decline, is_same_size
from ..rewrite.qdq import is_dequantize_node
from .axes import (
    PREFERRED_RANK,
    emit_elementwise,
    emit_permute,
    group_adjacent_axes,
    reshape_from_source,
    supports_rank,
)
from .block_diagonal import count_heads_per_linear, emit_block_diagonal_linear
from .contraction_plan import ContractionPlanner, Operand, PairwiseContraction, Plan, filter_labels, group_batch_labels
from .einsum_equation import Labels
from .labeled_tensors import LabeledTensor, LabelSpace

_MIN_ELEMENTWISE_DOT_COUNT = 32
"""From this many independent dot products, `mul` and `sum` are faster than a batched matmul."""


def emit_contraction(
    edit: Editor,
    operands: Sequence[Value],
    subscripts: Sequence[Sequence[int]],
    output: Sequence[int],
    like: Value,
    path: Sequence[int] | None = None,
) -> Value:
    """Multiply `operands` and sum over each label that `output` lacks. The result has the shape and dtype of `like`."""
    if like.is_empty or all(x.is_empty for x in operands):
        return edit.call(aten.full, list(like.shape), 0, dtype=like.dtype)
    if any(x.is_empty for x in operands):
        # An empty sum is zero, and zero times another operand's infinity is NaN.
        operands = [
            edit.call(aten.full, [1 if is_same_size(n, 0) else n for n in x.shape], 0, dtype=x.dtype)
            if x.is_empty
            else x
            for x in operands
        ]
    space = LabelSpace(edit)
    tensors = [
        LabeledTensor(edit.cast(x, like.dtype), labels) for x, labels in space.label_operands(operands, subscripts)
    ]
    return space.emit_layout(
        contract_labeled_tensors(space, tensors, tuple(output), path), tuple(output), shape=like.shape
    )


def contract_labeled_tensors(
    space: LabelSpace, tensors: Sequence[LabeledTensor], output: Labels, path: Sequence[int] | None = None
) -> LabeledTensor:
    """Emit the contraction of `tensors` in the layout that is cheapest to convert to `output`."""
    edit, output = space.edit, filter_labels(output, space.sizes)
    tensors = [_emit_diagonals(space, tensor) for tensor in tensors]
    label_counts = collections.Counter(
        label for labels in (output, *(tensor.labels for tensor in tensors)) for label in labels
    )
    tensors = [
        sum_over_labels(space, tensor, {label for label in tensor.labels if label_counts[label] == 1})
        for tensor in tensors
    ]
    if (pair := match_activation_and_weight(edit, tensors)) and (
        heads_per_linear := count_heads_per_linear(space, *pair, output)
    ):
        return emit_block_diagonal_linear(space, *pair, output, heads_per_linear)
    operands = [Operand(index, labels, is_foldable_constant(x)) for index, (x, labels) in enumerate(tensors)]
    planner = ContractionPlanner({label: space.get_size_hint([label]) for label in space.sizes}, output)
    return _emit_plan(
        space, planner.find_plan(operands, path), tensors, rank=max(tensor.value.rank for tensor in tensors)
    )


def sum_over_labels(space: LabelSpace, tensor: LabeledTensor, summed: set[int]) -> LabeledTensor:
    """Sum `tensor` over the labels in `summed`."""
    if not summed:
        return tensor
    groups = [tuple(group) for group in group_adjacent_axes(tensor.labels, summed.__contains__)]
    kept_labels = tuple(label for label in tensor.labels if label not in summed)
    if not supports_rank(space.edit, len(groups)):
        groups = [kept_labels, filter_labels(tensor.labels, summed)]
    axes = [axis for axis, group in enumerate(groups) if group[0] in summed]
    total = space.edit.sum(space.emit_layout(tensor, *groups), axes, keepdim=True)
    return LabeledTensor(space.edit.cast(total, tensor.value.dtype), kept_labels)


def match_activation_and_weight(
    edit: Editor, tensors: Sequence[LabeledTensor]
) -> tuple[LabeledTensor, LabeledTensor] | None:
    """Return `(activation, weight)` if `tensors` are one of each and can be the operands of a linear."""
    if len(tensors) != 2 or edit.is_edge or not tensors[0].value.dtype.is_floating_point:
        return None
    x, weight = sorted(tensors, key=lambda tensor: is_foldable_constant(tensor.value))
    return (x, weight) if is_foldable_constant(weight.value) and not x.value.is_constant else None


def is_foldable_constant(x: Value) -> bool:
    """Return whether `x` can be laid out at compile time: it is constant, and the user has not quantized it."""
    if not x.is_constant:
        return False
    visited, pending = set(), [x]
    while pending:
        if (call := pending.pop().producer) and call not in visited:
            if is_dequantize_node(call.node):
                return False
            visited.add(call)
            pending += call.operands
    return True


def _emit_diagonals(space: LabelSpace, tensor: LabeledTensor) -> LabeledTensor:
    """Take the diagonal over each repeated label of `tensor`."""
    for label in dict.fromkeys(tensor.labels):
        while tensor.labels.count(label) > 1:
            tensor = _emit_diagonal(space, tensor, label)
    return tensor


def _emit_diagonal(space: LabelSpace, tensor: LabeledTensor, label: int) -> LabeledTensor:
    """Take the diagonal over the first two occurrences of `label`."""
    edit, size = space.edit, space.sizes[label]
    first = tensor.labels.index(label)
    second = tensor.labels.index(label, first + 1)
    before, after = tensor.labels[:first], tensor.labels[first + 1 : second] + tensor.labels[second + 1 :]
    outer = space.get_size(before)
    inner = space.get_size(after)
    between = space.get_size(tensor.labels[first + 1 : second])
    input_shape = (outer, size, between, size, space.get_size(tensor.labels[second + 1 :]))
    square = emit_permute(edit, tensor.value, input_shape, (0, 1, 3, 2, 4), (outer, size * size, inner))
    # With a row length of `size + 1`, the diagonal is the first column.
    padded = edit.cat([square, edit.slice(square, 1, 0, size)], 1)
    rows = edit.reshape(padded, (outer, size, size + 1, inner))
    return LabeledTensor(edit.slice(rows, 2, 0, 1), (*before, label, *after))


def _emit_plan(space: LabelSpace, plan: Plan, tensors: Sequence[LabeledTensor], rank: int) -> LabeledTensor:
    if isinstance(plan, Operand):
        return tensors[plan.operand_index]
    left, right = _emit_plan(space, plan.left, tensors, rank), _emit_plan(space, plan.right, tensors, rank)
    if not plan.inner:
        return LabeledTensor(_emit_mul(space, left, right, plan.batch), plan.labels)
    if left.value.dtype == torch.bool:
        raise decline("the operands have dtype torch.bool, for which matmul is not defined")
    if plan.right.is_constant and not plan.batch and left.value.dtype.is_floating_point and not space.edit.is_edge:
        return LabeledTensor(_emit_linear(space, left, right, plan), plan.labels)
    if not (plan.rows or plan.columns) and space.get_size_hint(plan.batch) >= _MIN_ELEMENTWISE_DOT_COUNT:
        # A matmul rounds only once, but one matmul per row underuses the MAC array.
        order = plan.batch + plan.inner
        return sum_over_labels(space, LabeledTensor(_emit_mul(space, left, right, order), order), set(plan.inner))
    return LabeledTensor(_emit_matmul(space, left, right, plan, rank), plan.labels)


def _emit_mul(space: LabelSpace, left: LabeledTensor, right: LabeledTensor, order: Labels) -> Value:
    edit = space.edit
    shapes = [[space.sizes[label] if label in tensor.labels else 1 for label in order] for tensor in (left, right)]
    # If these shapes exceed the rank limit, `emit_elementwise` bypasses these reshapes and they become dead code.
    operands = [space.emit_layout(tensor, order, shape=shape) for tensor, shape in zip((left, right), shapes)]
    return emit_elementwise(edit, operands, shapes, [space.sizes[label] for label in order], edit.mul)


def _emit_linear(space: LabelSpace, x: LabeledTensor, weight: LabeledTensor, plan: PairwiseContraction) -> Value:
    edit, activation = space.edit, x.value
    has_linear_layout = x.labels == plan.rows + plan.inner and 2 <= activation.rank <= PREFERRED_RANK
    if not (has_linear_layout and is_same_size(activation.shape[-1], space.get_size(plan.inner))):
        activation = space.emit_layout(x, plan.rows, plan.inner)
    return edit.linear(activation, edit.fold(space.emit_layout(weight, plan.columns, plan.inner)))


def _emit_matmul(
    space: LabelSpace, left: LabeledTensor, right: LabeledTensor, plan: PairwiseContraction, rank: int
) -> Value:
    """Emit a matmul. The operands keep their batch axes where the rank allows, which saves reshapes."""
    edit = space.edit
    batch: list[Labels] = [(label,) for label in plan.batch]
    if len(batch) > PREFERRED_RANK - 2:
        batch = group_batch_labels(plan.batch, left.labels, right.labels)
    if len(plan.rows) == len(plan.inner) == len(plan.columns) == 1:
        batch = [()] * (min(rank, PREFERRED_RANK) - 2 - len(batch)) + batch
    lhs = space.emit_layout(left, *batch, plan.rows, plan.inner)
    rhs = space.emit_layout(right, *batch, plan.inner, plan.columns)
    if not edit.is_edge:
        return edit.call(aten.matmul, lhs, rhs)
    sizes = [space.get_size(axis) for axis in batch]
    lhs, rhs = (edit.expand(x, [*sizes, *x.shape[-2:]]) for x in (lhs, rhs))
    return edit.call(
        aten.bmm, *(reshape_from_source(edit, x, [space.get_size(plan.batch), *x.shape[-2:]]) for x in (lhs, rhs))
    )
