"""Matchers for masks and for the conditions that produce them."""

import math
from typing import Any

import torch

from ..rewrite import Call, Value, aten
from .scalars import get_scalar_value


def get_where_operands(call: Call) -> tuple[Value, Any, Any]:
    """Return the condition of a `where` or `masked_fill`, and its operands for true and for false."""
    return (call.mask, call.value, call.input) if call.is_a(aten.masked_fill) else call.args[:3]


def is_two_valued(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` has at most two distinct values, as a mask does."""
    return not tensor.is_complex() and bool(((tensor == tensor.amin()) | (tensor == tensor.amax())).all())


def is_binary(x: Value) -> bool:
    """Return whether `x` contains only zeros and ones, by its dtype or on the calibration data."""
    if x.dtype == torch.bool:
        return True
    low, high = x.range or (math.nan, math.nan)
    return 0 <= low <= high <= 1 and all(((sample == 0) | (sample == 1)).all() for sample in x.samples)


def match_binary_comparison(call: Call) -> bool | None:
    """Match a comparison of a binary `x` with a scalar. Return True if it equals `x != 0`, and False if `x == 0`."""
    threshold = get_scalar_value(call.other)
    if threshold is None or call.input.shape != call.output.shape or not is_binary(call.input):
        return None
    result_for_zero, result_for_one = call.op.overloadpacket(torch.tensor([0.0, 1.0]), threshold).tolist()
    return result_for_one if result_for_zero != result_for_one else None


def match_complement(call: Call) -> Value | None:
    """Return `x` if the call is `1 - x`."""
    if call.is_a(aten.rsub, aten.sub) and call.alpha == 1:
        minuend, x = (call.other, call.input) if call.is_a(aten.rsub) else (call.input, call.other)
        if get_scalar_value(minuend) == 1 and isinstance(x, Value) and x.shape == call.output.shape:
            return x
    return None
