"""Linears, convolutions and norms as editable per-channel affine maps."""

import functools

import torch
from torch.fx import Node

from ..rewrite import Call, Editor, Value, aten
from ..rewrite.qdq import is_dequantize_node

NORM_OPS = (aten.layer_norm, aten.rms_norm)
CONVOLUTION_OPS = (aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution)
WEIGHTED_OPS = (aten.linear, aten.addmm, *CONVOLUTION_OPS)


class AffineLayer:
    """The parameters of a call. Assign new tensors to `weight` and `bias`, never write into them, and call `store`."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.is_norm = call.is_a(*NORM_OPS)
        self._names = ("mat1", "mat2", "self") if call.is_a(aten.addmm) else ("input", "weight", "bias")
        self.input: Value = call.bound[self._names[0]]
        self._weight, self._bias = (call.bound.get(name) for name in self._names[1:])
        self.channel_axis = 1 if call.is_a(*CONVOLUTION_OPS) else call.output.rank - 1
        self.channel_count: int = call.output.shape[self.channel_axis]
        self.group_count: int = self.channel_count if self.is_norm else call.bound.get("groups", 1)

    @functools.cached_property
    def weight(self) -> torch.Tensor:
        """The weight, as `[groups, outputs per group, inputs per group, kernel elements]`."""
        weight = self._weight.constant if self._weight else torch.ones(self.channel_count)
        weight = weight.T if self.call.is_a(aten.addmm) else weight
        input_count = self.input.shape[self.channel_axis] // self.group_count
        return weight.reshape(self.group_count, self.channel_count // self.group_count, input_count, -1)

    @functools.cached_property
    def bias(self) -> torch.Tensor:
        """The bias, with zeros if the call has none."""
        return self._bias.constant if self._bias else torch.zeros(self.channel_count)

    @property
    def other_weight_users(self) -> list[Call]:
        """The other calls that read the weight, for which a changed weight leaves a second copy."""
        return [user for user in self._weight.users if user != self.call] if self._weight else []

    @property
    def has_padding(self) -> bool:
        padding = self.call.bound.get("padding", "valid")
        return padding != "valid" and any(padding)

    def transform_input(self, scale: torch.Tensor, shift: torch.Tensor) -> None:
        """Compensate for an input that becomes `(x - shift) / scale`."""
        if shift.any():
            self.bias = self.bias + (self.weight.flatten(2) @ self._repeat_over_kernel(shift)).flatten()
        self.weight = self.weight * scale.view(self.group_count, 1, -1, 1)

    def transform_output(self, scale: torch.Tensor, shift: torch.Tensor) -> None:
        """Make the output `(y - shift) / scale`."""
        self.weight = self.weight / scale.view(self.group_count, -1, 1, 1)
        self.bias = (self.bias - shift) / scale

    def store(self, edit: Editor) -> None:
        """Give the call the current `weight` and `bias`."""
        _, weight_name, bias_name = self._names
        if self.call.is_a(aten.addmm):
            weight = self.weight.flatten(0, 1).flatten(1).T
        else:
            weight = self.weight.reshape(self._weight.shape if self._weight else -1)
        edit.update_arguments(self.call, **{weight_name: weight})
        if self._bias or self.bias.any():
            edit.update_arguments(self.call, **{bias_name: self.bias})

    def _repeat_over_kernel(self, vector: torch.Tensor) -> torch.Tensor:
        return vector.repeat_interleave(self.weight.shape[-1]).view(self.group_count, -1, 1)


def match_affine_layer(call: Call | None) -> AffineLayer | None:
    """Match a linear, `addmm`, convolution or last-axis norm whose parameters are float32 constants."""
    if not (call and call.is_a(*WEIGHTED_OPS, *NORM_OPS) and is_transformable(call.output)):
        return None
    bound, rank = call.bound, call.output.rank
    if call.is_a(aten.addmm):
        weight, bias, is_supported = call.mat2, call.input, call.alpha == call.beta == 1
    else:
        weight, bias = call.weight, bound.get("bias")
        if call.is_a(*NORM_OPS):
            is_supported = len(call.normalized_shape) == 1
        else:
            is_supported = weight.rank == (2 if call.is_a(aten.linear) else rank) and not bound.get("transposed")
    if not (is_supported and all(is_float_constant(x) for x in (weight, bias) if x)):
        return None
    layer = AffineLayer(call)
    return layer if layer.input.numel and (not bias or bias.shape == (layer.channel_count,)) else None


def is_transformable(x: Value) -> bool:
    """Return whether `x` is a static, non-empty float32 activation that no in-place update or `as_strided` reads."""
    call = x.producer
    if not (call and x.is_tensor and call.has_static_shapes) or x.node in x.region.stride_sensitive:
        return False
    return x.dtype == torch.float32 and x.numel > 0 and not x.is_constant


def is_float_constant(x: Value) -> bool:
    """Return whether `x` is a float32 constant that is not computed from a quantized one."""
    return x.is_constant and x.dtype == torch.float32 and not _depends_on_dequantize(x.node)


def _depends_on_dequantize(node: Node) -> bool:
    pending, visited = [node], {node}
    while pending:
        if is_dequantize_node(node := pending.pop()):
            return True
        pending += set(node.all_input_nodes) - visited
        visited.update(node.all_input_nodes)
    return False
