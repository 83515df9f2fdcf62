"""Workarounds for defects in the Fusion G3 kernels. They apply to ExecuTorch 1.5.1 to 1.7."""

from lowerkit.common.decompositions.axes import emit_elementwise, emit_permute
from lowerkit.common.decompositions.labeled_tensors import PERMUTE_OPS, get_permutation
from lowerkit.common.rewrite import ANY, Editor, Replacement, Value, rule

from ..legality import FUSION_G3_MAX_RANK, check_max_rank, violates_check
from ..ops import rebuild_custom_op


@rule(ANY)
def merge_axes_above_max_rank(edit: Editor) -> Replacement:
    """Merge the axes of a permute or an elementwise operator whose rank would overflow the kernel's shape arrays."""
    if not violates_check(edit, check_max_rank):
        return None
    root, y = edit.root, edit.root.output
    if root.op.namespace == "cadence":
        flat = rebuild_custom_op(edit, root, None, (y.numel,), input=edit.reshape(root.input, (y.numel,)))
        return edit.reshape(flat, y.shape)
    with edit.override_target(max_rank=FUSION_G3_MAX_RANK):
        if root.is_a(*PERMUTE_OPS):
            return emit_permute(edit, root.input, root.input.shape, get_permutation(root), y.shape)
        operands = {name: x for name, x in root.bound.items() if isinstance(x, Value) and x.rank}
        shapes = [x.shape for x in operands.values()]
        merged = emit_elementwise(
            edit, [*operands.values()], shapes, y.shape, lambda *views: edit.rebuild(root, **dict(zip(operands, views)))
        )
    return edit.reshape(merged, y.shape)
