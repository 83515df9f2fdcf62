"""Predicates and accessors for pointwise operators and slices."""

import torch

from ..rewrite import Call, aten


def is_pointwise(call: Call) -> bool:
    """Return whether each element of the single output depends only on that element of the broadcast operands."""
    return torch.Tag.pointwise in getattr(call.op, "tags", ()) and call.output.is_tensor and not call.is_a(aten.clone)


def get_slice_indices(call: Call) -> range:
    """Return the input indices that a `slice` reads or a `slice_scatter` writes."""
    return range(call.input.shape[call.dim])[call.start : call.end : call.step]
