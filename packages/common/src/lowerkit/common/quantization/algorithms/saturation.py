"""Clamping the input of an activation to the interval outside of which its output is constant."""

import math

from torch.fx import Node

from ...rewrite import Editor, Replacement, Value, aten, rule
from ...rewrite.ops import get_op_name
from ..affine_layers import WEIGHTED_OPS, is_transformable
from ..channel_statistics import get_channel_statistics

_UNSATURATED_INTERVALS = {
    "hardswish": (-3.0, math.inf),
    "hardsigmoid": (-3.0, 3.0),
    "silu": (-14.5, math.inf),
    "gelu": (-4.75, math.inf),
    "sigmoid": (-12.0, 12.0),
    "tanh": (-6.25, 6.25),
}
"""Clamping to these bounds is exact for the first two, and changes the output of the others by less than 1e-5."""

_MAX_RANGE_RATIO = 0.8
_METADATA_KEY = "lowerkit_saturation_clamp"


@rule(*WEIGHTED_OPS)
def clamp_saturating_input(edit: Editor) -> Replacement:
    """Clamp a layer's output where the activation that reads it saturates, if that removes a fifth of its range.

    The clamp becomes the layer's quantized range, so it adds no operator to the quantized graph.
    """
    output = edit.root.output
    interval = None if edit.precision.has_float_activations else _find_unsaturated_interval(output)
    if not (interval and (statistics := get_channel_statistics(edit, output))):
        return None
    minimum, maximum = min(float(statistics.minimum.min()), 0), max(float(statistics.maximum.max()), 0)
    low, high = max(minimum, interval[0]), min(maximum, interval[1])
    # If nearly every value is saturated, the output is as small as the error of clamping.
    is_saturated = statistics.maximum.max() < interval[0] / 2
    if is_saturated or high - low >= _MAX_RANGE_RATIO * (maximum - minimum):
        return None
    edit.note(f"the range narrows from [{minimum:.3g}, {maximum:.3g}] to [{low:.3g}, {high:.3g}]")
    edit.region.profile.ranges.clear()
    with edit.inserting_before(Value(output.node.next, edit.region)):
        clamped = edit.call(
            aten.clamp.default, output, *(bound if math.isfinite(bound) else None for bound in interval)
        )
    edit.set_metadata(clamped, "custom", {**clamped.node.meta.get("custom", {}), _METADATA_KEY: True})
    return clamped


def is_saturation_clamp(node: Node) -> bool:
    """Return whether `node` is a clamp that only narrows a range, so that removing it changes no output."""
    return node.target is aten.clamp.default and _METADATA_KEY in node.meta.get("custom", {})


def _find_unsaturated_interval(x: Value) -> tuple[float, float] | None:
    """Return the interval of the activation that is the only user of `x`, directly or through views."""
    user = x.only_user()
    if not (user and is_transformable(user.output)):
        return None
    if user.is_a(aten.reshape, aten.permute):
        return _find_unsaturated_interval(user.output)
    return _UNSATURATED_INTERVALS.get(get_op_name(user.op))
