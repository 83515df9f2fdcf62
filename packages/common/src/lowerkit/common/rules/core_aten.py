"""Converting operators to the Core ATen forms that the Edge dialect uses, without retracing."""

from typing import Any

import torch

from ..rewrite import Editor, Replacement, Value, aten, rule
from ..rewrite.ops import expand_per_axis

_CONV_TRANSPOSE_OPS = (aten.conv_transpose1d, aten.conv_transpose2d.input)


@rule(aten.conv1d, aten.conv2d, *_CONV_TRANSPOSE_OPS)
def convert_conv_to_core_aten(edit: Editor, x: Value, weight: Value, bias: Value | None) -> Replacement:
    """Replace a 1-D or 2-D convolution with `convolution`, with a batch axis and explicit padding."""
    root, spatial_rank = edit.root, weight.rank - 2
    x = x if x.rank == weight.rank else edit.unsqueeze(x, 0)
    stride, dilation, output_padding = (
        expand_per_axis(root.bound.get(name, 0), spatial_rank) for name in ("stride", "dilation", "output_padding")
    )
    x, padding = resolve_conv_padding(edit, x)
    output = edit.call(
        aten.convolution,
        x,
        weight,
        bias,
        stride,
        padding,
        dilation,
        root.is_a(*_CONV_TRANSPOSE_OPS),
        output_padding,
        root.groups,
    )
    return edit.reshape(output, root.output.shape)


@rule(aten.pad)
def convert_pad_to_core_aten(edit: Editor, x: Value, pads: list[int], mode: str, value: float | None) -> Replacement:
    """Replace `pad` in constant mode with `constant_pad_nd`."""
    return edit.call(aten.constant_pad_nd, x, pads, float(value or 0)) if mode == "constant" else None


@rule(aten.softmax.int)
def convert_softmax_to_core_aten(edit: Editor, x: Value, axis: int) -> Replacement:
    """Replace `softmax` with `_softmax`."""
    return edit.call(aten._softmax, edit.cast(x, edit.root.output.dtype), axis, False)


@rule(aten.layer_norm)
def convert_layer_norm_to_core_aten(edit: Editor) -> Replacement:
    """Replace `layer_norm` with `native_layer_norm`."""
    return edit.call(aten.native_layer_norm, *edit.root.args[:5])[0]


@rule(aten.add, aten.sub, aten.mul, aten.div, aten.rsub, dynamic=True)
def convert_scalars_to_tensors(edit: Editor, *operands: Any) -> Replacement:
    """Replace a scalar operand of `add`, `sub`, `mul`, `div` or `rsub` with a 0-d tensor of the output dtype."""
    root, output = edit.root, edit.root.output
    if not output.is_tensor or not all(x.is_tensor for x in operands if isinstance(x, Value)):
        return None
    if all(isinstance(x, Value) for x in operands[:2]) and not root.is_a(aten.rsub):
        return None
    lhs, rhs = (
        edit.cast(x, output.dtype)
        if isinstance(x, Value)
        else torch.tensor(x, dtype=_get_exact_dtype(x)).to(output.dtype)
        for x in operands[:2]
    )
    kwargs = {name: x for name, x in list(root.bound.items())[2:] if x is not None}
    if root.is_a(aten.rsub):
        return edit.call(aten.sub, rhs, lhs, **kwargs)
    op = aten.div.Tensor_mode if "rounding_mode" in kwargs else root.op.overloadpacket.Tensor
    return edit.call(op, lhs, rhs, **kwargs)


CORE_ATEN_RULES = (
    convert_conv_to_core_aten,
    convert_pad_to_core_aten,
    convert_softmax_to_core_aten,
    convert_layer_norm_to_core_aten,
    convert_scalars_to_tensors,
)


def resolve_conv_padding(edit: Editor, x: Value) -> tuple[Value, list[int]]:
    """Return the input and the per-axis padding of the root convolution.

    The asymmetric remainder of `padding="same"` is applied to the returned input.
    """
    root, spatial_rank = edit.root, edit.root.weight.rank - 2
    if not isinstance(root.padding, str):
        return x, expand_per_axis(root.padding, spatial_rank)
    kernel_geometry = zip(expand_per_axis(root.dilation, spatial_rank), root.weight.shape[2:])
    totals = [dilation * (size - 1) * (root.padding == "same") for dilation, size in kernel_geometry]
    if any(total % 2 for total in totals):
        x = edit.call(aten.constant_pad_nd, x, [side for total in reversed(totals) for side in (0, total % 2)], 0.0)
    return x, [total // 2 for total in totals]


def _get_exact_dtype(scalar: Any) -> torch.dtype | None:
    """Return float64 for a Python float, so that it is rounded only once, and None for the default dtype."""
    return torch.float64 if isinstance(scalar, float) else None
