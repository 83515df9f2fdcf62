"""Adding a batch axis for the operators that PyTorch also applies to unbatched inputs."""

from ..rewrite import Editor, Replacement, Value, aten, rule

CONVOLUTION_OPS = (
    *(aten.conv1d, aten.conv2d, aten.conv3d),
    *(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d),
)


@rule(*CONVOLUTION_OPS, aten.max_pool2d, aten.avg_pool2d, aten.adaptive_avg_pool2d)
def insert_batch_axis(edit: Editor, x: Value) -> Replacement:
    """Give an unbatched convolution or 2-D pool a batch axis of size 1.

    Backends reject an unbatched input, or treat another axis as the batch.
    """
    root = edit.root
    if x.rank >= (root.weight.rank if root.is_a(*CONVOLUTION_OPS) else 4):
        return None
    return edit.reshape(edit.rebuild(root, edit.unsqueeze(x, 0)), root.output.shape)
