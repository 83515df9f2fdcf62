"""Converting equivalent operators to one canonical form, so that other rules match a single operator."""

from collections.abc import Sequence
from typing import Any

import torch

from ..rewrite import ANY, Editor, Replacement, Value, aten, is_same_shape, rule

_DIM_ORDER_OPS = torch.ops.dim_order_ops
_ZERO_FACTORY_OPS = (aten.zeros_like, aten.new_zeros, aten.zero, aten.empty_like, aten.new_empty)
_ONE_FACTORY_OPS = (aten.ones_like, aten.new_ones)


@rule(aten._assert_tensor_metadata, dynamic=True)
def remove_dtype_assertion(edit: Editor) -> Replacement:
    """Remove the `_assert_tensor_metadata` that export inserts before each cast, since the graph fixes every dtype."""
    return ()


@rule(aten.alias, aten.detach, aten.lift_fresh_copy, aten.clone, aten.contiguous, dynamic=True)
def remove_copy(edit: Editor, x: Value) -> Replacement:
    """Replace `clone`, `alias`, `detach` or `contiguous` with its input, unless the copy is observable."""
    return None if _is_copy_observable(edit) else x


@rule(_DIM_ORDER_OPS._clone_dim_order, _DIM_ORDER_OPS._to_dim_order_copy, dynamic=True)
def remove_edge_copy(edit: Editor, x: Value) -> Replacement:
    """Replace an Edge copy that keeps the dtype and the dim order with its input, unless the copy is observable."""
    result = edit.root.output
    is_contiguous = x.node.meta["val"].is_contiguous() and result.node.meta["val"].is_contiguous()
    return x if x.dtype == result.dtype and is_contiguous and not _is_copy_observable(edit) else None


@rule(aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout, dynamic=True)
def remove_inactive_dropout(edit: Editor, x: Value, p: float, train: bool) -> Replacement:
    """Replace a dropout with its input if `train` is false or `p` is 0."""
    return None if train and p else x


@rule(aten.to, aten.type_as, aten._to_copy, dynamic=True)
def canonicalize_cast(edit: Editor, x: Value) -> Replacement:
    """Replace `to` and `type_as` with `_to_copy`, and remove a cast to the same dtype."""
    dtype = edit.root.output.dtype
    if _is_copy_observable(edit) or (edit.root.is_a(aten._to_copy) and x.dtype != dtype):
        return None
    return edit.cast(x, dtype)


@rule(*_ZERO_FACTORY_OPS, *_ONE_FACTORY_OPS, aten.full_like, aten.new_full, aten.fill.Scalar)
def canonicalize_tensor_factory(edit: Editor) -> Replacement:
    """Replace `zeros_like`, `new_full` and similar operators, which use only their input's shape, with `full`."""
    root = edit.root
    value = root.bound.get("fill_value", root.bound.get("value", int(root.is_a(*_ONE_FACTORY_OPS))))
    return edit.call(aten.full, list(root.output.shape), value, dtype=root.output.dtype)


@rule(aten.copy.default, aten.fill.Tensor)
def canonicalize_assignment(edit: Editor, destination: Value, source: Any) -> Replacement:
    """Replace `copy` or `fill` of an entire tensor with its source, cast and expanded."""
    if not isinstance(source, Value):
        return edit.call(aten.full, list(destination.shape), source, dtype=destination.dtype)
    source = edit.reshape(source, source.shape[max(source.rank - destination.rank, 0) :])
    return edit.expand(edit.cast(source, destination.dtype), destination.shape)


@rule(aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze, aten.view_as, aten.reshape_as, aten.ravel)
def canonicalize_reshape(edit: Editor, x: Value) -> Replacement:
    """Replace `flatten`, `squeeze`, `unsqueeze` and similar operators with `reshape`."""
    return edit.reshape(x, edit.root.output.shape)


@rule(aten.transpose.int, aten.swapaxes, aten.swapdims, aten.t, aten.mT, aten.numpy_T, aten.movedim, dynamic=True)
def canonicalize_permute(edit: Editor, x: Value, *axes: Any) -> Replacement:
    """Replace `transpose`, `movedim` and similar operators with `permute`."""
    # Running the operator on a tensor whose sizes identify its axes yields the permutation.
    probe = torch.empty([axis + 2 for axis in range(x.rank)], device="meta")
    return edit.permute(x, [size - 2 for size in edit.root.op(probe, *axes).shape])


@rule(aten.expand_as, aten.broadcast_to)
def canonicalize_expand(edit: Editor, x: Value) -> Replacement:
    """Replace `expand_as` and `broadcast_to` with `expand`."""
    return edit.expand(x, edit.root.output.shape)


@rule(aten.narrow.default)
def canonicalize_narrow(edit: Editor, x: Value, axis: int, start: int, length: int) -> Replacement:
    """Replace `narrow` with `slice`."""
    start += x.shape[axis] if start < 0 else 0
    return edit.slice(x, axis, start, start + length)


@rule(aten.concat.default, aten.concatenate.default, dynamic=True)
def canonicalize_cat(edit: Editor, tensors: Sequence[Value], axis: int) -> Replacement:
    """Replace `concat` and `concatenate` with `cat`."""
    return edit.call(aten.cat, tensors, axis)


@rule(aten.add, aten.sub, aten.mul, aten.div.Tensor, aten.div.Scalar, dynamic=True)
def remove_identity_arithmetic(edit: Editor, lhs: Any, rhs: Any) -> Replacement:
    """Replace `x + 0`, `x - 0`, `x * 1` and `x / 1` with `x` if the shape and dtype are unchanged."""
    root = edit.root
    if not root.output.is_tensor:
        return None
    identity = 0 if root.is_a(aten.add, aten.sub) else 1
    is_commutative = root.is_a(aten.mul) or (root.is_a(aten.add) and root.alpha == 1)
    for operand, other in [(lhs, rhs), (rhs, lhs)][: 1 + is_commutative]:
        if (
            _has_same_tensor_type(operand, root.output)
            and not operand.is_constant
            and _is_filled_with(edit, other, identity)
        ):
            return operand
    return None


@rule(ANY)
def remove_expand_before_pointwise(edit: Editor) -> Replacement:
    """Remove an `expand` from an operand of a pointwise operator if broadcasting gives the same output shape."""
    root = edit.root
    if torch.Tag.pointwise not in getattr(root.op, "tags", ()) or len(root.operands) < 2 or not root.output.is_tensor:
        return None
    for name, x in root.bound.items():
        expand = x.produced_by(aten.expand) if isinstance(x, Value) else None
        # A 0-d tensor would take part in type promotion as a scalar.
        if expand and expand.input.rank:
            other_shapes = [other.shape for other in root.operands if other != x]
            if torch.broadcast_shapes(expand.input.shape, *other_shapes) == root.output.shape:
                return edit.rebuild(root, **{name: expand.input})
    return None


CANONICALIZATION_RULES = (
    remove_dtype_assertion,
    remove_copy,
    remove_edge_copy,
    remove_inactive_dropout,
    canonicalize_cast,
    canonicalize_tensor_factory,
    canonicalize_assignment,
    canonicalize_reshape,
    canonicalize_permute,
    canonicalize_expand,
    canonicalize_narrow,
    canonicalize_cat,
    remove_identity_arithmetic,
    remove_expand_before_pointwise,
)


def _is_copy_observable(edit: Editor) -> bool:
    """Return whether the root's memory format, or the fact that it allocates new memory, is observable."""
    root = edit.root
    is_channels_last = root.bound.get("memory_format") in (torch.channels_last, torch.channels_last_3d)
    is_subgraph_output = edit.region.outer is not None and root.output.is_output
    is_reinterpreted = any(user.is_a(aten.view.dtype, aten.view_as_complex) for user in root.output.users)
    return is_channels_last or is_subgraph_output or is_reinterpreted


def _has_same_tensor_type(x: Any, result: Value) -> bool:
    return isinstance(x, Value) and x.is_tensor and x.dtype == result.dtype and is_same_shape(x.shape, result.shape)


def _is_filled_with(edit: Editor, x: Any, scalar: int) -> bool:
    if not isinstance(x, Value):
        return x == scalar
    if (x, scalar) not in edit.memo:  # The result is cached, because every layer may add the same large mask.
        edit.memo[x, scalar] = x.is_constant and x.is_tensor and bool((x.constant == scalar).all())
    return edit.memo[x, scalar]
