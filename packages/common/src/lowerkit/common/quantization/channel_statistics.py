"""Per-channel calibration statistics, and the rounding noise that they predict."""

import math

import torch

from ..rewrite import Editor, Value
from .channel_groups import Axes, ChannelGroup, find_channel_groups

MIN_RELEVANT_NOISE = 10**-3.5
"""A layer whose input and weight add less noise than this, relative to its output, is not worth transforming."""
MIN_ROW_COUNT = 64
"""Ranges of fewer values per channel differ by chance."""

_MAX_SAMPLED_WEIGHT_ROWS = 512


class ChannelStatistics:
    """The minimum, maximum and variance of each channel of a tensor, in constant memory."""

    def __init__(self, axes: Axes) -> None:
        self._axes = axes
        self.row_count = 0
        self.minimum, self.maximum = torch.tensor(math.inf), torch.tensor(-math.inf)
        self._sum = self._square_sum = torch.zeros((), dtype=torch.float64)

    def add_batch(self, x: torch.Tensor) -> None:
        rows = x.movedim(self._axes, tuple(range(len(self._axes)))).flatten(0, len(self._axes) - 1)
        rows = rows.reshape(len(rows), -1)
        self.minimum, self.maximum = self.minimum.minimum(rows.amin(1)), self.maximum.maximum(rows.amax(1))
        mean = rows.mean(1, keepdim=True)
        deviation = torch.linalg.vector_norm(rows - mean, dim=1).double()
        self._sum = self._sum + rows.shape[1] * mean[:, 0].double()
        self._square_sum = self._square_sum + deviation.square() + rows.shape[1] * mean[:, 0].double().square()
        self.row_count += rows.shape[1]

    @property
    def variance(self) -> torch.Tensor:
        return (self._square_sum / self.row_count - (self._sum / self.row_count).square()).clamp(min=0).float()

    @property
    def is_finite(self) -> bool:
        return bool(self.minimum.isfinite().all() and self.maximum.isfinite().all())


def get_channel_group(edit: Editor) -> ChannelGroup | None:
    """Return the group of the root's output. The graph is analyzed once for each rule."""
    if "groups" not in edit.memo:
        edit.memo["groups"] = find_channel_groups(edit.region)
    return edit.memo["groups"].get(edit.root)


def get_channel_statistics(edit: Editor, x: Value) -> ChannelStatistics | None:
    """Return the statistics of a layer's output or a member of a closed group, or None if they are not finite.

    One run collects them for all such tensors. A rule keeps its first results, because transforming one group
    leaves the values of all others unchanged.
    """
    if "statistics" not in edit.memo:
        profile = edit.region.profile
        if not profile.statistics:
            for group in dict.fromkeys(find_channel_groups(edit.region).values()):
                for member, axes in group.members.items():
                    if group.is_closed or member.producer in group.producers:
                        profile.statistics[member.node] = ChannelStatistics(axes)
            for node, value in profile.iterate_values():
                if node in profile.statistics:
                    profile.statistics[node].add_batch(value)
        edit.memo["statistics"] = profile.statistics
    statistics = edit.memo["statistics"].get(x.node)
    return statistics if statistics and statistics.is_finite else None


def estimate_activation_noise(edit: Editor, low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
    """Return the variance of the error of rounding with one scale, whose range has zero and all of the bounds."""
    step = (high.max().clamp(min=0) - low.min().clamp(max=0)) / (2.0**edit.precision.activation_bits - 1)
    return step.square() / 12


def estimate_weight_noise(edit: Editor, weight: torch.Tensor) -> torch.Tensor:
    """Return the variance of the rounding error of each row of an `AffineLayer.weight`, as `[groups, rows]`."""
    magnitudes = weight.abs().amax((2, 3))
    if not edit.target.has_per_channel_weights:
        magnitudes = magnitudes.max().expand_as(magnitudes)
    return (magnitudes / (2 ** (edit.precision.weight_bits - 1) - 1)).square() / 12


def sample_weight_rows(weight: torch.Tensor) -> torch.Tensor:
    """Return evenly spaced rows of an `AffineLayer.weight`, which suffice to estimate a noise ratio."""
    return weight[:, :: math.ceil(weight.shape[1] / _MAX_SAMPLED_WEIGHT_ROWS)].contiguous()


def format_noise_reduction(before: float, after: float) -> str:
    """Describe two relative noise powers for the report."""
    before_sqnr, after_sqnr = (-10 * math.log10(max(noise, 1e-20)) for noise in (before, after))
    return f"the estimated SQNR rises from {before_sqnr:.0f} to {after_sqnr:.0f} dB"
