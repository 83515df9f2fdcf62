"""Decomposition of the operators that Qualcomm's backend does not support and its quantizer would not annotate."""

from lowerkit.common.rewrite.ops import get_op_name
from lowerkit.common.rules.composite_ops import create_decomposition_rule

# The backend has a builder for these, or decomposes them itself before annotation.
_SUPPORTED_OP_NAMES = """
    _safe_softmax adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    adaptive_max_pool2d avg_pool1d batch_norm channel_shuffle chunk col2im conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d elu embedding floor_divide glu grid_sampler grid_sampler_2d group_norm
    hardsigmoid hardswish hardtanh im2col index_copy index_put instance_norm isinf isnan layer_norm leaky_relu linear
    log_softmax matmul max_pool2d max_pool3d pad pixel_shuffle pixel_unshuffle prelu reflection_pad1d reflection_pad2d
    reshape rms_norm roll rsub scaled_dot_product_attention silu softmax split stack stft threshold unbind
    upsample_bicubic2d upsample_bilinear2d upsample_nearest2d
"""
_SUPPORTED_OPS = frozenset(_SUPPORTED_OP_NAMES.split())

decompose_unsupported_op = create_decomposition_rule(lambda edit: get_op_name(edit.root.op) in _SUPPORTED_OPS)
