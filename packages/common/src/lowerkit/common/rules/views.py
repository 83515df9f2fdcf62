"""Algebraic simplification of reshapes, permutes, slices and concatenations."""

from collections.abc import Sequence
from typing import Any

from ..decompositions.axes import coalesce_permutation
from ..patterns.views import get_slice_indices, is_pointwise
from ..rewrite import Call, Editor, Replacement, Value, aten, is_same_shape, rule

type Axes = Sequence[int]
_SOFTMAX_VARIANTS = (aten.softmax.int, aten._softmax, aten.log_softmax.int, aten._log_softmax)


@rule(aten.reshape, aten.expand, aten.repeat, aten.slice, dynamic=True)
def remove_noop_view(edit: Editor, x: Value) -> Replacement:
    """Replace a `reshape`, `expand`, `repeat` or `slice` with its input if the shape is unchanged."""
    return x if is_same_shape(x.shape, edit.root.output.shape) else None


@rule(aten.reshape)
def fuse_consecutive_reshapes(edit: Editor, x: Value) -> Replacement:
    """Replace `reshape(reshape(x))` with one `reshape`."""
    inner = x.produced_by(aten.reshape)
    return edit.reshape(inner.input, edit.root.output.shape) if inner else None


@rule(aten.permute, dynamic=True)
def fuse_consecutive_permutes(edit: Editor, x: Value, order: Axes) -> Replacement:
    """Replace `permute(permute(x))` with one `permute`, and remove an identity permute."""
    if inner := x.produced_by(aten.permute):
        return edit.permute(inner.input, [inner.dims[axis] for axis in order])
    return x if list(order) == sorted(order) else None


@rule(aten.permute)
def convert_unit_permute_to_reshape(edit: Editor, x: Value, order: Axes) -> Replacement:
    """Replace a `permute` that moves only unit axes with `reshape`."""
    non_unit_order = [axis for axis in order if x.shape[axis] != 1]
    return edit.reshape(x, edit.root.output.shape) if non_unit_order == sorted(non_unit_order) else None


@rule(aten.permute)
def fuse_permutes_across_reshape(edit: Editor, x: Value, order: Axes) -> Replacement:
    """Replace `permute(reshape(permute(x)))` with one `permute` between reshapes, if that needs no higher rank."""
    reshape = x.produced_by(aten.reshape)
    inner = reshape.input.produced_by(aten.permute) if reshape else None
    if not (reshape and inner and x.numel) or not (factorization := _factorize_shapes(reshape.input.shape, x.shape)):
        return None
    sizes, input_factors, output_factors = factorization
    source_order = [factor for axis in range(len(input_factors)) for factor in input_factors[inner.dims.index(axis)]]
    target_order = [factor for axis in order for factor in output_factors[axis]]
    shape, permutation = coalesce_permutation(
        [sizes[factor] for factor in source_order], [source_order.index(factor) for factor in target_order]
    )
    removes_both_permutes = x.has_one_user and reshape.input.has_one_user
    if len(permutation) > 1 and not (removes_both_permutes and len(permutation) <= max(x.rank, inner.input.rank)):
        return None
    permuted = edit.permute(edit.reshape(inner.input, shape), permutation) if len(permutation) > 1 else inner.input
    return edit.reshape(permuted, edit.root.output.shape)


@rule(aten.permute)
def cancel_permutes_around_pointwise(edit: Editor, x: Value, order: Axes) -> Replacement:
    """Remove a `permute` after pointwise operators or a softmax, together with the inverse permutes before them."""
    plan: list[Call] = []
    if not _can_absorb_permute(x, order, plan) or not plan:
        return None
    permuted: dict[Value, Value] = {}

    def permute_operand(operand: Any) -> Any:
        if not isinstance(operand, Value) or operand.rank == 0:
            return operand
        if operand not in permuted:
            aligned = edit.reshape(operand, (1,) * (len(order) - operand.rank) + operand.shape)
            permuted[operand] = edit.permute(aligned, order)
        return permuted[operand]

    for call in plan:
        axis = {"dim": len(order) - 1} if call.is_a(*_SOFTMAX_VARIANTS) else {}
        permuted[call.output] = edit.rebuild(call, *map(permute_operand, call.args), **axis)
    return permuted[x]


@rule(aten.slice)
def fuse_consecutive_slices(edit: Editor, x: Value, axis: int) -> Replacement:
    """Replace two consecutive slices of the same axis with one."""
    inner = x.produced_by(aten.slice)
    if not inner or inner.dim != axis:
        return None
    outer = edit.root
    indices = get_slice_indices(inner)[outer.start : outer.end : outer.step]
    return edit.slice(inner.input, axis, indices[0], indices[-1] + 1, indices.step) if indices else None


@rule(aten.slice)
def fold_slice_of_cat(edit: Editor, x: Value, axis: int) -> Replacement:
    """Replace a slice of a `cat` with a slice of one operand, if it lies within that operand."""
    cat, indices = x.produced_by(aten.cat), get_slice_indices(edit.root)
    if not (cat and indices) or cat.dim != axis:
        return None
    start = 0
    for tensor in (tensor for tensor in cat.tensors if tensor.numel):
        if start <= indices[0] and indices[-1] < start + tensor.shape[axis] and tensor.dtype == x.dtype:
            return edit.slice(tensor, axis, indices[0] - start, indices[-1] + 1 - start, indices.step)
        start += tensor.shape[axis]
    return None


@rule(aten.cat)
def remove_empty_cat_operands(edit: Editor, tensors: Sequence[Value], axis: int) -> Replacement:
    """Remove the empty operands of a `cat`, and replace a `cat` of one operand with that operand."""
    nonempty = [tensor for tensor in tensors if tensor.numel]
    if not nonempty or len(nonempty) == len(tensors) > 1:
        return None
    return edit.cat([edit.cast(tensor, edit.root.output.dtype) for tensor in nonempty], axis)


@rule(aten.slice_scatter)
def fold_full_slice_scatter(edit: Editor, x: Value, source: Value) -> Replacement:
    """Replace a `slice_scatter` that overwrites its entire input with its source."""
    return edit.cast(source, x.dtype) if source.shape == x.shape else None


VIEW_RULES = (
    remove_noop_view,
    fuse_consecutive_reshapes,
    fuse_consecutive_permutes,
    convert_unit_permute_to_reshape,
    fuse_permutes_across_reshape,
    cancel_permutes_around_pointwise,
    fuse_consecutive_slices,
    fold_slice_of_cat,
    remove_empty_cat_operands,
    fold_full_slice_scatter,
)


def _can_absorb_permute(x: Value, order: Axes, plan: list[Call], depth: int = 8) -> bool:
    """Return whether `x` can be permuted by `order` at no cost. Append the calls to rebuild to `plan`, in order."""
    if x.is_constant or sum(size != 1 for size in x.shape) <= 1:
        return True
    call = x.producer
    if call and call.is_a(aten.permute) and x.rank == len(order):
        return [call.dims[axis] for axis in order] == sorted(order)
    if not (call and depth and x.has_one_user and x.rank == len(order)):
        return False
    if not (is_pointwise(call) or (call.is_a(*_SOFTMAX_VARIANTS) and call.dim == order[-1])):
        return False
    if call.bound.get("memory_format") or not all(
        _can_absorb_permute(operand, order, plan, depth - 1) for operand in call.operands
    ):
        return False
    plan.append(call)
    return True


def _factorize_shapes(a: Axes, b: Axes) -> tuple[list[int], list[list[int]], list[list[int]]] | None:
    """Return the coarsest common factorization of shapes `a` and `b`, and the factor indices of each of their axes."""
    sizes: list[int] = []
    left, right = list(a), list(b)
    factors_of_a: list[list[int]] = [[] for _ in a]
    factors_of_b: list[list[int]] = [[] for _ in b]
    i = j = 0
    while i < len(left) and j < len(right):
        if left[i] == 1:
            i += 1
        elif right[j] == 1:
            j += 1
        else:
            size = min(left[i], right[j])
            if left[i] % size or right[j] % size:
                return None
            factors_of_a[i].append(len(sizes))
            factors_of_b[j].append(len(sizes))
            sizes.append(size)
            left[i] //= size
            right[j] //= size
    return sizes, factors_of_a, factors_of_b
