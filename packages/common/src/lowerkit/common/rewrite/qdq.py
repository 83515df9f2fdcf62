"""Recognizing and simulating quantize and dequantize (Q/DQ) nodes."""

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from .ops import get_canonical_op, get_op_name


def is_qdq_node(node: Node) -> bool:
    """Return whether `node` quantizes or dequantizes, in any namespace and dialect."""
    return _get_call_name(node).startswith(("quantize_per", "dequantize_per"))


def is_dequantize_node(node: Node) -> bool:
    """Return whether `node` dequantizes, including torchao's weight-only `dequantize_affine`."""
    return _get_call_name(node).startswith("dequantize")


def is_quantized(program: ExportedProgram) -> bool:
    """Return whether a quantizer has already converted `program`."""
    return any(map(is_qdq_node, program.graph.nodes))


def fake_quantize(
    x: torch.Tensor,
    scale: torch.Tensor | float,
    zero_point: torch.Tensor | int = 0,
    limits: tuple[int, int] | None = None,
) -> torch.Tensor:
    """Round `x` to multiples of `scale`. With `limits`, also clamp the quantized values to that range."""
    quantized = (x / scale).round_()
    if limits:
        quantized = quantized.add_(zero_point).clamp_(*limits).sub_(zero_point)
    return quantized.mul_(scale)


def _get_call_name(node: Node) -> str:
    return get_op_name(get_canonical_op(node.target)) if node.op == "call_function" else ""
