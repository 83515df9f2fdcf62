"""Lowering einsum and the other tensor contractions through one planner."""

from collections.abc import Sequence
from typing import Any

import torch

from ..decompositions.axes import RESHAPE_OPS, align_shape, get_non_unit_axes, merge_shape, reshape_from_source
from ..decompositions.block_diagonal import count_heads_per_linear
from ..decompositions.contraction import emit_contraction, is_foldable_constant, match_activation_and_weight
from ..decompositions.einsum_equation import get_matmul_subscripts, parse_equation
from ..decompositions.labeled_tensors import PERMUTE_OPS, LabelSpace, get_permutation
from ..rewrite import Editor, GraphModulePass, Replacement, Value, aten, is_same_size, rule

type Subscripts = Sequence[Sequence[int]]

_MATMUL_VARIANTS = (aten.matmul, aten.linalg_matmul, aten.mm.default, aten.bmm.default, aten.mv, aten.dot)
_MAX_BIAS_MAGNITUDE = 1e3
"""A larger constant is a mask, and would overflow the integer in which a quantizer stores a bias."""


@rule(aten.einsum, dynamic=True)
def lower_einsum(edit: Editor, equation: str, operands: list[Value], path: list[int] | None) -> Replacement:
    """Replace `einsum` with matmuls and linears, in the contraction order and layouts of lowest cost."""
    subscripts, output = parse_equation(equation, [x.shape for x in operands], path)
    return _replace_with_contraction(edit, operands, subscripts, output, path)


@rule(aten.tensordot.default, dynamic=True)
def lower_tensordot(edit: Editor, a: Value, b: Value, axes_a: list[int], axes_b: list[int]) -> Replacement:
    """Replace `tensordot` with a contraction over its pairs of axes."""
    pairs = {j % max(b.rank, 1): i % max(a.rank, 1) for i, j in zip(axes_a, axes_b)}
    left, right = range(a.rank), [pairs.get(axis, a.rank + axis) for axis in range(b.rank)]
    return _replace_with_contraction(
        edit, [a, b], [left, right], [label for label in (*left, *right) if label not in pairs.values()]
    )


@rule(aten.inner, dynamic=True)
def lower_inner(edit: Editor, a: Value, b: Value) -> Replacement:
    """Replace `inner` with a contraction over the last axes, or with `mul` if an operand is 0-d."""
    last_axes = [-1] if a.rank and b.rank else []
    return lower_tensordot(edit, a, b, last_axes, last_axes)


@rule(aten.outer, aten.ger, aten.kron, dynamic=True)
def lower_outer(edit: Editor, a: Value, b: Value) -> Replacement:
    """Replace `outer` and `kron` with a broadcast `mul`."""
    label_count = 2 * max(a.rank, b.rank)
    return _replace_with_contraction(
        edit,
        [a, b],
        [range(label_count - 2 * a.rank, label_count, 2), range(label_count - 2 * b.rank + 1, label_count, 2)],
        range(label_count),
    )


@rule(aten.bilinear, dynamic=True)
def lower_bilinear(edit: Editor, a: Value, b: Value, weight: Value, bias: Value | None) -> Replacement:
    """Replace `bilinear` with a contraction of its two inputs and its weight, plus the bias."""
    operands = [a, b, weight]
    result = emit_contraction(
        edit, operands, *parse_equation("...i,...j,oij->...o", [x.shape for x in operands]), edit.root.output
    )
    return result if bias is None else edit.add(result, bias)


@rule(aten.trace, dynamic=True)
def lower_trace(edit: Editor, x: Value) -> Replacement:
    """Replace the `trace` of a square matrix with the sum of its diagonal."""
    return _replace_with_contraction(edit, [x], [(0, 0)], ()) if is_same_size(*x.shape) else None


@rule(aten.linalg_multi_dot, aten.chain_matmul, dynamic=True)
def lower_matmul_chain(edit: Editor, operands: list[Value]) -> Replacement:
    """Replace `multi_dot` and `chain_matmul` with matmuls in the cheapest order."""
    subscripts = [[i, i + 1] for i in range(len(operands))]
    subscripts[0], subscripts[-1] = subscripts[0][2 - operands[0].rank :], subscripts[-1][: operands[-1].rank]
    return _replace_with_contraction(edit, operands, subscripts, subscripts[0][:-1] + subscripts[-1][1:])


@rule(*_MATMUL_VARIANTS, dynamic=True)
def lower_matmul(edit: Editor, a: Value, b: Value) -> Replacement:
    """Replace a matmul that has a constant operand with `linear`, and one that has a vector with a 2-D matmul."""
    subscripts, output = get_matmul_subscripts(a.shape, b.shape)
    if min(a.rank, b.rank) > 1 and not _lowers_to_linear(edit, [a, b], subscripts, output):
        return None
    return _replace_with_contraction(edit, [a, b], subscripts, output)


@rule(aten.addmm.default, aten.addmv, aten.baddbmm.default, aten.addbmm, dynamic=True)
def lower_addmm(edit: Editor, bias: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Replacement:
    """Replace a float `addmm`, `addmv`, `baddbmm` or `addbmm` with a contraction and `add`."""
    root = edit.root
    subscripts, output = get_matmul_subscripts(a.shape, b.shape)
    if (
        edit.is_edge
        or not a.dtype.is_floating_point
        or not alpha
        or isinstance(alpha, Value)
        or isinstance(beta, Value)
    ):
        return None
    if alpha != 1 and is_foldable_constant(b):
        b, alpha = edit.mul(b, alpha), 1
    result = emit_contraction(edit, [a, b], subscripts, output[len(output) - root.output.rank :], root.output)
    result = result if alpha == 1 else edit.mul(result, alpha)
    # With `beta == 0`, PyTorch ignores the bias, including any NaN in it.
    return edit.add(result, bias if beta == 1 else edit.mul(bias, beta)) if beta else result


@rule(aten.linalg_vecdot, dynamic=True)
def lower_vecdot(edit: Editor, a: Value, b: Value, axis: int) -> Replacement:
    """Replace `vecdot` of real tensors with `mul` and `sum`."""
    return None if a.dtype.is_complex else edit.sum(edit.mul(a, b), [axis])


@rule(aten.sum.dim_IntList, aten.mean.dim, dynamic=True)
def lower_sum_of_mul(edit: Editor, x: Value, axes: list[int] | None, keepdim: bool) -> Replacement:
    """Replace `sum` or `mean` of a `mul` with a contraction, if the `mul` broadcasts or has a constant operand.

    The contraction does not materialize the output of the `mul`.
    """
    summed = set(axes or ()).intersection(get_non_unit_axes(x.shape))
    if not (summed and x.dtype.is_floating_point and x.dtype == edit.root.output.dtype):
        return None
    factors = _collect_mul_operands(x, summed, x.rank)
    subscripts = [range(x.rank - factor.rank, x.rank) for factor in factors]
    output = [axis for axis in range(x.rank) if axis not in (axes or ())]
    broadcasts_all_operands = all(
        len(get_non_unit_axes(factor.shape)) < len(get_non_unit_axes(x.shape)) for factor in factors
    )
    if len(factors) < 2 or not (broadcasts_all_operands or _lowers_to_linear(edit, factors, subscripts, output)):
        return None
    if edit.root.is_a(aten.sum):
        return _replace_with_contraction(edit, factors, subscripts, output)
    (count,) = merge_shape(x.shape, [summed])
    return edit.div(emit_contraction(edit, factors, subscripts, output, edit.root.output), count)


@rule(aten.add.Tensor, dynamic=True)
def fold_bias_into_linear(edit: Editor, a: Any, b: Any, alpha: Any) -> Replacement:
    """Replace `linear(x, weight) + constant` with `linear(x, weight, bias)` if the constant is equal for all rows."""
    result = edit.root.output
    for x, bias in (a, b), (b, a):
        if not (isinstance(x, Value) and isinstance(bias, Value) and alpha == 1 and is_foldable_constant(bias)):
            continue
        while x.has_one_user and (view := x.produced_by(*RESHAPE_OPS)):
            x = view.input
        linear = x.produced_by(aten.linear)
        if not (linear and linear.bias is None and x.has_one_user and is_foldable_constant(linear.weight)):
            continue
        if linear.weight.rank == 2 and is_same_size(x.numel, result.numel) and x.dtype == result.dtype:
            row = _convert_to_bias_vector(bias.constant, result.shape, x.shape[-1])
            if row is not None and bool((row.abs() <= _MAX_BIAS_MAGNITUDE).all()):
                return reshape_from_source(
                    edit, edit.linear(linear.input, linear.weight, row.to(x.dtype)), result.shape
                )
    return None


@rule(aten.linear)
def decompose_dynamic_weight_linear(edit: Editor, x: Value, weight: Value, bias: Value | None) -> Replacement:
    """Replace a `linear` whose weight is not constant with `matmul`, and a bias that is not constant with `add`."""
    if weight.is_constant and weight.rank == 2:
        return edit.add(edit.linear(x, weight), bias) if bias and not bias.is_constant else None
    y = edit.call(aten.matmul, x, edit.transpose(weight) if weight.rank == 2 else weight)
    return edit.add(y, bias) if bias else y


EINSUM_RULES = (lower_einsum,)


class LowerContractions(GraphModulePass):
    """Lowers einsum, related operators and sums of `mul` to matmuls, and a matmul with a constant to a linear."""

    rules = (
        *EINSUM_RULES,
        lower_tensordot,
        lower_inner,
        lower_outer,
        lower_bilinear,
        lower_trace,
        lower_matmul_chain,
        lower_matmul,
        lower_addmm,
        lower_vecdot,
        lower_sum_of_mul,
        fold_bias_into_linear,
    )


def _replace_with_contraction(
    edit: Editor, operands: Sequence[Value], subscripts: Subscripts, output: Sequence[int], path: Any = None
) -> Value:
    """Emit the contraction directly in the axis order of the permutes that follow the root."""
    result = root = edit.root.output
    while len(output) == result.rank > 1 and (user := result.only_user(*PERMUTE_OPS)):
        result, output = user.output, [output[axis] for axis in get_permutation(user)]
    value = emit_contraction(edit, operands, subscripts, output, result, path)
    if result == root:
        return value
    edit.replace(result, value)
    return root


def _lowers_to_linear(edit: Editor, operands: Sequence[Value], subscripts: Subscripts, output: Sequence[int]) -> bool:
    """Return whether the contraction has one activation and one weight, and would be lowered to linears."""
    if not any(x.is_constant for x in operands):
        return False
    space = LabelSpace(edit)
    if not (pair := match_activation_and_weight(edit, space.label_operands(operands, subscripts))):
        return False
    return (
        set(pair[0].labels).intersection(pair[1].labels).isdisjoint(output)
        or count_heads_per_linear(space, *pair, output) > 0
    )


def _collect_mul_operands(x: Value, summed: set[int], rank: int) -> list[Value]:
    """Return the operands of a tree of `mul` nodes, as long as each varies along all `summed` axes.

    Factoring any other operand out of the sum would change the result where that operand is infinite.
    """
    call = x.produced_by(aten.mul.Tensor) if x.has_one_user else None
    if not call or not all(isinstance(operand, Value) and operand.is_tensor for operand in call.args):
        return [x]
    if not all(
        operand.dtype == x.dtype and summed.issubset(get_non_unit_axes(align_shape(operand.shape, rank)))
        for operand in call.args
    ):
        return [x]
    return [factor for operand in call.args for factor in _collect_mul_operands(operand, summed, rank)]


def _convert_to_bias_vector(bias: torch.Tensor, shape: Sequence[int], width: int) -> torch.Tensor | None:
    """Return `bias` as a vector of `width` elements, if it broadcasts to `shape` equally for each row of that width."""
    for axis in reversed(range(len(shape))):
        if is_same_size(merge_shape(shape, [range(axis, len(shape))])[0], width):
            row_shape = shape[axis:]
            is_row_invariant = all(size == 1 for size in bias.shape[: -len(row_shape)])
            return bias.reshape(bias.shape[-len(row_shape) :]).expand(row_shape).flatten() if is_row_invariant else None
    return None
