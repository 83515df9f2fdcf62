"""The delegates of a lowered program, and the operators that fall back to the CPU."""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from executorch.exir import EdgeProgramManager
from torch.fx import Node

from ..compat import pytree
from ..program.traversal import get_operator_name, iterate_calls
from ..rewrite.ops import get_canonical_op, get_op_name
from ..rewrite.provenance import get_source_line
from ..rewrite.qdq import is_qdq_node
from ..rules.dtypes import is_cpu_cast
from .report import CpuOperator, Delegate

_SCHEMA_PATTERN = re.compile(r"<EdgeOpOverload: ([\w.]+)>: schema = .*? -> \w+")


def list_delegates(edge: EdgeProgramManager) -> list[Delegate]:
    """Return the delegates of every method. Q/DQ nodes do not count as operators."""
    delegates = []
    for method, node, module in _iterate_method_calls(edge):
        if module:
            operator_count = sum(not is_qdq_node(n) for n, _ in iterate_calls(module.original_module.graph_module))
            input_bytes, output_bytes = _count_bytes(node.all_input_nodes), _count_bytes([node])
            delegates.append(Delegate(method, module.backend_id, operator_count, input_bytes, output_bytes))
    return delegates


def list_cpu_operators(
    edge: EdgeProgramManager, reasons: Mapping[str, str], advice: Mapping[str, str]
) -> list[CpuOperator]:
    """Return the operators outside delegates, except Q/DQ nodes.

    Args:
        edge: The partitioned program.
        reasons: Why the partitioner rejected a node, by node name or operator name (`aten.argmax.default`).
        advice: The suggested fix, by short operator name (`argmax`).
    """
    counts: collections.Counter[tuple[str, str, str, str, str]] = collections.Counter()
    for method, node, module in _iterate_method_calls(edge):
        if not (module or is_qdq_node(node)):
            name = get_operator_name(node)
            reason = _SCHEMA_PATTERN.sub(r"\1", reasons.get(node.name) or reasons.get(name) or "")
            reason = reason or "the partitioner reported no reason"
            counts[method, name, get_source_line(node), reason, _suggest_fix(node, advice)] += 1
    return [CpuOperator(method, name, count, *fields) for (method, name, *fields), count in counts.items()]


def _iterate_method_calls(edge: EdgeProgramManager) -> Iterator[tuple[str, Node, Any]]:
    for method in sorted(edge.methods):
        for node, lowered_module in iterate_calls(edge.exported_program(method).graph_module):
            yield method, node, lowered_module


def _suggest_fix(node: Node, advice: Mapping[str, str]) -> str:
    if is_cpu_cast(node):
        return "The accelerator would compute this cast incorrectly. Cast outside the model, or use one dtype."
    if vendor_advice := advice.get(get_op_name(get_canonical_op(node.target))):
        return vendor_advice
    tensors = _get_fake_tensors([node, *node.all_input_nodes])
    if any(tensor.dtype in (torch.int64, torch.float64) for tensor in tensors):
        return "It has a 64-bit operand or result. Use int32 or float32, or compute it outside the model."
    if any(tensor.dtype is torch.bool for tensor in tensors):
        return "It has a bool operand or result. Make the mask a constant, or pass it as a float input."
    return "Express it with other operators, or move it before or after the model, where it splits no delegate."


def _get_fake_tensors(nodes: Iterable[Node]) -> list[torch.Tensor]:
    leaves = pytree.tree_leaves([node.meta.get("val") for node in nodes])
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _count_bytes(nodes: Iterable[Node]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in _get_fake_tensors(nodes))
