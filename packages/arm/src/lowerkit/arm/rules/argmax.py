"""Rules that allow `argmax` and `argmin` to be delegated."""

import torch

from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule


@rule(aten.argmin)
def convert_argmin_to_argmax(edit: Editor, x: Value, axis: int | None, keepdim: bool) -> Replacement:
    """Replace `argmin(x)` with `argmax(-x)` for a float `x`, if the target has `argmax`. TOSA has no `argmin`."""
    if not (edit.target.has_argmax and x.dtype.is_floating_point) or x.is_constant:
        return None
    return edit.call(aten.argmax, edit.call(aten.neg, x), axis, keepdim)


@rule(aten.argmax)
def fuse_dequantize_into_argmax(edit: Editor, x: Value, axis: int | None) -> Replacement:
    """Replace `argmax(dequantize(q))` with `argmax(q)`, if the target has `argmax`.

    Dequantization preserves order. The partitioner requires the cast to int32, the dtype of TOSA's result.
    """
    dequantize = x.produced_by(torch.ops.quantized_decomposed.dequantize_per_tensor.default)
    if not (dequantize and edit.target.has_argmax and x.rank):
        return None
    quantized = edit.reshape(dequantize.input, [1, x.numel]) if axis is None else dequantize.input
    index = edit.cast(edit.call(aten.argmax, quantized, 1 if axis is None else axis), torch.int32)
    return edit.reshape(edit.cast(index, torch.int64), edit.root.output.shape)
