"""A PT2E observer that chooses a range by its error."""

import math
from typing import Any, override

import torch
from torchao.quantization.pt2e import MinMaxObserver

from ..rewrite.calibration_profile import get_finite_range
from .histogram import Histogram

_MAX_ELEMENTS_PER_BATCH = 1 << 17
_MIN_ELEMENT_COUNT = 1 << 16
"""Fewer values say too little about the tails of their distribution."""
_MIN_CLIP_RATIO = 0.2
_MIN_ERROR_RATIO = 1.5
"""A range is clipped only if that divides the squared error by this factor, which takes a heavy tail."""


class MinErrorObserver(MinMaxObserver):
    """Uses the finite extremes, unless clipping rare values of an 8-bit tensor clearly reduces its error."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._histogram = Histogram() if self.quant_max - self.quant_min < 256 else None
        self._batch_count = 0

    @override
    def forward(self, x_orig: torch.Tensor) -> torch.Tensor:
        if self._histogram and (count := x_orig.numel()):
            # A step that is coprime to the size samples every channel.
            step = next(n for n in range(count // _MAX_ELEMENTS_PER_BATCH + 1, count + 2) if math.gcd(n, count) == 1)
            self._histogram.add_values(x_orig.reshape(-1)[::step])
            self._batch_count += 1
        bounds = get_finite_range(x_orig.detach())
        super().forward(torch.tensor(bounds or (0.0, 0.0)))
        return x_orig

    @override
    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        histogram, bounds = self._histogram, (self.min_val, self.max_val)
        # A tensor that was observed once is a constant, whose rare values may be those that an input selects.
        if histogram and self._batch_count > 1 and histogram.counts.sum() >= _MIN_ELEMENT_COUNT:
            histogram.low, histogram.high = min(float(self.min_val), 0), max(float(self.max_val), 0)
            low, high = histogram.find_min_error_range(8, _MIN_CLIP_RATIO, _MIN_ERROR_RATIO)
            bounds = torch.tensor(low), torch.tensor(high)
        return self._calculate_qparams(*bounds)
