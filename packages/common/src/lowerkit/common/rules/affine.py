"""Folding constant scales and shifts into an adjacent linear."""

import itertools
from typing import Any

import torch

from ..patterns.scalars import match_scalar_scale
from ..rewrite import Call, Editor, Replacement, Value, aten, decline, rule
from ..rewrite.qdq import fake_quantize
from .attention import MATMUL_OPS

_MAX_COPIED_BYTES = 16 << 20
"""Folding copies a weight, so each rule stops after this many bytes. Large layers benefit least from it."""
_MAX_NOISE_RATIO = 1.25
_MAX_UNIFORM_SCALE_RATIO = 1.5
_ASSUMED_ACTIVATION_BITS = 8
"""The noise estimate assumes this activation width in every precision."""


@rule(aten.linear)
def fold_affine_into_next_linear(edit: Editor, x: Value) -> Replacement:
    """Fold a constant per-feature scale or shift, such as LayerNorm's, into its users if all of them are linears."""
    source = _skip_reshape(x)
    affine = _match_affine(source.producer)
    if not (affine and _has_constant_parameters(edit.root) and _has_only_linear_users(source)):
        return None
    unscaled, scale, shift = affine
    weight, bias = _get_parameters(edit.root)
    if edit.quantized and not _is_fold_accurate(weight, unscaled, source, scale, edit.precision.weight_bits):
        return decline(
            f"scale magnitudes from {scale.abs().min():.3g} to {scale.abs().max():.3g} would add more error to the "
            "quantized weights than folding removes from the input"
        )
    bias = bias + weight @ shift if shift.any() else bias
    folded_weight = edit.root.weight if (scale == 1).all() else _reserve_copy(edit, weight) * scale
    return _emit_linear(edit, edit.reshape(unscaled, x.shape), folded_weight, bias)


@rule(aten.mul, aten.div, aten.add, aten.sub)
def fold_affine_into_previous_linear(edit: Editor) -> Replacement:
    """Fold a constant per-feature scale or shift into the linear that produces its input, if that has no other user."""
    affine = _match_affine(edit.root)
    linear = (
        affine and affine[0].has_one_user and _skip_reshape(affine[0], require_one_user=True).produced_by(aten.linear)
    )
    if not (affine and linear and _has_constant_parameters(linear)):
        return None
    _, scale, shift = affine
    weight, bias = _get_parameters(linear)
    folded_weight = linear.weight if (scale == 1).all() else _reserve_copy(edit, weight) * scale[:, None]
    with edit.inheriting_from(linear):
        folded = _emit_linear(edit, linear.input, folded_weight, bias * scale + shift)
    return edit.reshape(folded, edit.root.output.shape)


@rule(aten.mul, aten.div)
def hoist_scale(edit: Editor) -> Replacement:
    """Move a quantized scalar scale above views and matmuls, to a linear or else to the smallest operand."""
    scaled = match_scalar_scale(edit.root)
    if not scaled or scaled[0].is_constant or scaled[0].dtype != edit.root.output.dtype:
        return None
    x, scale = scaled
    # In fp16, moving a scale across a matmul changes which values overflow.
    path = _find_hoisting_path(x) if edit.quantized else None
    if not path:
        return None
    result = edit.mul(path[-1], scale)
    for user, operand in reversed(list(itertools.pairwise(path))):
        call: Any = user.producer
        result = edit.rebuild(call, **{next(name for name, arg in call.bound.items() if arg == operand): result})
    return result


@rule(aten.slice)
def split_linear_at_slices(edit: Editor, x: Value) -> Replacement:
    """Replace a quantized linear whose users are all slices, such as a fused QKV projection, with a linear per slice.

    Each output then has its own quantization scale, and needs no copy.
    """
    linear, slices = _skip_reshape(x, require_one_user=True).produced_by(aten.linear), x.users
    if not (edit.quantized and linear and _has_constant_parameters(linear)) or x.is_constant:
        return None
    if not all(
        slice_call.is_a(aten.slice) and slice_call.dim == x.rank - 1 and slice_call.output.numel
        for slice_call in slices
    ):
        return None
    if sum(slice_call.output.numel for slice_call in slices) > x.numel:
        return None
    weight, bias = _get_parameters(linear)
    for slice_call in slices:
        rows = slice(slice_call.start, slice_call.end, slice_call.step)
        with edit.inserting_before(slice_call), edit.inheriting_from(linear):
            part = edit.reshape(
                _emit_linear(edit, linear.input, _reserve_copy(edit, weight[rows]), bias[rows]), slice_call.output.shape
            )
        edit.replace(slice_call.output, part)
    return edit.root.output


AFFINE_RULES = (split_linear_at_slices, fold_affine_into_next_linear, fold_affine_into_previous_linear, hoist_scale)


def _match_affine(call: Call | None) -> tuple[Value, torch.Tensor, torch.Tensor] | None:
    """Return `(x, scale, shift)` if the call scales or shifts `x` by a finite constant per feature."""
    if not (call and call.is_a(aten.mul, aten.add, aten.sub, aten.div.Tensor, aten.div.Scalar)):
        return None
    x, other = call.args[:2]
    if call.is_a(aten.mul, aten.add) and isinstance(x, Value) and x.is_constant:
        x, other = other, x
    result = call.output
    if not (isinstance(x, Value) and x.is_tensor and x.rank and x.numel) or x.is_constant:
        return None
    if (x.shape, x.dtype) != (result.shape, result.dtype) or call.bound.get("alpha", 1) != 1:
        return None
    if isinstance(other, Value) and not (other.is_constant and other.numel in (1, *other.shape[-1:])):
        return None
    vector = torch.as_tensor(other.constant if isinstance(other, Value) else other).to(x.dtype).reshape(-1)
    vector = (1 / vector if call.is_a(aten.div) else -vector if call.is_a(aten.sub) else vector).expand(x.shape[-1])
    if not vector.isfinite().all():
        return None
    if call.is_a(aten.mul, aten.div):
        return x, vector, torch.zeros_like(vector)
    return x, torch.ones_like(vector), vector


def _skip_reshape(x: Value, require_one_user: bool = False) -> Value:
    """Return the input of the reshape that produces `x` if it keeps the last axis, and `x` otherwise."""
    view = x.produced_by(aten.reshape)
    keeps_features = (
        view and view.input.shape[-1:] == x.shape[-1:] and (not require_one_user or view.input.has_one_user)
    )
    return view.input if view and keeps_features else x


def _has_only_linear_users(x: Value) -> bool:
    return all(
        (user.is_a(aten.linear) and _has_constant_parameters(user))
        or (user.is_a(aten.reshape) and _skip_reshape(user.output) == x and _has_only_linear_users(user.output))
        for user in x.users
    )


def _has_constant_parameters(linear: Call) -> bool:
    return linear.weight.rank == 2 and all(x is None or x.is_constant for x in (linear.weight, linear.bias))


def _get_parameters(linear: Call) -> tuple[torch.Tensor, torch.Tensor]:
    weight = linear.weight.constant.detach()
    return weight, linear.bias.constant.detach().expand(len(weight)) if linear.bias else weight.new_zeros(len(weight))


def _emit_linear(edit: Editor, x: Value, weight: Value | torch.Tensor, bias: torch.Tensor) -> Value:
    return edit.linear(x, weight, bias if bias.any() else None)


def _reserve_copy(edit: Editor, weight: torch.Tensor) -> torch.Tensor:
    """Count `weight` against the copy limit, and decline if the limit is exceeded."""
    if edit.memo.get("copied_bytes", 0) + weight.nbytes > _MAX_COPIED_BYTES:
        raise decline(
            f"copying a weight of {weight.nbytes} bytes would exceed the limit of {_MAX_COPIED_BYTES} copied bytes"
        )
    edit.memo["copied_bytes"] = edit.memo.get("copied_bytes", 0) + weight.nbytes
    return weight


def _is_fold_accurate(
    weight: torch.Tensor, unscaled: Value, scaled: Value, scale: torch.Tensor, weight_bits: int
) -> bool:
    """Return whether quantizing `weight * scale` adds about as little noise as quantizing `weight` and `scaled`."""
    if scale.abs().max() <= _MAX_UNIFORM_SCALE_RATIO * scale.abs().min():
        return True
    if not unscaled.samples:
        return False

    def estimate_weight_noise(matrix: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        row_scales = matrix.abs().amax(1, keepdim=True) / (2 ** (weight_bits - 1) - 1)
        return _compute_squared_error(matrix, row_scales).mean(1).sum() * x.square().sum(-1).mean()

    sample = scaled.samples[0]
    input_scale = (sample.max() - sample.min()) / (2**_ASSUMED_ACTIVATION_BITS - 1)
    input_noise = _compute_squared_error(sample, input_scale).mean() * weight.square().sum()
    unfolded_noise = estimate_weight_noise(weight, sample) + input_noise
    return bool(estimate_weight_noise(weight * scale, unscaled.samples[0]) <= _MAX_NOISE_RATIO * unfolded_noise)


def _compute_squared_error(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Return the squared error of quantizing each element of `x` with `scale`, or 0 where `scale` is 0."""
    return (fake_quantize(x, scale) - x).square_().where(scale > 0, 0)


def _find_hoisting_path(x: Value) -> list[Value] | None:
    """Return the values from `x` up to the one that is cheapest to scale, or None if that is `x`."""
    best_path, paths = [x], [[x]]
    while paths:
        path = paths.pop()
        call = path[-1].producer if path[-1].has_one_user else None
        if call and call.is_a(aten.linear) and _has_constant_parameters(call):
            best_path = path
            break
        if path[-1].numel < best_path[-1].numel:
            best_path = path
        if call and call.is_a(aten.reshape, aten.permute, *MATMUL_OPS):
            has_identical_operands = call.is_a(*MATMUL_OPS) and len(call.operands) < 2
            paths += [] if has_identical_operands else [[*path, operand] for operand in reversed(call.operands)]
    return best_path if len(best_path) > 1 else None
