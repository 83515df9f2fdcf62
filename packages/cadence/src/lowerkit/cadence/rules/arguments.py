"""Converting nodes to the overload, and the arguments, for which the target has a kernel."""

from typing import Any

import torch

from lowerkit.common.rewrite import ANY, Editor, Replacement, Value, aten, rule
from lowerkit.common.rewrite.shape_inference import is_dense

from ..legality import find_violation
from ..ops import cadence, rebuild_custom_op
from ..targets import get_kernel_family
from .convolutions import CONV_NCHW, CONV_NHWC

_DIM_ORDER = torch.ops.dim_order_ops
_OPS_WITH_QPARAMS = (
    cadence.quantized_linear,
    cadence.quantized_fully_connected,
    cadence.quantized_conv2d_nchw,
    cadence.quantized_conv1d_ncl,
    cadence.quantized_depthwise_conv1d_ncl,
    cadence.quantized_relu,
    cadence.quantized_add,
    cadence.quantized_mul,
    cadence.quantized_layer_norm,
    cadence.requantize,
)


@rule(*(packet.default for packet in _OPS_WITH_QPARAMS if "default" in packet.overloads()))
def convert_qparams_to_scalars(edit: Editor) -> Replacement:
    """Convert a quantized operator to its `per_tensor` overload, if each parameter tensor is a uniform constant."""
    root = edit.root
    op, scalars = root.op.overloadpacket.per_tensor, {}
    for argument in op._schema.arguments:
        x = root.bound.get(argument.name)
        if "Tensor" not in str(argument.type) and (x is None or isinstance(x, Value)):
            if x is not None and not (x.is_constant and x.constant.unique().numel() == 1):
                return None
            scalars[argument.name] = 0 if x is None else x.constant.flatten()[0].item()
    return rebuild_custom_op(edit, root, op, **scalars)


@rule(CONV_NCHW, CONV_NHWC)
def convert_qparams_to_tensors(edit: Editor) -> Replacement:
    """Convert a `per_tensor` convolution to the overload with tensor parameters, if the target has only that."""
    root = edit.root
    op = root.op.overloadpacket.default
    if edit.target.has_kernel(root.op) or not edit.target.has_kernel(op):
        return None
    names = ("weight_zero_point", "out_multiplier", "out_shift")
    tensors = {name: torch.tensor([root.bound[name]], dtype=torch.int32) for name in names}
    return rebuild_custom_op(edit, root, op, bias_scale=torch.tensor([root.bias_scale], dtype=torch.float32), **tensors)


@rule(_DIM_ORDER._to_dim_order_copy, _DIM_ORDER._clone_dim_order, aten._to_copy, aten.clone, dynamic=True)
def remove_dim_order_from_copy(edit: Editor, x: Value) -> Replacement:
    """Replace a copy that has a dim order or memory format with `clone` or `_to_copy`. All tensors are contiguous."""
    root, dtype = edit.root, edit.root.output.dtype
    if root.op.namespace == "aten" and root.node.kwargs.keys() <= {"dtype"}:
        return None
    return edit.call(aten.clone, x) if x.dtype == dtype else edit.call(aten._to_copy, x, dtype=dtype)


@rule(_DIM_ORDER._empty_dim_order, aten.empty.memory_format, aten.scalar_tensor)
def convert_tensor_factory_to_full(edit: Editor) -> Replacement:
    """Replace `empty`, and `scalar_tensor` of a static value, with `full`, which is in the targets' own registries."""
    y, value = edit.root.output, edit.root.bound.get("s", 0)
    return None if isinstance(value, Value) else edit.call(aten.full, list(y.shape), value, dtype=y.dtype)


@rule(ANY, dynamic=True)
def make_constant_contiguous(edit: Editor) -> Replacement:
    """Replace a stored operand that is not contiguous, such as a transposed weight, with a contiguous copy."""
    for x in edit.root.operands:
        if x.is_stored and not is_dense(x.constant):
            edit.replace(x, edit.constant(x.constant.clone(memory_format=torch.contiguous_format), shared=False))
    return edit.root.output if edit.has_changes else None


@rule(ANY)
def select_required_typed_kernel(edit: Editor) -> Replacement:
    """Replace a `cadence::` operator with its typed variant, if the target has no kernel for the untyped one."""
    return None if edit.target.has_kernel(edit.root.op) else select_typed_kernel(edit)


@rule(ANY)
def select_typed_kernel(edit: Editor) -> Replacement:
    """Replace a `cadence::` operator with the variant for its dtypes, if the target has it and the call is legal."""
    root = edit.root
    if getattr(root.op, "namespace", "") != "cadence" or not (name := _get_typed_name(root)):
        return None
    op = getattr(getattr(cadence, name, None), root.op._overloadname, None)
    if op is None or op is root.op or not edit.target.has_kernel(op):
        return None
    y = rebuild_custom_op(edit, root, op)
    return None if find_violation(edit.target, y.node) else y


def _get_typed_name(call: Any) -> str | None:
    family = get_kernel_family(call.op.name())
    dtype = call.input.dtype if family == "dequantize_per_tensor" else call.output.dtype
    type_code = f"asym{8 * dtype.itemsize}{'s' if dtype.is_signed else 'u'}"
    if family.endswith("per_tensor"):
        return f"{family}_{type_code}"
    if family == "quantized_relu":
        return f"{family}_{type_code}_{type_code}"
    if not family.startswith("quantized_conv2d"):
        return f"{family}_{type_code}x{type_code}_{type_code}"
    channel_count, is_dilated = call.input.shape[-1 if "nhwc" in family else 1], max(call.dilation) > 1
    if call.weight_zero_point != 0 or call.groups not in (1, channel_count) or (call.groups > 1 and is_dilated):
        return None
    variant = "_depthwise" if call.groups > 1 else "_dilated" if is_dilated else ""
    return f"{family}{variant}_{type_code}x{type_code[1:]}_{type_code}"
