"""Iterating over the operators and delegates of a graph."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node


def iterate_calls(module: GraphModule) -> Iterator[tuple[Node, Any]]:
    """Yield each operator node, including those in control flow, with its lowered module if it is a delegate."""
    for node in module.graph.nodes:
        if node.target is torch.ops.higher_order.executorch_call_delegate:
            yield node, getattr(module, node.args[0].target)
        elif node.op == "call_function" and node.target is not operator.getitem:
            yield node, None
        elif node.op == "get_attr" and isinstance(subgraph := getattr(module, node.target, None), GraphModule):
            yield from iterate_calls(subgraph)


def get_operator_name(node: Node) -> str:
    """Return the name of the target of `node`, such as `aten.argmax.default` in Edge."""
    return getattr(node.target, "__name__", str(node.target))
