"""The decomposition of `tril` into a comparison of integer indices, for use alone or in a stock pass manager."""

from typing import Any, ClassVar

import torch

from lowerkit.common.rewrite import Editor, GraphModulePass, Replacement, Value, aten, rule
from lowerkit.common.rewrite.ops import get_canonical_op, get_edge_op, is_edge
from lowerkit.common.rules.constants import FoldConstants
from lowerkit.common.rules.triangular import require_matrix

_ATEN_OPS = {
    "arange": aten.arange.start_step,
    "view": aten.reshape.default,
    "add_scalar": aten.add.Scalar,
    "ge_tensor": aten.ge.Tensor,
    "where": aten.where.self,
    "scalar_tensor": aten.scalar_tensor.default,
    "bitwise_and": aten.bitwise_and.Tensor,
}


def get_ops(op: Any) -> dict[str, Any]:
    """Return the operators of the decomposition of `tril`, in the dialect (ATen or Edge) of `op`."""
    if get_canonical_op(op) not in (aten.tril.default, aten.tril_.default):
        raise RuntimeError(f"get_ops supports only tril, in the ATen or Edge dialect, but op is {op}.")
    return {name: get_edge_op(aten_op) if is_edge(op) else aten_op for name, aten_op in _ATEN_OPS.items()}


@rule(aten.tril, dynamic=True, in_place=True)
def decompose_tril(edit: Editor, x: Value, diagonal: int) -> Replacement:
    """Replace `tril(x, diagonal)` with `where(row + diagonal >= column, x, 0)`, or `bitwise_and` for a boolean `x`."""
    require_matrix(edit, x)
    ops = get_ops(edit.root.node.target)

    def emit_indices(size: Any, shape: list[Any]) -> Value:
        # A float arange would be quantized, which shifts the diagonal, so the indices are int32.
        return edit.call(ops["view"], edit.call(ops["arange"], 0, size, dtype=torch.int32), shape)

    row_count, column_count = x.shape[-2:]
    row, column = emit_indices(row_count, [row_count, 1]), emit_indices(column_count, [1, column_count])
    if diagonal:
        limit = torch.iinfo(torch.int32).max // 2
        row = edit.call(
            ops["add_scalar"], row, max(-limit, min(diagonal, limit)) if isinstance(diagonal, int) else diagonal
        )
    mask = edit.call(ops["ge_tensor"], row, column)
    if x.dtype == torch.bool:
        return edit.call(ops["bitwise_and"], x, mask)
    return edit.call(ops["where"], mask, x, edit.call(ops["scalar_tensor"], 0, dtype=x.dtype))


class DecomposeTrilPass(GraphModulePass):
    """Decomposes `tril` in ATen and Edge graphs. Constant folding must follow, to fold the indices into a mask."""

    rules = (decompose_tril,)
    _passes_required_after: ClassVar[set[type]] = {FoldConstants}
