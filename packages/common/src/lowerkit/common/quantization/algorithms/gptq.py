"""GPTQ rounding (Frantar et al., 2023) and bias correction (Nagel et al., 2019), for given scales."""

import torch

from ..layers import InputStatistics, split_into_blocks

_MIN_DAMPING = 0.01
_COLUMNS_PER_UPDATE = 16


def round_weight(
    weight: torch.Tensor,
    scale: torch.Tensor,
    limits: tuple[torch.Tensor, torch.Tensor],
    statistics: InputStatistics,
    has_bias: bool,
) -> torch.Tensor:
    """Round `weight` to multiples of `scale`, compensating each column's error in the columns after it.

    Args:
        weight: The float weight of a linear or a convolution.
        scale: The step of each element, broadcastable to `weight.flatten(1)`.
        limits: The least and the greatest multiple, broadcastable likewise.
        statistics: Of the layer's input.
        has_bias: Whether `compute_bias_correction` will remove the mean error.
    """
    rows, size = weight.flatten(1), statistics.block_size
    group_count = len(statistics.mean)

    def to_columns(x: torch.Tensor) -> torch.Tensor:
        """Return `[blocks, block_size, out_channels]`, without a copy if `x` is constant along a row."""
        if x.shape[-1:] in ((), (1,)):
            per_row = x.float().expand(len(rows), 1).reshape(group_count, 1, -1)
            return per_row.repeat_interleave(-(-rows.shape[1] // size), 0).expand(-1, size, -1)
        return split_into_blocks(x.unflatten(0, (group_count, -1)), size).mT.clone(
            memory_format=torch.contiguous_format
        )

    columns = split_into_blocks(rows.unflatten(0, (group_count, -1)), size).mT.clone(
        memory_format=torch.contiguous_format
    )
    steps, lows, highs = map(to_columns, (scale, *limits))
    steps = steps if steps.all() else steps.masked_fill(steps == 0, 1)
    factors = _factorize(statistics.get_second_moment(centered=has_bias), statistics.row_count)
    for start in range(0, size, _COLUMNS_PER_UPDATE):
        end = min(start + _COLUMNS_PER_UPDATE, size)
        errors = torch.empty_like(columns[:, start:end])
        for index in range(start, end):
            column = columns[:, index] - (factors[:, None, start:index, index] @ errors[:, : index - start])[:, 0]
            rounded = (column / steps[:, index]).round_().clamp_(lows[:, index], highs[:, index]).mul_(steps[:, index])
            columns[:, index], errors[:, index - start] = rounded, column - rounded
        columns[:, end:] -= factors[:, start:end, end:].mT @ errors
    merged = columns.reshape(group_count, -1, columns.shape[-1])[:, : rows.shape[1]]
    return merged.mT.reshape(weight.shape).contiguous()


def compute_bias_correction(weight: torch.Tensor, rounded: torch.Tensor, statistics: InputStatistics) -> torch.Tensor:
    """Return what must be added to the bias so that replacing `weight` with `rounded` keeps each channel's mean."""
    mean = statistics.mean
    return ((weight - rounded).flatten(1).unflatten(0, (len(mean), -1)) @ mean.mT).flatten()


def _factorize(hessian: torch.Tensor, row_count: int) -> torch.Tensor:
    """Return the upper Cholesky factor of the inverse of `hessian`, with each row divided by its diagonal element."""
    diagonal = hessian.diagonal(dim1=1, dim2=2).clamp_(min=0)
    # With few rows per dimension the correlations are mostly noise, so they shrink toward zero.
    diagonal *= 1 + _MIN_DAMPING + hessian.shape[-1] / row_count
    diagonal += (_MIN_DAMPING**2 * diagonal.mean(1, keepdim=True)).clamp(min=torch.finfo(torch.float32).tiny)
    # Factorizing in reverse order gives the factor of the inverse without inverting twice.
    lower, status = torch.linalg.cholesky_ex(hessian.flip(1, 2))
    identity = torch.eye(hessian.shape[-1], dtype=hessian.dtype)
    factors = torch.linalg.solve_triangular(lower.flip(1, 2), identity, upper=True)
    factors = factors / factors.diagonal(dim1=1, dim2=2)[..., None]
    is_valid = (status == 0) & factors.isfinite().all((1, 2))
    return torch.where(is_valid[:, None, None], factors, identity).float()
