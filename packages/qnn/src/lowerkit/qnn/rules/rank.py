"""Rank legalization. The HTP supports data movement and `matmul` at rank 5, and most other operators up to rank 4."""

import math

from lowerkit.common.rewrite import ANY, Editor, Replacement, Value, aten, rule
from lowerkit.common.rewrite.ops import get_op_name
from lowerkit.common.rules.rank import (
    merge_leading_axes,
    merge_pointwise_axes,
    merge_reduced_axes,
    merge_untouched_axes,
    merge_untouched_axes_of_index_write,
)

_RANK5_UNARY_OPS = (aten.exp, aten.abs, aten.relu, aten.sigmoid)
_RANK5_BINARY_OPS = (aten.add, aten.sub, aten.mul, aten.div)
"""Supported at rank 5 only if both operands have that rank."""
_MERGE_RULE_BY_OP_NAME = {
    **dict.fromkeys(("argmax", "argmin"), merge_reduced_axes),
    **dict.fromkeys(("cumsum", "index_select", "topk", "sort", "log_softmax", "_log_softmax"), merge_untouched_axes),
    "cat": merge_untouched_axes,
    **dict.fromkeys(("index_copy", "index_put"), merge_untouched_axes_of_index_write),
    **dict.fromkeys(("layer_norm", "linear"), merge_leading_axes),
}


@rule(ANY)
def merge_to_rank_four(edit: Editor) -> Replacement:
    """Replace an operator that the HTP does not support at rank 5 with the same operator on merged axes."""
    root = edit.root
    if root.is_a(*_RANK5_UNARY_OPS) or all(x.rank < 5 for x in root.operands):
        return None
    if root.is_a(*_RANK5_BINARY_OPS) and all(isinstance(x, Value) and x.rank >= 5 for x in root.args[:2]):
        return None
    with edit.override_target(max_rank=4):
        if root.is_a(aten.slice) and root.output.shape[-1] == 1:
            return merge_untouched_axes(edit)
        return _MERGE_RULE_BY_OP_NAME.get(get_op_name(root.op), merge_pointwise_axes)(edit)


@rule(aten.pixel_shuffle, aten.pixel_unshuffle)
def reshape_pixel_shuffle_to_4d(edit: Editor, x: Value) -> Replacement:
    """Replace `pixel_shuffle` or `pixel_unshuffle` of another rank with one of rank 4, between two reshapes."""
    if x.rank == 4:
        return None
    nchw = edit.reshape(x, [math.prod(x.shape[:-3]), *x.shape[-3:]])
    return edit.reshape(edit.rebuild(edit.root, nchw), edit.root.output.shape)
