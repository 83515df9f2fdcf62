"""The p-norm along given axes, in a form whose intermediate values stay within the range of the precision."""

import math

import torch

from ..rewrite import Editor, Value, aten, is_same_size

FP16_INFO = torch.finfo(torch.float16)
_LOWERED_NORM_KEY = "lowerkit_norm"


def is_fp16(edit: Editor, x: Value) -> bool:
    """Return whether `x` is computed in float16, where 256 ** 2 overflows and 0.005 ** 2 is subnormal."""
    return edit.precision.is_half or x.dtype == torch.float16


def emit_power(edit: Editor, x: Value, exponent: float) -> Value:
    """Emit `x ** exponent` with the cheapest operator for the precision."""
    if math.isclose(exponent, 1):
        return x
    if math.isclose(exponent, 0.5):
        return edit.call(aten.sqrt, x)
    # A quantized `pow` is one table lookup. A float `pow` is much slower than `mul`.
    if math.isclose(exponent, 2):
        return edit.call(aten.pow.Tensor_Scalar, x, 2) if edit.quantized else edit.mul(x, x)
    return edit.call(aten.pow.Tensor_Scalar, x, exponent)


def emit_vector_norm(
    edit: Editor, x: Value, axes: list[int], p: float, *, needs_root: bool = True, max_magnitude: float = 0
) -> tuple[Value, float]:
    """Emit `norm ** exponent` with `keepdim=True`, and return it with `exponent`.

    The caller takes the root, if it needs one. With `needs_root`, the sum of powers is an intermediate value that must
    not overflow unless the norm does. `max_magnitude` is the largest calibrated magnitude in `x`, or 0 if unknown.
    """
    if p == 0:
        return _emit_sum(edit, edit.call(aten.ceil, emit_clamp(edit, edit.call(aten.abs, x), 0, 1)), axes), 1
    if all(is_same_size(x.shape[axis], 1) for axis in axes):
        return edit.call(aten.abs, x), 1
    if math.isinf(p):
        return _emit_reduction(edit, aten.amax if p > 0 else aten.amin, edit.call(aten.abs, x), axes), 1
    if needs_root and p > 1 and is_fp16(edit, x):
        return _emit_scaled_norm(edit, x, axes, p, FP16_INFO.tiny, FP16_INFO.max), 1
    if needs_root and p > 2 and edit.quantized and max_magnitude:
        # Half of the bits cover the range of the reciprocal, and half its resolution.
        return _emit_scaled_norm(edit, x, axes, p, max_magnitude / 2 ** (edit.precision.activation_bits / 2), None), 1
    return _emit_sum(edit, emit_power(edit, x if p == 2 else edit.call(aten.abs, x), p), axes), p


def emit_clamp(edit: Editor, x: Value, low: float, high: float | None = None) -> Value:
    return edit.call(aten.clamp.default, x, float(low), None if high is None else float(high))


def is_lowered_norm(x: Value) -> bool:
    """Return whether `emit_vector_norm` emitted the reduction `x`, so that its form is already selected."""
    return _LOWERED_NORM_KEY in x.node.meta.get("custom", ())


def _emit_scaled_norm(edit: Editor, x: Value, axes: list[int], p: float, low: float, high: float | None) -> Value:
    """Emit the norm of `x` divided by its largest magnitude, times that divisor, so that no power exceeds 1.

    The divisor cancels, so clamping it to `low` and `high` does not change the result.
    """
    magnitudes = edit.call(aten.abs, x)
    divisor = emit_clamp(edit, _emit_reduction(edit, aten.amax, magnitudes, axes), low, high)
    total = _emit_sum(edit, emit_power(edit, edit.div(magnitudes, divisor), p), axes)
    return edit.mul(emit_power(edit, total, 1 / p), divisor)


def _emit_sum(edit: Editor, x: Value, axes: list[int]) -> Value:
    return _emit_reduction(edit, aten.sum.dim_IntList, x, axes)


def _emit_reduction(edit: Editor, op: object, x: Value, axes: list[int]) -> Value:
    result = edit.call(op, x, axes, True)
    result.node.meta["custom"] = {**result.node.meta.get("custom", {}), _LOWERED_NORM_KEY: True}
    return result
