"""Legalization of operators that the HTP supports only along some axes."""

from typing import Any

from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule
from lowerkit.common.rules.masks import SOFTMAX_OPS

_SOFTMAX_AND_LOG_SOFTMAX = (*SOFTMAX_OPS, aten.log_softmax.int, aten._log_softmax)


@rule(aten.topk.default, aten.sort.default, aten.cumsum.default, *_SOFTMAX_AND_LOG_SOFTMAX)
def move_op_axis_to_last(edit: Editor, x: Value) -> Replacement:
    """Replace an operator along a non-last axis with the same operator along the last axis, between two transposes.

    Applies to `topk`, `sort`, a quantized `cumsum`, and a softmax along axis 0 or of rank 5.
    """
    root = edit.root
    axis = root.dim
    if axis >= x.rank - 1 or (root.is_a(aten.cumsum) and not edit.quantized):
        return None
    if root.is_a(*_SOFTMAX_AND_LOG_SOFTMAX) and axis > 0 and x.rank < 5:
        return None
    outputs: Any = edit.rebuild(root, edit.transpose(x, axis), dim=x.rank - 1)
    if root.output.is_tensor:
        return edit.transpose(outputs, axis)
    return [edit.transpose(output, axis) for output in outputs]
