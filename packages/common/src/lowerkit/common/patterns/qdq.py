"""Matchers for quantize and dequantize (Q/DQ) nodes."""

from typing import Any

from ..rewrite import Call, Value

_QPARAM_NAMES = ("scale", "zero_point", "dtype")
_LIMIT_NAMES = ("quant_min", "quant_max")


def match_dq_q_pair(quantize: Call, dequantize_op: Any, *, ignore_limits: bool = False) -> Value | None:
    """Return `q` if the call is `quantize(dequantize_op(q))` and both nodes have the same quantization parameters.

    Set `ignore_limits` for kernels that clamp to the range of the dtype instead of `quant_min` and `quant_max`.
    """
    dequantize = quantize.input.produced_by(dequantize_op)
    names = _QPARAM_NAMES if ignore_limits else _QPARAM_NAMES + _LIMIT_NAMES
    if dequantize and all(dequantize.bound[name] == quantize.bound[name] for name in names):
        return dequantize.input
    return None
