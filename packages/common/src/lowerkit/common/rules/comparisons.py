"""Explicit type promotion for the operands of comparisons."""

import math
from typing import Any

import torch

from ..rewrite import Editor, Replacement, Value, aten, rule
from .nonfinite_checks import fold_predicate_of_finite_input

COMPARISON_OPS = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)


@rule(*COMPARISON_OPS)
def promote_comparison_operands(edit: Editor, lhs: Value, rhs: Any) -> Replacement:
    """Cast the tensor operands of a comparison to their promoted dtype, and to int32 if all of them are boolean."""
    operands, dtype = edit.root.operands, _get_promoted_dtype(lhs, rhs)
    if all(x.dtype == torch.bool for x in operands) and not dtype.is_floating_point:
        dtype = torch.int32
    if edit.root.output.is_constant or all(x.dtype == dtype for x in operands):
        return None
    return edit.rebuild(edit.root, *(edit.cast(x, dtype) if isinstance(x, Value) else x for x in (lhs, rhs)))


@rule(*(op.Scalar for op in COMPARISON_OPS))
def convert_comparison_scalar_to_tensor(edit: Editor, x: Value, scalar: Any) -> Replacement:
    """Replace a comparison with a scalar by one between two tensors of the promoted dtype, if that holds the scalar.

    A comparison of a quantized tensor with an infinity or NaN is folded instead.
    """
    if x.is_constant:
        return None
    if edit.quantized and not math.isfinite(scalar):
        return fold_predicate_of_finite_input(edit, x, scalar)
    dtype = _get_promoted_dtype(x, scalar)
    if not dtype.is_floating_point and torch.tensor(scalar).to(dtype).item() != scalar:
        return None
    return edit.call(edit.root.op.overloadpacket.Tensor, edit.cast(x, dtype), torch.tensor(scalar, dtype=dtype))


def _get_promoted_dtype(lhs: Value, rhs: Any) -> torch.dtype:
    return torch.result_type(*(x.node.meta["val"] if isinstance(x, Value) else x for x in (lhs, rhs)))
