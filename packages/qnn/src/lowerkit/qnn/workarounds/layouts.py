"""Workarounds for operators whose axes the backend misassigns, mostly while it converts NCHW to NHWC."""

import math
from collections.abc import Sequence

from lowerkit.common.decompositions.broadcasting import rebuild_with_aligned_ranks
from lowerkit.common.decompositions.composite_ops import decompose_composite_op
from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule
from lowerkit.common.rules.comparisons import COMPARISON_OPS
from lowerkit.common.rules.rank import merge_repeated_axes

from .registry import affects

_BITWISE_OPS = (aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor, aten.logical_and)
_BROADCASTING_OPS = (aten.where.self, aten.masked_fill, aten.minimum, aten.maximum, aten.pow.Tensor_Tensor)
_LAYOUT_BOUNDARY_OPS = (aten.reshape, aten.permute, aten.linear)


@affects(executorch=">=1.5")
@rule(*_BROADCASTING_OPS, *COMPARISON_OPS, *_BITWISE_OPS)
def align_operand_ranks(edit: Editor) -> Replacement:
    """Reshape the lower-rank operands of a 4-D elementwise operator to rank 4, except 0-d ones.

    The backend converts a broadcast operand to NHWC only if it has rank 4.
    """
    output = edit.root.output
    return rebuild_with_aligned_ranks(edit, skip_0d=True) if output.rank == 4 and not output.is_constant else None


@affects(executorch=">=1.5")
@rule(aten.repeat)
def convert_repeat_to_expand(edit: Editor) -> Replacement:
    """Replace a `repeat` of rank 4 or higher with expands and reshapes of lower rank.

    The backend converts the input of a `repeat` to NHWC without permuting `repeats`.
    """
    with edit.override_target(max_rank=3):
        return merge_repeated_axes(edit)


@affects(executorch=">=1.5")
@rule(aten.prelu)
def permute_prelu_to_channels_last(edit: Editor, x: Value, weight: Value) -> Replacement:
    """Replace a per-channel `prelu` with one of a `[rows, channels]` tensor, unless a `conv2d` produces its input.

    The backend applies `weight` along the last axis, which is the channel axis only after a 2-D convolution.
    """
    if x.rank < 3 or weight.numel == 1 or not x.numel or (x.rank == 4 and x.produced_by(aten.conv2d)):
        return None
    channels_last = edit.permute(x, [0, *range(2, x.rank), 1])
    rows = edit.rebuild(edit.root, edit.reshape(channels_last, [x.numel // weight.numel, weight.numel]))
    return edit.permute(edit.reshape(rows, channels_last.shape), [0, x.rank - 1, *range(1, x.rank - 1)])


@affects(qnn_sdk=">=2.51")
@rule(aten.rms_norm)
def flatten_rms_norm_batch_dims(edit: Editor, x: Value, normalized_shape: Sequence[int]) -> Replacement:
    """Reshape the input of `rms_norm` to `[1, rows, features]`, or decompose the norm if it has one feature.

    For other shapes, the HTP miscompiles the norm if another axis has the same size as the last.
    """
    if normalized_shape == [1]:
        return decompose_composite_op(edit)
    if len(normalized_shape) > 1 or (x.rank == 3 and x.shape[0] == 1) or not x.numel:
        return None
    rows = edit.reshape(x, [1, x.numel // normalized_shape[0], normalized_shape[0]])
    return edit.reshape(edit.rebuild(edit.root, rows), x.shape)


@affects(executorch=">=1.5")
@rule(aten.group_norm)
def reshape_group_norm_to_4d(edit: Editor, x: Value) -> Replacement:
    """Reshape the input of `group_norm` to rank 4. At other ranks the backend uses another axis as the channel axis."""
    if x.rank == 4:
        return None
    nchw = edit.reshape(x, [*x.shape[:2], 1, math.prod(x.shape[2:])])
    return edit.reshape(edit.rebuild(edit.root, nchw), x.shape)


@affects(executorch=">=1.5")
@rule(aten.layer_norm)
def insert_view_after_layer_norm(edit: Editor, x: Value, normalized_shape: list[int]) -> Replacement:
    """Put a 4-D `layer_norm` between two reshapes if a user can propagate the NHWC layout to it.

    The backend fails to insert its layout conversion directly after a norm, but can insert it after a view.
    """
    ends_layout = all(user.is_a(*_LAYOUT_BOUNDARY_OPS) or user.node.op == "output" for user in edit.root.output.users)
    if x.rank != 4 or len(normalized_shape) > 2 or ends_layout:
        return None
    # `preserve_layer_norm_batch_dim` accepts this shape, so it adds no further reshapes.
    shape = [x.shape[0] * x.shape[1], *[1] * (x.shape[1] > 1), *x.shape[2:]]
    return edit.reshape(edit.rebuild(edit.root, edit.reshape(x, shape)), x.shape)
