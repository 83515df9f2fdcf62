"""Legalization of convolutions."""

from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule
from lowerkit.common.rewrite.ops import expand_per_axis
from lowerkit.common.rules.core_aten import resolve_conv_padding


@rule(aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding)
def convert_string_padding_to_explicit(edit: Editor, x: Value, weight: Value, bias: Value | None) -> Replacement:
    """Replace `padding="same"` or `"valid"` with integer padding, and a preceding `pad` for any asymmetric part."""
    root, (x, padding) = edit.root, resolve_conv_padding(edit, x)
    dilation = expand_per_axis(root.dilation, len(padding))
    return edit.call(root.op.overloadpacket.default, x, weight, bias, root.stride, padding, dilation, root.groups)
