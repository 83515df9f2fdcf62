"""Computing quantized operators in float, where the target has no kernel that supports the call."""

from typing import Any

import torch

from lowerkit.common.quantization.qparams import QuantParams
from lowerkit.common.rewrite import Editor, Replacement, Value, aten, decline, rule

from ..legality import find_violation
from ..ops import cadence, emit_dequantize, emit_quantize, get_requantization_scale
from ..targets import get_kernel_family

_DECOMPOSED = torch.ops.quantized_decomposed
_LINEAR_OPS = (cadence.quantized_linear, cadence.quantized_fully_connected)
_CONVOLUTION_OPS = (cadence.quantized_conv2d_nchw, cadence.quantized_conv1d_ncl, cadence.quantized_depthwise_conv1d_ncl)


@rule(*_LINEAR_OPS, *_CONVOLUTION_OPS)
def unfuse_quantized_linear_conv(edit: Editor, x: Value, weight: Value, bias: Value) -> Replacement:
    """Replace an unsupported quantized linear or convolution with the float operator between Q/DQ nodes.

    The weight stays quantized in the `.pte`, and must have one zero point.
    """
    root = edit.root
    is_linear = root.is_a(*_LINEAR_OPS)
    if not _needs_fallback(edit, None if is_linear else "quantized_conv2d_nchw"):
        return None
    zero_points = _get_constant_argument(edit, "weight_zero_point").unique()
    if len(zero_points) > 1:
        return decline(f"weight_zero_point has {len(zero_points)} distinct values, expected 1")
    x = _subtract_zero_point(edit, x, root.args[3 if is_linear else 7])
    weight = _subtract_zero_point(edit, weight, int(zero_points))
    bias = edit.fold(edit.cast(bias, torch.float32))
    if is_linear:
        scale = (
            _get_constant_argument(edit, "out_multiplier") / 2**31 * 2.0 ** _get_constant_argument(edit, "out_shift")
        )
        return _requantize_accumulator(edit, edit.linear(x, weight, bias), scale)
    spatial_rank = x.rank - 2
    geometry = (root.bound[name][-spatial_rank:] for name in ("stride", "padding", "dilation"))
    accumulator = edit.call(aten.convolution, x, weight, bias, *geometry, False, [0] * spatial_rank, root.groups)
    scale = _get_constant_argument(edit, "bias_scale") / root.out_scale
    return _requantize_accumulator(edit, accumulator, scale.view(-1, *[1] * spatial_rank))


@rule(cadence.quantized_matmul.default)
def unfuse_quantized_matmul(edit: Editor, x: Value, x_zero_point: int, y: Value, y_zero_point: int) -> Replacement:
    """Replace an unsupported `quantized_matmul` with a float `matmul` between Q/DQ nodes."""
    if not _needs_fallback(edit):
        return None
    lhs = _subtract_zero_point(edit, x, x_zero_point)
    rhs = _subtract_zero_point(edit, edit.transpose(y) if edit.root.transposed else y, y_zero_point)
    return _requantize_accumulator(edit, edit.call(aten.matmul, lhs, rhs), get_requantization_scale(edit.root))


@rule(cadence.quantized_relu.per_tensor)
def unfuse_quantized_relu(edit: Editor, x: Value, zero_point: int) -> Replacement:
    """Replace an unsupported `quantized_relu` with a float `relu` between Q/DQ nodes."""
    if not _needs_fallback(edit):
        return None
    y = edit.call(aten.relu, _subtract_zero_point(edit, x, zero_point))
    return _requantize_accumulator(edit, y, get_requantization_scale(edit.root))


@rule(
    cadence.quantized_add.per_tensor,
    cadence.quantized_mul.per_tensor,
    cadence.quantized_layer_norm.per_tensor,
    cadence.requantize.per_tensor,
)
def unfuse_quantized_elementwise(edit: Editor, x: Value, scale: float, zero_point: int, *arguments: Any) -> Replacement:
    """Replace an unsupported quantized add, mul, layer norm or requantize with its float form between Q/DQ nodes."""
    root = edit.root
    if not _needs_fallback(edit):
        return None
    y = emit_dequantize(edit, x, QuantParams(scale, zero_point, x.dtype))
    if root.is_a(cadence.requantize):
        return emit_quantize(edit, y, QuantParams(*arguments))
    if root.is_a(cadence.quantized_layer_norm):
        y = edit.call(aten.native_layer_norm, y, *arguments[:4])[0]
    else:
        other, other_scale, other_zero_point = arguments[:3]
        other = emit_dequantize(edit, other, QuantParams(abs(other_scale), other_zero_point, other.dtype))
        y = (edit.mul if root.is_a(cadence.quantized_mul) else edit.add if other_scale > 0 else edit.sub)(y, other)
    out_scale, out_zero_point = arguments[-2:]
    return emit_quantize(edit, y, QuantParams(out_scale, out_zero_point, x.dtype))


@rule(_DECOMPOSED.dequantize_per_channel.default)
def decompose_per_channel_dequantize(edit: Editor, x: Value, scales: Value, zero_points: Any, axis: int) -> Replacement:
    """Replace `dequantize_per_channel`, which no target has, with a per-tensor dequantize, `sub` and `mul`."""
    shape = [size if index == axis % x.rank else 1 for index, size in enumerate(x.shape)]
    y = _subtract_zero_point(edit, x, 0)
    if zero_points and not (zero_points.is_constant and not zero_points.constant.any()):
        y = edit.sub(y, edit.fold(edit.reshape(edit.cast(zero_points, torch.float32), shape)))
    y = edit.mul(y, edit.fold(edit.reshape(edit.cast(scales, torch.float32), shape)))
    return edit.cast(y, edit.root.output.dtype)


@rule(_DECOMPOSED.embedding_byte)
def unfuse_quantized_embedding(edit: Editor, weight: Value, scales: Value, zero_points: Value | None) -> Replacement:
    """Replace `embedding_byte`, which no target has, with lookups of the rows and their parameters, `sub` and `mul`."""
    y, row_count = edit.root.output, weight.shape[0]
    group_count = scales.numel // row_count

    def gather_rows(x: Value) -> Value:
        matrix = edit.reshape(x, (row_count, x.numel // row_count))
        rows = edit.call(aten.embedding, edit.fold(matrix), edit.root.indices)
        return edit.cast(edit.reshape(rows, (*y.shape[:-1], group_count, matrix.shape[1] // group_count)), y.dtype)

    centered = edit.sub(gather_rows(weight), gather_rows(zero_points)) if zero_points else gather_rows(weight)
    return edit.reshape(edit.mul(centered, gather_rows(scales)), y.shape)


FLOAT_FALLBACK_RULES = (
    unfuse_quantized_linear_conv,
    unfuse_quantized_matmul,
    unfuse_quantized_relu,
    unfuse_quantized_elementwise,
    decompose_per_channel_dequantize,
    unfuse_quantized_embedding,
)


def _needs_fallback(edit: Editor, family: str | None = None) -> bool:
    """Return whether the root has no legal kernel in `family` (default: its own), and note the reason if so."""
    family = family or get_kernel_family(edit.root.op.name())
    if not edit.target.has_kernel_family(family):
        edit.note(f"{edit.target.name} has no {family} kernel")
        return True
    if reason := find_violation(edit.target, edit.root.node):
        edit.note(reason)
    return bool(reason)


def _get_constant_argument(edit: Editor, name: str) -> torch.Tensor:
    """Return the root's argument `name` as a float64 tensor, with 0 for None. Decline if it is not constant."""
    x = edit.root.bound[name] or 0
    if isinstance(x, Value) and not x.is_constant:
        raise decline(f"{name} is computed at run time")
    return torch.as_tensor(x.constant if isinstance(x, Value) else x, dtype=torch.float64)


def _subtract_zero_point(edit: Editor, x: Value, zero_point: int) -> Value:
    return emit_dequantize(edit, x, QuantParams(1.0, zero_point, x.dtype))


def _requantize_accumulator(edit: Editor, accumulator: Value, scale: torch.Tensor | float) -> Value:
    out = QuantParams(1.0, edit.root.out_zero_point, edit.root.output.dtype)
    if isinstance(scale, torch.Tensor) and scale.numel() > 1:
        return emit_quantize(edit, edit.mul(accumulator, scale.float()), out)
    return emit_quantize(edit, accumulator, out._replace(scale=1 / float(scale)))
