"""Workarounds for graphs that Vela rejects or crashes on."""

import torch

from lowerkit.common.patterns.views import get_slice_indices
from lowerkit.common.rewrite import Editor, GraphModulePass, Replacement, Value, aten, rule
from lowerkit.common.rules.dtypes import emit_cpu_cast
from lowerkit.common.rules.qdq import remove_dq_q_pair
from lowerkit.common.rules.views import remove_noop_view


@rule(aten.slice)
def flatten_rank5_input_before_slice(edit: Editor, x: Value, axis: int) -> Replacement:
    """Replace a `slice` along axis 0 of a reshaped graph input of rank 5 or more with a slice of the flattened input.

    Vela crashes on the original form for Ethos-U55.
    """
    root, reshape = edit.root, x.produced_by(aten.reshape)
    if not (edit.target.is_npu and reshape and reshape.input.rank > 4 and not reshape.input.producer):
        return None
    if axis or root.step != 1 or x.shape[0] == 1 or x.is_constant or not root.output.numel:
        return None
    indices, row_size = get_slice_indices(root), x.numel // x.shape[0]
    flat_slice = edit.slice(edit.reshape(x, [1, x.numel]), 1, indices.start * row_size, indices.stop * row_size)
    return edit.reshape(flat_slice, root.output.shape)


@rule(aten.minimum, aten.maximum)
def convert_min_max_to_reduction(edit: Editor, lhs: Value, rhs: Value) -> Replacement:
    """Replace a quantized `minimum` or `maximum` on Ethos-U55 and U65 with `amin` or `amax` over both operands.

    The backend compares operands with different ranges in int32, which these NPUs do not support.
    """
    output = edit.root.output
    if not (edit.quantized and output.dtype == torch.float32 and output.numel) or output.is_constant:
        return None
    if edit.target.fuses_rescales:
        return None
    shape = [1, 1, output.numel // (output.shape or [1])[-1], (output.shape or [1])[-1]]
    operands = [edit.fold(edit.reshape(edit.expand(x, output.shape), shape)) for x in (lhs, rhs)]
    reduction = aten.amin if edit.root.is_a(aten.minimum) else aten.amax
    return edit.reshape(edit.call(reduction, edit.cat(operands, 1), [1], True), output.shape)


@rule(aten.clone)
def replace_output_clone_with_mul(edit: Editor, x: Value) -> Replacement:
    """Replace a `clone` that is a graph output with `mul(x, 1.0)`, or with a copy on the CPU if it is not float32.

    The backend removes the `clone`, and Vela rejects an output that no operator writes.
    """
    if not edit.root.output.is_output or x.is_constant:
        return None
    return edit.insert_barrier(x) if x.dtype == torch.float32 else emit_cpu_cast(edit, x, x.dtype)


class RemoveNoopViews(GraphModulePass):
    """Removes the no-op views that the quantizer inserts, and the DQ/Q pairs around them.

    The backend would remove them after partitioning, and Vela rejects an output that no operator writes.
    """

    rules = (remove_noop_view, remove_dq_q_pair)
