"""Rules that keep pools and convolutions within the stride limits of Ethos-U."""

from lowerkit.common.decompositions.axes import emit_permute
from lowerkit.common.decompositions.strides import emit_with_smaller_strides
from lowerkit.common.patterns.pooling import get_pool_geometry
from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule
from lowerkit.common.rewrite.ops import expand_per_axis
from lowerkit.common.rules.conv_transpose import emit_zero_insertion_convolution
from lowerkit.common.rules.pooling import emit_separable_avg_pool

_MAX_STRIDE = 3
_MAX_PADDED_KERNEL_SIZE = 8


@rule(aten.conv2d.default)
def convert_patch_embedding_to_linear(edit: Editor, x: Value, weight: Value, bias: Value | None) -> Replacement:
    """Replace a `conv2d` whose stride equals its kernel size and exceeds 3 with a `linear` on the flattened patches.

    The weight must be constant, and the convolution must have no padding, dilation or groups.
    """
    root, (height, width) = edit.root, weight.shape[2:]
    stride = tuple(expand_per_axis(root.stride, 2))
    if not (edit.target.is_npu and x.rank == 4 and weight.is_constant and stride == (height, width)):
        return None
    if max(stride) <= _MAX_STRIDE or any(root.padding) or set(root.dilation) != {1} or root.groups != 1:
        return None
    (batch_size, out_channels, row_count, column_count), in_channels = root.output.shape, x.shape[1]
    patch_size, used_width = width * in_channels * height, column_count * width
    x = edit.slice(edit.slice(x, 2, 0, row_count * height), 3, 0, used_width)
    # Two transposes of rank 3, after which the elements of a patch are ordered by (column, channel, row).
    split_shape = [batch_size, in_channels, row_count, height * used_width]
    rows = emit_permute(edit, x, split_shape, [0, 2, 1, 3], [batch_size * row_count, in_channels * height, used_width])
    patches = edit.reshape(edit.transpose(rows), [batch_size, row_count, column_count, patch_size])
    matrix = edit.reshape(edit.permute(weight, [0, 3, 1, 2]), [out_channels, patch_size])
    return edit.permute(edit.linear(patches, matrix, bias), [0, 3, 1, 2])


@rule(aten.avg_pool2d)
def legalize_avg_pool_stride(edit: Editor, x: Value) -> Replacement:
    """Replace an `avg_pool2d` that exceeds the stride or kernel limit of U55 and U65 with one `linear` per axis.

    If the kernel covers the whole padded axis, setting that stride to 1 is enough.
    """
    if edit.target.has_large_strides:
        return None
    root = edit.root
    kernel_sizes, strides, paddings = get_pool_geometry(root)
    if any(paddings) and not root.count_include_pad and max(kernel_sizes) > _MAX_PADDED_KERNEL_SIZE:
        return emit_separable_avg_pool(edit, x)
    if max(strides) <= _MAX_STRIDE:
        return None
    strides = [
        1 if kernel_size == size + 2 * padding else stride
        for size, kernel_size, stride, padding in zip(x.shape[-2:], kernel_sizes, strides, paddings)
    ]
    return edit.rebuild(root, stride=strides) if max(strides) <= _MAX_STRIDE else emit_separable_avg_pool(edit, x)


@rule(aten.max_pool2d)
def legalize_max_pool_stride(edit: Editor, x: Value) -> Replacement:
    """Replace a padded `max_pool2d` whose stride exceeds 3 with a smaller stride and a slice, on U55 and U65."""
    root = edit.root
    _, strides, paddings = get_pool_geometry(root)
    if edit.target.has_large_strides or max(strides) <= _MAX_STRIDE or not any(paddings) or root.ceil_mode:
        return None
    return _emit_with_legal_strides(edit, strides)


@rule(aten.conv1d.default, aten.conv2d.default)
def legalize_conv_stride(edit: Editor, x: Value, weight: Value) -> Replacement:
    """Remove the padding, groups or dilation that U55 and U65 cannot combine with a stride above 3.

    Padding becomes a separate `pad`. With groups or dilation, the result is a smaller stride and a slice.
    """
    root, spatial_rank = edit.root, weight.rank - 2
    strides = expand_per_axis(root.stride, spatial_rank)
    if edit.target.has_large_strides or max(strides) <= _MAX_STRIDE:
        return None
    if root.groups > 1 or max(root.dilation) > 1:
        return _emit_with_legal_strides(edit, strides)
    pads = [side for padding in reversed(expand_per_axis(root.padding, spatial_rank)) for side in (padding, padding)]
    if not any(pads):
        return None
    return edit.rebuild(root, edit.call(aten.pad, x, pads, "constant", 0.0), padding=[0] * spatial_rank)


@rule(aten.conv_transpose1d, aten.conv_transpose2d)
def legalize_conv_transpose_stride(edit: Editor, x: Value, weight: Value, bias: Value | None) -> Replacement:
    """Replace a transposed convolution with zero insertion and a convolution, if U55 and U65 reject its strides.

    They support a stride of 1 or 2 on both axes, and unequal strides up to 2 if a kernel size is 1.
    """
    strides = set(edit.root.stride)
    if edit.target.has_large_strides or strides in ({1}, {2}) or (max(strides) == 2 and 1 in weight.shape[2:]):
        return None
    return emit_zero_insertion_convolution(edit, x, weight, bias)


STRIDE_RULES = (
    legalize_avg_pool_stride,
    legalize_max_pool_stride,
    legalize_conv_stride,
    legalize_conv_transpose_stride,
)


def _emit_with_legal_strides(edit: Editor, strides: list[int]) -> Value:
    """Emit the root with the largest legal divisor of each stride, followed by a strided slice."""
    divisors = [max(divisor for divisor in range(1, _MAX_STRIDE + 1) if stride % divisor == 0) for stride in strides]
    return emit_with_smaller_strides(edit, strides, divisors)
