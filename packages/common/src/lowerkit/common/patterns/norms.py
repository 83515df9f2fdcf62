"""Matchers for RMSNorm that a model computes from elementary operators."""

from typing import NamedTuple

import torch

from ..rewrite import Call, Value, aten
from .scalars import get_scalar_value, match_power


class MeanSquare(NamedTuple):
    """The operands of `mean(input ** 2, -1, keepdim=True) + eps`."""

    input: Value
    eps: float


def match_mean_square(value: Value) -> MeanSquare | None:
    """Match `mean(x ** 2, -1, keepdim=True) + eps`, where `eps` is a scalar or a uniform constant and is optional."""
    add = value.produced_by(aten.add)
    if add and (add.alpha != 1 or not isinstance(add.input, Value)):
        return None
    eps = get_scalar_value(add.other) if add else 0.0
    mean = (add.input if add else value).produced_by(aten.mean.dim)
    if eps is None or not (mean and mean.keepdim and mean.dim == [value.rank - 1]):
        return None
    x = _match_base(mean.input, 2)
    return MeanSquare(x, eps) if x and x.shape[:-1] == value.shape[:-1] else None


def match_rms_norm(call: Call) -> MeanSquare | None:
    """Match `x * rsqrt(m)` or `x / sqrt(m)`, where `m` is the mean square of `x` plus a positive Python float.

    `x` must be float32, and its last axis must have more than one element.
    """
    if not call.is_a(aten.mul.Tensor, aten.div.Tensor):
        return None
    lhs, rhs = call.args
    is_division = call.is_a(aten.div)
    for x, scale in [(lhs, rhs)] if is_division else [(lhs, rhs), (rhs, lhs)]:
        if not (isinstance(x, Value) and isinstance(scale, Value) and x.is_tensor) or x.shape[-1:] <= (1,):
            continue
        base = _match_base(scale, 0.5 if is_division else -0.5)
        add = base.produced_by(aten.add) if base and base.dtype == x.dtype == torch.float32 else None
        if not (add and isinstance(add.other, float)):
            continue
        if (mean_square := match_mean_square(add.output)) and mean_square.input == x and mean_square.eps > 0:
            return mean_square
    return None


def _match_base(value: Value, exponent: float) -> Value | None:
    """Return `x` if `value` is `x ** exponent`."""
    call = value.producer
    if call and call.is_a(aten.rsqrt):
        return call.input if exponent == -0.5 else None
    if call and call.is_a(aten.pow.Tensor_Scalar):
        return call.input if call.exponent == exponent else None
    power = match_power(call)
    return power[0] if power and power[1] == exponent else None
