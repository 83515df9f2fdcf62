"""Per-channel shift and scale between layers: SmoothQuant, Outlier Suppression+ and cross-layer equalization.

The producers of a channel group compute `(x - shift) / scale`, and its consumers undo that in their parameters.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from ...rewrite import Call, Editor, Replacement, Value, aten, decline, rule
from ..affine_layers import NORM_OPS, WEIGHTED_OPS, AffineLayer
from ..channel_groups import ChannelGroup
from ..channel_statistics import (
    MIN_RELEVANT_NOISE,
    MIN_ROW_COUNT,
    ChannelStatistics,
    estimate_activation_noise,
    estimate_weight_noise,
    format_noise_reduction,
    get_channel_group,
    get_channel_statistics,
    sample_weight_rows,
)

_MIN_NOISE_REDUCTION = 2.0
_WEIGHT_NOISE_FACTOR = 4.0
"""Mixed precision can remove the noise of an activation but not that of a weight, so the latter counts more."""
_MAX_8_BIT_NOISE = 1e-2
"""Noisier layers get wider activations, after which the transform would only have distorted their weights."""
_MAX_SCALE_RATIO = 64.0
"""Limits the gain of a channel that calibration hardly activates, since other inputs would overflow its range."""
_MIGRATION_STRENGTHS = (0.25, 0.5, 0.75)
_METADATA_KEY = "lowerkit_equalized"
_TINY = 1e-20


class _Transform(NamedTuple):
    scale: torch.Tensor
    shift: torch.Tensor


@rule(*NORM_OPS)
def fold_norm_affine(edit: Editor) -> Replacement:
    """Fold the weight and bias of a norm into the layers that read it, if that halves their estimated noise."""
    site = _match_site(edit)
    if not (site and site.allows_affine_map):
        return None
    [norm] = site.producers
    return site.apply_best([_Transform(norm.weight.flatten(), norm.bias)]) if norm.weight.all() else None


@rule(*WEIGHTED_OPS, *NORM_OPS)
def equalize_channels(edit: Editor) -> Replacement:
    """Shift and scale each channel between layers, if that halves the estimated noise of activations and weights.

    A scale passes through views, `relu`, pooling, sums of layers, products and the values of attention.
    """
    site = _match_site(edit)
    if not site or _METADATA_KEY in edit.root.node.meta.get("custom", {}):
        return None
    result = site.apply_best(site.list_candidates())
    # The best candidate for equalized channels may be a further small step, which a second run must not take.
    for layer in site.producers if result else ():
        custom = layer.call.node.meta.get("custom", {})
        edit.set_metadata(layer.call.output, "custom", {**custom, _METADATA_KEY: True})
    return result


class _Site:
    """A closed channel group with its current parameters and its statistics."""

    def __init__(self, edit: Editor, group: ChannelGroup, statistics: dict[Value, ChannelStatistics]) -> None:
        self._edit, self._statistics = edit, statistics
        # An earlier transform may have changed the arguments that the group's calls have cached.
        self._layers = {call: AffineLayer(Call(call.node, edit.region)) for call in group.producers + group.consumers}
        self.producers = [self._layers[call] for call in group.producers]
        self._consumers = {
            self._layers[call]: sample_weight_rows(self._layers[call].weight) for call in group.consumers
        }
        self.allows_affine_map = group.is_affine and not any(layer.has_padding for layer in self._consumers)
        self._ones = torch.ones(self.producers[0].channel_count)

    @property
    def has_shared_weight(self) -> bool:
        return any(layer.other_weight_users for layer in self._layers.values())

    def list_candidates(self) -> Iterator[_Transform]:
        """Yield scales that balance the ranges of the activations, the consumers' columns and the producers' rows."""
        # The range of a layer that is fused with its `relu` is that of the `relu`.
        quantized = [statistics for x, statistics in self._statistics.items() if not x.only_user(aten.relu)]
        low = torch.stack([statistics.minimum for statistics in quantized]).amin(0)
        high = torch.stack([statistics.maximum for statistics in quantized]).amax(0)
        columns = _merge_magnitudes(weight.abs().amax((1, 3)) for weight in self._consumers.values())
        rows = _merge_magnitudes(layer.weight.abs().amax((2, 3)) for layer in self.producers)
        shifts = [torch.zeros_like(low)]
        if self.allows_affine_map and not self.producers[0].call.is_a(aten.rms_norm):
            shifts.append((low + high) / 2)
        for shift in shifts:
            activations = _merge_magnitudes([torch.maximum(high - shift, shift - low)])
            scales = [self._ones, (rows / columns).sqrt()]
            for strength in _MIGRATION_STRENGTHS:
                scales += [activations**strength, activations**strength / columns ** (1 - strength)]
            for scale in scales:
                limited = scale.clamp(min=scale.max() / _MAX_SCALE_RATIO)
                yield _Transform(limited / limited.median(), shift)

    def apply_best(self, candidates: Iterable[_Transform]) -> Replacement:
        """Apply the candidate with the least noise, unless the gain is small."""
        before = self._estimate_noise(_Transform(self._ones, torch.zeros_like(self._ones)))
        if not before[0] + before[1] > MIN_RELEVANT_NOISE:
            return None
        estimates = [(self._estimate_noise(candidate), candidate) for candidate in candidates]
        after, best = min(estimates, key=lambda estimate: _compute_cost(*estimate[0]))
        if not _MIN_NOISE_REDUCTION * _compute_cost(*after) < _compute_cost(*before):
            return None
        improves_weights = self._edit.target.has_per_channel_weights and after[1] <= before[1]
        if self._edit.context.is_auto_precision and sum(after) > _MAX_8_BIT_NOISE and not improves_weights:
            return decline(f"{format_noise_reduction(sum(before), sum(after))}, so a higher precision is needed anyway")
        for layer in self._consumers:
            layer.transform_input(*best)
        for layer in self.producers:
            layer.transform_output(*best)
        for layer in self._layers.values():
            layer.store(self._edit)
        self._edit.note(format_noise_reduction(sum(before), sum(after)))
        self._edit.memo[self._edit.root] = True
        return self._edit.root.output

    def _estimate_noise(self, transform: _Transform) -> tuple[float, float]:
        """Return the noise of activations and of weights, relative to the variance of the consumers' outputs."""
        scale, shift = transform
        producer_noise = sum(self._estimate_producer_noise(layer, scale) for layer in self.producers)
        activation_noise = weight_noise = 0.0
        for layer, weight in self._consumers.items():
            statistics = self._statistics[layer.input]
            variance, column_energy = statistics.variance, weight.square().sum((1, 3)).flatten()
            signal = float(variance @ column_energy) * len(self._consumers) + _TINY
            bounds = (torch.stack([statistics.minimum, statistics.maximum]) - shift) / scale
            input_noise = estimate_activation_noise(self._edit, bounds, bounds) * scale.square()
            activation_noise += float(input_noise @ column_energy) / signal
            row_noise = estimate_weight_noise(self._edit, weight * scale.view(len(weight), 1, -1, 1))
            input_energy = (variance / scale.square()).view(len(weight), -1).sum(1) * weight.shape[-1]
            weight_noise += (
                float(row_noise.sum(1) @ input_energy + (producer_noise * variance) @ column_energy) / signal
            )
        return activation_noise, weight_noise

    def _estimate_producer_noise(self, layer: AffineLayer, scale: torch.Tensor) -> torch.Tensor:
        """Return the noise that rounding the weight of `layer` adds to each channel, relative to that channel."""
        if self._edit.target.has_per_channel_weights and not layer.is_norm:
            return torch.zeros_like(scale)  # It does not depend on `scale`.
        weight = layer.weight / scale.view(layer.group_count, -1, 1, 1)
        if layer.is_norm:  # Its weight is quantized like an activation.
            noise = estimate_activation_noise(self._edit, weight, weight)
        else:
            noise = estimate_weight_noise(self._edit, weight)
        return (noise / (weight.square().mean((2, 3)) + _TINY)).clamp(max=1).flatten()


def _match_site(edit: Editor) -> _Site | None:
    """Return the site whose first producer is the root, unless this rule has already transformed it."""
    group = get_channel_group(edit)
    if (
        not (group and group.is_closed and group.consumers and group.producers[0] == edit.root)
        or edit.root in edit.memo
    ):
        return None
    statistics = {x: found for x in group.members if (found := get_channel_statistics(edit, x))}
    if len(statistics) < len(group.members) or statistics[edit.root.output].row_count < MIN_ROW_COUNT:
        return None
    site = _Site(edit, group, statistics)
    return None if site.has_shared_weight else site


def _compute_cost(activation_noise: float, weight_noise: float) -> float:
    return activation_noise + _WEIGHT_NOISE_FACTOR * weight_noise


def _merge_magnitudes(magnitudes: Iterable[torch.Tensor]) -> torch.Tensor:
    """Return the maximum of `magnitudes` for each channel, with a positive lower bound."""
    merged = torch.stack([magnitude.flatten() for magnitude in magnitudes]).amax(0)
    return merged.clamp(min=merged.max() / _MAX_SCALE_RATIO**2 + _TINY)
