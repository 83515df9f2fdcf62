"""Lowering `triu` and `tril` to a mask that is exact for every size and diagonal."""

from ..decompositions.triangular_masks import apply_boolean_mask, emit_triangular_mask
from ..errors import InputError
from ..rewrite import Editor, GraphModulePass, Replacement, Value, aten, rule


@rule(aten.triu, dynamic=True, in_place=True)
def convert_triu_to_mask(edit: Editor, x: Value, diagonal: int) -> Replacement:
    """Replace `triu` with `where` on a triangular mask, or with `mul` by that mask if the input is quantized."""
    return _emit_triangular_op(edit, x, diagonal, upper=True)


@rule(aten.tril, dynamic=True, in_place=True)
def convert_tril_to_mask(edit: Editor, x: Value, diagonal: int) -> Replacement:
    """Replace `tril` with `where` on a triangular mask, or with `mul` by that mask if the input is quantized."""
    return _emit_triangular_op(edit, x, diagonal, upper=False)


class LowerTriangularOps(GraphModulePass):
    """Lowers `triu` and `tril` to masks, and folds those whose input is constant."""

    rules = (convert_triu_to_mask, convert_tril_to_mask)


def require_matrix(edit: Editor, x: Value) -> None:
    """Raise `InputError` unless `x`, the input of `triu` or `tril`, has rank 2 or more."""
    if x.rank < 2:
        raise InputError(f"triu and tril need an input of rank 2 or more, but got shape {x.shape}. {edit.root.source}")


def _emit_triangular_op(edit: Editor, x: Value, diagonal: int, *, upper: bool) -> Value:
    require_matrix(edit, x)
    if edit.root.output.is_constant:
        return edit.fold(edit.root.output)
    mask = emit_triangular_mask(edit, x, diagonal, upper=upper)
    return x if mask.is_constant and mask.constant.all() else apply_boolean_mask(edit, x, mask)
