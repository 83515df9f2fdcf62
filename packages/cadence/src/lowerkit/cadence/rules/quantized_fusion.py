"""Fusing a dequantize, a float operator and a quantize into one quantized operator."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lowerkit.common.patterns.qdq import match_dq_q_pair
from lowerkit.common.quantization.qparams import QuantParams
from lowerkit.common.rewrite import Call, Editor, Replacement, Value, aten, decline, rule

from ..ops import (
    DEQUANTIZE,
    EIGHT_BIT_DTYPES,
    QUANTIZE,
    QuantizedValue,
    cadence,
    compute_fixed_point,
    emit_dequantize,
    match_dequantize,
    rebuild_custom_op,
)
from .pooling import convert_average_to_window

_DECOMPOSED = torch.ops.quantized_decomposed
CLAMP_OPS = (aten.relu, aten.hardtanh, aten.clamp.default)
MATMUL_OPS = (aten.matmul.default, aten.mm.default, aten.bmm.default)


@rule(_DECOMPOSED.quantize_per_tensor.default, QUANTIZE)
def convert_quantize_to_cadence(edit: Editor, x: Value) -> Replacement:
    """Replace a per-tensor quantize with `cadence::quantize_per_tensor` of a float32 input."""
    if edit.root.op is QUANTIZE and x.dtype == torch.float32:
        return None
    return rebuild_custom_op(edit, edit.root, QUANTIZE, input=edit.cast(x, torch.float32))


@rule(_DECOMPOSED.dequantize_per_tensor.default)
def convert_dequantize_to_cadence(edit: Editor, x: Value) -> Replacement:
    """Replace a per-tensor dequantize with `cadence::dequantize_per_tensor` and a cast to the output dtype."""
    return edit.cast(emit_dequantize(edit, x, QuantParams.from_call(edit.root)), edit.root.output.dtype)


@rule(QUANTIZE)
def fuse_quantized_linear(edit: Editor, y: Value) -> Replacement:
    """Replace `q(linear(dq(x), dq(weight), bias))` with `quantized_linear`, if the weight is 2-D."""
    out, call = QuantParams.from_call(edit.root), _match_fusable(edit, y, "quantized_linear", aten.linear)
    if not call or not (operands := _match_operands(out, call.input, call.weight)) or call.weight.rank != 2:
        return None
    x, weight = operands
    scale = x.qparams.scale * weight.qparams.scale
    bias = _quantize_bias(call.bias, y.shape[-1], scale)
    return emit_quantized_linear(edit, x, weight, bias, scale / out.scale, out.zero_point)


@rule(QUANTIZE)
def fuse_quantized_conv(edit: Editor, y: Value) -> Replacement:
    """Replace `q(convolution(dq(x), dq(weight), bias))` with a quantized one, if it is 1-D or 2-D, not transposed."""
    out, call = QuantParams.from_call(edit.root), _match_fusable(edit, y, "quantized_conv2d_nchw", aten.convolution)
    if not call or call.transposed or y.rank > 4 or not (operands := _match_operands(out, call.input, call.weight)):
        return None
    x, weight = operands
    bias = _quantize_bias(call.bias, y.shape[1], x.qparams.scale * weight.qparams.scale)
    geometry = call.stride, call.padding, call.dilation, call.groups
    return _emit_quantized_conv(edit, y.shape, x, weight, bias, geometry, out)


@rule(QUANTIZE)
def fuse_quantized_matmul(edit: Editor, y: Value) -> Replacement:
    """Replace `q(dq(a) @ dq(b))` with `quantized_matmul`, if both are matrices with the same batch shape."""
    out, call = QuantParams.from_call(edit.root), _match_fusable(edit, y, "quantized_matmul", *MATMUL_OPS)
    if not call or not (operands := _match_operands(out, *call.args)):
        return None
    (a, a_qparams), (b, b_qparams) = operands
    if min(a.rank, b.rank) < 2 or a.shape[:-2] != b.shape[:-2]:
        return None
    multiplier, shift = compute_fixed_point(a_qparams.scale * b_qparams.scale / out.scale)
    arguments = a, a_qparams.zero_point, b, b_qparams.zero_point, None, multiplier, shift, out.zero_point, False
    return edit.call_custom_op(cadence.quantized_matmul.default, y.shape, out.dtype, *arguments)


@rule(QUANTIZE)
def fuse_quantized_add_mul(edit: Editor, y: Value) -> Replacement:
    """Replace an 8-bit `q(op(dq(a), dq(b)))` with `quantized_add` for `add` and `sub`, or `quantized_mul` for `mul`."""
    out = QuantParams.from_call(edit.root)
    call = _match_fusable(edit, y, "quantized_add", aten.add.Tensor, aten.sub.Tensor)
    call = call or _match_fusable(edit, y, "quantized_mul", aten.mul.Tensor)
    if not call or out.dtype not in EIGHT_BIT_DTYPES or not (operands := _match_operands(out, *call.args[:2])):
        return None
    (a, a_qparams), (b, b_qparams) = operands
    alpha = call.bound.get("alpha", 1) * (-1 if call.is_a(aten.sub) else 1)
    op = cadence.quantized_mul.per_tensor if call.is_a(aten.mul) else cadence.quantized_add.per_tensor
    arguments = a, a_qparams.scale, a_qparams.zero_point, b, b_qparams.scale * alpha, b_qparams.zero_point
    return edit.call_custom_op(op, y.shape, out.dtype, *arguments, out.scale, out.zero_point)


@rule(QUANTIZE)
def fuse_quantized_layer_norm(edit: Editor, y: Value) -> Replacement:
    """Replace an 8-bit `q(layer_norm(dq(x)))` over the last axis with `quantized_layer_norm`."""
    out = QuantParams.from_call(edit.root)
    call = _match_fusable(edit, y, "quantized_layer_norm", aten.layer_norm, aten.native_layer_norm)
    if not call or call.item or len(call.normalized_shape) != 1 or out.dtype not in EIGHT_BIT_DTYPES:
        return None
    if not (operands := _match_operands(out, call.input)):
        return None
    [(x, qparams)], size = operands, y.shape[-1]
    weight, bias = call.weight or torch.ones(size), call.bias or torch.zeros(size)
    arguments = x, qparams.scale, qparams.zero_point, [size], weight, bias, call.eps, out.scale, out.zero_point
    return edit.call_custom_op(cadence.quantized_layer_norm.per_tensor, y.shape, out.dtype, *arguments)


@rule(QUANTIZE)
def fuse_quantized_avg_pool(edit: Editor, y: Value) -> Replacement:
    """Replace an 8-bit `avg_pool2d` or `mean` between Q/DQ nodes with a depthwise convolution whose weights are 1."""
    out = QuantParams.from_call(edit.root)
    call = _match_fusable(edit, y, "quantized_conv2d_nchw", aten.avg_pool2d, aten.mean.dim)
    if not call or out.dtype not in EIGHT_BIT_DTYPES or not (operands := _match_operands(out, call.input)):
        return None
    [(x, qparams)] = operands
    window = convert_average_to_window(edit, call, x)
    channel_count = window.input.shape[1]
    ones = edit.constant(torch.ones(channel_count, 1, *window.size, dtype=out.dtype))
    weight, bias = QuantizedValue(ones, QuantParams(1 / window.divisor)), torch.zeros(channel_count, dtype=torch.int32)
    source, geometry = QuantizedValue(window.input, qparams), (window.stride, window.padding, [1, 1], channel_count)
    return edit.reshape(_emit_quantized_conv(edit, window.output_shape, source, weight, bias, geometry, out), y.shape)


@rule(QUANTIZE)
def fuse_quantized_clamp(edit: Editor, y: Value) -> Replacement:
    """Replace `q(relu(dq(x)))` with `quantized_relu`, and a clamp between equal Q/DQ nodes with an integer clamp."""
    out, call = QuantParams.from_call(edit.root), y.producer
    bounds = get_clamp_bounds(call) if call and y.has_one_user else None
    if not (call and bounds and (operands := _match_operands(out, call.input))):
        return None
    [(x, qparams)] = operands
    if bounds == (0, math.inf) and out.dtype in EIGHT_BIT_DTYPES and edit.target.has_kernel_family("quantized_relu"):
        arguments = x, qparams.zero_point, out.zero_point, *compute_fixed_point(qparams.scale / out.scale)
        return edit.call_custom_op(cadence.quantized_relu.per_tensor, y.shape, out.dtype, *arguments)
    return edit.call(aten.clamp.default, x, *map(qparams.quantize_scalar, bounds)) if qparams == out else None


@rule(*CLAMP_OPS)
def remove_clamp_within_quant_range(edit: Editor, x: Value) -> Replacement:
    """Remove a clamp whose bounds contain the range of the dequantize before it, or of every quantize after it."""
    y, bounds = edit.root.output, get_clamp_bounds(edit.root)
    if not bounds or x.dtype != y.dtype:
        return None

    def contains_range(qparams: QuantParams, tolerance_lsb: float) -> bool:
        low, high = (bound / qparams.scale + qparams.zero_point for bound in bounds)
        return low < qparams.limits[0] + tolerance_lsb and high > qparams.limits[1] - tolerance_lsb

    if (source := match_dequantize(x)) and contains_range(source.qparams, 1e-3):
        return x
    if source and bounds == (0, math.inf) and y.has_one_user and edit.target.has_kernel_family("quantized_relu"):
        return None  # As a `quantized_relu` it folds into its producer together with the requantization.
    is_redundant = all(user.op is QUANTIZE and contains_range(QuantParams.from_call(user), 0.499) for user in y.users)
    return x if is_redundant else None


@rule(QUANTIZE)
def remove_cadence_dq_q_pair(edit: Editor) -> Replacement:
    """Replace `cadence::quantize(cadence::dequantize(x))` with `x`, if both have the same parameters."""
    return match_dq_q_pair(edit.root, DEQUANTIZE, ignore_limits=True)


QUANTIZED_FUSION_RULES = (
    fuse_quantized_linear,
    fuse_quantized_conv,
    fuse_quantized_matmul,
    fuse_quantized_add_mul,
    fuse_quantized_layer_norm,
    fuse_quantized_avg_pool,
    fuse_quantized_clamp,
)


def get_clamp_bounds(call: Call) -> tuple[float, float] | None:
    """Return the bounds of a `relu`, a `hardtanh` or a `clamp` with scalar bounds, or None for any other node."""
    if call.is_a(aten.relu):
        return 0, math.inf
    if not call.is_a(*CLAMP_OPS) or any(isinstance(bound, Value) for bound in call.args[1:]):
        return None
    low, high = (default if bound is None else bound for bound, default in zip(call.args[1:], (-math.inf, math.inf)))
    return (low, high) if low <= high else None


def emit_quantized_linear(
    edit: Editor, x: QuantizedValue, weight: QuantizedValue, bias: Any, scale: float, zero_point: int
) -> Value:
    """Emit a `quantized_linear` that requantizes its int32 accumulator with `scale` and `zero_point`."""
    shape = *x.value.shape[:-1], weight.value.shape[0]
    operands = x.value, weight.value, bias, x.qparams.zero_point, weight.qparams.zero_point
    arguments = *operands, *compute_fixed_point(scale), zero_point, None
    return edit.call_custom_op(cadence.quantized_linear.per_tensor, shape, x.value.dtype, *arguments)


def _emit_quantized_conv(
    edit: Editor,
    shape: Sequence[int],
    x: QuantizedValue,
    weight: QuantizedValue,
    bias: Any,
    geometry: Any,
    out: QuantParams,
) -> Value:
    op = cadence.quantized_conv1d_ncl if len(shape) == 3 else cadence.quantized_conv2d_nchw
    scale = x.qparams.scale * weight.qparams.scale
    zero_points = x.qparams.zero_point, weight.qparams.zero_point
    arguments = x.value, weight.value, bias, *geometry, *zero_points, scale, out.scale, out.zero_point
    return edit.call_custom_op(op.per_tensor, shape, out.dtype, *arguments, *compute_fixed_point(scale / out.scale))


def _match_fusable(edit: Editor, y: Value, family: str, *ops: Any) -> Call | None:
    """Return the producer of `y` if it is one of `ops`, has no other user, and the target has the kernel `family`."""
    call = y.produced_by(*ops)
    return call if call and y.has_one_user and y.numel and edit.target.has_kernel_family(family) else None


def _match_operands(out: QuantParams, *operands: Any) -> list[QuantizedValue] | None:
    """Return the sources of dequantized `operands` of dtype `out.dtype`. With int16, the second one is int8."""
    sources = [source for x in operands if (source := match_dequantize(x))]
    if len(sources) < len(operands) or sources[0].qparams.dtype != out.dtype:
        return None
    rhs_dtype = torch.int8 if out.dtype == torch.int16 else out.dtype
    return sources if all(source.qparams.dtype == rhs_dtype for source in sources[1:]) else None


def _quantize_bias(bias: Value | None, channel_count: int, scale: float) -> Any:
    if bias is None:
        return torch.zeros(channel_count, dtype=torch.int32)
    source, qparams = match_dequantize(bias), QuantParams(scale, 0, torch.int32)
    if source and source.qparams == qparams and bias.shape == (channel_count,):
        return source.value
    if not bias.is_constant:
        raise decline("bias is not constant, so the layer runs in float")
    if bias.numel not in (1, channel_count):
        raise decline(f"bias has shape {bias.shape}, expected ({channel_count},), so the layer runs in float")
    if not (magnitude := bias.constant.abs().max()) < scale * 2**30:
        raise decline(
            f"bias magnitude {magnitude:.3g} overflows int32 at scale {scale:.3g}, so the layer runs in float"
        )
    return qparams.quantize(bias.constant.flatten().expand(channel_count))
