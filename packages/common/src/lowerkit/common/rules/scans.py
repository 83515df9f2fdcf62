"""Lowering `cumsum` to linears, which run on the MAC array."""

from ..decompositions.scans import emit_cumsum
from ..decompositions.triangular_masks import can_mask_with_mul
from ..rewrite import Editor, GraphModulePass, Replacement, Value, aten, rule


@rule(aten.cumsum)
def convert_cumsum_to_linear(edit: Editor, x: Value, axis: int) -> Replacement:
    """Replace a quantized `cumsum` with a linear whose weight is a triangular matrix of ones."""
    if x.is_constant or x.dtype != edit.root.output.dtype or not (x.rank and x.numel) or not can_mask_with_mul(edit, x):
        return None
    return edit.transpose(emit_cumsum(edit, edit.transpose(x, axis, -1)), axis, -1)


class LowerScans(GraphModulePass):
    """Lowers quantized cumulative sums to linears. In float, an infinity would turn earlier outputs into NaN."""

    rules = (convert_cumsum_to_linear,)
