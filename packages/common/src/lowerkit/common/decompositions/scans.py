"""Cumulative sums as linears with a triangular weight of ones."""

import math

import torch

from ..rewrite import Editor, Value, aten

_MAX_UNBLOCKED_LENGTH = 128
_BLOCK_SIZE = 64


def emit_cumsum(edit: Editor, x: Value, *, inclusive: bool = True) -> Value:
    """Emit the cumulative sum along the last axis. A large axis is split into blocks, which keeps the weights small."""
    *batch, length = x.shape
    if length <= _MAX_UNBLOCKED_LENGTH:
        return edit.linear(x, torch.ones(length, length, dtype=x.dtype).tril(0 if inclusive else -1))
    row_count, block_count = math.prod(batch), math.ceil(length / _BLOCK_SIZE)
    flat = edit.reshape(x, [row_count, length])
    padded = edit.call(aten.pad, flat, [0, block_count * _BLOCK_SIZE - length]) if length % _BLOCK_SIZE else flat
    blocks = edit.reshape(padded, [row_count, block_count, _BLOCK_SIZE])
    block_sums = edit.reshape(edit.linear(blocks, torch.ones(1, _BLOCK_SIZE, dtype=x.dtype)), [row_count, block_count])
    block_offsets = edit.unsqueeze(emit_cumsum(edit, block_sums, inclusive=False), -1)
    sums = edit.add(emit_cumsum(edit, blocks, inclusive=inclusive), block_offsets)
    return edit.reshape(edit.slice(edit.reshape(sums, padded.shape), 1, 0, length), x.shape)
