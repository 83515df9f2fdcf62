"""Workarounds for quantized operators that Arm's backend lowers without a required RESCALE."""

from typing import Any

from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule
from lowerkit.common.rewrite.ops import get_op_name

from .. import compat

_RESCALED_OPS = (aten.add, aten.sub, aten.mul, aten.div, aten.sum, aten.bmm, aten.matmul)
_COMMON_LUT_NAMES = "atan cos erf exp log log1p reciprocal rsqrt sigmoid sin sinh tanh"
_COMMON_LUT_OPS = (*(getattr(aten, name) for name in _COMMON_LUT_NAMES.split()), aten.pow.Tensor_Scalar)
_INTEGER_OUTPUT_OPS = (*_RESCALED_OPS, *(_COMMON_LUT_OPS if compat.PRESERVES_COMMON_LUT_DTYPES else ()))
"""Operators for which the backend infers a quantized output dtype, whatever it inferred for their operands."""
_FLOAT_LUT_NAMES = """
    acos acosh asin asinh atan atanh cos cosh erf erfinv exp expm1 log log10 log1p log2 log_softmax logit reciprocal
    rsqrt sigmoid sin sinh sqrt tan tanh
"""
_FLOAT_LUT_OPS = frozenset(_FLOAT_LUT_NAMES.split())
"""Operators that become lookup tables (LUTs), and for whose integer operands PyTorch infers a float output."""


@rule(aten.neg)
def convert_neg_to_mul(edit: Editor, x: Value) -> Replacement:
    """Replace a quantized `neg(x)` with `mul(x, -1.0)`.

    The backend assumes that the operand and the output of `neg` have one scale. They differ if the operand shares a
    wider range, as it does after a `relu` or a slice.
    """
    return edit.mul(x, -1.0) if edit.quantized and x.dtype.is_floating_point and not x.is_constant else None


@rule(aten.where.self, aten.avg_pool1d, aten.avg_pool2d, aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d)
def insert_rescale_after_lut(edit: Editor, *args: Any) -> Replacement:
    """Insert a barrier between a quantized LUT operator, such as `expm1`, and an average pool or a `where` after it.

    The backend infers a float dtype for every tensor from the LUT to the next RESCALE, and then rejects that user.
    """
    index = 1 if edit.root.is_a(aten.where) else 0
    if not (edit.quantized and _depends_on_lut(args[index])):
        return None
    return edit.rebuild(edit.root, *args[:index], edit.insert_barrier(args[index]))


def _depends_on_lut(x: Value) -> bool:
    """Return whether a path of float tensors without a RESCALE leads from a LUT operator to `x`."""
    pending, visited = [x], {x}
    while pending:
        x = pending.pop()
        call = x.producer
        if not call or x.is_constant or (x.is_tensor and not x.dtype.is_floating_point):
            continue
        if call.is_a(*_INTEGER_OUTPUT_OPS):
            continue
        if get_op_name(call.op) in _FLOAT_LUT_OPS or (call.is_a(aten.pow) and not isinstance(call.exponent, int)):
            return True
        pending += set(call.operands) - visited
        visited.update(call.operands)
    return False
