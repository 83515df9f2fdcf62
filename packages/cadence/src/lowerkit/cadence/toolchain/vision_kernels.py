"""Vision's quantized kernels, which add the zero point in float32 and then round ties away from zero.

The Python references round ties to even first. In a deep model, those differences of one LSB accumulate.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowerkit.common.rewrite.ops import bind_arguments, get_canonical_op

from ..targets import get_kernel_family
from ..workarounds.reference_kernels import call_reference_kernel


def call_vision_kernel(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call `op` with the rounding of Vision's C++ kernel."""
    canonical_op = get_canonical_op(op)
    if getattr(canonical_op, "namespace", "") == "cadence" and (
        kernel := _KERNELS.get(get_kernel_family(canonical_op.name()))
    ):
        return kernel(*bind_arguments(canonical_op, args, kwargs).values())
    return call_reference_kernel(op, args, kwargs)


def _round_to_dtype(x: Tensor, multiplier: Any, zero_point: Any, dtype: torch.dtype) -> Tensor:
    shifted = (x.float() * float(multiplier) + int(zero_point)).double()
    rounded, limits = (shifted.abs() + 0.5).floor().copysign(shifted), torch.iinfo(dtype)
    return rounded.clamp(limits.min, limits.max).to(dtype).contiguous()


def _subtract_zero_point(x: Tensor, zero_point: Any) -> Tensor:
    """Return float64, in which the accumulators are exact."""
    return x.double() - (0 if zero_point is None else int(torch.as_tensor(zero_point).flatten()[0]))


def _decode_multiplier(multiplier: Any, shift: Any) -> float:
    return int(multiplier) / 2**31 * 2.0 ** int(shift)


def _run_quantize(x: Tensor, scale: float, zero_point: int, *arguments: Any) -> Tensor:
    return _round_to_dtype(x, 1 / scale, zero_point, arguments[-1])


def _run_requantize(x: Tensor, scale: Any, zero_point: Any, out_scale: Any, *out: Any) -> Tensor:
    return _round_to_dtype(_subtract_zero_point(x, zero_point).float() * scale, 1 / out_scale, *out)


def _run_relu(x: Tensor, zero_point: Any, out_zero_point: int, *fixed_point: Any) -> Tensor:
    y = _subtract_zero_point(x, zero_point).relu()
    return _round_to_dtype(y, _decode_multiplier(*fixed_point), out_zero_point, x.dtype)


def _run_linear(x: Tensor, weight: Tensor, bias: Tensor, zero_point: int, weight_zero_point: Any, *out: Any) -> Tensor:
    y = F.linear(_subtract_zero_point(x, zero_point), _subtract_zero_point(weight, weight_zero_point), bias.double())
    return _round_to_dtype(y, _decode_multiplier(*out[:2]), out[2], x.dtype)


def _run_matmul(x: Tensor, x_zero_point: int, y: Tensor, y_zero_point: int, _: Any, *arguments: Any) -> Tensor:
    *fixed_point, out_zero_point, is_transposed = arguments
    product = _subtract_zero_point(x, x_zero_point) @ _subtract_zero_point(y.mT if is_transposed else y, y_zero_point)
    return _round_to_dtype(product, _decode_multiplier(*fixed_point), out_zero_point, x.dtype)


def _run_convolution(x: Tensor, weight: Tensor, bias: Tensor, *arguments: Any) -> Tensor:
    *geometry, zero_point, weight_zero_point, bias_scale, out_scale, out_zero_point, _, _ = arguments
    operands = _subtract_zero_point(x, zero_point), _subtract_zero_point(weight, weight_zero_point), bias.double()
    y = F.conv2d(*operands, *geometry).float() * float(bias_scale)
    return _round_to_dtype(y, 1 / out_scale, out_zero_point, x.dtype)


def _run_layer_norm(x: Tensor, scale: Any, zero_point: Any, *arguments: Any) -> Tensor:
    *norm_arguments, out_scale, out_zero_point = arguments
    y = F.layer_norm(_subtract_zero_point(x, zero_point).float() * scale, *norm_arguments)
    return _round_to_dtype(y, 1 / out_scale, out_zero_point, x.dtype)


_KERNELS: dict[str, Callable[..., Tensor]] = {
    "quantize_per_tensor": _run_quantize,
    "requantize": _run_requantize,
    "quantized_relu": _run_relu,
    "quantized_linear": _run_linear,
    "quantized_fully_connected": _run_linear,
    "quantized_matmul": _run_matmul,
    "quantized_conv2d_nchw": _run_convolution,
    "quantized_layer_norm": _run_layer_norm,
}
