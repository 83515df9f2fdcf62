"""Converting pooling operators to the forms that have kernels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lowerkit.common.patterns.pooling import get_pool_geometry
from lowerkit.common.rewrite import Call, Editor, Replacement, Value, aten, decline, rule
from lowerkit.common.rewrite.ops import expand_per_axis
from lowerkit.common.rules.pooling import ADAPTIVE_AVG_POOL_OPS

from ..ops import EIGHT_BIT_DTYPES, cadence

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


class PoolingWindow(NamedTuple):
    """An average as a sliding window over an NCHW tensor."""

    input: Value
    size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    divisor: int
    output_shape: Sequence[int]


@rule(*ADAPTIVE_AVG_POOL_OPS)
def convert_global_pool_to_mean(edit: Editor, x: Value, output_size: Sequence[int]) -> Replacement:
    """Replace an adaptive average pool whose output size is 1 on every axis with `mean`."""
    axes = list(range(x.rank - len(output_size), x.rank))
    return edit.call(aten.mean.dim, x, axes, True) if all(edit.root.output.shape[axis] == 1 for axis in axes) else None


@rule(aten.max_pool2d, aten.max_pool2d_with_indices, cadence.quantized_max_pool2d_nchw)
def select_max_pool_kernel(edit: Editor, x: Value) -> Replacement:
    """Replace a max pool with `quantized_max_pool2d_nhwc` or, failing that, `max_pool2d_with_indices`.

    The quantized kernel requires an 8-bit input, no dilation and unused indices.
    """
    root = edit.root
    values, indices = root.outputs if root.is_a(aten.max_pool2d_with_indices) else (root.output, None)
    geometry = *get_pool_geometry(root), expand_per_axis(root.dilation, 2)
    op = cadence.quantized_max_pool2d_nhwc.default
    # The kernel's shape function keeps a last window that lies entirely in the padding. torch drops that window.
    round_size = math.ceil if root.ceil_mode else math.floor
    kernel_output_size = tuple(round_size((n + 2 * p - k) / s) + 1 for n, k, s, p in zip(x.shape[-2:], *geometry[:3]))
    is_supported = geometry[3] == [1, 1] and values and values.shape[-2:] == kernel_output_size
    if values and not indices and x.dtype in EIGHT_BIT_DTYPES and is_supported and edit.target.has_kernel(op):
        nhwc = edit.permute(_ensure_batch_axis(edit, x), TO_NHWC)
        shape = nhwc.shape[0], *values.shape[-2:], nhwc.shape[3]
        pooled = edit.call_custom_op(op, shape, x.dtype, nhwc, *geometry, root.ceil_mode)
        pooled = edit.reshape(edit.permute(pooled, TO_NCHW), values.shape)
        return pooled if values == root.output else (pooled, None)
    if root.is_a(aten.max_pool2d_with_indices):
        return None
    return edit.call(aten.max_pool2d_with_indices, x, *geometry, root.ceil_mode)[0]


def convert_average_to_window(edit: Editor, call: Call, x: Value) -> PoolingWindow:
    """Describe the `avg_pool2d` or `mean` in `call` as a window over `x`. Decline if no single window does."""
    if call.is_a(aten.mean):
        return _convert_mean_to_window(edit, x, sorted(call.dim or range(x.rank)))
    size, stride, padding = get_pool_geometry(call)
    output_size = [(n + 2 * p - k) // s + 1 for n, k, s, p in zip(x.shape[-2:], size, stride, padding)]
    if tuple(output_size) != call.output.shape[-2:]:
        raise decline("ceil_mode=True adds a partial window, so the pool runs in float")
    if any(padding) and not (call.count_include_pad or call.divisor_override):
        raise decline(
            f"with padding={list(padding)} and count_include_pad=False the divisor varies, so it runs in float"
        )
    nchw, divisor = _ensure_batch_axis(edit, x), call.divisor_override or math.prod(size)
    return PoolingWindow(nchw, size, stride, padding, divisor, (*nchw.shape[:2], *output_size))


def _convert_mean_to_window(edit: Editor, x: Value, axes: list[int]) -> PoolingWindow:
    if not axes or axes != list(range(axes[0], axes[-1] + 1)):
        raise decline(f"dim {axes} is not a range of adjacent axes, so the mean runs in float")
    size = [math.prod(x.shape[axes[0] : axes[-1]]), x.shape[axes[-1]]]
    if axes[-1] == x.rank - 1:
        channel_count = x.shape[axes[0] - 1] if axes[0] else 1
        nchw = edit.reshape(x, (x.numel // channel_count // math.prod(size), channel_count, *size))
    else:
        channel_count = math.prod(x.shape[axes[-1] + 1 :])
        nchw = edit.permute(edit.reshape(x, (math.prod(x.shape[: axes[0]]), *size, channel_count)), TO_NCHW)
    return PoolingWindow(nchw, size, [1, 1], [0, 0], math.prod(size), (*nchw.shape[:2], 1, 1))


def _ensure_batch_axis(edit: Editor, x: Value) -> Value:
    return x if x.rank == 4 else edit.unsqueeze(x, 0)
