"""Explicit forms of the rank alignment that broadcasting implies."""

from ..rewrite import Editor, Value
from .axes import align_shape


def rebuild_with_aligned_ranks(edit: Editor, *, skip_0d: bool = False) -> Value | None:
    """Emit the root with leading unit axes on each operand of lower rank than the output.

    With `skip_0d`, 0-d operands stay 0-d, so that they still take part in type promotion as scalars. Return None if no
    operand changes.
    """
    root, rank = edit.root, edit.root.output.rank
    reshaped = {
        name: edit.reshape(x, align_shape(x.shape, rank))
        for name, x in root.bound.items()
        if isinstance(x, Value) and x.is_tensor and x.rank < rank and (x.rank or not skip_0d)
    }
    return edit.rebuild(root, **reshaped) if reshaped else None
