"""Per-tensor affine quantization parameters."""

from typing import NamedTuple

import numpy as np
import torch

from ..rewrite import Call
from ..rewrite.qdq import fake_quantize

_MIN_SCALE = 1e-30


class QuantParams(NamedTuple):
    """The quantized value `q` represents `scale * (q - zero_point)`."""

    scale: float
    zero_point: int = 0
    dtype: torch.dtype = torch.int8

    @classmethod
    def from_range(
        cls, low: float, high: float, dtype: torch.dtype = torch.int8, *, symmetric: bool = False
    ) -> QuantParams:
        """Return the parameters with the smallest float32 scale that represent `[low, high]` and zero."""
        low, high, info = min(low, 0.0), max(high, 0.0), torch.iinfo(dtype)
        step_count = info.max - info.min
        scale = float(np.float32(max(-low, high) / (step_count // 2) if symmetric else (high - low) / step_count))
        midpoint = (info.min + info.max + 1) // 2
        if scale < _MIN_SCALE:
            return cls(1.0, midpoint, dtype)
        return cls(scale, midpoint if symmetric else round(info.min - low / scale), dtype)

    @classmethod
    def from_call(cls, call: Call) -> QuantParams:
        """Return the parameters of a per-tensor quantize or dequantize node."""
        return cls(call.scale, call.zero_point, call.dtype)

    @property
    def limits(self) -> tuple[int, int]:
        """The minimum and maximum of `dtype`."""
        info = torch.iinfo(self.dtype)
        return info.min, info.max

    @property
    def op_arguments(self) -> tuple[float, int, int, int, torch.dtype]:
        """The arguments that follow the input of `quantize_per_tensor` and `dequantize_per_tensor`."""
        return self.scale, self.zero_point, *self.limits, self.dtype

    def quantize_scalar(self, value: float) -> int:
        """Return the nearest quantized value. `value` may be infinite."""
        low, high = self.limits
        return round(min(max(value / self.scale, low - self.zero_point), high - self.zero_point)) + self.zero_point

    def quantize(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the nearest quantized values, as `dtype`."""
        # float32 cannot represent every int32.
        tensor = tensor.double() if self.dtype == torch.int32 else tensor
        return (tensor * (1 / self.scale)).round_().add_(self.zero_point).clamp_(*self.limits).to(self.dtype)

    def dequantize(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the float32 values that the quantized `tensor` represents."""
        return (tensor.float() - self.zero_point) * self.scale

    def fake_quantize(self, tensor: torch.Tensor) -> torch.Tensor:
        """Round and clamp a float `tensor` to the representable values."""
        return fake_quantize(tensor, self.scale, self.zero_point, self.limits)
