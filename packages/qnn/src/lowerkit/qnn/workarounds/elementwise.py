"""Workarounds for elementwise operators and broadcasting."""

from typing import Any

import torch

from lowerkit.common.decompositions.axes import align_shape
from lowerkit.common.rewrite import Editor, Replacement, Value, aten, decline, rule
from lowerkit.common.rules.masks import convert_where_to_mul

from ..quantization.ranges import compute_quantized_span
from .registry import affects


@affects(qnn_sdk=">=2.51")
@rule(aten.where.self)
def convert_int16_where_to_mul(edit: Editor, condition: Value, if_true: Value, if_false: Value) -> Replacement:
    """Replace a 16-bit `where` between two non-constant tensors, which fails at run time, with `mul` and `add`."""
    if not edit.precision.has_integer_activations(16) or if_true.is_constant or if_false.is_constant:
        return None
    with edit.override_target(has_select=False):
        return convert_where_to_mul(edit, condition, if_true, if_false)


@affects(qnn_sdk=">=2.51")
@rule(aten.cat)
def convert_boolean_cat_to_float(edit: Editor, operands: list[Value], dim: int) -> Replacement:
    """Replace a boolean `cat` that has a constant operand with a float `cat` and a comparison, in fp16.

    The HTP can read a constant of all True as False there, and ExecuTorch 1.7 leaves such a `cat` on the CPU.
    """
    output = edit.root.output
    if edit.quantized or output.dtype != torch.bool or output.is_constant or not any(x.is_constant for x in operands):
        return None
    floats = [edit.call(aten.where.self, x, torch.ones(()), torch.zeros(())) for x in operands]
    return edit.call(aten.gt.Tensor, edit.cat(floats, dim), torch.tensor(0.5))


@affects(qnn_sdk="<2.53")
@rule(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.minimum, aten.maximum)
def sink_expand_below_arithmetic(edit: Editor) -> Replacement:
    """Replace `op(expand(x), y)` with `expand(op(x, y))` if `x` is not constant.

    The compiler removes an `expand` before arithmetic even if no other operand has the expanded size.
    """
    root = edit.root
    for name, x in root.bound.items():
        expand = x.produced_by(aten.expand) if isinstance(x, Value) and not x.is_constant else None
        if expand and x.dtype == root.output.dtype:
            unexpanded = edit.reshape(expand.input, align_shape(expand.input.shape, x.rank))
            return edit.expand(edit.rebuild(root, **{name: unexpanded}), root.output.shape)
    return None


@affects(qnn_sdk=">=2.51")
@rule(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor)
def expand_one_broadcast_operand(edit: Editor, lhs: Any, rhs: Any) -> Replacement:
    """Expand one operand of quantized arithmetic in which both operands broadcast.

    The HTP miscompiles that with 16-bit activations, and with 8-bit activations if it is an outer product.
    """
    output = edit.root.output
    if not (edit.quantized and all(isinstance(x, Value) and 1 < x.numel < output.numel for x in (lhs, rhs))):
        return None
    is_outer_product = edit.root.is_a(aten.mul) and lhs.shape[-1] != rhs.shape[-1]
    if edit.precision.has_integer_activations(8) and not is_outer_product:
        return None
    if rhs.shape[-1] < lhs.shape[-1]:
        return edit.rebuild(edit.root, lhs, edit.expand(rhs, output.shape))
    return edit.rebuild(edit.root, edit.expand(lhs, output.shape), rhs)


@affects(executorch=">=1.5")
@rule(aten.elu.default)
def decompose_elu_scales(edit: Editor, x: Value, alpha: float, scale: float, input_scale: float) -> Replacement:
    """Replace the `scale` and `input_scale` of `elu`, which the backend ignores, with a `mul` on each side."""
    if scale == input_scale == 1 or input_scale <= 0:
        return None
    return edit.mul(edit.call(aten.elu, edit.mul(x, input_scale), alpha * input_scale), scale / input_scale)


@affects(qnn_sdk=">=2.51")
@rule(aten.div.Tensor)
def convert_div_to_reciprocal_mul(edit: Editor, dividend: Any, divisor: Any) -> Replacement:
    """Replace a 16-bit `div` by a scalar or a positive tensor with `mul` by the reciprocal.

    The HTP's quotient can wrap around at the minimum of its quantized range, where `mul` saturates.
    """
    if not edit.precision.has_integer_activations(16) or edit.root.output.is_constant:
        return None
    if not isinstance(dividend, Value):
        return None
    if not isinstance(divisor, Value):
        return edit.mul(dividend, 1 / divisor) if divisor else None
    if not divisor.range:
        return decline("divisor has no calibrated range, and a bounded reciprocal requires a positive minimum")
    if divisor.range[0] <= 0:
        return decline(f"divisor has the minimum {divisor.range[0]:g}, and a bounded reciprocal requires it above 0")
    return edit.mul(dividend, edit.call(aten.pow.Tensor_Scalar, divisor, -1.0))


@affects(qnn_sdk=">=2.51")
@rule(aten.sub.Tensor)
def convert_scalar_sub_to_add(edit: Editor, x: Any, scalar: Any, alpha: float) -> Replacement:
    """Replace a 16-bit `x - scalar` with `x + (-scalar)`. The HTP can miscompile a `sub` that cancels most of `x`."""
    is_scalar = (scalar.is_constant and scalar.numel == 1) if isinstance(scalar, Value) else True
    is_float_tensor = isinstance(x, Value) and x.dtype == torch.float32
    if not (edit.precision.has_integer_activations(16) and is_scalar and is_float_tensor):
        return None
    return edit.add(x, -alpha * (scalar.constant if isinstance(scalar, Value) else scalar))


@affects(qnn_sdk=">=2.51")
@rule(aten.clamp.default, aten.clamp_min.default, aten.clamp_max.default, aten.hardtanh.default)
def convert_clamp_to_min_max(edit: Editor, x: Value) -> Replacement:
    """Replace a quantized clamp whose interval excludes zero with `maximum` and `minimum`.

    The compiler folds a clamp into the preceding layer's quantized range, which always contains zero.
    """
    arguments, output = edit.root.bound, edit.root.output
    low, high = (arguments.get(name, arguments.get(f"{name}_val")) for name in ("min", "max"))
    distance_from_zero = max(low or 0, -(high or 0))
    if not (edit.quantized and x.dtype.is_floating_point and 0 < distance_from_zero < torch.inf) or x.is_constant:
        return None
    if output.range and distance_from_zero < compute_quantized_span(*output.range) * 2**-16:
        return None
    for op, limit in ((aten.maximum, low), (aten.minimum, high)):
        if limit is not None and abs(limit) < torch.inf:
            x = edit.call(op, x, edit.constant(torch.full([1] * x.rank, limit, dtype=x.dtype)))
    return x
