"""Legalization and optimization of linear and embedding layers."""

import math

from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule


@rule(aten.linear)
def remove_reshapes_around_linear(edit: Editor, x: Value) -> Replacement:
    """Replace `reshape(linear(reshape(x)))` with `linear(x)` if the reshapes only flatten and restore batch axes.

    `x` must have rank 4 or lower.
    """
    before, after = x.produced_by(aten.reshape), edit.root.output.only_user(aten.reshape)
    if not (before and after and before.input.shape[-1:] == x.shape[-1:]) or before.input.rank > 4:
        return None
    if after.output.shape != (*before.input.shape[:-1], *edit.root.output.shape[-1:]):
        return None
    edit.replace(after.output, edit.rebuild(edit.root, before.input))
    return edit.root.output


@rule(aten.linear)
def convert_blockwise_linear_to_conv(edit: Editor, x: Value, weight: Value, bias: Value | None) -> Replacement:
    """Replace a `linear` whose 4-bit weight is quantized in blocks with a 1x1 convolution.

    The HTP's fully connected operator reads beyond the end of the block scales, which can corrupt its output.
    """
    if not (weight.is_constant and weight.rank == 2 and x.numel and (not bias or bias.shape == weight.shape[:1])):
        return None
    if not edit.target.get_weight_block_size(edit.precision, weight.shape[1]):
        return None
    nhwc = x if x.rank == 4 else edit.reshape(x, [math.prod(x.shape[:-2]), 1, *(1, *x.shape)[-2:]])
    kernel = edit.constant(weight.constant[..., None, None])
    nchw = edit.call(aten.conv2d.default, edit.permute(nhwc, [0, 3, 1, 2]), kernel, bias)
    return edit.reshape(edit.permute(nchw, [0, 2, 3, 1]), edit.root.output.shape)


@rule(aten.embedding)
def convert_embedding_to_index_select(edit: Editor, weight: Value, indices: Value) -> Replacement:
    """Replace `embedding` with `index_select` if `weight` is not constant, which the backend's builder requires."""
    if weight.is_constant:
        return None
    rows = edit.call(aten.index_select, weight, 0, edit.reshape(indices, [indices.numel]))
    return edit.reshape(rows, edit.root.output.shape)
