"""Selecting the axis order of connected regions, so that the permutes at their boundaries cancel."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any

from lowerkit.common.decompositions.axes import coalesce_permutation
from lowerkit.common.patterns.views import is_pointwise
from lowerkit.common.rewrite import Call, Editor, Replacement, Value, aten, rule

from ..ops import DEQUANTIZE, QUANTIZE, cadence, rebuild_custom_op
from .lookup_tables import UNTAGGED_POINTWISE_OPS
from .qdq_propagation import get_outputs

type Permutation = Sequence[int]

_ELEMENTWISE_OPS = (
    QUANTIZE,
    DEQUANTIZE,
    cadence.requantize.per_tensor,
    cadence.quantized_relu.per_tensor,
    cadence.quantized_add.per_tensor,
    cadence.quantized_mul.per_tensor,
    *UNTAGGED_POINTWISE_OPS,
)
_SINGLE_AXIS_OPS = (aten.cat, aten.slice, aten.split_with_sizes, aten.glu, aten.index_select)
_REDUCTION_OPS = (aten.mean.dim, aten.sum.dim_IntList, aten.amax, aten.amin)
_MAX_FAST_PERMUTE_RANK = 5


@rule(aten.permute)
def select_region_layout(edit: Editor, x: Value, dims: Permutation) -> Replacement:
    """Permute a connected region of layout-agnostic nodes next to a `permute`, if that reduces the boundary permutes.

    The cost is the number of permutes, then their size in bytes.
    """
    candidates = [(x.producer, dims), *((user, _invert_permutation(dims)) for user in edit.root.output.users)]
    for seed, order in candidates:
        if not seed or not _is_layout_agnostic(seed, len(dims)) or (seed, *order) in edit.memo:
            continue
        region = _find_connected_region(seed, len(dims))
        edit.memo.update(dict.fromkeys((call, *order) for call in region))
        is_cheaper = _compute_layout_cost(region, order) < _compute_layout_cost(region, range(len(dims)))
        if is_cheaper and not _has_internal_permute(region):
            _permute_region(edit, region, order)
            return edit.root.output
    return None


@rule(cadence.quantized_linear.per_tensor)
def fold_permute_into_linear_weight(edit: Editor, x: Value, weight: Value) -> Replacement:
    """Remove the `permute` in `quantized_linear(reshape(permute(x)))` by permuting the constant weight's columns.

    The permuted axes must all lie within the flattened features.
    """
    view = x.produced_by(aten.reshape)
    permute = view.input.produced_by(aten.permute) if view and x.has_one_user else None
    if not permute or not permute.output.has_one_user or not weight.is_constant:
        return None
    shape, order = permute.output.shape, permute.dims
    first_axis = next(axis for axis, source in enumerate([*order, None]) if axis != source)
    if x.shape[-1] % math.prod(shape[first_axis:]):
        return None
    column_order = (1 + axis - first_axis for axis in _invert_permutation(order)[first_axis:])
    permuted_weight = weight.constant.reshape(-1, *shape[first_axis:]).permute(0, *column_order).reshape(weight.shape)
    return rebuild_custom_op(edit, edit.root, src=edit.reshape(permute.input, x.shape), weight=permuted_weight)


@rule(aten.split_with_sizes)
def remove_permute_before_split(edit: Editor, x: Value, sizes: list[int], axis: int) -> Replacement:
    """Replace `split(permute(x))` into size-1 chunks with a split of `x`, if the permute moves only the split axis."""
    view = x.produced_by(aten.reshape)
    permute = (view.input if view else x).produced_by(aten.permute)
    if not permute or not (x.has_one_user and permute.output.has_one_user) or set(sizes) != {1}:
        return None
    shape, outer_and_size = permute.output.shape, (math.prod(x.shape[:axis]), x.shape[axis])
    permuted_axis = next((a for a in range(len(shape)) if (math.prod(shape[:a]), shape[a]) == outer_and_size), None)
    if permuted_axis is None:
        return None
    source_axis = permute.dims[permuted_axis]
    chunk_shape = [1 if a == source_axis else size for a, size in enumerate(permute.input.shape)]
    if _changes_memory_order(chunk_shape, permute.dims):
        return None
    chunks = edit.call(aten.split_with_sizes, permute.input, sizes, source_axis)
    return [edit.reshape(chunk, (*x.shape[:axis], 1, *x.shape[axis + 1 :])) for chunk in chunks]


@rule(aten.split_with_sizes)
def hoist_permute_above_split(edit: Editor, x: Value, sizes: list[int], axis: int) -> Replacement:
    """Replace equal permutes of a split's outputs, such as queries and keys, with one permute and a split of axis 0.

    Every output must be permuted, and at most one in a different way.
    """
    outputs, outer_size = [y for y in edit.root.outputs if y], math.prod(x.shape[:axis])
    permutes = [(view.output if (view := y.only_user(aten.reshape)) else y).only_user(aten.permute) for y in outputs]
    permute_counts = collections.Counter(_get_permute_signature(permute) for permute in permutes if permute)
    if permute_counts.total() < len(sizes) or len(set(sizes)) > 1 or outer_size == 1:
        return None
    [((shape, order), count)] = permute_counts.most_common(1)
    split_axis = next((a for a in range(len(shape)) if math.prod(shape[:a]) == outer_size), None)
    if count < max(2, len(sizes) - 1) or split_axis is None or len(shape) >= _MAX_FAST_PERMUTE_RANK:
        return None
    stacked = edit.reshape(x, (*shape[:split_axis], len(sizes), *shape[split_axis:]))
    stacked = edit.permute(stacked, [split_axis, *(a + (a >= split_axis) for a in order)])
    chunks = (
        edit.reshape(y, stacked.shape[1:]) for y in edit.call(aten.split_with_sizes, stacked, [1] * len(sizes), 0)
    )
    return [edit.reshape(edit.permute(chunk, _invert_permutation(order)), y.shape) for chunk, y in zip(chunks, outputs)]


def _get_permute_signature(permute: Call) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the input shape and the order of `permute`, with adjacent axes coalesced."""
    shape, order = coalesce_permutation(permute.input.shape, permute.dims)
    return tuple(shape), tuple(order)


def _is_layout_agnostic(call: Call, rank: int) -> bool:
    if call.op == "output" or not call.has_static_shapes or call.output.is_constant:
        return False
    if call.is_a(*_REDUCTION_OPS):
        return bool(call.dim) and call.input.rank == rank
    if call.is_a(*_SINGLE_AXIS_OPS, aten.constant_pad_nd):
        return all(x.rank == rank for x in _get_layout_operands(call))
    is_elementwise = call.is_a(*_ELEMENTWISE_OPS) or (is_pointwise(call) and not call.bound.get("memory_format"))
    return is_elementwise and call.output.rank == rank


def _get_layout_operands(call: Call) -> list[Value]:
    """Return the operands that are permuted when the layout of `call` changes."""
    return [call.input] if call.is_a(aten.index_select) else call.operands


def _get_used_outputs(call: Call) -> list[Value]:
    return [y for y in get_outputs(call) if y]


def _find_connected_region(seed: Call, rank: int) -> set[Call]:
    region, worklist = {seed}, [seed]
    while worklist:
        call = worklist.pop()
        values = (*_get_layout_operands(call), *_get_used_outputs(call))
        for other in (
            other for x in values if x.rank == rank and not x.is_constant for other in (x.producer, *x.users)
        ):
            if other and other not in region and _is_layout_agnostic(other, rank):
                region.add(other)
                worklist.append(other)
    return region


def _is_region_input(x: Value, region: set[Call], rank: int) -> bool:
    return not x.is_constant and not (x.rank == rank and x.producer in region)


def _has_internal_permute(region: set[Call]) -> bool:
    permutes = (x.produced_by(aten.permute) for call in region for x in call.operands)
    return any(permute and permute.input.producer in region for permute in permutes)


def _iterate_boundary_permutes(
    region: set[Call], order: Permutation
) -> Iterator[tuple[Sequence[int], Permutation, Value]]:
    """Yield the input shape, the order and the value of each boundary permute that `region` needs in layout `order`."""
    rank = len(order)
    for x in {x for call in region for x in _get_layout_operands(call) if _is_region_input(x, region, rank)}:
        permute = x.produced_by(aten.permute) if x.rank == rank else None
        if permute and not all(user in region for user in x.users):
            yield permute.input.shape, permute.dims, x
            if list(order) == sorted(order):
                continue
        if permute:
            yield permute.input.shape, [permute.dims[axis] for axis in order], x
        else:
            yield (1,) * (rank - x.rank) + x.shape, order, x
    inverse = _invert_permutation(order)
    for call in region:
        for y in _get_used_outputs(call):
            permuted_shape = [_get_keepdim_shape(call, y)[axis] for axis in order]
            permutes, has_other_users = _find_external_users(y, region, rank)
            yield from ((permuted_shape, [inverse[axis] for axis in user.dims], y) for user in permutes)
            if has_other_users:
                yield permuted_shape, inverse, y


def _compute_layout_cost(region: set[Call], order: Permutation) -> tuple[int, int]:
    permutes = _iterate_boundary_permutes(region, order)
    sizes = [x.nbytes for shape, dims, x in permutes if _changes_memory_order(shape, dims)]
    return len(sizes), sum(sizes)


def _permute_region(edit: Editor, region: set[Call], order: Permutation) -> None:
    """Emit `region` again with its axes in `order`, and merge the permutes at its boundary."""
    rank, inverse, permuted = len(order), _invert_permutation(order), dict[Value, Value]()

    def permute_argument(x: Any) -> Any:
        if isinstance(x, list) and all(isinstance(item, Value) for item in x):
            return list(map(permute_argument, x))
        if isinstance(x, Value) and x.rank and x not in permuted:
            if x.rank == rank and (permute := x.produced_by(aten.permute)):
                permuted[x] = edit.permute(permute.input, [permute.dims[axis] for axis in order])
            else:
                permuted[x] = edit.permute(edit.reshape(x, (1,) * (rank - x.rank) + x.shape), order)
        return permuted.get(x, x) if isinstance(x, Value) else x

    for call in sorted(region, key=lambda call: call.node):
        with edit.inserting_before(call):
            overrides = {name: permute_argument(x) for name, x in call.bound.items() if name != "index"}
            overrides |= _permute_axis_arguments(call, order)
            if call.op.namespace == "cadence":
                rebuilt = rebuild_custom_op(edit, call, None, [call.output.shape[axis] for axis in order], **overrides)
            else:
                rebuilt = edit.rebuild(call, **overrides)
            for y, replacement in zip(get_outputs(call), [rebuilt] if isinstance(rebuilt, Value) else rebuilt):
                if not y:
                    continue
                permuted |= {y: replacement} if y.rank == rank else {}
                permutes, has_other_users = _find_external_users(y, region, rank)
                for user in permutes:
                    edit.replace(user.output, edit.permute(replacement, [inverse[axis] for axis in user.dims]))
                if has_other_users:
                    edit.replace(y, edit.reshape(edit.permute(replacement, inverse), y.shape))


def _find_external_users(y: Value, region: set[Call], rank: int) -> tuple[list[Call], bool]:
    """Return the permutes of `y` outside `region`, and whether `y` has any other user outside it."""
    external_users = [user for user in y.users if user not in region or y.rank != rank]
    permutes = [user for user in external_users if user.is_a(aten.permute) and y.rank == rank]
    return permutes, len(permutes) < len(external_users)


def _permute_axis_arguments(call: Call, order: Permutation) -> dict[str, Any]:
    inverse = _invert_permutation(order)
    if call.is_a(*_REDUCTION_OPS):
        return {"dim": sorted(inverse[axis] for axis in call.dim), "keepdim": True}
    if call.is_a(aten.constant_pad_nd):
        pairs = [*zip(call.pad[::2], call.pad[1::2]), *[(0, 0)] * len(order)][: len(order)][::-1]
        return {"pad": [size for axis in reversed(order) for size in pairs[axis]]}
    return {"dim": inverse[call.dim]} if call.is_a(*_SINGLE_AXIS_OPS) else {}


def _get_keepdim_shape(call: Call, y: Value) -> Sequence[int]:
    """Return the shape of the output `y`, as with `keepdim=True` if `call` is a reduction."""
    if call.is_a(*_REDUCTION_OPS):
        return [1 if axis in call.dim else size for axis, size in enumerate(call.input.shape)]
    return y.shape


def _changes_memory_order(shape: Sequence[int], order: Permutation) -> bool:
    non_unit_axes = [axis for axis in order if shape[axis] != 1]
    return non_unit_axes != sorted(non_unit_axes)


def _invert_permutation(order: Permutation) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
