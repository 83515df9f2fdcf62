"""Alias analysis: the nodes that mutate memory in place, and the values that share that memory."""

import operator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..compat import DispatchKey, FakeTensorMode, HigherOrderOperator, OpOverload, pytree
from .constant_stores import ConstantStore, ModuleStore, get_subgraphs
from .ops import aten, bind_arguments, get_canonical_op, get_op_name, is_edge, is_view
from .shape_inference import run_on_fake_tensors

# These update their running statistics, although their schemas do not say so.
_TRAINING_FLAG = {"batch_norm": "training", "instance_norm": "use_input_stats"}


@dataclass
class AliasSet:
    """A tensor that is mutated in place, with its views and the nodes that mutate it."""

    base: Node
    parents: dict[Node, Node] = field(default_factory=dict)
    """Each alias of the base, with the value that it is a view of."""
    writers: list[Node] = field(default_factory=list)

    @property
    def members(self) -> list[Node]:
        return [self.base, *self.parents]


def find_mutated_alias_sets(store: ConstantStore, mode: FakeTensorMode) -> list[AliasSet]:
    alias_sets: dict[Node, AliasSet] = {}
    for node in store.graph.nodes:
        for base in get_mutated_inputs(node, store):
            while parent := _find_aliased_operand(base, mode):
                base = parent
            if base.op == "get_attr":
                base = _find_nodes_of_same_attribute(base)[0]
            alias_sets.setdefault(base, AliasSet(base)).writers.append(node)
    for alias_set in alias_sets.values():
        base = alias_set.base
        if base.op == "get_attr":
            alias_set.parents |= dict.fromkeys(_find_nodes_of_same_attribute(base)[1:], base)
        pending = alias_set.members
        while pending:
            parent = pending.pop()
            views = [user for user in parent.users if _find_aliased_operand(user, mode) is parent]
            alias_set.parents |= dict.fromkeys(views, parent)
            pending += views
    return list(alias_sets.values())


def get_mutated_inputs(node: Node, store: ConstantStore) -> list[Node]:
    """Return the operands that `node` mutates in place."""
    if node.op != "call_function":
        return []
    op = get_canonical_op(node.target)
    if isinstance(op, HigherOrderOperator):
        return node.all_input_nodes if any(map(_has_mutation, get_subgraphs(node, store))) else []
    names = _get_mutated_argument_names(op)
    if not names:
        return []
    bound = bind_arguments(op, node.args, node.kwargs)
    if get_op_name(op) in _TRAINING_FLAG and not bound[_TRAINING_FLAG[get_op_name(op)]]:
        return []
    return [leaf for name in names for leaf in pytree.tree_leaves(bound[name]) if isinstance(leaf, Node)]


def is_deterministic(node: Node) -> bool:
    """Return whether `node` is a pure function of its operands."""
    op = get_canonical_op(node.target)
    if not isinstance(op, OpOverload):
        return getattr(op, "__module__", None) in ("_operator", "math")
    if torch.Tag.nondeterministic_seeded in op.tags:
        return bind_arguments(op, node.args, node.kwargs).get("dropout_p") == 0
    return bool(op._schema.returns) and not op._schema.is_mutable


@cache
def _get_mutated_argument_names(op: Any) -> tuple[str, ...]:
    if not isinstance(op, OpOverload):
        return ()
    if get_op_name(op) in _TRAINING_FLAG:
        return ("running_mean", "running_var")
    return tuple(a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write)


def _has_mutation(branch: GraphModule) -> bool:
    store = ModuleStore(branch)
    return any(get_mutated_inputs(node, store) for node in branch.graph.nodes)


def _find_nodes_of_same_attribute(node: Node) -> list[Node]:
    return [other for other in node.graph.find_nodes(op="get_attr") if other.target == node.target]


def _find_aliased_operand(node: Node, mode: FakeTensorMode) -> Node | None:
    """Return the operand that the result of `node` aliases, if there is one."""
    if node.op != "call_function" or is_edge(node.target) or not node.all_input_nodes:
        return None
    first = node.all_input_nodes[0]
    op: Any = node.target
    if op is operator.getitem:
        return first if _find_aliased_operand(first, mode) else None
    if not isinstance(op, OpOverload):
        return None
    if op._schema.is_mutable:
        return first if is_view(op) else None
    if not op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd):
        return first if is_view(op) or op is aten._unsafe_view.default else None
    # Whether `reshape`, `to` or `dropout` aliases its input depends on strides and flags, so run it on fake tensors.
    results = pytree.tree_leaves(run_on_fake_tensors(op, node.args, node.kwargs, mode))
    storage_ids = {_get_storage_id(result) for result in results} - {None}
    return next(
        (operand for operand in node.all_input_nodes if _get_storage_id(operand.meta["val"]) in storage_ids), None
    )


def _get_storage_id(val: Any) -> int | None:
    return val.untyped_storage()._cdata if isinstance(val, torch.Tensor) else None
