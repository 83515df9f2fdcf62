"""Workarounds for the Python reference kernels, which negate `out_multiplier` on ExecuTorch 1.5.1 and 1.6."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from lowerkit.common.compat import pytree
from lowerkit.common.rewrite import Editor, Replacement, Value, rule
from lowerkit.common.rewrite.ops import unbind_arguments

from ..compat import REFERENCES_NEGATE_MULTIPLIER
from ..ops import cadence

_AFFECTED_KERNELS = re.compile(r"cadence::quantized_(linear|fully_connected|matmul|relu)")


def call_reference_kernel(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call the Python implementation of `op` with the semantics of its C++ kernel."""
    if REFERENCES_NEGATE_MULTIPLIER and hasattr(op, "_schema") and _AFFECTED_KERNELS.match(op._schema.name):
        kwargs = dict(zip((argument.name for argument in op._schema.arguments), args)) | kwargs
        args, kwargs["out_multiplier"] = (), -kwargs["out_multiplier"]
    # Every tensor on the device is contiguous, and the references require that of their inputs.
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.contiguous, op(*args, **kwargs))


@rule(cadence.quantized_linear, cadence.quantized_fully_connected, cadence.quantized_matmul, cadence.quantized_relu)
def fold_constant_quantized_op(edit: Editor) -> Replacement:
    """Replace a quantized linear, matmul or relu of constants with its result, computed with the C++ kernel's sign.

    On the affected versions, `fold_constant` would use the opposite sign. The rule applies on every version, because
    it also folds operands that derive from a dequantize, which `fold_constant` keeps.
    """
    root = edit.root
    if not root.output.is_constant:
        return None
    constants = {name: x.constant if isinstance(x, Value) else x for name, x in root.bound.items()}
    return edit.constant(call_reference_kernel(root.op, *unbind_arguments(root.op, constants)))
