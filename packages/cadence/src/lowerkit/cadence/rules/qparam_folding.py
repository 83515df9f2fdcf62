"""Folding operators into the quantization parameters of adjacent nodes."""

from typing import Any

import torch

from lowerkit.common.patterns.scalars import match_scalar_scale
from lowerkit.common.quantization.qparams import QuantParams
from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule

from ..ops import (
    EIGHT_BIT_DTYPES,
    QUANTIZE,
    QUANTIZED_DTYPES,
    cadence,
    compute_fixed_point,
    emit_dequantize,
    emit_quantize,
    get_requantization_scale,
    match_dequantize,
    rebuild_custom_op,
)
from .convolutions import CHANNELS_FIRST_CONVOLUTIONS
from .qdq_propagation import REORDERING_OPS

_OPS_WITH_MULTIPLIER = (
    cadence.quantized_linear.per_tensor,
    cadence.quantized_fully_connected.per_tensor,
    cadence.quantized_matmul.default,
)
_OPS_WITH_OUT_SCALE = (*CHANNELS_FIRST_CONVOLUTIONS, cadence.quantized_add.per_tensor, cadence.quantized_mul.per_tensor)


@rule(cadence.quantized_relu.per_tensor)
def fold_relu_into_producer(edit: Editor, x: Value, in_zero_point: int, out_zero_point: int) -> Replacement:
    """Remove a `quantized_relu` by giving its producer the relu's output parameters.

    `out_zero_point` must be the minimum of the dtype, so that saturation implements the relu.
    """
    scale, call = get_requantization_scale(edit.root), x.producer
    if out_zero_point != torch.iinfo(x.dtype).min or not call or not x.has_one_user or scale <= 0:
        return None
    if call.op is QUANTIZE and call.zero_point == in_zero_point:
        return emit_quantize(edit, call.input, QuantParams(call.scale / scale, out_zero_point, x.dtype))
    if call.bound.get("out_zero_point") != in_zero_point:
        return None
    overrides: dict[str, Any] = {"out_zero_point": out_zero_point}
    if call.op in _OPS_WITH_OUT_SCALE:
        overrides["out_scale"] = call.out_scale / scale
    elif call.op not in _OPS_WITH_MULTIPLIER:
        return None
    if "out_multiplier" in call.bound:
        multiplier, shift = compute_fixed_point(get_requantization_scale(call) * scale)
        overrides |= {"out_multiplier": multiplier, "out_shift": shift}
    return rebuild_custom_op(edit, call, **overrides)


@rule(cadence.quantized_relu.per_tensor)
def hoist_quantized_relu(edit: Editor, y: Value) -> Replacement:
    """Move a `quantized_relu` above a single-use reordering operator, so that it can fold into the producer."""
    call = y.produced_by(*REORDERING_OPS)
    if not call or not y.has_one_user:
        return None
    return edit.rebuild(call, rebuild_custom_op(edit, edit.root, None, call.input.shape, X=call.input))


@rule(aten.mul, aten.div.Tensor, aten.div.Scalar)
def fold_scalar_mul_into_qparams(edit: Editor) -> Replacement:
    """Fold `x * c`, for a positive scalar `c`, into the scale of the dequantize before it or the quantize after it."""
    y = edit.root.output
    if not y.is_tensor or not (match := match_float_scale(y)) or match[1] <= 0:
        return None
    x, scalar = match
    if (source := match_dequantize(x)) and (x.has_one_user or y.only_user(QUANTIZE)):
        return emit_dequantize(edit, source.value, source.qparams._replace(scale=source.qparams.scale * scalar))
    if user := y.only_user(QUANTIZE):
        qparams = QuantParams.from_call(user)._replace(scale=user.scale / scalar)
        edit.replace(user.output, emit_quantize(edit, x, qparams))
        return y
    return None


@rule(QUANTIZE)
def fuse_dq_q_into_requantize(edit: Editor, x: Value) -> Replacement:
    """Replace `q(dq(x))` with `requantize`, or with an 8-bit `quantized_add` of zero on a target that lacks it."""
    source, out = match_dequantize(x), QuantParams.from_call(edit.root)
    if not source or not {source.qparams.dtype, out.dtype} <= {*QUANTIZED_DTYPES}:
        return None
    operand = source.value, source.qparams.scale, source.qparams.zero_point
    if edit.target.has_kernel_family("requantize"):
        return edit.call_custom_op(cadence.requantize.per_tensor, x.shape, out.dtype, *operand, *out)
    if (
        edit.target.has_kernel_family("quantized_add")
        and source.qparams.dtype == out.dtype in EIGHT_BIT_DTYPES
        and x.rank
    ):
        arguments = *operand, torch.zeros(1, dtype=out.dtype), 1.0, 0, out.scale, out.zero_point
        return edit.call_custom_op(cadence.quantized_add.per_tensor, x.shape, out.dtype, *arguments)
    return None


@rule(cadence.requantize.per_tensor)
def remove_noop_requantize(edit: Editor, x: Value, scale: float, zero_point: int, *out: Any) -> Replacement:
    """Replace `requantize(x)` with `x` if its input and output parameters are equal."""
    return x if (scale, zero_point, x.dtype) == out else None


def match_float_scale(y: Value) -> tuple[Value, float] | None:
    """Return `(x, c)` if the float32 `y` is `x * c`, with the shape and dtype of `x` and `1e-12 < |c| < 1e12`."""
    match = match_scalar_scale(y.producer) if y.dtype == torch.float32 else None
    return match if match and match[0].dtype == y.dtype and 1e-12 < abs(match[1]) < 1e12 else None
