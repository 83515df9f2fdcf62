"""Constant folding, common subexpression elimination and dead code elimination."""

from collections.abc import Sequence
from typing import override

import torch

from ..patterns.masks import is_two_valued
from ..rewrite import ANY, Editor, GraphModulePass, Journal, Replacement, Rule, Value, aten, decline, rule
from ..rewrite.alias_analysis import is_deterministic
from ..rewrite.ops import freeze_arguments
from ..rewrite.qdq import is_dequantize_node, is_qdq_node
from ..rewrite.region import Region
from ..rewrite.transaction import erase_if_dead

_ALLOWED_GROWTH_BYTES = 1 << 20
_WEIGHT_ARGUMENTS = ("weight", "bias", "running_mean", "running_var")


@rule(ANY)
def fold_constant(edit: Editor) -> Replacement:
    """Replace a node that depends on no input with a stored tensor, unless it dequantizes or is much larger."""
    x = edit.root.output
    if not (x.is_constant and x.is_tensor) or all(user.output.is_constant for user in x.users):
        return None
    if edit.region.outer and x.is_output and edit.root.is_a(aten.clone):
        return None  # A subgraph output must not alias another tensor.
    sources, has_dequantize = _find_stored_sources(x)
    if has_dequantize or _is_stored_broadcast(x):
        return None
    tensor = x.constant
    compact = tensor if x.nbytes <= _ALLOWED_GROWTH_BYTES // 16 or _is_weight(x) else _remove_repeated_axes(tensor)
    # A mask is stored at any size, because an accelerator may be unable to compute it.
    if compact.nbytes > _ALLOWED_GROWTH_BYTES + 2 * sum(source.nbytes for source in sources) and not is_two_valued(
        compact
    ):
        return decline(f"storing the result would add {compact.nbytes >> 20} MB to the file")
    return edit.expand(edit.constant(compact), x.shape)


@rule(ANY)
def fold_empty_tensor(edit: Editor) -> Replacement:
    """Replace each empty operand or output with a constant, so that its users fold. No accelerator accepts one."""
    for x in [*edit.root.operands, edit.root.output]:
        if x.is_tensor and x.is_empty and not x.is_constant and x.node not in edit.region.mutated_aliases:
            edit.replace(x, edit.constant(torch.empty(x.shape, dtype=x.dtype)))
    return edit.root.output if edit.has_changes else None


@rule(ANY, dynamic=True)
def eliminate_common_subexpression(edit: Editor) -> Replacement:
    """Replace a deterministic node with an earlier one that has the same operator and arguments."""
    root = edit.root
    node, region = root.node, edit.region
    if not is_deterministic(node) or not region.mutated_aliases.isdisjoint(node.all_input_nodes):
        return None
    if not edit.is_edge and (is_qdq_node(node) or is_dequantize_node(node)):
        return None  # Backends expect a separate dequantize node for each user.
    key = root.op, freeze_arguments(node.args), freeze_arguments(node.kwargs)
    duplicate = edit.memo.get(key)
    if (
        duplicate is None
        or duplicate._erased
        or not duplicate < node
        or (root.op, freeze_arguments(duplicate.args), freeze_arguments(duplicate.kwargs)) != key
    ):
        edit.memo[key] = node
        return None
    return Value(duplicate, region)


@rule(ANY, dynamic=True)
def deduplicate_constants(edit: Editor) -> Replacement:
    """Replace a stored tensor with an earlier bitwise-equal one, such as the same mask in another layer."""
    for x in edit.root.operands:
        if x.is_stored and x not in edit.memo:
            edit.memo[x] = True
            # Quantizers fold batch norms into weights in place, so weights must not be shared before quantization.
            if x.node.meta.get("lowerkit_private") or (not edit.is_edge and _is_weight(x)):
                continue
            duplicate = edit.region.find_duplicate(x.constant)
            if duplicate is None:
                edit.region.register_for_deduplication(x.node, x.constant)
            elif duplicate < min(x.node.users):
                edit.replace(x, Value(duplicate, edit.region))
    return edit.root.output if edit.has_changes else None


class RemoveDeadCode(GraphModulePass):
    """Removes every node that has no users and no side effect."""

    @override
    def apply(self, region: Region, journal: Journal) -> bool:
        node_count = len(region.graph.nodes)
        for node in reversed(list(region.graph.nodes)):
            if not node.users:
                erase_if_dead(node, region)
        subregion_changes = [self.apply(subregion, journal) for subregion in region.subregions()]
        return len(region.graph.nodes) < node_count or any(subregion_changes)


class MergeCommonSubexpressions(GraphModulePass):
    """Merges duplicate nodes and duplicate constants."""

    rules = (deduplicate_constants, eliminate_common_subexpression)


class FoldConstants(GraphModulePass):
    """Folds nodes that depend on no input. Broadcasts stay unexpanded, and quantized weights stay quantized."""

    rules: Sequence[Rule] = (fold_constant,)


def _find_stored_sources(x: Value) -> tuple[set[Value], bool]:
    """Return the stored tensors that the constant `x` is computed from, and whether the computation dequantizes."""
    visited, pending, has_dequantize = set(), [x], False
    while pending:
        if (value := pending.pop()) not in visited:
            visited.add(value)
            has_dequantize |= is_dequantize_node(value.node)
            pending += [Value(node, x.region) for node in value.node.all_input_nodes]
    return {value for value in visited if value.is_stored}, has_dequantize


def _is_stored_broadcast(x: Value) -> bool:
    call = x.produced_by(aten.expand)
    return bool(call and call.input.is_stored and x.nbytes > _ALLOWED_GROWTH_BYTES // 16 and not _is_weight(x))


def _is_weight(x: Value) -> bool:
    return any(user.bound.get(name) == x for user in x.users for name in _WEIGHT_ARGUMENTS)


def _remove_repeated_axes(tensor: torch.Tensor) -> torch.Tensor:
    """Return the smallest tensor that broadcasts to `tensor`."""
    for axis, size in enumerate(tensor.shape):
        first = tensor.narrow(axis, 0, 1)
        if size > 1 and (tensor.stride(axis) == 0 or _is_repetition(first, tensor.narrow(axis, size - 1, 1), tensor)):
            tensor = first
    return tensor


def _is_repetition(first: torch.Tensor, last: torch.Tensor, tensor: torch.Tensor) -> bool:
    if not (torch.equal(first, last) and torch.equal(first.expand_as(tensor), tensor)):
        return False
    return not tensor.is_floating_point() or torch.equal(first.signbit().expand_as(tensor), tensor.signbit())
