"""Creating triangular masks, and applying boolean masks."""

import torch

from ..rewrite import Editor, Value, aten


def emit_triangular_mask(edit: Editor, x: Value, diagonal: int | Value, *, upper: bool) -> Value:
    """Emit the boolean matrix of the elements of `x` that `triu` (with `upper`) or `tril` keeps.

    The indices are integers, because a float `arange` would be quantized, which shifts the diagonal.
    """
    rows, columns = x.shape[-2:]
    if isinstance(rows, int) and isinstance(columns, int) and isinstance(diagonal, int):
        ones = torch.ones(rows, columns, dtype=torch.bool)
        return edit.constant(ones.triu_(diagonal) if upper else ones.tril_(diagonal))
    row = edit.unsqueeze(edit.call(aten.arange.start_step, 0, rows, dtype=torch.int32), 1)
    column = edit.unsqueeze(edit.call(aten.arange.start_step, 0, columns, dtype=torch.int32), 0)
    boundary = edit.call(aten.add, row, diagonal) if diagonal else row
    return edit.call(aten.ge, *((column, boundary) if upper else (boundary, column)))


def apply_boolean_mask(edit: Editor, x: Value, mask: Value) -> Value:
    """Emit a tensor that is `x` where `mask` is true, and zero elsewhere."""
    if x.dtype == torch.bool:
        return edit.call(aten.logical_and, x, mask)
    uses_mul = can_mask_with_mul(edit, x) if x.dtype.is_floating_point else not edit.target.has_select
    if uses_mul and mask.is_constant:
        return edit.mul(x, mask.constant.to(x.dtype))
    return edit.call(aten.where.self, mask, x, edit.constant(0, x.dtype))


def can_mask_with_mul(edit: Editor, x: Value) -> bool:
    """Return whether `x * 0` is zero everywhere. That requires a quantized `x`, because `inf * 0` is NaN."""
    if not edit.quantized or x.dtype != torch.float32:
        return False
    # Observers run in float, where a masked infinity would reach them as NaN.
    return x.looks_finite
