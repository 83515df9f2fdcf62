"""Explicit casts that give quantizers and accelerators supported dtypes, while outputs keep their eager dtypes."""

from typing import Any

import torch
from torch.fx import Node

from ..compat import pytree
from ..rewrite import ANY, Editor, Replacement, Value, aten, rule
from ..rewrite.ops import get_canonical_op


@rule(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.minimum, aten.maximum)
def promote_arithmetic_operands(edit: Editor, lhs: Any, rhs: Any) -> Replacement:
    """Cast the operands of float arithmetic to the output dtype, so that the quantizer sees two float tensors."""
    result = edit.root.output
    if not result.dtype.is_floating_point or all(x.dtype == result.dtype for x in edit.root.operands):
        return None
    return edit.rebuild(edit.root, *(edit.cast(x, result.dtype) if isinstance(x, Value) else x for x in (lhs, rhs)))


@rule(aten.add.Tensor, aten.mul.Tensor, aten.minimum, aten.maximum)
def convert_bool_arithmetic_to_logical(edit: Editor, lhs: Any, rhs: Any) -> Replacement:
    """Replace boolean `add` and `maximum` with `logical_or`, and boolean `mul` and `minimum` with `logical_and`."""
    root = edit.root
    if root.output.dtype != torch.bool or not isinstance(rhs, Value) or root.bound.get("alpha", 1) != 1:
        return None
    return edit.call(aten.logical_or if root.is_a(aten.add, aten.maximum) else aten.logical_and, lhs, rhs)


@rule(aten.where.self)
def promote_where_operands(edit: Editor, condition: Value, lhs: Value, rhs: Value) -> Replacement:
    """Cast the value operands of `where` to the output dtype if their dtypes differ."""
    dtype = edit.root.output.dtype
    return (
        None
        if lhs.dtype == rhs.dtype
        else edit.rebuild(edit.root, condition, edit.cast(lhs, dtype), edit.cast(rhs, dtype))
    )


@rule(ANY)
def promote_unary_operand(edit: Editor) -> Replacement:
    """Cast the only tensor operand of a pointwise operator to the output dtype, if it is an integer or boolean.

    The accelerators' kernels do not promote their input.
    """
    root = edit.root
    if torch.Tag.pointwise not in getattr(root.op, "tags", ()) or not isinstance(root.input, Value):
        return None
    x, result = root.input, root.output
    if not (result.is_tensor and root.operands == [x]) or x in root.args[1:] or root.is_a(aten.where):
        return None
    if result.dtype in (x.dtype, torch.bool) or x.dtype.is_floating_point or x.dtype.is_complex or result.is_constant:
        return None
    return edit.rebuild(root, edit.cast(x, result.dtype))


@rule(aten._to_copy)
def convert_bool_cast_to_where(edit: Editor, x: Value) -> Replacement:
    """Replace a quantized cast from boolean to float with `where(x, 1, 0)`, on a target with `has_select`.

    Accelerators have no cast from boolean to a quantized dtype.
    """
    dtype = edit.root.output.dtype
    if not (edit.quantized and edit.target.has_select and dtype.is_floating_point):
        return None
    if x.is_constant or x.dtype != torch.bool:
        return None
    return edit.call(aten.where.self, x, torch.ones((), dtype=dtype), torch.zeros((), dtype=dtype))


@rule(ANY)
def demote_float64_to_float32(edit: Editor) -> Replacement:
    """Compute a float64 operator in float32 if its operands are casts or constants and the precision is below fp32."""
    if edit.precision.is_single:
        return None
    root = edit.root
    if root.op == aten._to_copy.default:
        inner_cast = root.input.produced_by(aten._to_copy)
        is_redundant = (
            inner_cast
            and root.input.dtype == torch.float64
            and torch.float32 in (inner_cast.input.dtype, root.output.dtype)
        )
        return edit.cast(inner_cast.input, root.output.dtype) if inner_cast and is_redundant else None
    result = root.output
    if not result.is_tensor or result.dtype != torch.float64 or result.is_constant:
        return None
    float64_operands = [x for x in root.operands if x.dtype == torch.float64]
    if not float64_operands or not all(x.is_constant or x.produced_by(aten._to_copy) for x in float64_operands):
        return None
    arguments = pytree.tree_map_only(
        Value, lambda x: edit.cast(x, torch.float32) if x in float64_operands else x, root.bound
    )
    if arguments.get("dtype") == torch.float64:
        arguments["dtype"] = torch.float32
    return edit.cast(edit.rebuild(root, **arguments), torch.float64)


PROMOTION_RULES = (
    promote_arithmetic_operands,
    convert_bool_arithmetic_to_logical,
    promote_where_operands,
    promote_unary_operand,
)


def emit_cpu_cast(edit: Editor, x: Value, dtype: torch.dtype) -> Value:
    """Emit a cast as a `prod` over a unit axis, which no accelerator supports and no vendor pass moves or narrows."""
    view = x.produced_by(aten.reshape)
    column = edit.reshape(view.input if view else x, [*x.shape, 1])
    return edit.call(aten.prod.dim_int, column, x.rank, dtype=dtype)


def is_cpu_cast(node: Node) -> bool:
    """Return whether `emit_cpu_cast` emitted `node`. It matches the structure, since retracing drops metadata."""
    is_prod = get_canonical_op(node.target) is aten.prod.dim_int and "dtype" in node.kwargs
    return is_prod and node.all_input_nodes[0].meta["val"].numel() == node.meta["val"].numel()
