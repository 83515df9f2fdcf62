"""Workarounds for defects in the passes that convert an Edge graph to TOSA."""

from typing import Any

import torch

from lowerkit.common.decompositions.axes import get_non_unit_axes
from lowerkit.common.decompositions.broadcasting import rebuild_with_aligned_ranks
from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule

_TENSOR_ARITHMETIC_OPS = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


@rule(aten.sqrt)
def decompose_sqrt_to_rsqrt(edit: Editor, x: Value) -> Replacement:
    """Replace `sqrt(x)` with `reciprocal(rsqrt(x))` in a float graph.

    The backend lowers `sqrt` to TOSA's POW, which is undefined for a negative or NaN base.
    """
    if edit.quantized or x.is_constant or not x.dtype.is_floating_point:
        return None
    return edit.call(aten.reciprocal, edit.call(aten.rsqrt, x))


@rule(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.minimum, aten.maximum)
def move_scalar_operand_to_rhs(edit: Editor, scalar: Any, x: Any) -> Replacement:
    """Replace `op(c, x)` with the equivalent `op(x, c)` if the constant `c` has one element.

    The backend miscompiles a permute that it moves across an elementwise operator with such a first operand.
    """
    root = edit.root
    if not (isinstance(scalar, Value) and isinstance(x, Value) and scalar.is_constant and scalar.is_tensor):
        return None
    if scalar.numel != 1 or x.is_constant or not x.is_tensor or x.dtype != torch.float32:
        return None
    if len(get_non_unit_axes(x.shape)) < 2:  # No permute reorders its elements.
        return None
    if root.is_a(aten.add, aten.sub):
        return edit.add(edit.mul(x, -root.alpha if root.is_a(aten.sub) else root.alpha), scalar)
    return edit.rebuild(root, x, scalar)


@rule(aten.add, aten.sub, aten.mul, aten.div)
def cast_scalar_in_subgraph(edit: Editor, x: Any, scalar: Any) -> Replacement:
    """Convert an integer scalar operand to the dtype of the tensor operand, inside a control-flow subgraph.

    There the backend stores the scalar as an int64 constant, which TOSA does not support.
    """
    root = edit.root
    if not (edit.region.outer and isinstance(x, Value) and isinstance(scalar, int)):
        return None
    if x.dtype.is_floating_point:
        return edit.rebuild(root, x, float(scalar))
    if x.dtype == root.output.dtype != torch.int64 and root.is_a(*_TENSOR_ARITHMETIC_OPS):
        return edit.rebuild(root, x, torch.tensor(scalar).to(x.dtype))
    return None


@rule(aten.clamp.default, aten.relu)
def convert_one_sided_clamp_to_min_max(edit: Editor, x: Value) -> Replacement:
    """Replace `relu`, or a `clamp` with one bound, with `maximum` or `minimum` in a float graph.

    The backend substitutes the largest finite value for the missing bound, which clamps infinities.
    """
    low, high = (0, None) if edit.root.is_a(aten.relu) else edit.root.args[1:]
    if edit.quantized or x.is_constant or not x.dtype.is_floating_point or (low is None) == (high is None):
        return None
    bound = torch.full([1] * x.rank, high if low is None else low, dtype=x.dtype)
    return edit.call(aten.minimum if low is None else aten.maximum, x, bound)


@rule(aten.logical_and, aten.logical_or, aten.logical_xor)
def align_logical_operand_ranks(edit: Editor) -> Replacement:
    """Reshape the operands of a logical operator to equal rank, which TOSA requires and the backend does not do."""
    return rebuild_with_aligned_ranks(edit)


@rule(aten.index_select)
def cast_constant_indices_to_int64(edit: Editor, x: Value, axis: int, index: Value) -> Replacement:
    """Convert the constant int32 `index` of an `index_select` to int64.

    With int32 indices and a permute before it, the backend gives the gather's output the size of its input.
    """
    if x.is_constant or not index.is_constant or index.dtype != torch.int32:
        return None
    return edit.rebuild(edit.root, index=index.constant.long())
