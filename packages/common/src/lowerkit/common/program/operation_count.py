"""Estimating the cost of running a program."""

import math
from collections.abc import Iterator

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ..compat import pytree
from ..rewrite.ops import get_canonical_op, get_op_name

_LHS_INDEX = {"linear": 0, "matmul": 0, "mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
"""For each matmul-like operator, the index of the operand whose last dimension is contracted."""


def count_multiply_adds(program: ExportedProgram) -> float:
    """Return an estimate of the multiply-adds in one run. Other operators count one per output element."""
    return sum(count_node_multiply_adds(node) for node in program.graph.nodes if node.op == "call_function")


def count_node_multiply_adds(node: Node) -> float:
    element_count = sum(val.numel() for val in _iterate_fake_tensors(node))
    op_name = get_op_name(get_canonical_op(node.target))
    operands = [val for operand in node.all_input_nodes for val in _iterate_fake_tensors(operand)]
    if op_name in _LHS_INDEX and len(operands) > _LHS_INDEX[op_name]:
        return element_count * operands[_LHS_INDEX[op_name]].shape[-1]
    if "conv" in op_name and len(operands) > 1:
        return element_count * math.prod(operands[1].shape[1:])
    return element_count


def _iterate_fake_tensors(node: Node) -> Iterator[torch.Tensor]:
    return (val for val in pytree.tree_leaves(node.meta.get("val")) if isinstance(val, torch.Tensor))
