"""Matching and emitting `cadence::` operators."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lowerkit.common.quantization.qparams import QuantParams
from lowerkit.common.rewrite import Call, Editor, Value
from lowerkit.common.rewrite.ops import get_schema_arguments

from . import compat  # noqa: F401  (registers the operators)

cadence = torch.ops.cadence
QUANTIZE = cadence.quantize_per_tensor.default
DEQUANTIZE = cadence.dequantize_per_tensor.default
EIGHT_BIT_DTYPES = (torch.int8, torch.uint8)
QUANTIZED_DTYPES = (*EIGHT_BIT_DTYPES, torch.int16)


class QuantizedValue(NamedTuple):
    """An integer tensor and its quantization parameters."""

    value: Value
    qparams: QuantParams


def match_dequantize(x: Any) -> QuantizedValue | None:
    """Return the input and parameters of the dequantize that produces `x`, if one does."""
    call = x.produced_by(DEQUANTIZE) if isinstance(x, Value) else None
    return QuantizedValue(call.input, QuantParams.from_call(call)) if call else None


def emit_quantize(edit: Editor, x: Value, qparams: QuantParams) -> Value:
    """Emit a quantize of `x`, or return the source of `x` if it was dequantized with `qparams`."""
    source = match_dequantize(x)
    if source and source.qparams == qparams:
        return source.value
    return edit.call_custom_op(QUANTIZE, x.shape, qparams.dtype, x, *qparams.op_arguments)


def emit_dequantize(edit: Editor, x: Value, qparams: QuantParams) -> Value:
    """Emit a dequantize of `x` to float32."""
    return edit.call_custom_op(DEQUANTIZE, x.shape, torch.float32, x, *qparams.op_arguments)


def emit_per_channel_dequantize(edit: Editor, x: Value, scales: Value) -> Value:
    """Emit `x * scales` in float32, for an integer `x`. No target has a per-channel dequantize kernel."""
    return edit.mul(emit_dequantize(edit, x, QuantParams(1.0, 0, x.dtype)), scales)


def compute_fixed_point(scale: float) -> tuple[int, int]:
    """Return the positive multiplier and the shift for which `multiplier / 2**31 * 2**shift` is `scale`."""
    mantissa, shift = math.frexp(scale)
    return min(round(mantissa * 2**31), 2**31 - 1), shift


def get_requantization_scale(call: Call) -> float:
    """Return the scale that the `out_multiplier` and `out_shift` of `call` encode."""
    return call.out_multiplier / 2**31 * 2.0**call.out_shift


def rebuild_custom_op(
    edit: Editor, call: Call, op: Any = None, shape: Sequence[int] | None = None, /, **overrides: Any
) -> Value:
    """Emit `call` again with the arguments in `overrides`, optionally as `op` and with the output shape `shape`."""
    op, arguments = op or call.op, call.bound | overrides
    positional = (arguments.get(name) for name, _, _ in get_schema_arguments(op))
    return edit.call_custom_op(op, call.output.shape if shape is None else shape, call.output.dtype, *positional)
