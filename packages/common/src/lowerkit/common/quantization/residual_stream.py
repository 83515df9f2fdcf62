"""Finding the residual stream of a pre-norm network, with the layers that write and read it."""

from dataclasses import dataclass, field

from ..rewrite import Call, Value, aten
from .affine_layers import NORM_OPS, AffineLayer, is_float_constant, is_transformable, match_affine_layer
from .channel_groups import reshape_axes


@dataclass
class Writer:
    """A layer whose output reaches only the stream, through views and multiplications by constant vectors."""

    layer: AffineLayer
    scalings: list[tuple[Call, str]]
    """Each multiplication, with the name of its constant argument."""


@dataclass
class ResidualStream:
    """Tensors with channels on the last axis, which only norms and operators that commute with a rotation read."""

    members: set[Value] = field(default_factory=set)
    norms: list[AffineLayer] = field(default_factory=list)
    writers: list[Writer] = field(default_factory=list)
    embeddings: list[Call] = field(default_factory=list)
    external_operands: dict[Value, list[Call]] = field(default_factory=dict)
    """The constants and other tensors that enter the stream, with the calls of the stream that read them."""
    is_closed: bool = True
    """Whether nothing else reads a member."""


def find_residual_stream(norm: AffineLayer) -> ResidualStream:
    """Return the stream that `norm` reads."""
    stream, pending, visited = ResidualStream(), [norm.call], {norm.call}

    def add_member(x: Value) -> None:
        stream.members.add(x)
        unvisited = [user for user in x.users if user not in visited]
        visited.update(unvisited)
        pending.extend(unvisited)

    while pending:
        call = pending.pop()
        if call.is_a(*NORM_OPS) and (layer := match_affine_layer(call)):
            stream.norms.append(layer)
            operands = [layer.input]
        elif operands := _list_rotated_operands(call):
            add_member(call.output)
        else:
            stream.is_closed = False
        for x in dict.fromkeys(operands):
            if x in stream.members:
                continue
            producer = x.producer if is_transformable(x) else None
            if writer := _match_writer(x):
                stream.writers.append(writer)
            elif producer and producer.is_a(aten.embedding) and is_float_constant(producer.weight):
                stream.embeddings.append(producer)
            elif producer and _list_rotated_operands(producer):
                pending += [] if producer in visited else [producer]
                visited.add(producer)
            else:
                stream.external_operands.setdefault(x, []).append(call)
                continue
            add_member(x)
    stream.norms.sort(key=lambda layer: layer.call.node)
    return stream


def _list_rotated_operands(call: Call) -> list[Value]:
    """Return the operands whose rotation along the last axis rotates the output, or none if there are no such."""
    output = call.output
    if not (is_transformable(output) and output.rank):
        return []
    if call.is_a(aten.add.Tensor, aten.sub.Tensor):
        operands = list(call.args[:2])
    elif call.is_a(aten.cat) and call.dim != output.rank - 1:
        operands = call.input
    elif call.is_a(aten.mul, aten.div.Tensor, aten.div.Scalar):
        # The other operand must be equal for all channels.
        operands = [x for x in call.args[:2] if isinstance(x, Value) and x.is_tensor and x.shape[-1:] > (1,)]
        if len(operands) != 1 or (call.is_a(aten.div) and operands != [call.input]):
            return []
    elif call.is_a(aten.slice, aten.select.int):
        operands = [call.input] if call.dim != call.input.rank - 1 else []
    elif call.is_a(aten.permute):
        operands = [call.input] if call.dims[-1] == output.rank - 1 else []
    else:
        operands = [call.input] if call.is_a(aten.reshape) else []
    has_channels = all(
        isinstance(x, Value) and x.is_tensor and (x.dtype, x.shape[-1:]) == (output.dtype, output.shape[-1:])
        for x in operands
    )
    return operands if has_channels else []


def _match_writer(x: Value) -> Writer | None:
    axis = x.rank - 1
    scalings: list[tuple[Call, str]] = []
    while is_transformable(x) and (call := x.producer):
        if layer := match_affine_layer(call):
            is_dense = layer.group_count == 1 and not layer.is_norm
            return Writer(layer, scalings) if is_dense and layer.channel_axis == axis else None
        if call.is_a(aten.permute):
            source, axis = call.input, call.dims[axis]
        elif call.is_a(aten.reshape) and len(axes := reshape_axes((axis,), x.shape, call.input.shape) or ()) == 1:
            source, axis = call.input, axes[0]
        elif call.is_a(aten.mul.Tensor) and axis == x.rank - 1 and len(call.operands) == 2:
            name, source = ("self", call.other) if call.input.is_constant else ("other", call.input)
            factor = call.bound[name]
            if not (is_float_constant(factor) and factor.numel == x.shape[-1] and factor.shape[-1:] == x.shape[-1:]):
                return None
            if source.shape != x.shape:
                return None
            scalings.append((call, name))
        else:
            return None
        if not source.has_one_user:
            return None
        x = source
    return None
