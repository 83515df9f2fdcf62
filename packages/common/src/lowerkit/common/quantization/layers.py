"""Linears and convolutions as matrix products, and the statistics of their inputs."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from ..rewrite.ops import expand_per_axis

LAYER_OPS = frozenset({"linear", "conv1d", "conv2d", "conv3d", "convolution"})
"""The operators whose first three arguments are an input, a weight and a bias."""

_MAX_ROWS_PER_BATCH = 256


def extract_input_rows(arguments: Mapping[str, Any], generator: torch.Generator) -> torch.Tensor | None:
    """Return a sample of the vectors that a layer multiplies its weight with, as `[groups, rows, fan_in]`.

    `arguments` are those of the layer, by name. The result is None for a layer that is no such product.
    """
    x, weight = arguments["input"], arguments["weight"]
    if weight.ndim < 2 or not x.numel():
        return None
    if "stride" not in arguments:
        rows = x.reshape(-1, x.shape[-1])
        return rows[_sample_indices(len(rows), generator)][None]
    if arguments.get("transposed") or isinstance(arguments["padding"], str) or x.ndim != weight.ndim:
        return None
    rank = weight.ndim - 2
    stride, padding, dilation = (expand_per_axis(arguments[name], rank) for name in ("stride", "padding", "dilation"))
    if any(padding):
        x = torch.nn.functional.pad(x, [amount for amount in reversed(padding) for _ in range(2)])
    for axis in range(rank):
        x = x.unfold(2 + axis, (weight.shape[2 + axis] - 1) * dilation[axis] + 1, stride[axis])[..., :: dilation[axis]]
    windows = x.movedim(1, 1 + rank)
    positions = windows.shape[: 1 + rank]
    rows = windows[torch.unravel_index(_sample_indices(math.prod(positions), generator), positions)]
    return rows.reshape(len(rows), arguments["groups"], -1).transpose(0, 1)


def split_into_blocks(x: torch.Tensor, block_size: int) -> torch.Tensor:
    """Reshape `[groups, rows, fan_in]` to `[groups * blocks, rows, block_size]`, padding `fan_in` with zeros."""
    padded = torch.nn.functional.pad(x, (0, -x.shape[-1] % block_size))
    return padded.unflatten(-1, (-1, block_size)).transpose(1, 2).flatten(0, 1)


class InputStatistics:
    """The mean and the block-diagonal covariance of a layer's input rows, in constant memory."""

    def __init__(self, max_block_size: int) -> None:
        self._max_block_size = max_block_size
        self.row_count = 0

    def add_rows(self, rows: torch.Tensor) -> None:
        """Add the result of `extract_input_rows`."""
        rows = rows.nan_to_num(0, 0, 0)
        if not self.row_count:
            # Centering on the first mean avoids cancellation in float32.
            self._origin = rows.mean(1, keepdim=True)
            self._sum, self._products = torch.zeros_like(self._origin), torch.zeros(())
            self.block_size = math.ceil(rows.shape[-1] / math.ceil(rows.shape[-1] / self._max_block_size))
        rows = rows - self._origin
        blocks = split_into_blocks(rows, self.block_size)
        self._sum += rows.sum(1, keepdim=True)
        self._products = torch.baddbmm(self._products, blocks.mT, blocks)
        self.row_count += rows.shape[1]

    @property
    def mean(self) -> torch.Tensor:
        """The mean row of each group, as `[groups, 1, fan_in]`."""
        return self._origin + self._sum / self.row_count

    def get_second_moment(self, centered: bool) -> torch.Tensor:
        """Return `E[x xᵀ]`, or the covariance if `centered`, as `[groups * blocks, block_size, block_size]`."""
        offset, mean = (split_into_blocks(x, self.block_size).double() for x in (self._sum / self.row_count, self.mean))
        covariance = self._products.double() / self.row_count - offset.mT @ offset
        return covariance if centered else covariance + mean.mT @ mean


def _sample_indices(count: int, generator: torch.Generator) -> torch.Tensor:
    if count <= _MAX_ROWS_PER_BATCH:
        return torch.arange(count)
    return torch.randint(count, (_MAX_ROWS_PER_BATCH,), generator=generator)
