"""Selecting a tensor's quantization range from a histogram of its calibration values."""

from dataclasses import dataclass, field

import numpy as np
import torch

# A float32's bin is its sign, exponent and top four mantissa bits. The bins are fixed, so counts add across batches.
_DROPPED_BITS = 19
_BIN_COUNT = 1 << (32 - _DROPPED_BITS)
_BIN_CENTERS = ((np.arange(_BIN_COUNT, dtype=np.uint32) << _DROPPED_BITS) | (1 << (_DROPPED_BITS - 1))).view(np.float32)

_CLIP_RATIO_STEP = 0.05


@dataclass
class Histogram:
    """The distribution of one tensor's finite values over any number of batches, in constant memory."""

    low: float = 0.0
    high: float = 0.0
    counts: np.ndarray = field(default_factory=lambda: np.zeros(_BIN_COUNT, np.int64))

    def add_values(self, tensor: torch.Tensor) -> None:
        """Count the finite elements of `tensor`."""
        values = tensor.detach().float().numpy().ravel()
        values = values[np.isfinite(values)]
        if values.size:
            self.low, self.high = min(self.low, float(values.min())), max(self.high, float(values.max()))
            self.counts += np.bincount(values.view(np.uint32) >> _DROPPED_BITS, minlength=_BIN_COUNT)

    def __or__(self, other: Histogram) -> Histogram:
        return Histogram(min(self.low, other.low), max(self.high, other.high), self.counts + other.counts)

    def find_min_error_range(
        self, bits: int = 8, min_clip_ratio: float = 0.5, min_error_ratio: float = 1.0
    ) -> tuple[float, float]:
        """Return the range, including zero, that minimizes the squared rounding and clipping error at `bits` bits.

        Each bound is at least `min_clip_ratio` of the observed extreme, since outliers often carry signal. The full
        range is returned unless its error is `min_error_ratio` times the minimum.
        """
        ratios = np.linspace(1.0, min_clip_ratio, 1 + round((1 - min_clip_ratio) / _CLIP_RATIO_STEP))[:, None]
        occupied = self.counts.nonzero()[0]
        counts, values = self.counts[occupied], _BIN_CENTERS[occupied].astype(np.float64).clip(self.low, self.high)
        lows, highs = self.low * ratios, self.high * ratios
        low_clipping_error = np.square((lows - values).clip(min=0)) @ counts
        high_clipping_error = np.square((values - highs).clip(min=0)) @ counts
        nonzero_count = counts[np.abs(values) > 1e-30].sum()  # Zero has no rounding error.
        rounding_error = nonzero_count * np.square((highs.T - lows) / (2**bits - 1)) / 12
        total_error = low_clipping_error[:, None] + high_clipping_error[None, :] + rounding_error
        if total_error[0, 0] < min_error_ratio * total_error.min():
            return self.low, self.high
        low_index, high_index = np.unravel_index(np.argmin(total_error), total_error.shape)
        return float(lows[low_index, 0]), float(highs[high_index, 0])
