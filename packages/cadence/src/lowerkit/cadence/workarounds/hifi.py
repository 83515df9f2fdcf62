"""Workarounds for defects in the HiFi kernels. They apply to ExecuTorch 1.5.1 to 1.7."""

from typing import Any

import torch

from lowerkit.common.decompositions.axes import align_shape
from lowerkit.common.quantization.qparams import QuantParams
from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule

from .. import legality
from ..legality import HIFI_MAX_CAT_OPERANDS, violates_check
from ..ops import cadence, emit_dequantize, emit_quantize, get_requantization_scale, rebuild_custom_op


@rule(cadence.quantized_matmul.default)
def transpose_quantized_matmul_rhs(edit: Editor, x: Value, _: int, y: Value) -> Replacement:
    """Replace `quantized_matmul(x, y)` with `quantized_matmul(x, y.mT, transposed=True)`.

    With `transposed=False` the kernel transposes `y` using the shape of `x`.
    """
    if x.dtype != y.dtype or not violates_check(edit, legality.check_matmul_transposed):
        return None
    return rebuild_custom_op(edit, edit.root, Y=edit.transpose(y), transposed=True)


@rule(cadence.quantized_matmul.default)
def swap_quantized_matmul_operands(
    edit: Editor, x: Value, x_zero_point: int, y: Value, y_zero_point: int
) -> Replacement:
    """Compute `x @ y.mT` as `(y @ x.mT).mT` if the output has more columns than a matrix of `x` has elements.

    The kernel sizes its zero bias by `x`, and would read past its end.
    """
    root = edit.root
    if x.dtype != y.dtype or not root.transposed or not violates_check(edit, legality.check_matmul_column_count):
        return None
    *batch_shape, row_count, column_count = root.output.shape
    swapped = {"X": y, "X_zero_point": y_zero_point, "Y": x, "Y_zero_point": x_zero_point}
    return edit.transpose(rebuild_custom_op(edit, root, None, (*batch_shape, column_count, row_count), **swapped))


@rule(cadence.quantized_relu.per_tensor)
def convert_quantized_relu_to_clamp(edit: Editor, x: Value, zero_point: int, out_zero_point: int) -> Replacement:
    """Replace a `quantized_relu` with an integer `clamp`, and a requantization if its parameters differ.

    The kernel clamps at the minimum of the dtype, so it rectifies only if that is `out_zero_point`.
    """
    if not violates_check(edit, legality.check_relu_zero_point):
        return None
    source = QuantParams(1.0, zero_point, x.dtype)
    y = edit.call(aten.clamp.default, x, zero_point, source.limits[1])
    out = QuantParams(1 / get_requantization_scale(edit.root), out_zero_point, x.dtype)
    return y if out == source else emit_quantize(edit, emit_dequantize(edit, y, source), out)


@rule(cadence.quantized_max_pool2d_nhwc.default)
def pad_max_pool_input(edit: Editor, x: Value, kernel_size: list[int], _: list[int], padding: list[int]) -> Replacement:
    """Pad the input of a quantized max pool explicitly, if it is smaller than the window. NNLib rejects that call."""
    if not violates_check(edit, legality.check_pool_window_size):
        return None
    # With `ceil_mode`, a window can exceed the padded image too.
    height_padding, width_padding = (
        [before, max(before, window_size - size - before)]
        for size, window_size, before in zip(x.shape[1:3], kernel_size, padding)
    )
    padded = edit.call(aten.constant_pad_nd, x, [0, 0, *width_padding, *height_padding], torch.iinfo(x.dtype).min)
    return rebuild_custom_op(edit, edit.root, input=padded, padding=[0, 0])


@rule(aten.bitwise_and.Tensor, aten.bitwise_or.Tensor, aten.bitwise_xor.Tensor, dynamic=True)
def align_bitwise_operand_ranks(edit: Editor, *operands: Value) -> Replacement:
    """Give the operands of a boolean `and`, `or` or `xor` the output's rank. The kernels assume that they have it."""
    if not violates_check(edit, legality.check_equal_ranks):
        return None
    return edit.rebuild(edit.root, *(edit.reshape(x, align_shape(x.shape, edit.root.output.rank)) for x in operands))


@rule(aten.sub.Tensor, dynamic=True)
def convert_scaled_sub_to_add(edit: Editor, a: Value, b: Value) -> Replacement:
    """Replace `sub(a, b, alpha)` with `add(a, b, -alpha)` if `a` has rank 0, for which the kernel ignores `alpha`."""
    if not violates_check(edit, legality.check_sub_alpha):
        return None
    return edit.call(aten.add.Tensor, a, b, alpha=-edit.root.alpha)


@rule(aten.full.default, dynamic=True)
def replace_int64_full(edit: Editor, size: list[Any], fill_value: Any) -> Replacement:
    """Replace an int64 `full` with an expanded scalar tensor. The kernel writes 32-bit values."""
    if not violates_check(edit, legality.check_full_dtype):
        return None
    if isinstance(fill_value, Value):
        return edit.call(aten.expand, edit.call(aten.scalar_tensor, fill_value, dtype=torch.int64), size)
    return edit.call(aten.expand, edit.constant(fill_value, torch.int64), size)


@rule(aten.mean.dim, dynamic=True)
def materialize_mean_dims(edit: Editor, x: Value) -> Replacement:
    """List every axis in a `mean` whose `dim` is empty or None, which the kernel does not support."""
    if not violates_check(edit, legality.check_mean_dims):
        return None
    x = edit.cast(x, edit.root.output.dtype)
    return edit.call(aten.mean.dim, x, list(range(x.rank)), edit.root.keepdim) if x.rank else x


@rule(aten.add.Tensor, aten.sub.Tensor, aten.mean.dim, aten.pow.Tensor_Tensor, aten.atan2, aten.rsqrt, dynamic=True)
def cast_operands_to_float32(edit: Editor, *arguments: Any) -> Replacement:
    """Cast the operands of a float32 `add`, `sub`, `mean`, `pow`, `atan2` or `rsqrt` to float32.

    The kernels reinterpret other dtypes as float32.
    """
    if not violates_check(edit, legality.check_float_operands):
        return None
    return edit.rebuild(edit.root, *(edit.cast(x, torch.float32) for x in arguments[:2] if isinstance(x, Value)))


@rule(aten.pow.Tensor_Tensor, aten.atan2, dynamic=True)
def broadcast_pow_atan2_operands(edit: Editor, *operands: Value) -> Replacement:
    """Expand the operands of `pow` and `atan2` to the output shape. The kernels broadcast some shapes incorrectly."""
    if not violates_check(edit, legality.check_equal_shapes):
        return None
    y = edit.root.output
    promoted = [edit.cast(x, y.dtype) for x in operands]
    return edit.rebuild(edit.root, *(edit.expand(x, y.shape) for x in promoted))


@rule(aten.fmod.Tensor, dynamic=True)
def decompose_integer_fmod(edit: Editor, a: Value, b: Value) -> Replacement:
    """Replace an integer `fmod(a, b)` with `a - trunc(a / b) * b`. The kernel reinterprets integers as float32."""
    if edit.root.output.dtype.is_floating_point or not violates_check(edit, legality.check_fmod_dtypes):
        return None
    return edit.sub(a, edit.mul(edit.call(aten.div.Tensor_mode, a, b, rounding_mode="trunc"), b))


@rule(aten.cat, dynamic=True)
def split_cat_by_operand_limit(edit: Editor, operands: list[Value], axis: int) -> Replacement:
    """Replace a `cat` of more than `HIFI_MAX_CAT_OPERANDS` operands with nested cats. NNLib rejects it."""
    if not violates_check(edit, legality.check_cat_operand_count):
        return None
    starts = range(0, len(operands), HIFI_MAX_CAT_OPERANDS)
    return edit.cat([edit.cat(operands[start : start + HIFI_MAX_CAT_OPERANDS], axis) for start in starts], axis)


@rule(aten.bmm)
def decompose_bmm_to_mm(edit: Editor, a: Value, b: Value) -> Replacement:
    """Replace a float32 `bmm` with one `mm` for each batch element, if the kernel would overrun its scratch buffer."""
    if not violates_check(edit, legality.check_bmm_scratch_size):
        return None
    batch_size = a.shape[0]

    def split_matrices(x: Value) -> list[Value]:
        rows = edit.reshape(x, (batch_size * x.shape[1], x.shape[2]))
        return edit.call(aten.split_with_sizes, rows, [x.shape[1]] * batch_size, 0)

    outputs = [edit.call(aten.mm, lhs, rhs) for lhs, rhs in zip(split_matrices(a), split_matrices(b))]
    return edit.reshape(edit.cat(outputs, 0), edit.root.output.shape)
