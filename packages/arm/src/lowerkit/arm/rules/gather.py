"""Rules that replace a gather at constant indices with a matmul."""

import torch

from lowerkit.common.decompositions.triangular_masks import can_mask_with_mul
from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule

_MAX_ONE_HOT_NUMEL = 1 << 18


@rule(aten.gather)
def convert_gather_to_one_hot_matmul(edit: Editor, x: Value, axis: int, index: Value) -> Replacement:
    """Replace a `gather` along the last axis with a `bmm` by one one-hot matrix per row.

    `index` must be constant and equal for every batch element, as it is for relative positions.
    """
    if x.is_constant or not (index.is_constant and index.numel and axis == x.rank - 1 > 0):
        return None
    row_count, column_count = x.shape[-2:]
    if index.shape[:-1] != x.shape[:-1] or row_count * column_count * index.shape[-1] > _MAX_ONE_HOT_NUMEL:
        return None
    indices = index.constant.reshape(-1, row_count, index.shape[-1]).long()
    if not (torch.equal(indices, indices[:1].expand_as(indices)) and can_mask_with_mul(edit, x)):
        return None
    rows_first = edit.transpose(edit.reshape(x, [len(indices), row_count, column_count]), 0, 1)
    gathered = edit.call(aten.bmm, rows_first, torch.nn.functional.one_hot(indices[0], column_count).mT.float())
    return edit.reshape(edit.transpose(gathered, 0, 1), index.shape)


@rule(aten.index_select)
def convert_index_select_to_linear(edit: Editor, x: Value, axis: int, index: Value) -> Replacement:
    """Replace an `index_select` at constant indices with a `linear` of one-hot rows, if the target has no gather."""
    if edit.target.has_gather or x.is_constant or not (index.is_constant and x.rank and index.numel):
        return None
    if x.shape[axis] * index.numel > _MAX_ONE_HOT_NUMEL or not can_mask_with_mul(edit, x):
        return None
    weight = torch.nn.functional.one_hot(index.constant.reshape(-1).long(), x.shape[axis]).float()
    return edit.transpose(edit.linear(edit.transpose(x, axis), weight), axis)
