"""Permutes and broadcasts within the target's rank limit, by coalescing adjacent axes."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache

from ..rewrite import Editor, Value, aten, is_same_shape, is_same_size
from ..rewrite.shape_inference import Size

type Shape = Sequence[Size]
type Order = tuple[int, ...]

RESHAPE_OPS = (aten.reshape, aten.unsqueeze, aten.squeeze)
PREFERRED_RANK = 4
"""The rank that every accelerator runs efficiently. It suffices to swap any two groups of adjacent axes."""


def supports_rank(edit: Editor, rank: int) -> bool:
    """Return whether the target supports tensors of rank `rank`."""
    return edit.target.max_rank is None or rank <= edit.target.max_rank


def get_non_unit_axes(shape: Shape) -> list[int]:
    """Return the axes whose size is not 1. Unit axes do not affect the memory layout."""
    return [axis for axis, size in enumerate(shape) if not is_same_size(size, 1)]


def remove_unit_sizes(shape: Shape) -> list[Size]:
    return [size for size in shape if not is_same_size(size, 1)]


def align_shape(shape: Shape, rank: int) -> list[Size]:
    """Prepend unit sizes to `shape` up to `rank`, as broadcasting does."""
    return [1] * (rank - len(shape)) + list(shape)


def group_adjacent_axes(axes: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    """Group consecutive `axes` that have the same `key`."""
    return [list(group) for _, group in itertools.groupby(axes, key)]


def merge_shape(shape: Shape, groups: Iterable[Iterable[int]]) -> list[Size]:
    """Return the shape that has one axis for each of `groups`."""
    return [math.prod(shape[axis] for axis in group) for group in groups]


def reshape_from_source(edit: Editor, x: Value, shape: Shape) -> Value:
    """Reshape `x` to `shape`, bypassing the reshapes that produce `x`, whose rank may exceed the limit."""
    while not is_same_shape(x.shape, shape) and (call := x.produced_by(*RESHAPE_OPS)):
        x = call.input
    return edit.reshape(x, shape)


def coalesce_permutation(shape: Shape, order: Sequence[int]) -> tuple[list[Size], list[int]]:
    """Return the shape and the permutation of the equivalent permute with the fewest axes."""
    non_unit_axes = get_non_unit_axes(shape)
    permutation = [non_unit_axes.index(axis) for axis in order if axis in non_unit_axes]
    output_groups = group_adjacent_axes(permutation, lambda axis: axis - permutation.index(axis))
    input_groups = sorted(output_groups)
    merged_shape = merge_shape([shape[axis] for axis in non_unit_axes], input_groups)
    return merged_shape, [input_groups.index(group) for group in output_groups]


def emit_permute(edit: Editor, x: Value, shape: Shape, order: Sequence[int], output_shape: Shape) -> Value:
    """Emit `x.reshape(shape).permute(order).reshape(output_shape)` within the rank limit, omitting no-op permutes."""
    sizes, permutation = coalesce_permutation(shape, order)
    if len(permutation) > 1 and (unmerged := _emit_unmerged_permute(edit, x, shape, order, output_shape)):
        return unmerged
    while len(permutation) > 1:
        plan_permute = _plan_single_permute if supports_rank(edit, len(permutation)) else _plan_partial_permute
        groups, group_order = plan_permute(tuple(permutation))
        x = edit.permute(reshape_from_source(edit, x, merge_shape(sizes, groups)), group_order)
        applied_order = [axis for group in group_order for axis in groups[group]]
        sizes, permutation = coalesce_permutation(
            [sizes[axis] for axis in applied_order], [applied_order.index(axis) for axis in permutation]
        )
    return reshape_from_source(edit, x, output_shape)


def emit_elementwise(
    edit: Editor, operands: Sequence[Value], shapes: Sequence[Shape], output_shape: Shape, emit_op: Callable[..., Value]
) -> Value:
    """Emit the broadcasting operator `emit_op` on `operands`, viewed as `shapes`, within the rank limit.

    The result has the elements of `output_shape` in row-major order, on merged axes.
    """
    operands, aligned_shapes = list(operands), [align_shape(shape, len(output_shape)) for shape in shapes]
    while True:
        broadcast_patterns = [tuple(is_same_size(size, 1) for size in sizes) for sizes in zip(*aligned_shapes)]
        groups = group_adjacent_axes(get_non_unit_axes(output_shape), broadcast_patterns.__getitem__)
        groups = _split_groups(groups) or [[]]
        if supports_rank(edit, len(groups)):
            merged_shapes = [merge_shape(shape, groups) for shape in aligned_shapes]
            return emit_op(*(reshape_from_source(edit, x, shape) for x, shape in zip(operands, merged_shapes)))
        # Broadcast and non-broadcast axes alternate too often. Merge the two groups that need the smallest expand.
        candidates = [
            [_expand_axes(aligned_shape, output_shape, a + b) for aligned_shape in aligned_shapes]
            for a, b in itertools.pairwise(groups)
        ]
        expanded_shapes = min(candidates, key=lambda candidate: sum(map(math.prod, candidate)))
        operands = [emit_broadcast(edit, *arguments) for arguments in zip(operands, aligned_shapes, expanded_shapes)]
        aligned_shapes = expanded_shapes


def emit_broadcast(edit: Editor, x: Value, shape: Shape, output_shape: Shape) -> Value:
    """Expand `x`, viewed as `shape`, to `output_shape` within the rank limit. The result has merged axes."""
    shape = align_shape(shape, len(output_shape))
    while expanded_axes := [axis for axis in get_non_unit_axes(output_shape) if is_same_size(shape[axis], 1)]:
        groups = group_adjacent_axes(get_non_unit_axes(output_shape), expanded_axes.__contains__)
        if not supports_rank(edit, len(groups)):
            expanded_axes = next(group for group in groups if group[0] in expanded_axes)
            groups = [list(range(expanded_axes[0])), expanded_axes, list(range(expanded_axes[-1] + 1, len(shape)))]
        expanded_shape = [output_shape[axis] if axis in expanded_axes else size for axis, size in enumerate(shape)]
        x = edit.expand(reshape_from_source(edit, x, merge_shape(shape, groups)), merge_shape(expanded_shape, groups))
        shape = expanded_shape
    return x


def _expand_axes(shape: Shape, output_shape: Shape, axes: Sequence[int]) -> list[Size]:
    """Return `shape` with all of `axes` at their size in `output_shape`, unless all of them are unit axes."""
    has_non_unit_axis = not set(axes).isdisjoint(get_non_unit_axes(shape))
    return [output_shape[axis] if has_non_unit_axis and axis in axes else size for axis, size in enumerate(shape)]


def _emit_unmerged_permute(
    edit: Editor, x: Value, shape: Shape, order: Sequence[int], output_shape: Shape
) -> Value | None:
    """Emit the permute on unmerged axes if the rank allows, which saves reshapes and lets other rules cancel it."""
    non_unit_axes = get_non_unit_axes(shape)
    sizes = [shape[axis] for axis in non_unit_axes]
    permutation = [non_unit_axes.index(axis) for axis in order if axis in non_unit_axes]
    matches_input = supports_rank(edit, x.rank) and is_same_shape(remove_unit_sizes(x.shape), sizes)
    matches_output = supports_rank(edit, len(output_shape)) and is_same_shape(
        remove_unit_sizes(output_shape), [sizes[axis] for axis in permutation]
    )
    if len(sizes) > PREFERRED_RANK or not (matches_input or matches_output):
        return None
    if not matches_input:
        x = reshape_from_source(edit, x, align_shape(sizes, len(output_shape)))
    input_axes = get_non_unit_axes(x.shape)
    output_axes = get_non_unit_axes(output_shape) if matches_output and len(output_shape) == x.rank else input_axes
    permuted_axes = (input_axes[axis] for axis in permutation)
    unit_axes = (axis for axis in range(x.rank) if axis not in input_axes)
    full_order = [next(permuted_axes if axis in output_axes else unit_axes) for axis in range(x.rank)]
    return edit.reshape(edit.permute(x, full_order), output_shape)


def _split_groups(groups: list[list[int]]) -> list[list[int]]:
    """Split `groups` again up to the preferred rank: accelerators tile the last three axes and pad small ones."""
    rank = PREFERRED_RANK if sum(map(len, groups)) <= PREFERRED_RANK else PREFERRED_RANK - 1
    while len(groups) < rank and (splittable := [index for index, group in enumerate(groups) if len(group) > 1]):
        index = splittable[-1]
        groups = [*groups[:index], groups[index][:-1], groups[index][-1:], *groups[index + 1 :]]
    return groups


def _plan_single_permute(order: Order) -> tuple[list[range], Order]:
    """Return the axis groups and the permutation that perform `order` in one permute."""
    return [range(axis, axis + 1) for axis in range(len(order))], order


@lru_cache(maxsize=256)
def _plan_partial_permute(order: Order) -> tuple[list[range], Order]:
    """Return the permute of four axis groups that makes the most axes adjacent to their final neighbors."""
    rank, adjacent_pairs = len(order), set(itertools.pairwise(order))

    def score_candidate(candidate: tuple[list[range], Order]) -> tuple[int, bool]:
        groups, group_order = candidate
        adjacent_count = sum(
            (groups[a][-1], groups[b][0]) in adjacent_pairs for a, b in itertools.pairwise(group_order)
        )
        # A permute that keeps the last axis is much faster on accelerators.
        return adjacent_count, group_order[-1] == PREFERRED_RANK - 1

    boundaries = itertools.combinations(range(1, rank), PREFERRED_RANK - 1)
    groupings = ([range(*span) for span in itertools.pairwise((0, *boundary, rank))] for boundary in boundaries)
    return max(itertools.product(groupings, itertools.permutations(range(PREFERRED_RANK))), key=score_candidate)
