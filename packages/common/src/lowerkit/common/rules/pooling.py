"""Converting pools to the forms that accelerators support."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F

from ..decompositions.triangular_masks import can_mask_with_mul
from ..patterns.pooling import get_pool_geometry
from ..rewrite import Editor, Replacement, Value, aten, rule

ADAPTIVE_AVG_POOL_OPS = (aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d, aten._adaptive_avg_pool2d)


@rule(aten.avg_pool1d, aten.max_pool1d)
def convert_pool1d_to_pool2d(
    edit: Editor, x: Value, kernel_size: list[int], stride: list[int], padding: list[int]
) -> Replacement:
    """Replace `avg_pool1d` or `max_pool1d` with the 2-D pool on an input of height 1."""
    root, input_2d = edit.root, edit.unsqueeze(x, -2)
    geometry = [1, *kernel_size], [1, *(stride or kernel_size)], [0, *padding]
    if root.is_a(aten.avg_pool1d):
        pooled = edit.call(aten.avg_pool2d, input_2d, *geometry, root.ceil_mode, root.count_include_pad)
    else:
        pooled = edit.call(aten.max_pool2d, input_2d, *geometry, [1, *root.dilation], root.ceil_mode)
    return edit.reshape(pooled, root.output.shape)


@rule(aten.max_pool2d, aten.avg_pool2d, aten.avg_pool3d)
def materialize_pool_stride(edit: Editor, x: Value, kernel_size: Sequence[int], stride: Sequence[int]) -> Replacement:
    """Set an omitted pool `stride` to its default, the kernel size, because some backends require it."""
    return None if stride else edit.rebuild(edit.root, stride=kernel_size)


@rule(aten.avg_pool2d)
def decompose_oversized_avg_pool(edit: Editor, x: Value) -> Replacement:
    """Replace an `avg_pool2d` whose kernel exceeds its input with per-axis averages.

    Backends miscompute the divisor of such a pool.
    """
    is_oversized = any(window > size for window, size in zip(get_pool_geometry(edit.root)[0], x.shape[-2:]))
    return emit_separable_avg_pool(edit, x) if is_oversized else None


@rule(aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d)
def decompose_nonuniform_adaptive_pool(edit: Editor, x: Value, sizes: Sequence[int]) -> Replacement:
    """Replace an adaptive average pool whose windows differ in size with per-axis averages.

    Accelerators support only windows of one size.
    """
    output_sizes = {axis: edit.root.output.shape[axis] for axis in range(-len(sizes), 0)}
    if not (edit.root.output.numel and x.dtype.is_floating_point) or all(
        x.shape[axis] % output_size == 0 for axis, output_size in output_sizes.items()
    ):
        return None
    return _emit_weighted_averages(
        edit,
        x,
        {
            axis: F.adaptive_avg_pool1d(torch.eye(x.shape[axis]), output_size)
            for axis, output_size in output_sizes.items()
        },
    )


@rule(*ADAPTIVE_AVG_POOL_OPS, aten.adaptive_max_pool1d, aten.adaptive_max_pool2d)
def convert_adaptive_pool_to_pool(edit: Editor, x: Value, sizes: Sequence[int]) -> Replacement:
    """Replace an adaptive pool whose windows tile the input with a fixed-size pool, unless it is a global average."""
    root = edit.root
    is_average = root.is_a(*ADAPTIVE_AVG_POOL_OPS)
    result, indices = (root.output, None) if is_average else root.outputs
    if indices or not (result and result.numel and x.numel):
        return None
    size_pairs = list(zip(x.shape, result.shape))[-len(sizes) :]
    if any(size % output_size for size, output_size in size_pairs) or (
        is_average and all(output_size == 1 for _, output_size in size_pairs)
    ):
        return None
    window = [size // output_size for size, output_size in size_pairs]
    pool_ops = (aten.avg_pool1d, aten.avg_pool2d) if is_average else (aten.max_pool1d, aten.max_pool2d)
    pooled = edit.call(pool_ops[len(window) - 1], x, window, window)
    return pooled if is_average else (pooled, None)


POOLING_RULES = (
    convert_adaptive_pool_to_pool,
    convert_pool1d_to_pool2d,
    materialize_pool_stride,
    decompose_oversized_avg_pool,
    decompose_nonuniform_adaptive_pool,
)


def emit_separable_avg_pool(edit: Editor, x: Value) -> Value | None:
    """Emit the root `avg_pool2d` as one average per axis, or return None if that is not equivalent."""
    root = edit.root
    if root.divisor_override or not (x.numel and x.dtype.is_floating_point):
        return None
    axes, options = zip((-2, -1), *get_pool_geometry(root)), (root.ceil_mode, root.count_include_pad)
    return _emit_weighted_averages(
        edit, x, {axis: aten.avg_pool1d(torch.eye(x.shape[axis]), *geometry, *options) for axis, *geometry in axes}
    )


def _emit_weighted_averages(edit: Editor, x: Value, weights: Mapping[int, torch.Tensor]) -> Value:
    """Emit weighted averages. For each axis, `weights[axis][i, j]` is the weight of element `i` in window `j`."""
    uses_linear = can_mask_with_mul(edit, x)
    for axis, matrix in weights.items():
        if torch.equal(matrix, torch.eye(len(matrix))):
            continue
        if uses_linear:
            x = edit.transpose(edit.linear(edit.transpose(x, axis), matrix.T), axis)
        else:
            x = edit.cat([_emit_window_average(edit, x, axis % x.rank, column) for column in matrix.T], axis)
    return x


def _emit_window_average(edit: Editor, x: Value, axis: int, weights: torch.Tensor) -> Value:
    window_indices = weights.nonzero()
    mean = edit.call(
        aten.mean.dim, edit.slice(x, axis, int(window_indices[0]), int(window_indices[-1]) + 1), [axis], True
    )
    return edit.mul(mean, round(float(weights.sum()), 6))
