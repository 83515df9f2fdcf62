"""Finding the tensors whose channels can be scaled together without changing a model's outputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..rewrite import Call, Value, aten
from ..rewrite.ops import get_op_name
from ..rewrite.region import Region
from .affine_layers import is_transformable, match_affine_layer

type Axes = tuple[int, ...]
"""The axes that index a tensor's channels, from the most to the least significant, such as heads and head size."""

_POOL_RANKS = {
    f"{kind}_pool{rank}d": rank for kind in ("max", "avg", "adaptive_avg", "_adaptive_avg") for rank in (1, 2, 3)
}
_SHIFT_PRESERVING_OPS = (aten.reshape, aten.permute, aten.slice, aten.select, aten.mean)


@dataclass(eq=False)
class ChannelGroup:
    """The tensors between some producing and consuming layers, joined by operators that commute with a scale."""

    producers: list[Call]
    members: dict[Value, Axes]
    consumers: list[Call] = field(default_factory=list)
    is_closed: bool = True
    """Whether only the consumers and the other members read a member."""
    is_affine: bool = True
    """Whether the operators between the layers also commute with a shift, and with any other affine map."""


def find_channel_groups(region: Region) -> dict[Call, ChannelGroup]:
    """Return the group of each layer's output."""
    groups: dict[Value, ChannelGroup] = {}
    for node in region.graph.nodes:
        call = Call(node, region)
        operands = [x for x in call.operands if x in groups]
        accepted: Sequence[Value] = ()
        if layer := match_affine_layer(call):
            x, axes = layer.input, (layer.channel_axis,)
            if not layer.is_norm and x in groups and groups[x].members[x] == axes:
                groups[x].consumers.append(call)
                accepted = [x]
            groups[call.output] = ChannelGroup([call], {call.output: axes})
        elif operands and is_transformable(call.output):
            accepted = _extend_group(call, operands, groups)
        for x in operands:
            groups[x].is_closed &= x in accepted
    return {producer: group for group in dict.fromkeys(groups.values()) for producer in group.producers}


def reshape_axes(axes: Axes, source_shape: Sequence[int], shape: Sequence[int]) -> Axes | None:
    """Return the channel axes after a reshape, or None if it merges channels with another axis."""
    # An axis spans the interval between the products of the sizes before it and up to it.
    intervals: list[tuple[int, int]] = []
    for axis in axes:
        start, end = math.prod(source_shape[:axis]), math.prod(source_shape[: axis + 1])
        intervals.append((intervals.pop()[0] if intervals and intervals[-1][1] == start else start, end))
    boundaries = [math.prod(shape[:axis]) for axis in range(len(shape) + 1)]
    if not all(start in boundaries and end in boundaries for start, end in intervals):
        return None
    result = (
        axis
        for start, end in intervals
        for axis in range(len(shape))
        if start <= boundaries[axis] < boundaries[axis + 1] <= end
    )
    return tuple(result) or None


def _extend_group(call: Call, operands: Sequence[Value], groups: dict[Value, ChannelGroup]) -> Sequence[Value]:
    """Add the output of `call` to the group of an operand if it can pass a scale on. Return the scaled operands."""
    if not (scaled := _list_scaled_operands(call, operands)):
        return ()
    output_axes = {_propagate_axes(call, operand, groups[operand].members[operand]) for operand in scaled}
    channel_shapes = {tuple(operand.shape[axis] for axis in groups[operand].members[operand]) for operand in scaled}
    if len(output_axes) > 1 or len(channel_shapes) > 1 or not (axes := output_axes.pop()):
        return ()
    group = groups[scaled[0]]
    if (other := groups[scaled[-1]]) is not group:
        group.producers += other.producers
        group.consumers += other.consumers
        group.members |= other.members
        group.is_closed &= other.is_closed
        groups.update(dict.fromkeys(other.members, group))
    group.is_affine &= call.is_a(*_SHIFT_PRESERVING_OPS)
    group.members[call.output] = axes
    groups[call.output] = group
    return scaled


def _list_scaled_operands(call: Call, members: Sequence[Value]) -> list[Value]:
    """Return the operands that must all be scaled to scale the output, or none if one of them is not in `members`."""
    if call.is_a(aten.add.Tensor, aten.sub.Tensor):
        return list(call.args[:2]) if all(x in members for x in call.args[:2]) else []
    x: Any
    if call.is_a(aten.mul):
        x = max(members, key=lambda member: member.numel)
    elif call.is_a(aten.scaled_dot_product_attention):
        x = call.value
    else:
        x = call.args[1] if call.is_a(aten.matmul, aten.bmm) else call.input
    return [x] if x in members and call.args.count(x) == 1 else []


def _propagate_axes(call: Call, x: Value, axes: Axes) -> Axes | None:
    """Return the channel axes of the output of `call`, or None if it does not commute with a positive scale of `x`."""
    output = call.output
    if call.is_a(aten.reshape):
        return reshape_axes(axes, x.shape, output.shape)
    if call.is_a(aten.permute):
        return tuple(call.dims.index(axis) for axis in axes)
    if call.is_a(aten.relu, aten.leaky_relu, aten.add, aten.sub, aten.mul):
        mixed_axes: Sequence[int] = ()
    elif call.is_a(aten.scaled_dot_product_attention, aten.matmul, aten.bmm) and output.rank == x.rank > 1:
        mixed_axes = [x.rank - 2]
    elif call.is_a(aten.slice, aten.select.int):
        mixed_axes = [call.dim]
    elif call.is_a(aten.mean.dim) and call.dim:
        mixed_axes = call.dim
    elif pool_rank := _POOL_RANKS.get(get_op_name(call.op)):
        mixed_axes = range(x.rank - pool_rank, x.rank)
    else:
        return None
    if any(axis in mixed_axes for axis in axes):
        return None
    if output.rank < x.rank:
        return tuple(axis - sum(removed < axis for removed in mixed_axes) for axis in axes)
    offset = output.rank - x.rank
    is_broadcast = any(output.shape[axis + offset] != x.shape[axis] for axis in axes)
    return None if is_broadcast else tuple(axis + offset for axis in axes)
