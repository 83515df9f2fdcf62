"""A contraction with a per-head constant weight, as linears with block-diagonal weights."""

import math
from collections.abc import Collection

import torch

from .contraction_plan import filter_labels
from .einsum_equation import Labels
from .labeled_tensors import LabeledTensor, LabelSpace

_MAX_LINEAR_COUNT = 16


def count_heads_per_linear(space: LabelSpace, x: LabeledTensor, weight: LabeledTensor, output: Collection[int]) -> int:
    """Return how many heads share one linear, or 0 if a batched matmul is the better form."""
    edit, heads = space.edit, filter_labels(filter_labels(x.labels, weight.labels), output)
    # In float, the zeros between the blocks would propagate an infinity in one head to the others as NaN.
    if not (edit.quantized and edit.target.weight_block and heads) or heads == filter_labels(x.labels, weight.labels):
        return 0
    head_count = space.get_size_hint(heads)
    heads_per_linear = min(
        max(math.isqrt(edit.target.weight_block * head_count // space.get_size_hint(weight.labels)), 1), head_count
    )
    return heads_per_linear if head_count <= heads_per_linear * _MAX_LINEAR_COUNT else 0


def emit_block_diagonal_linear(
    space: LabelSpace, x: LabeledTensor, weight: LabeledTensor, output: Labels, heads_per_linear: int
) -> LabeledTensor:
    """Emit the contraction of `x` and `weight` as linears that each compute `heads_per_linear` heads."""
    edit = space.edit
    input_labels = filter_labels(x.labels, weight.labels)
    output_labels = filter_labels(output, weight.labels)
    rows = tuple(label for label in x.labels if label not in input_labels)
    heads = filter_labels(input_labels, output_labels)
    inner, columns = (
        tuple(label for label in labels if label not in heads) for labels in (input_labels, output_labels)
    )
    matrices = space.emit_layout(weight, heads, columns, inner).constant
    outer = x.labels[: x.labels.index(heads[0])]
    if outer != rows and x.labels == outer + heads + rows[len(outer) :] + inner and len(matrices) <= _MAX_LINEAR_COUNT:
        # The row axes are between the head and feature axes, so one linear per head needs no permute.
        stacked = space.emit_layout(x, outer, heads, rows[len(outer) :], inner)
        parts = [edit.linear(edit.slice(stacked, 1, i, i + 1), matrix) for i, matrix in enumerate(matrices)]
        return LabeledTensor(edit.cat(parts, 1), outer + heads + rows[len(outer) :] + columns)
    weights = [torch.block_diag(*block) for block in matrices.split(heads_per_linear)]
    if len(weights) == 1:
        # A single weight can be permuted to any input and output order, which saves the activation permutes.
        output_indices = _compute_permuted_indices(space, heads + columns, output_labels)
        input_indices = _compute_permuted_indices(space, heads + inner, input_labels)
        weights = [weights[0][output_indices][:, input_indices]]
    else:
        input_labels, output_labels = heads + inner, heads + columns
    flat, width = space.emit_layout(x, rows, input_labels), weights[0].shape[1]
    parts = [
        edit.linear(edit.slice(flat, 1, i * width, i * width + matrix.shape[1]), matrix)
        for i, matrix in enumerate(weights)
    ]
    return LabeledTensor(edit.cat(parts, 1), rows + output_labels)


def _compute_permuted_indices(space: LabelSpace, source_order: Labels, target_order: Labels) -> torch.Tensor:
    """Return the flat indices that convert a tensor from `source_order` to `target_order`."""
    indices = torch.arange(space.get_size(source_order)).reshape([space.sizes[label] for label in source_order])
    return indices.permute([source_order.index(label) for label in target_order]).flatten()
