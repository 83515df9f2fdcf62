"""Matrix multiplication: moving scales and transposes, and converting to the float operators that have kernels."""

import math

import torch

from lowerkit.common.rewrite import Call, Editor, Replacement, Value, aten, rule

from ..ops import cadence, rebuild_custom_op
from .qparam_folding import match_float_scale
from .quantized_fusion import MATMUL_OPS


@rule(*MATMUL_OPS)
def sink_scale_through_matmul(edit: Editor, *operands: Value) -> Replacement:
    """Replace a quantized `(a * c) @ b` with `(a @ b) * c` for a scalar `c`, which then folds into the dequantize."""
    if not edit.quantized or not edit.target.has_quantized_kernels:
        return None
    for index, x in enumerate(operands):
        views: list[Call] = []
        while x.has_one_user and (view := x.produced_by(aten.permute, aten.reshape, aten.expand)):
            views, x = [view, *views], view.input
        if x.has_one_user and (match := match_float_scale(x)):
            x, scale = match
            for view in views:
                x = edit.rebuild(view, x)
            return edit.mul(edit.rebuild(edit.root, *operands[:index], x), scale)
    return None


@rule(aten.mul, aten.div.Tensor, aten.div.Scalar)
def fold_consecutive_scales(edit: Editor) -> Replacement:
    """Replace `(x * a) * b` with `x * (a * b)` for scalars, if quantization outweighs the change in rounding."""
    y = edit.root.output
    outer = match_float_scale(y) if edit.quantized and y.is_tensor else None
    inner = match_float_scale(outer[0]) if outer and outer[0].has_one_user else None
    return edit.mul(inner[0], inner[1] * outer[1]) if outer and inner else None


@rule(aten.matmul.default)
def broadcast_matmul_batch_dims(edit: Editor, a: Value, b: Value) -> Replacement:
    """Convert the operands of `matmul` to matrices with equal batch shapes. No kernel broadcasts or takes a vector."""
    if min(a.rank, b.rank) >= 2 and a.shape[:-2] == b.shape[:-2]:
        return None
    a, b = a if a.rank > 1 else edit.unsqueeze(a, 0), b if b.rank > 1 else edit.unsqueeze(b, 1)
    if math.prod(b.shape[:-2]) == 1:
        a, b = edit.reshape(a, (math.prod(a.shape[:-1]), a.shape[-1])), edit.reshape(b, b.shape[-2:])
    batch_shape = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (edit.expand(x, (*batch_shape, *x.shape[-2:])) for x in (a, b))
    return edit.reshape(edit.call(aten.matmul, a, b), edit.root.output.shape)


@rule(aten.matmul.default)
def batch_grouped_query_matmul(edit: Editor, a: Value, b: Value) -> Replacement:
    """Replace `a @ reshape(expand(b))` with a matmul that stacks the rows of the heads that share each matrix of `b`.

    This removes the copies of the keys and values in grouped-query attention. `b` may also be transposed.
    """
    permute = b.produced_by(aten.permute)
    is_transposed = permute and list(permute.dims) == [*range(b.rank - 2), b.rank - 1, b.rank - 2]
    view = (permute.input if permute and is_transposed else b).produced_by(aten.reshape)
    expand = view and view.input.produced_by(aten.expand)
    if not (view and expand and a.shape[:-2] == b.shape[:-2] and a.numel and view.input.rank > 2):
        return None
    group_shape, matrix_shape = view.input.shape[:-3], view.input.shape[-2:]
    if expand.input.shape != (*group_shape, 1, *matrix_shape) or view.output.shape[-2:] != matrix_shape:
        return None
    shared = edit.reshape(expand.input, (*group_shape, *matrix_shape))
    stacked = edit.reshape(a, (*group_shape, a.numel // math.prod(group_shape) // a.shape[-1], a.shape[-1]))
    y = edit.call(aten.matmul, stacked, edit.transpose(shared) if is_transposed else shared)
    return edit.reshape(y, edit.root.output.shape)


@rule(aten.linear)
def convert_linear_to_mm(edit: Editor, x: Value, weight: Value, bias: Value | None) -> Replacement:
    """Replace a float `linear` that has a 2-D weight with `addmm` or `mm`. A stored weight is transposed statically."""
    if weight.rank != 2 or (bias and bias.rank > 1):
        return None
    rows, matrix = edit.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])), edit.transpose(weight)
    matrix = edit.fold(matrix) if weight.is_stored else matrix
    y = edit.call(aten.addmm, bias, rows, matrix) if bias else edit.call(aten.mm, rows, matrix)
    return edit.reshape(y, edit.root.output.shape)


@rule(aten.matmul.default)
def convert_matmul_to_bmm(edit: Editor, a: Value, b: Value) -> Replacement:
    """Replace a float `matmul` of equal batch shapes with `bmm`, or with `mm` if the batch size is 1."""
    if min(a.rank, b.rank) < 2 or a.shape[:-2] != b.shape[:-2]:
        return None
    batch_shape = [batch_size] if (batch_size := math.prod(a.shape[:-2])) != 1 else []
    a, b = (edit.reshape(x, (*batch_shape, *x.shape[-2:])) for x in (a, b))
    return edit.reshape(edit.call(aten.bmm if batch_shape else aten.mm, a, b), edit.root.output.shape)


@rule(aten.add.Tensor)
def fuse_mm_and_add(edit: Editor, a: Value, b: Value, alpha: float) -> Replacement:
    """Replace `mm(a, b) + c` with `addmm`, unless the target has its own `mm`, which beats the portable `addmm`."""
    y = edit.root.output
    if edit.target.has_own_kernel(aten.mm.default) or alpha == 0:
        return None
    for x, other, coefficients in (a, b, {"beta": alpha}), (b, a, {"alpha": alpha}):
        mm = x.produced_by(aten.mm) if isinstance(x, Value) and x.has_one_user else None
        if mm and isinstance(other, Value) and x.shape == y.shape and other.dtype == x.dtype:
            return edit.call(aten.addmm, other, *mm.args, **coefficients) if other != x else None
    return None


@rule(cadence.quantized_matmul.default)
def fold_transpose_into_quantized_matmul(edit: Editor, x: Value, _: int, y: Value) -> Replacement:
    """Set `transposed=True` on a `quantized_matmul` whose `Y` is a single-use permute, so that the permutes merge."""
    root, view = edit.root, y.produced_by(aten.reshape)
    source = view.input if view and view.input.shape[-2:] == y.shape[-2:] else y
    permute = source.produced_by(aten.permute)
    if root.transposed or not permute or not (y.has_one_user and source.has_one_user):
        return None
    transposed = edit.reshape(edit.transpose(source), (*y.shape[:-2], y.shape[-1], y.shape[-2]))
    return rebuild_custom_op(edit, root, Y=transposed, transposed=True)


@rule(cadence.quantized_matmul.default)
def remove_zero_matmul_bias(edit: Editor) -> Replacement:
    """Remove the `bias` of a `quantized_matmul` if it is constant zero. The kernel does not read it."""
    root = edit.root
    if root.bias and root.bias.is_constant and not root.bias.constant.any():
        return rebuild_custom_op(edit, root, bias=None)
    return None
