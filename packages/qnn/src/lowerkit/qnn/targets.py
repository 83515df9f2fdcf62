"""The chipsets, and the capabilities of each one's HTP."""

from dataclasses import dataclass
from typing import override

import torch

from lowerkit.common.rewrite import Capabilities, Precision

QUANTIZED_PRECISIONS = ("8a4w", "8a8w", "16a4w", "16a8w")

_CHIPSETS_BY_ARCHITECTURE = {
    68: "QCM6490 SA8295 SA8540 SM8350",
    69: "SM8450 SM8475 SXR2230P",
    73: "QCS9100 SA8255 SC8380XP SM7675 SM8550 SM8635 SSG2115P SSG2125P SXR1230P",
    75: "SM8650",
    79: "SM8750 SXR2330P",
    81: "SA8797 SAR2230P SC8480XP SM8845 SM8850 SW6100",
}
_WITHOUT_FP16 = {"QCM6490", "SAR2230P", "SM7675", "SM8350", "SM8635", "SSG2115P", "SSG2125P", "SW6100", "SXR1230P"}
_MIN_ARCHITECTURE_FOR_BLOCKS = 69
_WEIGHT_BLOCK_SIZE = 32


@dataclass(frozen=True)
class Htp(Capabilities):
    max_rank: int | None = 5
    has_conv3d: bool = True
    has_pixel_shuffle: bool = True
    sums_any_axis: bool = True
    architecture: int = 75
    """The version of the Hexagon processor."""
    has_fp16: bool = True

    @override
    def get_activation_qspec(self, precision: Precision) -> tuple[torch.dtype, int, int]:
        return (torch.int32, 0, 65535) if precision.has_integer_activations(16) else (torch.uint8, 0, 255)

    def get_weight_block_size(self, precision: Precision, in_features: int) -> int | None:
        """Return how many of a layer's `in_features` share a weight scale, or None if each channel has one scale."""
        is_supported = precision == "16a4w" and self.architecture >= _MIN_ARCHITECTURE_FOR_BLOCKS
        is_divisible = in_features > _WEIGHT_BLOCK_SIZE and in_features % _WEIGHT_BLOCK_SIZE == 0
        return _WEIGHT_BLOCK_SIZE if is_supported and is_divisible else None


TARGETS = {
    name: Htp(name=name, architecture=architecture, has_fp16=name not in _WITHOUT_FP16)
    for architecture, names in _CHIPSETS_BY_ARCHITECTURE.items()
    for name in names.split()
}
