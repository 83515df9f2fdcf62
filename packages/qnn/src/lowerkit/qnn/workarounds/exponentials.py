"""Workarounds for quantized powers, logarithms and softmax."""

import math

from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule
from lowerkit.common.rules.masks import SOFTMAX_OPS, is_lowered_softmax

from ..quantization.ranges import compute_quantized_span
from ..rules.elementwise import emit_power_of_scalar
from .registry import affects

_MIN_LOG_SPAN = 4.5
_MAX_LOG_OUTPUT = 11.0
_SOFTMAX_SPAN_AND_SHIFT = {16: (0.25, 4.0), 8: (0.06, 0.25)}
"""By activation bits: the largest input span that needs a shift, and that shift."""
_MAX_LOG_SOFTMAX_MINIMUM = -1.05


@affects(executorch="<1.7")
@rule(aten.pow.Scalar)
def convert_scalar_pow_to_exp(edit: Editor, base: float, exponent: Value) -> Replacement:
    """Replace `base ** x` with `exp(x * log(base))` for a finite, positive scalar `base` other than 1.

    The backend does not broadcast the base, and a quantized `pow` then computes only the first element.
    """
    return emit_power_of_scalar(edit, base, exponent)


@affects(qnn_sdk=">=2.51")
@rule(aten.log)
def extend_log_range(edit: Editor, x: Value) -> Replacement:
    """Replace a 16-bit `log(x)` with `log(x * exp(shift)) - shift`.

    The HTP miscompiles a `log` whose output spans less than about 4, or whose input exceeds the fp16 range.
    """
    if not edit.precision.has_integer_activations(16) or x.is_constant or x in edit.memo:
        return None
    if not x.range or x.range[0] <= 0:
        return None
    low, high = map(math.log, x.range)
    if compute_quantized_span(low, high) > _MIN_LOG_SPAN and high < _MAX_LOG_OUTPUT:
        return None
    shift = _MIN_LOG_SPAN + 2 - high
    scaled = edit.mul(x, math.exp(shift))
    edit.memo[scaled] = True
    return edit.sub(edit.call(aten.log, scaled), shift)


@affects(qnn_sdk=">=2.51")
@rule(*SOFTMAX_OPS)
def shift_softmax_input(edit: Editor, x: Value) -> Replacement:
    """Replace a quantized `softmax(x)` with `softmax(x + shift)` if all of `x` is near zero.

    The HTP miscompiles a softmax whose input scale is very small.
    """
    if edit.precision.has_float_activations or x.is_constant or x in edit.memo or is_lowered_softmax(edit):
        return None
    max_span, shift = _SOFTMAX_SPAN_AND_SHIFT[edit.precision.activation_bits]
    if not x.range or compute_quantized_span(*x.range) > max_span:
        return None
    shifted = edit.add(x, shift)
    edit.memo[shifted] = True
    return edit.rebuild(edit.root, shifted)


@affects(qnn_sdk=">=2.51")
@rule(aten.log_softmax.int)
def extend_log_softmax_range(edit: Editor, x: Value, dim: int) -> Replacement:
    """Replace a 16-bit `log_softmax(x)` with a slice of `log_softmax(cat([x, x]))` plus `log(2)`.

    The HTP miscompiles a `log_softmax` unless the minimum of its output is below -1.
    """
    output_range = edit.root.output.range if edit.precision.has_integer_activations(16) else None
    if not output_range or output_range[0] < _MAX_LOG_SOFTMAX_MINIMUM:
        return None
    duplicated = edit.rebuild(edit.root, edit.cat([x, x], dim))
    return edit.add(edit.slice(duplicated, dim, 0, x.shape[dim]), math.log(2))
