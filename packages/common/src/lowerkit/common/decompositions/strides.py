"""Large strides as smaller strides followed by strided slices."""

from collections.abc import Sequence

from ..rewrite import Editor, Value


def emit_with_smaller_strides(edit: Editor, strides: Sequence[int], smaller_strides: Sequence[int]) -> Value:
    """Emit the root with `smaller_strides`, which must divide `strides`, and slice away the additional outputs."""
    output = edit.rebuild(edit.root, stride=list(smaller_strides))
    for axis, stride, smaller_stride in zip(range(-len(strides), 0), strides, smaller_strides):
        output = edit.slice(output, axis, 0, output.shape[axis], stride // smaller_stride)
    return output
