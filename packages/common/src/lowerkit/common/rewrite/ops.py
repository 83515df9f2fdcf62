"""Canonical operators across the ATen and Edge dialects, and normalized arguments."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch.fx import Node

from ..compat import EdgeOpOverload, OpOverload, OpOverloadPacket, exir_ops

aten: Any = torch.ops.aten

_COPY_VARIANTS = {
    aten.alias.default: aten.alias_copy.default,
    aten.as_strided.default: aten.as_strided_copy.default,
    aten.detach.default: aten.detach_copy.default,
    aten.diagonal.default: aten.diagonal_copy.default,
    aten.expand.default: aten.expand_copy.default,
    aten.permute.default: aten.permute_copy.default,
    aten.reshape.default: aten.view_copy.default,
    aten.select.int: aten.select_copy.int,
    aten.slice.Tensor: aten.slice_copy.Tensor,
    aten.split.Tensor: aten.split_copy.Tensor,
    aten.split_with_sizes.default: aten.split_with_sizes_copy.default,
    aten.squeeze.default: aten.squeeze_copy.default,
    aten.squeeze.dim: aten.squeeze_copy.dim,
    aten.squeeze.dims: aten.squeeze_copy.dims,
    aten.t.default: aten.t_copy.default,
    aten.transpose.int: aten.transpose_copy.int,
    aten.unbind.int: aten.unbind_copy.int,
    aten.unfold.default: aten.unfold_copy.default,
    aten.unsqueeze.default: aten.unsqueeze_copy.default,
}
_CANONICAL_OPS = {copy_variant: view for view, copy_variant in _COPY_VARIANTS.items()} | {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.detach_.default: aten.detach.default,
}

_AXIS_ARGUMENTS = frozenset({"dim", "dims", "dim0", "dim1", "dim2", "start_dim", "end_dim", "dimension"})
_AXIS_INSERTING_OPS = (aten.unsqueeze, aten.stack, aten.diag_embed)
# Their `dim` arguments index the broadcast of several operands, or are not axes.
_UNNORMALIZED_AXIS_OPS = (aten.tile, aten.cosine_similarity, aten.linalg_vecdot, aten.linalg_cross)


def get_canonical_op(target: Any) -> Any:
    """Return the operator that rules match for `target`: its ATen overload, and the view for a `_copy` variant."""
    op = target._op if isinstance(target, EdgeOpOverload) else target
    return _CANONICAL_OPS.get(op, op)


def get_packet(op: Any) -> Any:
    """Return the overload packet of `op`, or `op` itself if it is not an overload."""
    return op.overloadpacket if isinstance(op, OpOverload) else op


def get_op_name(op: Any) -> str:
    """Return the name of the packet of `op`. Use it as a key: a packet's hash changes with each new overload."""
    return getattr(get_packet(op), "__name__", "")


def get_default_overload(op: Any) -> Any:
    """Return the canonical form of `op`. A packet resolves to its `Tensor` overload, or else its default one."""
    if isinstance(op, OpOverloadPacket):
        op = op.Tensor if "Tensor" in op.overloads() else op.default
    return get_canonical_op(op)


def is_edge(target: Any) -> bool:
    return isinstance(target, EdgeOpOverload)


@cache
def get_edge_op(op: Any) -> Any:
    """Return the Edge operator for the canonical `op`. Python operators and `sym_size` are valid in both dialects."""
    if not isinstance(op, OpOverload) or op is aten.sym_size.int:
        return op
    op = _COPY_VARIANTS.get(op, op)
    return getattr(getattr(getattr(exir_ops.edge, op.namespace), op._opname), op._overloadname)


@cache
def is_view(op: Any) -> bool:
    """Return whether the schema of `op` allows its result to alias its first argument."""
    return isinstance(op, OpOverload) and any(result.alias_info for result in op._schema.returns)


@cache
def get_schema_arguments(op: Any) -> tuple[tuple[str, Any, bool], ...]:
    """Return the name, default value and keyword-only flag of each argument of `op`."""
    return tuple((a.name, a.default_value, a.kwarg_only) for a in op._schema.arguments)


def bind_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return every argument by its schema name, in schema order, including defaults."""
    if not isinstance(op, OpOverload):
        return {f"arg{i}": arg for i, arg in enumerate(args)} | dict(kwargs)
    bound = {}
    for i, (name, default, _) in enumerate(get_schema_arguments(op)):
        bound[name] = args[i] if i < len(args) else kwargs.get(name, default)
    return bound


def unbind_arguments(op: OpOverload, bound: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Return `(args, kwargs)` without trailing defaults, as a trace produces and as vendors' passes expect."""
    args, kwargs = [], {}
    for name, default, keyword_only in get_schema_arguments(op):
        if not keyword_only:
            args.append(bound[name])
        elif bound[name] != default:
            kwargs[name] = bound[name]
    for declared in reversed(op._schema.arguments[: len(args)]):
        if not declared.has_default_value() or freeze_arguments(args[-1]) != freeze_arguments(declared.default_value):
            break
        args.pop()
    return args, kwargs


def freeze_arguments(arg: Any, leaf: Any = lambda node: node) -> Any:
    """Return a hashable key for `arg` that distinguishes 1 from 1.0 and True, and 0.0 from -0.0."""
    if isinstance(arg, Node):
        return leaf(arg)
    if isinstance(arg, list | tuple):
        return (list, *(freeze_arguments(item, leaf) for item in arg))
    if isinstance(arg, Mapping):
        return (dict, *((name, freeze_arguments(item, leaf)) for name, item in sorted(arg.items())))
    return (type(arg), arg.hex() if isinstance(arg, float) else arg)


def expand_per_axis(sizes: int | Sequence[int], axes: int) -> list[int]:
    """Return a stride, padding or kernel size as one value for each of `axes` axes."""
    values = [sizes] if isinstance(sizes, int) else list(sizes)
    return values * axes if len(values) == 1 else values


def wrap_axes(op: Any, bound: dict[str, Any], rank: int) -> None:
    """Make the axis arguments in `bound` non-negative, for a first operand of `rank`."""
    if get_packet(op) in _UNNORMALIZED_AXIS_OPS:
        return
    rank = max(rank + (get_packet(op) in _AXIS_INSERTING_OPS), 1)
    for name in _AXIS_ARGUMENTS & bound.keys():
        axes = bound[name]
        if isinstance(axes, int):
            bound[name] = axes % rank
        elif isinstance(axes, list) and all(isinstance(axis, int) for axis in axes):
            bound[name] = [axis % rank for axis in axes]
