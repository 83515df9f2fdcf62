"""Decomposing exported operators into operators that have kernels, without retracing the graph."""

import math
from typing import Any

import torch

from lowerkit.common.decompositions.batch_norm import emit_depthwise_batch_norm, has_constant_parameters
from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule
from lowerkit.common.rules.composite_ops import create_decomposition_rule

from .qdq_propagation import DATA_MOVEMENT_OPS
from .quantized_fusion import CLAMP_OPS, MATMUL_OPS

_PRESERVED_FOR_QUANTIZATION = (aten.linear, aten.matmul, aten.layer_norm, aten.max_pool2d)
"""These have a quantized kernel but no float kernel, so they are decomposed only after quantization."""


@rule(aten.split, aten.chunk, aten.unsafe_chunk, aten.unsafe_split, aten.tensor_split, aten.unbind)
def canonicalize_split(edit: Editor, x: Value) -> Replacement:
    """Replace `split`, `chunk`, `tensor_split` and `unbind` with `split_with_sizes`, if the outputs partition `dim`."""
    root = edit.root
    outputs = root.node.meta["val"]
    sizes = [1 if root.is_a(aten.unbind) else output.shape[root.dim] for output in outputs]
    if not outputs or sum(sizes) != x.shape[root.dim]:
        return None
    chunks = edit.call(aten.split_with_sizes, x, sizes, root.dim)
    return [edit.reshape(chunk, output.shape) for chunk, output in zip(chunks, outputs)]


@rule(aten.stack)
def canonicalize_stack(edit: Editor, operands: list[Value], axis: int) -> Replacement:
    """Replace `stack` with a `cat` of the operands, each cast to the output dtype and unsqueezed."""
    return edit.cat([edit.unsqueeze(edit.cast(x, edit.root.output.dtype), axis) for x in operands], axis)


@rule(aten.relu6, aten.clamp_min.default, aten.clamp_max.default, aten.silu)
def decompose_activation(edit: Editor, x: Value) -> Replacement:
    """Replace `relu6` with `hardtanh`, `clamp_min` and `clamp_max` with `clamp`, and `silu` with `x * sigmoid(x)`."""
    root = edit.root
    if root.is_a(aten.silu):
        return edit.mul(x, edit.call(aten.sigmoid, x))
    if root.is_a(aten.relu6):
        return edit.call(aten.hardtanh, x, 0, 6)
    return edit.call(aten.clamp.default, x, root.bound.get("min"), root.bound.get("max"))


@rule(aten._safe_softmax)
def convert_safe_softmax_to_softmax(edit: Editor, x: Value, axis: int) -> Replacement:
    """Replace `_safe_softmax` of a scaled and masked matmul with `softmax`, if no row is fully masked.

    The two differ only on such rows, where `_safe_softmax` returns zeros. Masks and scales must be constant.
    """
    scores, unmasked = x, torch.tensor(True).expand(x.shape)
    while call := scores.produced_by(aten.reshape, aten.mul, aten.div, aten.add):
        scores, other = call.input, 1 if call.is_a(aten.reshape) else call.args[1]
        if (
            not isinstance(scores, Value)
            or scores.numel != x.numel
            or (isinstance(other, Value) and not other.is_constant)
        ):
            return None
        mask = other.constant if isinstance(other, Value) else torch.tensor(other)
        unmasked = unmasked & mask.isfinite().expand(call.output.shape).reshape(x.shape)
    if not scores.produced_by(*MATMUL_OPS) or not unmasked.any(axis).all():
        return None
    return edit.call(aten.softmax.int, x, axis, edit.root.dtype)


@rule(aten.batch_norm)
def canonicalize_batch_norm(edit: Editor, x: Value, *parameters: Value) -> Replacement:
    """Replace `batch_norm` with `_native_batch_norm_legit_no_training` if `training` is False."""
    root = edit.root
    if root.training:
        return None
    return edit.call(aten._native_batch_norm_legit_no_training, x, *parameters[:4], root.momentum, root.eps)[0]


@rule(aten._native_batch_norm_legit_no_training)
def convert_batch_norm_to_convolution(edit: Editor) -> Replacement:
    """Replace a batch norm with constant parameters with a 1x1 depthwise convolution, which has a quantized kernel."""
    root = edit.root
    if not edit.target.has_quantized_kernels or any(root.outputs[1:]) or not has_constant_parameters(root):
        return None
    return emit_depthwise_batch_norm(edit, root, core_aten=True), None, None


@rule(aten.upsample_nearest1d, aten.upsample_nearest2d)
def decompose_upsample_nearest(edit: Editor, x: Value, *arguments: Any) -> Replacement:
    """Replace nearest-neighbour upsampling with one `index_select` for each axis, if its producer can be quantized.

    `index_select` runs on quantized values, and in any layout.
    """
    producer = x.produced_by(aten.convolution, aten.add, *CLAMP_OPS, *DATA_MOVEMENT_OPS)
    if not edit.target.has_quantized_kernels or not producer:
        return None
    input_size = x.shape[2:]
    flat_indices = torch.arange(math.prod(input_size), dtype=torch.float64).view(1, 1, *input_size)
    sources = edit.root.op(flat_indices, *arguments)[0, 0].long()
    indices = [sources] if len(input_size) == 1 else [sources[:, 0] // input_size[1], sources[0]]
    for axis, index in enumerate(indices, 2):
        x = x if index.tolist() == list(range(x.shape[axis])) else edit.call(aten.index_select, x, axis, index)
    return x


def _has_kernel(edit: Editor) -> bool:
    return edit.target.has_kernel(edit.root.op)


def _has_float_or_quantized_kernel(edit: Editor) -> bool:
    return edit.root.is_a(*_PRESERVED_FOR_QUANTIZATION) or _has_kernel(edit)


decompose_op_without_kernel = create_decomposition_rule(_has_kernel, "decompose_op_without_kernel")
decompose_before_quantization = create_decomposition_rule(
    _has_float_or_quantized_kernel, "decompose_before_quantization"
)
