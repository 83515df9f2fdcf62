"""Workarounds for defects in the Vision kernels. They apply to ExecuTorch 1.5.1 to 1.7."""

from typing import Any

import torch

from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule

from ..legality import check_add_dtypes, check_index_dtype, violates_check


@rule(aten.add.Tensor, dynamic=True)
def legalize_add_dtypes(edit: Editor, *arguments: Any) -> Replacement:
    """Cast the operands of a float32 `add`, and replace any other `add` with `sub`, or `logical_or` for booleans.

    The kernel adds only float32.
    """
    if not violates_check(edit, check_add_dtypes):
        return None
    root, dtype = edit.root, edit.root.output.dtype
    operands = [edit.cast(x, dtype) for x in arguments[:2] if isinstance(x, Value)]
    if dtype == torch.float32:
        return edit.rebuild(root, *operands)
    if dtype == torch.bool:
        return edit.call(aten.logical_or, *operands) if root.alpha else None
    if dtype == torch.uint8:
        return edit.sub(operands[0], edit.mul(operands[1], torch.tensor(-root.alpha).to(dtype)))
    return edit.call(aten.sub, *operands, alpha=-root.alpha)


@rule(aten.embedding, dynamic=True)
def cast_indices_to_int64(edit: Editor, weight: Value, indices: Value) -> Replacement:
    """Cast the int32 indices of an `embedding` to int64. The kernel reinterprets them as int64."""
    if not violates_check(edit, check_index_dtype):
        return None
    return edit.rebuild(edit.root, weight, edit.cast(indices, torch.int64))
