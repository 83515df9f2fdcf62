"""The overloads that Qualcomm's quantizer and backend expect. They run last, since `Canonicalize` would revert them."""

import torch

from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule
from lowerkit.common.rules.views import fuse_consecutive_reshapes


@rule(aten._to_copy)
def convert_to_copy_to_to_dtype(edit: Editor, x: Value) -> Replacement:
    """Replace a quantized ATen `_to_copy` with `to.dtype`, the only cast that the quantizer annotates."""
    return edit.call(aten.to.dtype, x, edit.root.output.dtype) if edit.quantized and not edit.is_edge else None


@rule(aten.constant_pad_nd)
def convert_constant_pad_nd_to_pad(edit: Editor, x: Value, padding: list[int], value: float) -> Replacement:
    """Replace a quantized ATen `constant_pad_nd` with `pad`, which the quantizer annotates."""
    return edit.call(aten.pad, x, padding, "constant", float(value)) if edit.quantized and not edit.is_edge else None


@rule(aten.pow.Tensor_Scalar)
def convert_pow_exponent_to_tensor(edit: Editor, x: Value, exponent: float) -> Replacement:
    """Replace the scalar exponent of an unquantized `pow` with a tensor, so that lowering needs no retracing."""
    if edit.quantized or x.dtype != torch.float32 or x.is_constant:
        return None
    return edit.call(aten.pow.Tensor_Tensor, x, torch.tensor(float(exponent)))


@rule(aten.reshape)
def fuse_inserted_reshapes(edit: Editor, x: Value) -> Replacement:
    """Replace `reshape(reshape(x))` with one `reshape`, unless the two cancel: workarounds rely on such a view."""
    producer = x.produced_by(aten.reshape)
    return fuse_consecutive_reshapes(edit, x) if producer and producer.input.shape != edit.root.output.shape else None
