"""Legalization of elementwise operators that the HTP does not support."""

import functools
import math

import torch

from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule

_SUPPORTED_BOOLEAN_OPS = {
    aten.bitwise_not.default: aten.logical_not,
    aten.logical_or.default: aten.bitwise_or,
    aten.logical_xor.default: aten.bitwise_xor,
}


@rule(*_SUPPORTED_BOOLEAN_OPS)
def canonicalize_boolean_operator(edit: Editor, *operands: Value) -> Replacement:
    """Replace `bitwise_not`, `logical_or` or `logical_xor` of booleans with the equivalent that the HTP builds."""
    if any(x.dtype != torch.bool for x in operands):
        return None
    return edit.call(_SUPPORTED_BOOLEAN_OPS[edit.root.op], *operands)


@rule(aten.where.self)
def fold_where_with_constant_condition(edit: Editor, condition: Value, if_true: Value, if_false: Value) -> Replacement:
    """Replace `where(condition, a, b)` with `a` or `b` if `condition` is constant and all True or all False."""
    if not condition.is_constant or (condition.constant.any() and not condition.constant.all()):
        return None
    output = edit.root.output
    return edit.expand(edit.cast(if_true if condition.constant.any() else if_false, output.dtype), output.shape)


@rule(aten.celu)
def convert_celu_to_elu(edit: Editor, x: Value, alpha: float) -> Replacement:
    """Replace `celu(x, alpha)` with a scaled `elu` if `alpha > 0`. PyTorch would use `expm1`, which the HTP lacks."""
    return edit.call(aten.elu, x, alpha, 1, 1 / alpha) if alpha > 0 else None


@rule(aten.sin, aten.cos)
def fold_constant_sin_cos(edit: Editor, angle: Value) -> Replacement:
    """Replace `sin` or `cos` of a constant with a stored table of any size, since fp16 cannot hold large angles."""
    return edit.constant(edit.root.output.constant) if angle.is_constant else None


@rule(aten.exp2)
def convert_exp2_to_exp(edit: Editor, x: Value) -> Replacement:
    """Replace `exp2(x)` of a non-constant float tensor with `exp(x * log(2))`. The backend has no `exp2` builder."""
    return emit_power_of_scalar(edit, 2, x)


@rule(aten.log1p, aten.log2, aten.log10, aten.asinh, aten.acosh, aten.atanh)
def canonicalize_logarithm(edit: Editor, x: Value) -> Replacement:
    """Replace a logarithm or an inverse hyperbolic function with an expression of `log`, for 16-bit activations.

    The backend would do the same, but only after `extend_log_range` has run.
    """
    root = edit.root
    if not edit.precision.has_integer_activations(16) or x.is_constant or not x.dtype.is_floating_point:
        return None
    log = functools.partial(edit.call, aten.log)
    if root.is_a(aten.log1p):
        return log(edit.add(x, 1.0))
    if root.is_a(aten.atanh):
        return edit.mul(edit.sub(log(edit.add(x, 1.0)), log(edit.add(edit.mul(x, -1.0), 1.0))), 0.5)
    if root.is_a(aten.asinh, aten.acosh):
        radicand = edit.add(edit.mul(x, x), 1.0 if root.is_a(aten.asinh) else -1.0)
        return log(edit.add(x, edit.call(aten.sqrt, radicand)))
    return edit.mul(log(x), 1 / math.log(2 if root.is_a(aten.log2) else 10))


def emit_power_of_scalar(edit: Editor, base: float, exponent: Value) -> Value | None:
    """Emit `exp(exponent * log(base))`, or return None if that differs from `base ** exponent` or is constant."""
    if base <= 0 or exponent.is_constant or not exponent.dtype.is_floating_point or base in (1, math.inf):
        return None
    return edit.call(aten.exp, edit.mul(exponent, math.log(base)))
