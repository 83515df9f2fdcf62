"""Workarounds that separate adjacent operators whose fusion the HTP compiler miscompiles."""

import math
import operator

import torch

from lowerkit.common.patterns.scalars import get_scalar_value
from lowerkit.common.patterns.views import get_slice_indices, is_pointwise
from lowerkit.common.rewrite import Call, Editor, Replacement, Value, aten, rule
from lowerkit.common.rewrite.ops import expand_per_axis

from .registry import affects

_TILE_COLUMN_COUNT = 4
_CLAMP_OPS = (aten.clamp.default, aten.clamp_min.default, aten.clamp_max.default, aten.hardtanh.default)
_RANGE_SHARING_OPS = (aten.reshape, aten.permute, aten.slice, aten.select, aten.expand, aten.max_pool2d)


@affects(qnn_sdk=">=2.51")
@rule(aten.reshape)
def insert_barrier_before_rank5_reshape(edit: Editor, x: Value) -> Replacement:
    """Insert a barrier between a `linear` and a `reshape` to rank 5 that keeps the last axis.

    The compiler fuses the two, and miscompiles the result for some sizes.
    """
    shape = edit.root.output.shape
    if len(shape) < 5 or shape[-1:] != x.shape[-1:] or not x.produced_by(aten.linear):
        return None
    return edit.reshape(edit.insert_barrier(x), shape)


@affects(qnn_sdk=">=2.51")
@rule(aten.linear)
def insert_barrier_around_linear(edit: Editor, x: Value) -> Replacement:
    """Insert a barrier between a `linear` and an adjacent `reshape` if, read as NHWC, only the batch size changes.

    The compiler removes the reshapes around a `linear` whenever height and width are unchanged.
    """
    producer, output = x.produced_by(aten.reshape), edit.root.output
    reshaped_outputs = [user.output for user in output.users if user.is_a(aten.reshape)]
    if producer and any(_differs_only_in_batch(producer.input, y) for y in [output, *reshaped_outputs]):
        return edit.rebuild(edit.root, edit.insert_barrier(x))
    if any(_differs_only_in_batch(x, y) for y in reshaped_outputs):
        return edit.insert_barrier(edit.rebuild(edit.root))
    return None


@affects(qnn_sdk=">=2.51")
@rule(aten.conv1d.default, aten.conv2d.default)
def insert_barrier_after_conv_padding(edit: Editor, x: Value, weight: Value) -> Replacement:
    """Replace a convolution's padding with a `pad` and a barrier if a window lies entirely in the padding.

    The HTP miscompiles that case unless activations have 8 bits. Preceding pads count, since the compiler fuses them.
    """
    root, spatial_rank, source = edit.root, weight.rank - 2, x
    conv_padding = [amount for amount in reversed(expand_per_axis(root.padding, spatial_rank)) for _ in range(2)]
    total_padding = conv_padding
    while pad := _skip_padding_mask(source).produced_by(aten.pad, aten.constant_pad_nd):
        source, total_padding = pad.input, list(map(operator.add, total_padding, [*pad.pad, *[0] * len(conv_padding)]))
    dilations = expand_per_axis(root.dilation, spatial_rank)
    max_padding = [dilation * (size - 1) for dilation, size in zip(dilations, weight.shape[2:])]
    if edit.precision.has_integer_activations(8):
        return None
    if all(amount <= max_padding[-1 - side // 2] for side, amount in enumerate(total_padding)):
        return None
    padded = edit.call(aten.constant_pad_nd, x, conv_padding, 0.0) if any(conv_padding) else x
    return edit.rebuild(root, edit.insert_barrier(padded), padding=[0] * spatial_rank)


@affects(qnn_sdk=">=2.51")
@rule(aten.constant_pad_nd, aten.pad, aten.cat)
def mask_front_padding_after_slice(edit: Editor) -> Replacement:
    """Follow a front padding of an unaligned `slice` with a `where` that writes the padding value again, in fp16.

    The HTP otherwise fills the padding with the elements that the `slice` removed.
    """
    root, output = edit.root, edit.root.output
    if edit.quantized or output.is_constant or output.rank > 4 or not output.dtype.is_floating_point:
        return None
    front_padding = _match_front_padding(root)
    if not front_padding or _is_padding_mask(output.only_user(aten.where.self)):
        return None
    x, amounts, value = front_padding
    while view := x.produced_by(aten.reshape, aten.permute):
        x = view.input
    slice_call = x.produced_by(aten.slice)
    if not slice_call or get_slice_indices(slice_call).start % _TILE_COLUMN_COUNT == 0:
        return None
    is_data = torch.ones([1] * output.rank, dtype=torch.bool)
    for axis, amount in amounts.items():
        is_data = is_data & (torch.arange(output.shape[axis]) >= amount).view(-1, *[1] * (-1 - axis))
    return edit.call(aten.where.self, is_data, edit.rebuild(root), torch.full([1] * output.rank, value, dtype=x.dtype))


@affects(qnn_sdk="<2.53")
@rule(aten.layer_norm)
def preserve_layer_norm_batch_dim(edit: Editor, x: Value) -> Replacement:
    """Reshape the input of a `layer_norm` to `[batch, 1, rows, features]` if its producers broadcast over the batch.

    The compiler otherwise flattens the rows of the norm and of the preceding arithmetic, and loses the broadcast.
    """
    row_count = _find_broadcast_row_count(x) if x.rank < 4 or x.shape[0] == 1 else None
    if not row_count:
        return None
    batched = edit.reshape(x, [x.numel // (row_count * x.shape[-1]), 1, row_count, x.shape[-1]])
    return edit.reshape(edit.rebuild(edit.root, batched), x.shape)


@affects(qnn_sdk=">=2.51")
@rule(aten.cat)
def insert_barrier_before_cat(edit: Editor, operands: list[Value]) -> Replacement:
    """Insert a barrier between a quantized `cat` and a clamp or a nearest upsampling that produces an operand.

    The quantizer gives each operand the range of the whole `cat`. The compiler then loses the bounds of a clamp that
    it fuses into a layer, and miscompiles an upsampled activation function.
    """
    output = edit.root.output
    if not (edit.quantized and output.dtype.is_floating_point):
        return None
    separated = [edit.insert_barrier(x) if _requires_own_range(x, output) else x for x in operands]
    return edit.rebuild(edit.root, separated) if edit.created else None


@affects(executorch=">=1.5")
@rule(aten.sigmoid)
def insert_barrier_after_sigmoid(edit: Editor, x: Value) -> Replacement:
    """Insert a barrier after a quantized `sigmoid` that has a user with another activation width.

    The backend never converts the output of a `sigmoid`, so the HTP would reject that user's mixed operands.
    """
    output = edit.root.output
    widths = {edit.get_precision(user).activation_bits for user in output.users if user.node.op != "output"}
    if not edit.quantized or output.is_constant or widths <= {edit.precision.activation_bits}:
        return None
    return edit.insert_barrier(edit.rebuild(edit.root))


def _requires_own_range(x: Value, concatenated: Value) -> bool:
    while producer := x.produced_by(*_RANGE_SHARING_OPS):
        x = producer.input
    if x.is_constant:
        return False
    if clamp := x.produced_by(*_CLAMP_OPS):
        low, high = (clamp.bound.get(name, clamp.bound.get(f"{name}_val")) for name in ("min", "max"))
        cat_low, cat_high = concatenated.range or (-math.inf, math.inf)
        return (low is not None and cat_low < low) or (high is not None and cat_high > high)
    return bool(x.produced_by(aten.upsample_nearest2d))


def _is_padding_mask(where: Call | None) -> bool:
    return bool(where and where.condition.is_constant and where.other.is_constant)


def _skip_padding_mask(x: Value) -> Value:
    where = x.produced_by(aten.where.self)
    return where.args[1] if where and _is_padding_mask(where) else x


def _match_front_padding(call: Call) -> tuple[Value, dict[int, int], float] | None:
    """Return the input, the amounts by negative axis, and the value, if a `pad` or `cat` prepends one value."""
    if call.is_a(aten.cat):
        padding, x = (call.input * 2)[:2]
        value = get_scalar_value(padding)
        return None if value is None else (x, {call.dim - x.rank: padding.shape[call.dim]}, value)
    amounts = {-1 - index: amount for index, amount in enumerate(call.pad[::2]) if amount > 0}
    is_constant_mode = call.bound.get("mode", "constant") == "constant"
    return (call.input, amounts, call.value or 0) if amounts and is_constant_mode else None


def _find_broadcast_row_count(x: Value, max_depth: int = 4) -> int | None:
    """Return the row count of a matrix that the pointwise producers of `x` broadcast over the batch, if any."""
    call = x.producer
    if not (max_depth and call and x.rank > 1 and (is_pointwise(call) or call.is_a(aten.reshape))):
        return None
    matrices = [operand for operand in call.operands if operand.shape[-2:] == x.shape[-2:] and x.shape[-2] > 1]
    if any(matrix.numel < x.numel for matrix in matrices):
        return x.shape[-2]
    sources = (operand for operand in call.operands if (operand.numel, operand.shape[-1:]) == (x.numel, x.shape[-1:]))
    return next(filter(None, (_find_broadcast_row_count(source, max_depth - 1) for source in sources)), None)


def _differs_only_in_batch(a: Value, b: Value) -> bool:
    """Return whether `a` and `b`, read as NHWC, have equal height and width but different batch sizes."""
    a_shape, b_shape = ((1, 1, 1, *x.shape) for x in (a, b))
    return a_shape[-3:-1] == b_shape[-3:-1] and math.prod(a_shape[:-3]) != math.prod(b_shape[:-3])
