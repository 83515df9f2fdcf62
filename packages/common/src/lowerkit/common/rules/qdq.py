"""Rules for a graph that contains quantize and dequantize (Q/DQ) nodes."""

import torch

from ..patterns.qdq import match_dq_q_pair
from ..rewrite import Editor, Replacement, rule

_QUANTIZED_OPS = torch.ops.quantized_decomposed


@rule(_QUANTIZED_OPS.quantize_per_tensor.default)
def remove_dq_q_pair(edit: Editor) -> Replacement:
    """Replace `quantize(dequantize(q))` with `q` if both nodes have the same quantization parameters."""
    return match_dq_q_pair(edit.root, _QUANTIZED_OPS.dequantize_per_tensor.default)
