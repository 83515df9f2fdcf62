"""Rules that replace permutes with forms that take fewer NPU cycles."""

import math
from collections.abc import Sequence

import torch

from lowerkit.common.decompositions.axes import coalesce_permutation, reshape_from_source
from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule

_MAX_SLICE_COUNT = 4
_MIN_SLICED_NUMEL = 4096
_CONV_WIDTH = 8
_MIN_CONV_ROW_COUNT = 128
_MAX_CONV_WEIGHT_BYTES = 1 << 20


@rule(aten.permute)
def reduce_permute_rank(edit: Editor, x: Value, order: Sequence[int]) -> Replacement:
    """Replace a `permute` of rank 4 or more with one of lower rank, by merging axes that stay adjacent.

    Vela decomposes a rank-4 transpose into many slow ones. A conversion of one sample between NCHW and NHWC is
    skipped, since it may cancel the permute of a convolution.
    """
    merged_shape, merged_order = coalesce_permutation(x.shape, order)
    is_layout_conversion = list(order) in ([0, 2, 3, 1], [0, 3, 1, 2]) and x.shape[0] == 1
    if not (edit.target.is_npu and x.rank > 3 and 1 < len(merged_order) < x.rank):
        return None
    if x.is_constant or is_layout_conversion:
        return None
    return edit.reshape(edit.permute(reshape_from_source(edit, x, merged_shape), merged_order), edit.root.output.shape)


@rule(aten.permute)
def decompose_permute_to_slice_cat(edit: Editor, x: Value, order: Sequence[int]) -> Replacement:
    """Replace a quantized `permute(x, [0, 2, 1, 3])`, which splits or merges attention heads, with slices and a `cat`.

    One of the swapped axes must have at most 4 elements, and `x` at least 4096.
    """
    shape, merged_order = coalesce_permutation(x.shape, order)
    if not (edit.target.is_npu and edit.quantized and merged_order == [0, 2, 1, 3]) or x.is_constant:
        return None
    outer, first, second, inner = shape
    if min(first, second) > _MAX_SLICE_COUNT or math.prod(shape) < _MIN_SLICED_NUMEL or x.dtype != torch.float32:
        return None
    if second <= first:
        source = reshape_from_source(edit, x, [outer, first, second * inner])
        swapped = edit.cat([edit.slice(source, 2, i * inner, (i + 1) * inner) for i in range(second)], 1)
    else:
        source = reshape_from_source(edit, x, [outer, first * second, inner])
        swapped = edit.cat([edit.slice(source, 1, i * second, (i + 1) * second) for i in range(first)], 2)
    return edit.reshape(swapped, edit.root.output.shape)


@rule(aten.permute)
def convert_transposed_linear_to_convolution(edit: Editor, x: Value, order: Sequence[int]) -> Replacement:
    """Replace a quantized `transpose(linear(x))` with a 1x1 `conv2d` of width 8, if the target fuses transposes.

    Vela maps a `linear` to a feature map with a unit spatial axis, whose transpose is slow.
    """
    reshape = x.produced_by(aten.reshape)
    source = reshape.input if reshape else x
    linear = source.produced_by(aten.linear)
    if not (linear and edit.target.fuses_transposes and edit.quantized and x.has_one_user and source.has_one_user):
        return None
    out_features, in_features = linear.weight.shape[0], linear.input.shape[-1]
    row_count = x.numel // max(out_features, 1)
    if coalesce_permutation(x.shape, order) != ([row_count, out_features], [1, 0]) or row_count % _CONV_WIDTH:
        return None
    if row_count < _MIN_CONV_ROW_COUNT and linear.input.shape[-2:-1] != (1,):
        return None
    if not (linear.weight.is_stored and linear.weight.nbytes <= _MAX_CONV_WEIGHT_BYTES) or x.is_constant:
        return None
    nhwc = edit.reshape(linear.input, [1, row_count // _CONV_WIDTH, _CONV_WIDTH, in_features])
    nchw = edit.permute(nhwc, [0, 3, 1, 2])
    weight = edit.reshape(linear.weight, [out_features, in_features, 1, 1])
    return edit.reshape(edit.call(aten.conv2d, nchw, weight, linear.bias), edit.root.output.shape)


PERMUTE_RULES = (convert_transposed_linear_to_convolution, reduce_permute_rank, decompose_permute_to_slice_cat)
