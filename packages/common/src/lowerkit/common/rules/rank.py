"""Keeping every operator within the target's rank limit.

Each rule computes one operator on merged axes, between two reshapes. The reshapes between adjacent operators then
cancel, so no high-rank tensor remains inside a chain of them.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from ..decompositions.axes import (
    align_shape,
    emit_broadcast,
    emit_elementwise,
    emit_permute,
    get_non_unit_axes,
    group_adjacent_axes,
    merge_shape,
    reshape_from_source,
    supports_rank,
)
from ..decompositions.contraction import emit_contraction
from ..decompositions.einsum_equation import get_matmul_subscripts
from ..decompositions.labeled_tensors import PERMUTE_OPS, get_permutation
from ..patterns.views import is_pointwise
from ..rewrite import ANY, Call, Editor, GraphModulePass, Replacement, Value, aten, decline, rule
from .canonical import CANONICALIZATION_RULES
from .indexing import normalize_index_write
from .views import VIEW_RULES

_REDUCTION_OPS = (
    *(aten.sum, aten.mean, aten.amax, aten.amin, aten.var, aten.std, aten.var_mean, aten.std_mean),
    *(aten.logsumexp, aten.linalg_vector_norm, aten.any, aten.all, aten.argmax, aten.argmin),
    *(aten.max.dim, aten.min.dim, aten.max.default, aten.min.default),
)
_AXIS_OPS = (
    *(aten.softmax, aten._softmax, aten.log_softmax, aten._log_softmax, aten.cumsum, aten.cumprod, aten.glu),
    *(aten.slice, aten.slice_scatter, aten.select, aten.index_select, aten.cat, aten.flip, aten.roll),
    *(aten.split, aten.split_with_sizes, aten.chunk, aten.tensor_split, aten.unbind, aten.topk, aten.sort),
)
_UNTAGGED_POINTWISE_OPS = (
    *(aten.masked_fill, aten.where.self, aten.where.ScalarOther, aten.where.ScalarSelf, aten.floor_divide, aten.rsub),
    *(aten.gelu, aten.leaky_relu, aten.hardswish, aten.hardsigmoid, aten.hardtanh, aten.relu6),
    *(aten.elu, aten.mish, aten.softplus, aten.log_sigmoid),
)


def _define_rank_rule(*ops: Any) -> Callable[[Callable[..., Replacement]], Any]:
    """Return a decorator for a rule that applies only if an operand or the output exceeds the target's `max_rank`."""

    def create_rule(function: Callable[..., Replacement]) -> Any:
        def apply_if_over_rank(edit: Editor) -> Replacement:
            root = edit.root
            tensors = [x for x in (root.output, *root.operands) if x.is_tensor]
            if all(supports_rank(edit, x.rank) for x in tensors) or root.output.is_constant:
                return None
            if not root.has_static_shapes:
                return decline(
                    f"a tensor exceeds max_rank={edit.target.max_rank}, and merging axes requires static shapes"
                )
            return function(edit, root) if all(x.numel for x in tensors) else None

        apply_if_over_rank.__name__, apply_if_over_rank.__doc__ = function.__name__, function.__doc__
        return rule(*ops, dynamic=True)(apply_if_over_rank)

    return create_rule


@_define_rank_rule(*PERMUTE_OPS)
def merge_permuted_axes(edit: Editor, call: Call) -> Replacement:
    """Merge the axes that a permute keeps adjacent. If the rank is still too high, emit several permutes."""
    return emit_permute(edit, call.input, call.input.shape, get_permutation(call), call.output.shape)


@_define_rank_rule(aten.expand)
def merge_expanded_axes(edit: Editor, call: Call) -> Replacement:
    """Merge the adjacent axes of an `expand` that are all broadcast or all kept, if its rank is too high."""
    return reshape_from_source(
        edit, emit_broadcast(edit, call.input, call.input.shape, call.output.shape), call.output.shape
    )


@_define_rank_rule(aten.repeat, aten.tile)
def merge_repeated_axes(edit: Editor, call: Call) -> Replacement:
    """Replace a `repeat` or `tile` whose rank is too high with an `expand` of new axes."""
    output_shape = call.output.shape
    sizes = align_shape(call.input.shape, len(output_shape))
    expanded_shape = [factor for size, total in zip(sizes, output_shape) for factor in (total // size, size)]
    return reshape_from_source(
        edit,
        emit_broadcast(edit, call.input, [factor for size in sizes for factor in (1, size)], expanded_shape),
        output_shape,
    )


@_define_rank_rule(ANY)
def merge_pointwise_axes(edit: Editor, call: Call) -> Replacement:
    """Merge the adjacent axes of a pointwise operator that have the same broadcast pattern, if its rank is too high."""
    if not (is_pointwise(call) or call.is_a(*_UNTAGGED_POINTWISE_OPS)) or call.bound.get("memory_format"):
        return None
    if call.is_a(aten.floor_divide) and not call.output.dtype.is_floating_point:
        return None  # At a high rank it runs on the CPU, where it is exact.
    # A 0-d operand stays 0-d, because it takes part in type promotion as a scalar.
    operands_by_name = {name: x for name, x in call.bound.items() if isinstance(x, Value) and x.is_tensor and x.rank}
    operands, shape = list(operands_by_name.values()), call.output.shape

    def emit_op(*views: Value) -> Value:
        return edit.rebuild(call, **dict(zip(operands_by_name, views)))

    return reshape_from_source(
        edit, emit_elementwise(edit, operands, [x.shape for x in operands], shape, emit_op), shape
    )


@_define_rank_rule(aten._to_copy, torch.ops.dim_order_ops._to_dim_order_copy)
def merge_cast_axes(edit: Editor, call: Call) -> Replacement:
    """Merge all axes of a cast except the last, if its rank is too high."""
    x = call.input
    is_demoted = not edit.precision.is_single and torch.float64 in (x.dtype, call.output.dtype)
    if x.dtype == call.output.dtype or is_demoted:  # `demote_float64_to_float32` would undo this.
        return None
    return reshape_from_source(
        edit, edit.cast(reshape_from_source(edit, x, [x.numel // x.shape[-1], x.shape[-1]]), call.output.dtype), x.shape
    )


@_define_rank_rule(*_REDUCTION_OPS)
def merge_reduced_axes(edit: Editor, call: Call) -> Replacement:
    """Merge the adjacent axes of a reduction that are all reduced or all kept, if its rank is too high.

    If too many axes remain, the reduced ones are permuted to the end.
    """
    x, dim_argument = call.input, call.bound.get("dim")
    if dim_argument is None or dim_argument == []:
        return _restore_output_shapes(edit, call, edit.rebuild(call, reshape_from_source(edit, x, [x.numel])))
    reduced = _normalize_axes(dim_argument)
    groups = group_adjacent_axes(sorted({*get_non_unit_axes(x.shape), reduced[0]}), reduced.__contains__)
    if not supports_rank(edit, len(groups)):
        groups = [[axis for axis in range(x.rank) if axis not in reduced], sorted(reduced)]
    order = [axis for group in groups for axis in group]
    axes = [index for index, group in enumerate(groups) if group[0] in reduced]
    x = emit_permute(edit, x, x.shape, order, merge_shape(x.shape, groups))
    return _restore_output_shapes(
        edit, call, edit.rebuild(call, x, dim=axes if isinstance(dim_argument, list) else axes[0])
    )


@_define_rank_rule(*_AXIS_OPS)
def merge_untouched_axes(edit: Editor, call: Call) -> Replacement:
    """Merge the axes before, between and after those that an operator works along, if its rank is too high."""
    name = "dims" if "dims" in call.bound else "dim"
    dim_argument = call.bound[name]
    high_rank_operands = [x for x in call.operands if not supports_rank(edit, x.rank)]
    axes = _normalize_axes(dim_argument)
    if call.is_a(aten.cat) and len(high_rank_operands) < len(call.operands):
        return None
    groups = _group_other_axes(high_rank_operands[0].shape, axes)
    if not supports_rank(edit, len(groups)):
        return _emit_per_axis(edit, call)
    views = {x: reshape_from_source(edit, x, merge_shape(x.shape, groups)) for x in high_rank_operands}
    arguments = {key: _substitute_values(arg, views) for key, arg in call.bound.items()}
    merged_axes = [groups.index([axis]) for axis in axes]
    return _restore_output_shapes(
        edit,
        call,
        edit.rebuild(call, **arguments | {name: merged_axes if isinstance(dim_argument, list) else merged_axes[0]}),
    )


@_define_rank_rule(aten.index_copy.default, aten.index_put.default)
def merge_untouched_axes_of_index_write(edit: Editor, call: Call) -> Replacement:
    """Merge the axes before and after the indexed axis of `index_copy` or `index_put`, if its rank is too high."""
    if not (write := normalize_index_write(edit)):
        return None
    axis, index, source = write
    x, rows = (
        reshape_from_source(
            edit, tensor, [math.prod(tensor.shape[:axis]), tensor.shape[axis], math.prod(tensor.shape[axis + 1 :])]
        )
        for tensor in (call.input, source)
    )
    index_arguments = (1, index) if call.is_a(aten.index_copy) else ([None, index],)
    return reshape_from_source(edit, edit.rebuild(call, x, *index_arguments, rows), call.output.shape)


@_define_rank_rule(aten.linear, aten.tril, aten.triu, aten.layer_norm, aten.rms_norm)
def merge_leading_axes(edit: Editor, call: Call) -> Replacement:
    """Merge the leading axes of an operator that works on the trailing ones, if its rank is too high."""
    x = call.input
    trailing_rank = 2 if call.is_a(aten.tril, aten.triu) else len(call.bound.get("normalized_shape", [1]))
    leading_rank = x.rank - trailing_rank
    if not supports_rank(edit, x.rank - leading_rank + 1):
        return None
    return _restore_output_shapes(
        edit,
        call,
        edit.rebuild(call, reshape_from_source(edit, x, [math.prod(x.shape[:leading_rank]), *x.shape[leading_rank:]])),
    )


@_define_rank_rule(aten.matmul)
def merge_matmul_batch_axes(edit: Editor, call: Call) -> Replacement:
    """Merge the batch axes of a `matmul` into at most two, if its rank is too high."""
    return emit_contraction(edit, call.args, *get_matmul_subscripts(*(x.shape for x in call.args)), call.output)


@_define_rank_rule(aten.pad, aten.constant_pad_nd)
def merge_unpadded_axes(edit: Editor, call: Call) -> Replacement:
    """Replace a constant `pad` whose rank is too high with one rank-3 `pad` per padded axis."""
    if call.bound.get("mode", "constant") != "constant":
        return None
    x, shape = call.input, list(call.input.shape)
    for axis, before, after in zip(reversed(range(x.rank)), call.pad[::2], call.pad[1::2]):
        if before or after:
            x = reshape_from_source(edit, x, [math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])])
            x = edit.rebuild(call, x, [0, 0, before, after])
            shape[axis] += before + after
    return reshape_from_source(edit, x, shape)


@rule(aten.repeat_interleave.self_int)
def lower_repeat_interleave(edit: Editor, x: Value, count: int, axis: int | None) -> Replacement:
    """Replace `repeat_interleave` with a rank-3 `expand`, if its decomposition would exceed `max_rank`."""
    if supports_rank(edit, x.rank + 1) or axis is None or not edit.root.output.numel:
        return None
    outer, inner = math.prod(x.shape[: axis + 1]), math.prod(x.shape[axis + 1 :])
    return reshape_from_source(
        edit, emit_broadcast(edit, x, [outer, 1, inner], [outer, count, inner]), edit.root.output.shape
    )


@rule(aten.pixel_shuffle, aten.pixel_unshuffle)
def lower_pixel_shuffle(edit: Editor, x: Value, factor: int) -> Replacement:
    """Replace a pixel shuffle with permutes within `max_rank`, if the target has no kernel for it.

    PyTorch's decomposition has a permute of rank 6.
    """
    output_shape = edit.root.output.shape
    if supports_rank(edit, x.rank + 2) or not x.numel or (edit.target.has_pixel_shuffle and x.rank == 4):
        return None
    if edit.root.is_a(aten.pixel_shuffle):
        return emit_permute(
            edit, x, [math.prod(output_shape[:-2]), factor, factor, *x.shape[-2:]], [0, 3, 1, 4, 2], output_shape
        )
    input_shape = [math.prod(x.shape[:-2]), output_shape[-2], factor, output_shape[-1], factor]
    return emit_permute(edit, x, input_shape, [0, 2, 4, 1, 3], output_shape)


class ReduceRank(GraphModulePass):
    """Merges adjacent axes, so that no operator exceeds the target's `max_rank`."""

    rules = (
        *CANONICALIZATION_RULES,
        *VIEW_RULES,
        merge_permuted_axes,
        merge_expanded_axes,
        merge_repeated_axes,
        merge_pointwise_axes,
        merge_cast_axes,
        merge_reduced_axes,
        merge_untouched_axes,
        merge_untouched_axes_of_index_write,
        merge_leading_axes,
        merge_matmul_batch_axes,
        merge_unpadded_axes,
        lower_repeat_interleave,
        lower_pixel_shuffle,
    )


def _normalize_axes(axes: int | list[int]) -> list[int]:
    return axes if isinstance(axes, list) else [axes]


def _group_other_axes(shape: Sequence[int], axes: Collection[int]) -> list[list[int]]:
    """Return one group for each of `axes`, and one for each run of other axes."""
    return group_adjacent_axes(
        sorted({*get_non_unit_axes(shape), *axes}), lambda axis: axis if axis in axes else None
    ) or [[]]


def _emit_per_axis(edit: Editor, call: Call) -> Value | None:
    """Emit a `flip` or `roll` over several axes as one call per axis."""
    if len(call.bound.get("dims", ())) < 2:
        return None
    x = call.input
    for index, axis in enumerate(call.dims):
        shifts = {"shifts": [call.shifts[index]]} if call.is_a(aten.roll) else {}
        x = edit.rebuild(call, x, dims=[axis], **shifts)
    return x


def _substitute_values(arg: Any, views: dict[Value, Value]) -> Any:
    if isinstance(arg, list):
        return [_substitute_values(item, views) for item in arg]
    return views.get(arg, arg) if isinstance(arg, Value) else arg


def _restore_output_shapes(edit: Editor, call: Call, results: Any) -> Replacement:
    """Reshape the `results` of a rebuilt call to the output shapes of `call`."""
    if isinstance(results, Value):
        return reshape_from_source(edit, results, call.output.shape)
    return [old and reshape_from_source(edit, new, old.shape) for old, new in zip(call.outputs, results)]
