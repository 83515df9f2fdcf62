"""Attention as matmuls and a softmax, arranged to minimize the work on the score matrix."""

import itertools
import math

import torch

from ..decompositions.attention_masks import intersect_masks
from ..decompositions.triangular_masks import emit_triangular_mask
from ..patterns.scalars import match_scalar_scale
from ..rewrite import Editor, GraphModulePass, Replacement, Value, aten, decline, rule
from .mask_extraction import extract_masks

MATMUL_OPS = (aten.matmul, aten.bmm, aten.mm)
_MAX_BLOCK_COUNT = 4
_MAX_COVERED_FRACTION = 0.8
"""The blocks must cover at most this fraction of the scores to offset the cost of their slices."""


@rule(aten.scaled_dot_product_attention, dynamic=True)
def decompose_sdpa(edit: Editor, query: Value, key: Value, value: Value, mask: Value | None) -> Replacement:
    """Replace `scaled_dot_product_attention` without dropout by two matmuls and a masked softmax."""
    root = edit.root
    if root.dropout_p:
        return decline(f"dropout_p={root.dropout_p} makes attention random; export the model in eval mode")
    if root.scale is None and not isinstance(query.shape[-1], int):
        return decline(f"the default scale depends on the head size {query.shape[-1]}, which is dynamic")
    if root.enable_gqa:
        key, value = (_repeat_heads(edit, x, query.shape[-3]) for x in (key, value))
    scale = query.shape[-1] ** -0.5 if root.scale is None else root.scale
    scores = _emit_matmul(edit, edit.mul(query, scale), edit.transpose(key))
    if root.is_causal:
        mask = emit_triangular_mask(edit, scores, 0, upper=False)
    return _emit_matmul(edit, _emit_safe_softmax(edit, scores, mask, as_bias=not root.is_causal), value)


@rule(*MATMUL_OPS)
def sink_softmax_normalization(edit: Editor, probabilities: Value, values: Value) -> Replacement:
    """Replace a quantized `(exp * reciprocal(sum)) @ values` with `(exp @ values) * reciprocal(sum)`.

    Normalized probabilities are small, and lose resolution when they are quantized.
    """
    view = probabilities.produced_by(aten.reshape)
    normalized = view.input if view else probabilities
    producer = normalized.produced_by(aten.mul.Tensor)
    if not (edit.quantized and producer and probabilities.has_one_user and normalized.has_one_user and values.rank > 1):
        return None
    exponentials, normalizer = producer.args
    if not (
        isinstance(normalizer, Value)
        and normalizer.produced_by(aten.reciprocal)
        and exponentials.shape == normalized.shape
    ):
        return None
    if normalizer.shape != (*exponentials.shape[:-1], 1) or not exponentials.shape[-1] == probabilities.shape[-1] > 1:
        return None
    result = edit.rebuild(edit.root, edit.reshape(exponentials, probabilities.shape))
    return edit.mul(result, edit.reshape(normalizer, (*probabilities.shape[:-1], 1)))


@rule(*MATMUL_OPS)
def skip_masked_attention_blocks(edit: Editor, probabilities: Value, values: Value) -> Replacement:
    """Split quantized attention with a constant mask into query blocks that each read only their unmasked keys."""
    softmax = probabilities.produced_by(aten.softmax.int, aten._softmax)
    if not (edit.quantized and edit.target.attention_block and softmax and probabilities.has_one_user):
        return None
    if softmax.dim != probabilities.rank - 1 or min(probabilities.rank, values.rank) < 2 or softmax.output in edit.memo:
        return None
    masked = extract_masks(edit, softmax.input, use_calibration=False)
    if not (masked.masks and masked.scores and masked.scores.shape == probabilities.shape):
        return None
    scores, scale = match_scalar_scale(masked.scores.producer) or (masked.scores, 1.0)
    producer = scores.produced_by(*MATMUL_OPS)
    if not producer or min(x.rank for x in producer.args) < 2:
        return None
    unmasked = intersect_masks(edit, masked.masks).constant.bool()
    unmasked = unmasked.expand(*unmasked.shape[:-2], *probabilities.shape[-2:])
    blocks = _plan_blocks(unmasked, edit.target.attention_block)
    if not blocks:
        return None
    queries, keys, block_outputs = edit.mul(producer.input, scale), edit.transpose(producer.args[1]), []
    for row_start, row_end, column_start, column_end in blocks:
        block = _emit_matmul(
            edit,
            edit.slice(queries, -2, row_start, row_end),
            edit.transpose(edit.slice(keys, -2, column_start, column_end)),
        )
        block = _emit_safe_softmax(
            edit, block, edit.constant(unmasked[..., row_start:row_end, column_start:column_end])
        )
        edit.memo[block] = True
        block_outputs.append(_emit_matmul(edit, block, edit.slice(values, -2, column_start, column_end)))
    edit.note(f"{len(blocks)} query blocks")
    return edit.cat(block_outputs, -2)


class SkipMaskedAttentionBlocks(GraphModulePass):
    """Skips the blocks of attention that a constant mask excludes, on targets that set `attention_block`."""

    rules = (decompose_sdpa, skip_masked_attention_blocks)
    unowned_rules = (decompose_sdpa,)


def _emit_matmul(edit: Editor, lhs: Value, rhs: Value) -> Value:
    return edit.call(aten.matmul, lhs, rhs)


def _repeat_heads(edit: Editor, x: Value, head_count: int) -> Value:
    *batch, group_count, length, head_size = x.shape
    repeated = edit.expand(edit.unsqueeze(x, -3), [*batch, group_count, head_count // group_count, length, head_size])
    return edit.reshape(repeated, [*batch, head_count, length, head_size])


def _emit_safe_softmax(edit: Editor, scores: Value, mask: Value | None, as_bias: bool = False) -> Value:
    """Emit a softmax with a boolean or additive `mask`, which outputs zeros for a fully masked row."""
    axis = scores.rank - 1
    if mask is None:
        return edit.call(aten.softmax.int, scores, axis)
    is_bool = mask.dtype == torch.bool
    has_no_fully_masked_row = mask.is_constant and bool(
        (mask.constant if is_bool else mask.constant > -math.inf).any(-1).all()
    )
    # `lower_masked_softmax` already outputs zeros for a fully masked row.
    needs_guard = not has_no_fully_masked_row and not (edit.quantized and scores.has_static_shape)
    mask_value = edit.constant(torch.finfo(scores.dtype).min if needs_guard else -math.inf, scores.dtype)
    if is_bool and as_bias and not edit.quantized:
        # PyTorch adds an explicit mask, so a masked NaN still propagates to its row.
        scores = edit.add(scores, edit.call(aten.where.self, mask, edit.constant(0, scores.dtype), mask_value))
    elif is_bool:
        scores = edit.call(aten.where.self, mask, scores, mask_value)
    else:
        scores = edit.add(scores, edit.call(aten.maximum, mask, mask_value) if needs_guard else mask)
    probabilities = edit.call(aten.softmax.int, scores, axis)
    if not needs_guard:
        return probabilities
    unmasked = mask if is_bool else edit.call(aten.gt.Tensor, mask, edit.constant(-math.inf, mask.dtype))
    return edit.call(aten.where.self, unmasked, probabilities, edit.constant(0, probabilities.dtype))


def _plan_blocks(unmasked: torch.Tensor, min_block_rows: int) -> list[tuple[int, int, int, int]]:
    """Return the row and column bounds of each block, or an empty list if blocks would save too little."""
    row_count, column_count = unmasked.shape[-2:]
    block_count = min(row_count // min_block_rows, _MAX_BLOCK_COUNT)
    if block_count < 2 or not unmasked.any(-1).all():
        return []
    blocks = []
    for row_start, row_end in itertools.pairwise(row_count * i // block_count for i in range(block_count + 1)):
        unmasked_columns = unmasked[..., row_start:row_end, :].reshape(-1, column_count).any(0).nonzero()
        blocks.append((row_start, row_end, int(unmasked_columns[0]), int(unmasked_columns[-1]) + 1))
    area = sum(
        (row_end - row_start) * (column_end - column_start) for row_start, row_end, column_start, column_end in blocks
    )
    return blocks if area <= _MAX_COVERED_FRACTION * row_count * column_count else []
