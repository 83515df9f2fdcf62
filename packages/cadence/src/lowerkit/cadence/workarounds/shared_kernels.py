"""Workarounds for defects that several targets share. They apply to ExecuTorch 1.5.1 to 1.7."""

from typing import Any

from lowerkit.common.patterns.views import get_slice_indices
from lowerkit.common.quantization.qparams import QuantParams
from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule

from ..ops import QUANTIZE, rebuild_custom_op


@rule(QUANTIZE)
def insert_clamp_after_quantize(edit: Editor, x: Value) -> Replacement:
    """Replace a quantize whose range is narrower than its dtype with a full-range quantize and a `clamp`.

    The kernel ignores `quant_min` and `quant_max`.
    """
    root = edit.root
    low, high = QuantParams.from_call(root).limits
    if (root.quant_min, root.quant_max) == (low, high):
        return None
    y = rebuild_custom_op(edit, root, quant_min=low, quant_max=high)
    return edit.call(aten.clamp.default, y, root.quant_min, root.quant_max)


@rule(aten.cat, dynamic=True)
def promote_cat_operands(edit: Editor, operands: list[Value], axis: int) -> Replacement:
    """Cast the operands of a mixed-dtype `cat` to the output dtype. The targets' own kernels copy bytes."""
    dtype = edit.root.output.dtype
    if all(x.dtype == dtype for x in operands):
        return None
    return edit.cat([edit.cast(x, dtype) for x in operands], axis)


@rule(aten.slice, aten.select.int, aten.cat, aten.permute)
def materialize_default_arguments(edit: Editor, x: Any) -> Replacement:
    """Give `slice`, `select`, `cat` and `permute` explicit arguments: non-negative axes and in-range bounds.

    The memory planner and HiFi's `permute` do not normalize them.
    """
    root = edit.root
    arguments = list(root.args)
    if root.is_a(aten.slice):
        indices = get_slice_indices(root)
        arguments[2:4] = indices.start, max(indices.start, indices.stop)
    elif root.is_a(aten.select):
        arguments[2] %= x.shape[root.dim]
    if list(root.node.args[1:]) == arguments[1:]:
        return None
    return edit.call_custom_op(root.op, root.output.shape, root.output.dtype, *arguments)
