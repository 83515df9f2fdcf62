"""Running a graph on real tensors."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from .constant_stores import ConstantStore

type Executor = Callable[[Node, list[Any], dict[str, Any]], Any]
"""Computes a node from its arguments. A custom one can observe or replace operands and results."""


def execute_node(node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Call the operator of `node`."""
    return node.target(*args, **kwargs)  # type: ignore[operator]


def resolve_arguments(node: Node, get_value: Callable[[Node], Any]) -> tuple[list[Any], dict[str, Any]]:
    """Return the arguments of `node`, with each operand replaced by `get_value(operand)`."""
    return list(map_arg(node.args, get_value)), dict(map_arg(node.kwargs, get_value))


def run_nodes[T](
    nodes: Sequence[Node], load: Callable[[Node], T], compute: Callable[[Node, Mapping[Node, T]], T]
) -> Iterator[tuple[Node, T]]:
    """Yield the value of each of `nodes` in order, and release it after its last user.

    `load` provides placeholders, attributes, and operands outside `nodes`; `compute` gets the live values.
    """
    last_users = {operand: node for node in nodes for operand in node.all_input_nodes}
    live = {operand: load(operand) for operand in last_users.keys() - set(nodes)}
    for node in nodes:
        live[node] = load(node) if node.op in ("placeholder", "get_attr") else compute(node, live)
        yield node, live[node]
        for operand in [*node.all_input_nodes, node]:
            if last_users.get(operand, node) is node:
                del live[operand]


class Interpreter:
    """Runs the graph of a store batch after batch, on its own copies of the tensors that the graph mutates."""

    def __init__(self, store: ConstantStore, mutated: Collection[Node] = (), execute: Executor = execute_node) -> None:
        """`mutated` has the placeholders and attributes that the graph writes in place."""
        self._store, self._mutated = store, mutated
        self._nodes, self._inputs = list(store.graph.nodes), store.get_user_inputs()
        self.execute = execute
        self.state = {node: tensor.clone() for node in mutated if (tensor := store.get_tensor(node)) is not None}
        """The current value of each mutable buffer."""

    def __call__(self, batch: Sequence[Any]) -> list[Any]:
        """Return the flat outputs of the graph."""
        for node, value in self.iterate(batch):
            if node.op == "output":
                outputs = value
        return outputs

    def iterate(self, batch: Sequence[Any]) -> Iterator[tuple[Node, Any]]:
        """Yield each node with its value, ending with the output node."""
        inputs = dict(zip(self._inputs, batch, strict=True))

        def load(node: Node) -> Any:
            if node in inputs:
                is_copied = node in self._mutated and isinstance(inputs[node], torch.Tensor)
                return inputs[node].clone() if is_copied else inputs[node]
            tensor = self.state[node] if node in self.state else self._store.get_tensor(node)
            return self._store.get_attribute(node) if tensor is None else tensor

        def compute(node: Node, live: Mapping[Node, Any]) -> Any:
            args, kwargs = resolve_arguments(node, live.__getitem__)
            if node.op == "output":
                return list(args[0]) if isinstance(args[0], list | tuple) else args
            return self.execute(node, args, kwargs)

        return run_nodes(self._nodes, load, compute)
