"""Folding and decomposition of inference-mode batch norms."""

import torch

from ..decompositions.batch_norm import compute_scale_and_shift, emit_depthwise_batch_norm, has_constant_parameters
from ..rewrite import Call, Editor, GraphModulePass, Replacement, Value, aten, decline, rule
from ..rewrite.ops import get_op_name
from ..rewrite.qdq import is_dequantize_node

_CONVOLUTION_OPS = (aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution)
_CONV_TRANSPOSE_OPS = (aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)


@rule(aten.batch_norm, aten._native_batch_norm_legit_no_training, dynamic=True)
def fold_batch_norm(edit: Editor, x: Value) -> Replacement:
    """Fold an inference-mode `batch_norm` into the constant float weight and bias of the preceding conv or linear."""
    root = edit.root
    layer = x.produced_by(*_CONVOLUTION_OPS, *_CONV_TRANSPOSE_OPS, aten.linear, aten.addmm)
    returns_statistics = not root.output.is_tensor
    if not layer or not x.has_one_user or root.bound.get("training") or (returns_statistics and any(root.outputs[1:])):
        return None
    names = ("mat2", "self") if layer.is_a(aten.addmm) else ("weight", "bias")
    weight, bias = (layer.bound[name] for name in names)
    if weight.rank != x.rank or layer.bound.get("beta", 1) != 1:
        return None  # The output channels of the layer are not axis 1.
    if not (weight.is_constant and (bias is None or bias.is_constant) and has_constant_parameters(root)):
        return decline(f"the batch norm or the preceding {get_op_name(layer.op)} has parameters that are not constant")
    if is_dequantize_node(weight.node):
        return decline(f"the weight of the preceding {get_op_name(layer.op)} is already quantized")
    scale, shift = compute_scale_and_shift(root)
    shift = shift + scale * (bias.constant if bias else 0)
    parameters = _scale_output_channels(layer, weight.constant, scale.to(x.dtype)), shift.to(x.dtype)
    output = edit.rebuild(layer, **dict(zip(names, parameters)))
    return (output, None, None) if returns_statistics else output


@rule(aten.batch_norm)
def decompose_batch_norm(edit: Editor, x: Value) -> Replacement:
    """Replace an inference-mode `batch_norm` with `mul` and `add`, or a depthwise `conv2d` if it is quantized and 4-D.

    Backends miscompile a standalone batch norm. A convolution weight is quantized with one scale per channel.
    """
    root = edit.root
    if root.training or x.is_empty or not has_constant_parameters(root):
        return None
    if edit.quantized and x.rank == 4:
        return emit_depthwise_batch_norm(edit, root)
    scale, shift = (vector.to(x.dtype).reshape(-1, *[1] * (x.rank - 2)) for vector in compute_scale_and_shift(root))
    return edit.add(edit.mul(x, scale), shift)


class FoldBatchNorm(GraphModulePass):
    """Folds batch norms into convolutions and linear layers."""

    rules = (fold_batch_norm,)


def _scale_output_channels(layer: Call, weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    if layer.is_a(aten.addmm):
        return weight * scale
    ones = (1,) * (weight.ndim - 2)
    if layer.is_a(*_CONV_TRANSPOSE_OPS) or layer.bound.get("transposed"):
        return (weight.unflatten(0, (layer.groups, -1)) * scale.view(layer.groups, 1, -1, *ones)).flatten(0, 1)
    return weight * scale.view(-1, 1, *ones)
