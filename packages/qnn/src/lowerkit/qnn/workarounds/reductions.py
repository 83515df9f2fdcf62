"""Workarounds for reductions and top-k."""

import torch

from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule

from .registry import affects


@affects(qnn_sdk=">=2.51")
@rule(aten.sum.dim_IntList, aten.mean.dim, aten.amax, aten.amin)
def sort_reduction_dims(edit: Editor, x: Value, dims: list[int] | None) -> Replacement:
    """Sort the `dim` list of a reduction. The HTP reduces other axes if the list is not in ascending order."""
    return edit.rebuild(edit.root, dim=sorted(dims)) if dims and dims != sorted(dims) else None


@affects(executorch="<1.7")
@rule(aten.topk.default, aten.sort.default)
def cast_topk_indices_from_int32(edit: Editor) -> Replacement:
    """Cast the indices of `topk` or `sort` to int32 and back to int64, unless every user already casts them to int32.

    The HTP writes int32 indices, even into a tensor that the backend declares as int64.
    """
    indices = edit.root.outputs[1]
    if indices is None or all(user.is_a(aten._to_copy) and user.output.dtype == torch.int32 for user in indices.users):
        return None
    values, int64_indices = edit.rebuild(edit.root)
    return values, edit.cast(edit.cast(int64_indices, torch.int32), torch.int64)


@affects(executorch=">=1.5")
@rule(aten.any)
def legalize_any_rank(edit: Editor, x: Value) -> Replacement:
    """Replace an `any` that has a 0-d output with `any` of a `[1, numel]` row and a `reshape`.

    The backend gives that output rank 1, and fails on a 0-d input.
    """
    output = edit.root.output
    if output.rank or x.is_constant:
        return None
    return edit.reshape(edit.call(aten.any.dim, edit.reshape(x, [1, x.numel]), 1, True), output.shape)


@affects(executorch=">=1.5")
@rule(aten.amin)
def force_amin_keepdim(edit: Editor, x: Value, dims: list[int], keepdim: bool) -> Replacement:
    """Replace `amin(x, dims)` with `keepdim=True` and a `reshape`, if `x` has rank 3 or higher.

    The backend propagates the NHWC layout through an `amin` even if that removes axes, and then fails.
    """
    if keepdim or not dims or x.rank < 3 or x.is_constant:
        return None
    return edit.reshape(edit.rebuild(edit.root, keepdim=True), edit.root.output.shape)
