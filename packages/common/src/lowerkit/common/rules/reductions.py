"""Converting reductions to basic ones over explicit axes."""

import torch

from ..rewrite import Editor, Replacement, Value, aten, rule
from ..rewrite.ops import get_op_name
from .dtypes import is_cpu_cast

_DIM_OVERLOADS = {
    "sum": aten.sum.dim_IntList,
    "mean": aten.mean.dim,
    "max": aten.amax.default,
    "amax": aten.amax.default,
    "min": aten.amin.default,
    "amin": aten.amin.default,
}


@rule(aten.sum.default, aten.mean.default, aten.max.default, aten.min.default, *set(_DIM_OVERLOADS.values()))
def materialize_reduction_dims(edit: Editor, x: Value) -> Replacement:
    """Replace a reduction without `dim` by one over axis 1 of the flattened input. Accelerators need explicit axes."""
    root = edit.root
    if root.bound.get("dim"):
        return None
    flat = edit.reshape(edit.cast(x, root.output.dtype), [1, x.numel])
    return edit.reshape(edit.call(_DIM_OVERLOADS[get_op_name(root.op)], flat, [1], True), root.output.shape)


@rule(aten.sum.dim_IntList, aten.mean.dim, aten.amax, aten.amin, aten.prod.dim_int, aten.cumsum)
def remove_single_element_reduction(edit: Editor, x: Value, axes: int | list[int] | None) -> Replacement:
    """Replace a reduction or `cumsum` over only unit axes, or of a 0-d tensor, with a reshape.

    Kernels fail on a 0-d input, and some fail on a unit axis.
    """
    reduced_axes = [axes] if isinstance(axes, int) else axes or range(x.rank)
    if x.rank and (is_cpu_cast(edit.root.node) or any(x.shape[axis] != 1 for axis in reduced_axes)):
        return None
    return edit.reshape(edit.cast(x, edit.root.output.dtype), edit.root.output.shape)


@rule(aten.softmax.int, aten.log_softmax.int, aten.argmax, aten.argmin)
def fold_single_element_softmax_argmax(edit: Editor, x: Value, axis: int | None) -> Replacement:
    """Replace a softmax, `argmax` or `argmin` over one element with its known result. Backends miscompile these."""
    root, dtype = edit.root, edit.root.output.dtype
    if (x.shape[axis] if x.rank and axis is not None else x.numel) != 1:
        return None
    if root.is_a(aten.argmax, aten.argmin) or edit.quantized:
        return edit.constant(torch.full(root.output.shape, root.is_a(aten.softmax), dtype=dtype))
    zero = edit.mul(edit.cast(x, dtype), 0.0)  # NaN where `x` is not finite, as in eager.
    return zero if root.is_a(aten.log_softmax) else edit.add(zero, 1.0)


@rule(aten.topk, aten.sort.default, aten.max.dim, aten.min.dim)
def fold_scalar_sort(edit: Editor, x: Value) -> Replacement:
    """Replace `topk`, `sort`, `max` or `min` of a 0-d tensor with that tensor and index 0. Backends require an axis."""
    return None if x.rank else (x, edit.constant(0, torch.int64))


@rule(aten.sort.default)
def convert_sort_to_topk(edit: Editor, x: Value, axis: int, descending: bool) -> Replacement:
    """Replace a `sort` whose indices are unused with a `topk` of the entire axis, which more targets support."""
    if not (x.rank and x.numel) or edit.root.outputs[1]:
        return None  # `topk` may order the indices of equal values differently.
    return edit.cast(
        edit.call(aten.topk, _cast_bool_to_int(edit, x), x.shape[axis], axis, descending)[0], x.dtype
    ), None


@rule(aten.topk)
def convert_top1_to_min_max(edit: Editor, x: Value, k: int, axis: int, largest: bool) -> Replacement:
    """Replace `topk` with `k=1` by `max`, or by `min` if it is quantized and `largest` is false."""
    # With `largest=False`, `topk` skips NaN, and `min` returns it.
    if k != 1 or not x.rank or not (largest or edit.quantized):
        return None
    return edit.call(aten.max.dim if largest else aten.min.dim, x, axis, True)


@rule(aten.max.dim, aten.min.dim)
def decompose_min_max_dim(edit: Editor, x: Value, axis: int, keepdim: bool) -> Replacement:
    """Replace `max` or `min` along an axis with `amax` and `argmax`, or `amin` and `argmin`.

    Backends lack the combined operator, or miscompile it.
    """
    if not x.rank:
        return None
    numeric = _cast_bool_to_int(edit, x)
    value_op, index_op = (aten.amax, aten.argmax) if edit.root.is_a(aten.max) else (aten.amin, aten.argmin)
    return edit.cast(edit.call(value_op, numeric, [axis], keepdim), x.dtype), edit.call(
        index_op, numeric, axis, keepdim
    )


@rule(aten.var.correction, aten.var.dim, aten.std.correction, aten.std.dim, aten.var_mean.correction)
def decompose_var(edit: Editor, x: Value, axes: list[int] | None) -> Replacement:
    """Replace a float `var`, `std` or `var_mean` with the mean of the squared deviations."""
    if not x.dtype.is_floating_point:
        return None
    root = edit.root
    x = edit.reshape(x, x.shape or [1])
    axes = axes or list(range(x.rank))
    correction = root.bound.get("correction", root.bound.get("unbiased"))
    count = torch.Size(x.shape[axis] for axis in axes).numel()
    degrees_of_freedom = count - (1 if correction is None else correction)
    if degrees_of_freedom <= 0:
        return None
    mean = edit.call(aten.mean.dim, x, axes, True)
    deviation = edit.sub(x, mean)
    variance = edit.mul(
        edit.call(aten.mean.dim, edit.mul(deviation, deviation), axes, root.keepdim), count / degrees_of_freedom
    )
    variance = variance if root.input.rank else edit.reshape(variance, [])
    if root.is_a(aten.var_mean):
        return variance, edit.reshape(mean, variance.shape)
    return edit.call(aten.sqrt, variance) if root.is_a(aten.std) else variance


REDUCTION_RULES = (
    remove_single_element_reduction,
    materialize_reduction_dims,
    fold_single_element_softmax_argmax,
    fold_scalar_sort,
    convert_top1_to_min_max,
    decompose_min_max_dim,
    decompose_var,
)


def _cast_bool_to_int(edit: Editor, x: Value) -> Value:
    return edit.cast(x, torch.int32) if x.dtype == torch.bool else x
