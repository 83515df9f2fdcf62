"""Properties of the ranges that Qualcomm's quantizer chooses."""

MIN_INT4_CLIP_RATIO = 0.4
"""The range of a 4-bit weight covers at least this fraction of its largest magnitude."""


def compute_quantized_span(low: float, high: float) -> float:
    """Return the width of the quantized range for values in `[low, high]`. That range always contains zero."""
    return max(high, 0) - min(low, 0)
