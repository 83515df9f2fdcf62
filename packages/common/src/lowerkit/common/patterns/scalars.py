"""Matchers for scalars and for arithmetic with a scalar."""

from typing import Any

from ..rewrite import Call, Value, aten


def get_scalar_value(x: Any) -> float | None:
    """Return the value of a Python scalar or of a constant whose elements are all equal, and None otherwise."""
    if not isinstance(x, Value):
        return float(x) if isinstance(x, int | float) else None
    if not (x.is_constant and x.is_tensor and x.numel):
        return None
    first = x.constant[(0,) * x.rank]
    return float(first) if (x.constant == first).all() else None


def match_scalar_scale(call: Call | None) -> tuple[Value, float] | None:
    """Return `(x, scale)` if the call is `x * scale` or `x / (1 / scale)` with a nonzero scalar."""
    if call and call.is_a(aten.mul, aten.div.Tensor, aten.div.Scalar):
        lhs, rhs = call.args[:2]
        for x, other in [(lhs, rhs), (rhs, lhs)][: 2 if call.is_a(aten.mul) else 1]:
            if (
                isinstance(x, Value)
                and x.is_tensor
                and x.shape == call.output.shape
                and (scalar := get_scalar_value(other))
            ):
                return x, scalar if call.is_a(aten.mul) else 1 / scalar
    return None


def match_power(call: Call | None) -> tuple[Value, float] | None:
    """Return the base and the positive exponent of a `pow`, `square`, `sqrt` or `mul(x, x)`."""
    if call is None:
        return None
    if call.is_a(aten.square) or (call.is_a(aten.mul.Tensor) and call.input == call.other):
        return call.input, 2
    if call.is_a(aten.pow.Tensor_Scalar) and isinstance(call.exponent, int | float) and call.exponent > 0:
        return call.input, call.exponent
    return (call.input, 0.5) if call.is_a(aten.sqrt) else None
