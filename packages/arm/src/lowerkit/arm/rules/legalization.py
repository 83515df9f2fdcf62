"""Rules that replace operators which Arm's quantizer or partitioner does not support."""

from typing import Any

import torch

from lowerkit.common.decompositions.norms import emit_power, emit_vector_norm
from lowerkit.common.rewrite import Editor, Replacement, Value, aten, rule
from lowerkit.common.rewrite.ops import get_op_name
from lowerkit.common.rules.composite_ops import create_decomposition_rule

_QUANTIZER_COMPOSITE_NAMES = """
    adaptive_avg_pool2d addmm avg_pool2d batch_norm celu conv1d conv2d conv3d conv_transpose2d cosine_similarity elu
    embedding floor_divide glu grid_sampler group_norm hardsigmoid hardswish hardtanh index_copy layer_norm
    leaky_relu linalg_vector_norm linear log_softmax logit masked_fill matmul max_pool1d max_pool2d pad prelu reshape
    rms_norm scaled_dot_product_attention selu silu softmax softplus upsample_bilinear2d upsample_nearest2d where tril
    triu
"""
_QUANTIZER_COMPOSITE_OPS = frozenset(_QUANTIZER_COMPOSITE_NAMES.split())
"""The composite operators that Arm's quantizer annotates directly, or decomposes before annotation."""

decompose_unsupported_op = create_decomposition_rule(
    lambda edit: not edit.quantized or get_op_name(edit.root.op) in _QUANTIZER_COMPOSITE_OPS
)


@rule(aten.linalg_vector_norm)
def decompose_vector_norm(edit: Editor, x: Value, order: float, axes: list[int] | None) -> Replacement:
    """Decompose a quantized `vector_norm` whose order is not 1 or 2, the only orders that Arm's quantizer accepts."""
    if not (edit.quantized and x.rank and x.numel) or order in (1, 2):
        return None
    output = edit.root.output
    total, exponent = emit_vector_norm(edit, x, axes or list(range(x.rank)), order)
    return edit.reshape(edit.cast(emit_power(edit, total, 1 / exponent), output.dtype), output.shape)


@rule(aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar)
def convert_where_scalars_to_tensors(edit: Editor, condition: Value, *operands: Any) -> Replacement:
    """Replace the scalar operands of `where` with constants, since Arm's quantizer annotates only `where.self`."""
    dtype = edit.root.output.dtype
    tensors = (edit.cast(x, dtype) if isinstance(x, Value) else edit.constant([x], dtype) for x in operands)
    return edit.reshape(edit.call(aten.where.self, condition, *tensors), edit.root.output.shape)


@rule(aten.conv_transpose1d)
def convert_conv_transpose1d_to_2d(edit: Editor, x: Value, weight: Value, bias: Value | None) -> Replacement:
    """Replace a quantized `conv_transpose1d` of a constant weight with a `conv_transpose2d` of height 1.

    Arm's quantizer annotates only the 2-D operator.
    """
    root = edit.root
    if not (edit.quantized and weight.is_constant):
        return None
    geometry = [1, *root.stride], [0, *root.padding], [0, *root.output_padding], root.groups, [1, *root.dilation]
    x_4d = edit.reshape(x, [*(x.shape[:-2] or [1]), x.shape[-2], 1, x.shape[-1]])
    output = edit.call(aten.conv_transpose2d.input, x_4d, weight.constant[:, :, None], bias, *geometry)
    return edit.reshape(output, root.output.shape)


@rule(aten._to_copy)
def remove_float_cast_round_trip(edit: Editor, x: Value) -> Replacement:
    """Remove a cast from float32 to another float dtype and back in a quantized graph, whose own error is larger."""
    first_cast = x.produced_by(aten._to_copy)
    if not (first_cast and edit.quantized and x.dtype.is_floating_point):
        return None
    return first_cast.input if first_cast.input.dtype == edit.root.output.dtype == torch.float32 else None


@rule(aten.clamp.default, aten.clamp_min.default, aten.clamp_max.default)
def remove_infinite_clamp_bounds(edit: Editor, x: Value) -> Replacement:
    """Replace `clamp`, `clamp_min` or `clamp_max` with a `clamp` that has only the finite bounds.

    An infinite bound cannot be quantized. The rule does not apply to `min=inf`, `max=-inf`, or a promoted input.
    """
    root = edit.root
    bounds = root.bound.get("min"), root.bound.get("max")
    low, high = (None if abs(bound or 0) == torch.inf else bound for bound in bounds)
    if bounds == (low, high) and root.is_a(aten.clamp):
        return None
    if bounds[0] == torch.inf or bounds[1] == -torch.inf or x.dtype != root.output.dtype:
        return None
    return x if low is None and high is None else edit.call(aten.clamp.default, x, low, high)
