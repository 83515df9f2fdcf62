"""Which nodes of a graph are constants, and which are affected by in-place updates."""

from typing import Any

from torch.fx import Node

from .alias_analysis import AliasSet, find_mutated_alias_sets, is_deterministic
from .constant_stores import ConstantStore
from .ops import aten, get_packet
from .shape_inference import is_static


class GraphAnalysis:
    """The classification of a graph's nodes. Call `analyze` before use, and after changing an in-place update."""

    def __init__(self, store: ConstantStore, mode: Any) -> None:
        self.store, self.graph, self.mode = store, store.graph, mode

    def analyze(self) -> None:
        """Find the mutated aliases, the stride-sensitive nodes and the constants."""
        self.alias_sets: list[AliasSet] = find_mutated_alias_sets(self.store, self.mode)
        self.writers = {writer for alias_set in self.alias_sets for writer in alias_set.writers}
        self.mutated_aliases = {member for alias_set in self.alias_sets for member in alias_set.members} | self.writers
        """Nodes whose value depends on when it is read."""
        self.stride_sensitive = self._find_stride_sensitive_nodes()
        self._constants: set[Node] = set()
        for node in self.graph.nodes:
            self.classify(node)

    def classify(self, node: Node) -> bool:
        """Mark `node` as a constant if its operands make it one. Return whether it is newly marked."""
        if node in self._constants or node in self.mutated_aliases or not is_static(node.meta.get("val")):
            return False
        if node.op == "call_function":
            is_constant = self._constants.issuperset(node.all_input_nodes) and is_deterministic(node)
        else:
            is_stored = node.op != "output" and self.store.get_tensor(node) is not None
            is_constant = is_stored and not self.store.is_state(node)
        if is_constant:
            self._constants.add(node)
        return is_constant

    def is_constant(self, node: Node) -> bool:
        return node in self._constants

    def _find_stride_sensitive_nodes(self) -> set[Node]:
        """`as_strided` reads raw memory, so no node that determines the strides of its input may change."""
        pending = [node for node in self.graph.nodes if get_packet(node.target) is aten.as_strided]
        nodes = set()
        while pending:
            if (node := pending.pop()) not in nodes:
                nodes.add(node)
                pending += node.all_input_nodes
        return nodes
