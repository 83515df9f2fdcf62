"""Reordering the nodes of an Edge graph to shorten the lifetimes of tensors."""

from typing import Any

from torch.fx import Graph

from lowerkit.common.rewrite.ops import get_edge_op


def schedule_after_producer(graph: Graph, op: Any) -> bool:
    """Move each `op` node directly after the producer of its operand, and return whether the order changed."""
    original_order = list(graph.nodes)
    for node in reversed(graph.find_nodes(op="call_function", target=get_edge_op(op))):
        [operand] = node.all_input_nodes
        # A graph input is allocated from the start, so quantizing it earlier frees no memory.
        if operand.op == "call_function" and operand.next is not node:
            operand.append(node)
    return original_order != list(graph.nodes)


def schedule_before_first_user(graph: Graph, op: Any) -> bool:
    """Move each `op` node directly before its first user, and return whether the order changed."""
    original_order = list(graph.nodes)
    for node in graph.find_nodes(op="call_function", target=get_edge_op(op)):
        if node.users and (user := min(node.users)).prev is not node:
            user.prepend(node)
    return original_order != list(graph.nodes)
