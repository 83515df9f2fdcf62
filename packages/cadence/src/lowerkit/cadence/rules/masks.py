"""Compact storage for attention masks, which as float constants can be larger than the model's weights."""

import torch

from lowerkit.common.patterns.masks import is_two_valued
from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule

_MIN_MASK_BYTES = 16 << 10
"""From this size on, shrinking a constant justifies an extra call."""


@rule(aten.add.Tensor)
def split_bias_and_mask_add(edit: Editor, x: Value, addend: Value | float, alpha: float) -> Replacement:
    """Replace `x + (bias + mask)` with `(x + bias) + mask`, if the constant sum broadcasts both to 16 KB or more."""
    if not (isinstance(addend, Value) and addend.is_constant and addend.nbytes >= _MIN_MASK_BYTES) or x.is_constant:
        return None
    inner = addend.produced_by(aten.add.Tensor)
    if not inner or inner.alpha != 1 or alpha != 1 or len(inner.operands) != 2:
        return None
    bias, mask = inner.args[:2] if is_two_valued(inner.other.constant) else inner.args[1::-1]
    if any(operand.dtype != x.dtype or operand.numel == addend.numel for operand in (bias, mask)):
        return None
    return edit.add(edit.add(x, bias), mask) if is_two_valued(mask.constant) else None


@rule(aten.add.Tensor, aten.mul.Tensor)
def unpack_large_mask(edit: Editor) -> Replacement:
    """Replace a two-valued float32 operand of 16 KB or more with a `where` on stored booleans or row lengths."""
    for x in edit.root.operands:
        if x.is_stored and x.dtype == torch.float32 and x.nbytes >= _MIN_MASK_BYTES and is_two_valued(x.constant):
            low, high = (bound.reshape([1] * x.rank) for bound in x.constant.aminmax())
            with edit.inserting_before(x.users[0]):
                edit.replace(x, edit.call(aten.where.self, _emit_boolean_mask(edit, x.constant == high), high, low))
    return edit.root.output if edit.has_changes else None


def _emit_boolean_mask(edit: Editor, mask: torch.Tensor) -> Value:
    """Emit `column < row_length` if that equals `mask` and is smaller, and otherwise `mask` as a constant."""
    columns, row_lengths = torch.arange(mask.shape[-1]).float(), mask.sum(-1, keepdim=True).float()
    if columns.nbytes + row_lengths.nbytes < mask.nbytes and torch.equal(columns < row_lengths, mask):
        return edit.call(aten.lt.Tensor, columns, row_lengths)
    return edit.constant(mask)
