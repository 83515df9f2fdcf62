"""Making the weights that `prepare` has rewritten trainable again."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from lowerkit.common.quantization.layers import LAYER_OPS
from lowerkit.common.rewrite.ops import aten, bind_arguments, get_op_name

_WEIGHTED_OPS = LAYER_OPS | {"conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "layer_norm", "rms_norm"}
_FOLDED_CONSTANT_PREFIX = "lowerkit_"


def convert_folded_weights_to_parameters(module: GraphModule) -> None:
    """Replace the weight and the bias of each layer and norm with parameters, where `prepare` stored them as buffers.

    A weight that only selects, sums or averages, as the replacement of a pool or a `cumsum` does, stays constant.
    """
    for node in module.graph.nodes:
        if node.op != "call_function" or get_op_name(node.target) not in _WEIGHTED_OPS:
            continue
        arguments = bind_arguments(node.target, node.args, node.kwargs)
        weight, bias = arguments["weight"], arguments.get("bias")
        if not weight or weight.op != "get_attr":
            continue
        tensor = operator.attrgetter(weight.target)(module)
        if not tensor.requires_grad and _has_uniform_rows(tensor):
            continue
        for operand in (weight, bias or _find_separate_bias(node, len(tensor))):
            if operand and operand.op == "get_attr" and operand.target.startswith(_FOLDED_CONSTANT_PREFIX):
                # The buffer may be a view of the user's weight.
                setattr(module, operand.target, torch.nn.Parameter(getattr(module, operand.target).detach().clone()))


def _find_separate_bias(layer: Node, out_channels: int) -> Any:
    """Return the operand with `out_channels` elements of an `add` that is the only user of `layer` or its view."""
    if len(layer.users) != 1:
        return None
    [user] = layer.users
    if user.target in (aten.permute.default, aten.reshape.default):
        return _find_separate_bias(user, out_channels)
    operand = user.args[1] if user.target is aten.add.Tensor else None
    return operand if isinstance(operand, Node) and operand.meta["val"].numel() == out_channels else None


def _has_uniform_rows(weight: torch.Tensor) -> bool:
    """Return whether the nonzero elements of each output channel have one magnitude."""
    rows = torch.atleast_2d(weight).flatten(1).abs()
    return bool(((rows == 0) | (rows == rows.amax(1, keepdim=True))).all())
