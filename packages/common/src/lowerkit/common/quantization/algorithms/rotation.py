"""Rotating the residual stream of a pre-norm network, as in SliceGPT and QuaRot.

A norm without affine part commutes with an orthogonal matrix. The layers that write the stream are multiplied by that
matrix, and those that read the norms by its inverse. If the writers also subtract the mean, LayerNorm is RMSNorm.
"""

import collections
from collections.abc import Mapping

import torch

from ...compat import pytree
from ...rewrite import Call, Editor, Replacement, Value, aten, rule
from ..affine_layers import NORM_OPS, WEIGHTED_OPS, AffineLayer, is_float_constant, match_affine_layer
from ..channel_groups import find_channel_groups
from ..channel_statistics import (
    MIN_RELEVANT_NOISE,
    estimate_activation_noise,
    estimate_weight_noise,
    format_noise_reduction,
    sample_weight_rows,
)
from ..residual_stream import ResidualStream, find_residual_stream
from .hadamard import create_rotation

_MIN_NOISE_REDUCTION = 2.0
_MAX_ADDED_WEIGHT_RATIO = 0.15
"""How many weights the linears at the boundary of a stream may add, relative to those of its writers and readers."""

type _Readers = Mapping[AffineLayer, list[AffineLayer]]
"""The layers that read each norm. A norm with any other user has none, and is followed by a new linear."""


@rule(*NORM_OPS)
def rotate_residual_stream(edit: Editor) -> Replacement:
    """Rotate the residual stream that a norm reads by a Hadamard matrix, if that halves its estimated noise.

    The affine parts of its norms fold into their readers, and `layer_norm` becomes `rms_norm` if the target prefers it.
    """
    norm = None if edit.root in edit.memo else match_affine_layer(edit.root)
    if not norm or edit.precision.has_float_activations or edit.region.outer:
        return None
    stream = find_residual_stream(norm)
    edit.memo.update(dict.fromkeys(layer.call for layer in stream.norms))
    # In a post-norm network every stream ends at its first norm.
    if not (stream.is_closed and len(stream.norms) > 1 and norm.channel_count > 1):
        return None
    if any(layer.call.output in stream.external_operands for layer in stream.norms):
        return None
    readers, size = _find_readers(edit, stream), norm.channel_count
    if not _is_affordable(stream, readers, size):
        return None
    is_layer_norm = [layer.call.is_a(aten.layer_norm) for layer in stream.norms]
    is_centered = all(is_layer_norm)
    uses_rms_norm = is_centered and edit.target.prefers_rms_norm
    rotation = create_rotation(size, preserves_mean=any(is_layer_norm) and not uses_rms_norm)
    forward = (rotation - rotation.mean(0) if is_centered else rotation).float()
    rotation = rotation.float()
    before, after = _estimate_noise(edit, readers, forward, rotation)
    if not (before > MIN_RELEVANT_NOISE and _MIN_NOISE_REDUCTION * after < before):
        return None
    edit.note(format_noise_reduction(before, after))
    # A layer can both read a norm and write the stream.
    layers = {layer.call: layer for norm_readers in readers.values() for layer in norm_readers}
    inputs = _rotate_sources(edit, stream, layers, forward)
    for layer, norm_readers in readers.items():
        _rotate_norm(edit, layer, inputs.get(layer.input, layer.input), norm_readers, rotation, uses_rms_norm)
    for layer in layers.values():
        layer.store(edit)
    return edit.root.output


def _find_readers(edit: Editor, stream: ResidualStream) -> _Readers:
    groups, readers = find_channel_groups(edit.region), {}
    for norm in stream.norms:
        group = groups[norm.call]
        layers = [AffineLayer(call) for call in group.consumers]
        is_dense = all(layer.group_count == 1 and not layer.has_padding for layer in layers)
        readers[norm] = layers if group.is_closed and group.is_affine and is_dense else []
    return readers


def _is_affordable(stream: ResidualStream, readers: _Readers, size: int) -> bool:
    layers = [*(writer.layer for writer in stream.writers), *(layer for group in readers.values() for layer in group)]
    # Tied weights get a copy for each norm that they follow, which is acceptable only for an embedding table.
    if any(user.is_a(*WEIGHTED_OPS) for layer in layers for user in layer.other_weight_users):
        return False
    added_count = sum(not is_float_constant(x) for x in stream.external_operands)
    added_count += sum(not norm_readers for norm_readers in readers.values())
    return added_count * size**2 <= _MAX_ADDED_WEIGHT_RATIO * sum(layer.weight.numel() for layer in layers)


def _estimate_noise(
    edit: Editor, readers: _Readers, forward: torch.Tensor, rotation: torch.Tensor
) -> tuple[float, float]:
    """Return the mean relative noise at the readers of a norm, without and with the rotation."""
    norms_by_input = collections.defaultdict(list)
    for norm in readers:
        norms_by_input[norm.input.node].append(norm)
    statistics = {norm: _NormStatistics(norm) for norm in readers}
    for node, value in edit.region.profile.iterate_values():
        for norm in norms_by_input.get(node, ()):
            statistics[norm].add_batch(value, forward)
    estimates = [statistics[norm].estimate_noise(edit, layers, rotation) for norm, layers in readers.items()]
    before, after = torch.stack(estimates).mean(0).tolist()
    return before, after


class _NormStatistics:
    """The ranges and energies of the input and the output of a norm, without and with the rotation."""

    def __init__(self, norm: AffineLayer) -> None:
        self._norm = norm
        self._bounds: list[torch.Tensor] = []
        self._inverse_powers: list[torch.Tensor] = []
        self._variances: list[torch.Tensor] = []

    def add_batch(self, x: torch.Tensor, forward: torch.Tensor) -> None:
        norm = self._norm
        x = x.reshape(-1, norm.channel_count)
        centered = x - x.mean(1, keepdim=True) if norm.call.is_a(aten.layer_norm) else x
        power = centered.square().mean(1, keepdim=True)
        inverse_rms = (power + _get_epsilon(norm.call)).rsqrt()
        normalized, rotated = centered * inverse_rms, x @ forward
        tensors = x, rotated, normalized * norm.weight.flatten() + norm.bias, rotated * inverse_rms
        self._bounds.append(torch.stack([torch.stack(tensor.aminmax()) for tensor in tensors]))
        # A row of zeros, such as padding, is exact with any scale.
        self._inverse_powers.append((inverse_rms.square() * (power > 0)).mean())
        self._variances.append(normalized.var(0, correction=0))

    def estimate_noise(self, edit: Editor, readers: list[AffineLayer], rotation: torch.Tensor) -> torch.Tensor:
        """Return the noise without and with the rotation, relative to the readers' outputs for a white input."""
        bounds = torch.stack(self._bounds, 1)
        input_noise, output_noise = torch.stack([estimate_activation_noise(edit, x, x) for x in bounds]).view(2, 2)
        noise = input_noise * torch.stack(self._inverse_powers).mean()
        gamma, variance = self._norm.weight.view(-1, 1), torch.stack(self._variances).mean(0)
        input_energy = torch.stack([variance @ gamma.flatten().square(), variance.sum()])
        for layer in readers:
            weight = sample_weight_rows(layer.weight)
            weights = weight, _rotate_columns(weight * gamma, rotation)
            energy = torch.stack([matrix.square().sum() for matrix in weights])
            weight_noise = torch.stack([estimate_weight_noise(edit, matrix).sum() for matrix in weights])
            layer_noise = output_noise * energy + weight_noise * input_energy * weight.shape[-1]
            noise = noise + layer_noise / (energy[1].clamp(min=1e-20) * len(readers))
        return noise


def _rotate_sources(
    edit: Editor, stream: ResidualStream, layers: dict[Call, AffineLayer], forward: torch.Tensor
) -> dict[Value, Value]:
    """Multiply everything that enters `stream` by `forward`. Add its writers to `layers`; return the new operands."""
    for writer in stream.writers:
        layer, matrix = layers.setdefault(writer.layer.call, writer.layer), forward
        for call, name in writer.scalings:
            factor = call.bound[name].constant
            matrix = factor.reshape(-1, 1) * matrix
            edit.update_arguments(call, **{name: torch.ones_like(factor)})
        layer.weight = (matrix.T @ layer.weight.flatten(2)[0]).view(layer.weight.shape)
        layer.bias = layer.bias @ matrix
    for call in stream.embeddings:
        edit.update_arguments(call, weight=call.weight.constant @ forward)
    operands = {}
    for x, users in stream.external_operands.items():
        first_user = min(users, key=lambda user: user.node)
        with edit.inserting_before(first_user), edit.inheriting_from(first_user):
            operands[x] = edit.constant(x.constant @ forward) if is_float_constant(x) else edit.linear(x, forward.T)
    for call in dict.fromkeys(user for users in stream.external_operands.values() for user in users):
        edit.update_arguments(call, **pytree.tree_map_only(Value, lambda x: operands.get(x, x), call.bound))
    return operands


def _rotate_norm(
    edit: Editor, norm: AffineLayer, x: Value, readers: list[AffineLayer], rotation: torch.Tensor, uses_rms_norm: bool
) -> None:
    """Replace `norm` with one of `x` without affine part. Move that part and the inverse rotation to what follows."""
    call, gamma, size = norm.call, norm.weight.flatten(), norm.channel_count
    for layer in readers:
        layer.transform_input(gamma, norm.bias)
        layer.weight = _rotate_columns(layer.weight, rotation)
    with edit.inserting_before(call), edit.inheriting_from(call):
        # Some backends require a weight.
        if uses_rms_norm or call.is_a(aten.rms_norm):
            result = edit.call(aten.rms_norm, x, [size], torch.ones(size), _get_epsilon(call))
        else:
            result = edit.rebuild(call, x, weight=torch.ones(size), bias=torch.zeros(size))
        edit.memo[Call(result.node, edit.region)] = None
        if not readers:
            result = edit.linear(result, gamma[:, None] * rotation, norm.bias if norm.bias.any() else None)
    edit.replace(call.output, result)


def _rotate_columns(weight: torch.Tensor, rotation: torch.Tensor) -> torch.Tensor:
    """Return the `AffineLayer.weight` that gives the same output for a rotated input."""
    return torch.tensordot(weight, rotation, ([2], [0])).transpose(2, 3)


def _get_epsilon(norm: Call) -> float:
    return torch.finfo(torch.float32).eps if norm.eps is None else norm.eps
