"""Computing the values of nodes on demand: for constants, and on the calibration data."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from cachetools import LRUCache
from torch.fx import Node

from ..compat import pytree
from .analysis import GraphAnalysis
from .interpreter import resolve_arguments, run_nodes
from .ops import aten, get_canonical_op, get_op_name, get_packet
from .shape_inference import is_static

_CACHE_BYTES = 48 << 20
_UNINITIALIZED_FACTORIES = ("empty", "empty_like", "new_empty", "empty_strided", "empty_permuted", "_empty_dim_order")

Batch = tuple[Any, ...]
State = dict[Node, torch.Tensor]
"""The values of the mutable buffers after the earlier batches."""


class Evaluator:
    """Computes a node for each batch, starting from the nearest cached values.

    It caches recent values, and pins those that have a user it has not computed yet, such as a residual stream.
    """

    def __init__(
        self,
        analysis: GraphAnalysis,
        constants: Evaluator | None = None,
        runs: Sequence[tuple[Batch, State]] | None = None,
    ) -> None:
        """`runs` has each batch with its initial state. Without `constants` and `runs`, it evaluates constants."""
        self._analysis, self._constants, self._has_data = analysis, constants, runs is not None
        self._batches, self._states = zip(*runs or [((), {})])
        self._recent: LRUCache[Node, list[Any]] = LRUCache(_CACHE_BYTES, getsizeof=_get_cache_size)
        self._pinned: dict[Node, list[Any]] = {}
        self._visited: set[Node] = set()

    def __call__(self, node: Node) -> list[Any]:
        if self._is_leaf(node):
            return self._load_leaf(node)
        if cached := self._pinned.get(node) or self._recent.get(node):
            return cached
        dependencies = self._find_dependencies(node)
        self._visited.update(dependencies)
        for current, values in self.run(dependencies):
            if current not in self._analysis.mutated_aliases:
                self._recent[current] = values
                if self._has_data and not self._visited.issuperset(current.users):
                    self._pinned[current] = values
        self._pinned = {
            pinned_node: pinned_values
            for pinned_node, pinned_values in self._pinned.items()
            if not self._visited.issuperset(pinned_node.users)
        }
        return values

    def run(self, nodes: list[Node]) -> Iterator[tuple[Node, list[Any]]]:
        """Yield the values of `nodes` in order, and release each after its last user."""
        return run_nodes(nodes, self, self._compute_all_batches)

    def _compute_all_batches(self, node: Node, live: Mapping[Node, list[Any]]) -> list[Any]:
        return [self._compute_batch(node, live, i) for i in range(len(self._batches))]

    def _find_dependencies(self, root: Node) -> list[Node]:
        dependencies, pending = set(), [root]
        while pending:
            node = pending.pop()
            if not (node in dependencies or node in self._pinned or node in self._recent or self._is_leaf(node)):
                dependencies.add(node)
                pending += node.all_input_nodes
                if not self._analysis.mutated_aliases.isdisjoint(node.all_input_nodes):
                    pending += [writer for writer in self._analysis.writers if writer < node]
        return sorted(dependencies)

    def _is_leaf(self, node: Node) -> bool:
        return node.op != "call_function" or (self._has_data and self._analysis.is_constant(node))

    def _load_leaf(self, node: Node) -> list[Any]:
        store = self._analysis.store
        if node.op == "call_function" and self._constants:
            values = [self._constants(node)[0]] * len(self._batches)
        elif (stored := store.get_tensor(node)) is not None:
            values = [state.get(node, stored) for state in self._states]
        elif node.op == "get_attr":
            return [store.get_attribute(node)] * len(self._batches)
        else:
            index = store.get_user_inputs().index(node)
            values = [batch[index] for batch in self._batches]
        return [value.clone() for value in values] if node in self._analysis.mutated_aliases else values

    @staticmethod
    def _compute_batch(node: Node, live: Mapping[Node, list[Any]], batch_index: int) -> Any:
        args, kwargs = resolve_arguments(node, lambda operand: live[operand][batch_index])
        # Use the view variant in Edge too, so that `expand` and `permute` of a constant allocate nothing.
        op = get_canonical_op(node.target)
        if get_packet(op) is aten.as_strided:
            op = node.target
        with torch.no_grad():
            value = op(*args, **kwargs)
        if isinstance(value, torch.Tensor) and not value.numel() and is_static(val := node.meta.get("val", value)):
            return value.reshape(val.shape)  # Some kernels return an empty input with its shape unchanged.
        return value.zero_() if get_op_name(op) in _UNINITIALIZED_FACTORIES else value


def _get_cache_size(values: list[Any]) -> int:
    # The cache rejects an entry above its capacity, so cap the size at half: two later entries then evict it.
    leaves = values if isinstance(values[0], torch.Tensor) else pytree.tree_leaves(values)
    size = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor))
    return min(size + 256, _CACHE_BYTES // 2)
