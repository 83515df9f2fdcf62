"""The activation observer that `lower` passes to Arm's quantizer."""

from typing import override

import torch
from torchao.quantization.pt2e import HistogramObserver, MinMaxObserver

_MIN_UNCLIPPED_FRACTION = 1e-3
"""The histogram search never clips a last bin that contains this fraction of all values."""


class RangeObserver(HistogramObserver):
    """A `HistogramObserver` that uses the minimum and maximum if many values are in the last bin, as for a mask."""

    @override
    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        # The search for a clipping range takes seconds to iterate over such a bin.
        counts = self.histogram[self.histogram > 0]
        if not len(counts) or counts[-1] < max(_MIN_UNCLIPPED_FRACTION * counts.sum(), 2):
            return super().calculate_qparams()
        observer = MinMaxObserver(
            self.dtype, self.qscheme, quant_min=self.quant_min, quant_max=self.quant_max, eps=float(self.eps)
        )
        observer(torch.stack([self.min_val, self.max_val]))
        return observer.calculate_qparams()
