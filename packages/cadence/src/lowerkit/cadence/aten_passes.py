"""The passes on ATen graphs: before quantization, and between quantization and Edge."""

from lowerkit.common.rewrite import Journal
from lowerkit.common.rewrite.driver import apply_rules
from lowerkit.common.rewrite.precision import FP32
from lowerkit.common.rewrite.region import Region
from lowerkit.common.rules import core_aten
from lowerkit.common.rules.affine import fold_affine_into_previous_linear
from lowerkit.common.rules.attention import decompose_sdpa
from lowerkit.common.rules.batch_norm import fold_batch_norm
from lowerkit.common.rules.contractions import LowerContractions, decompose_dynamic_weight_linear
from lowerkit.common.rules.conv_pool_3d import CONV_POOL_3D_RULES
from lowerkit.common.rules.pooling import convert_adaptive_pool_to_pool, convert_pool1d_to_pool2d
from lowerkit.common.rules.simplify import Canonicalize
from lowerkit.common.rules.triangular import LowerTriangularOps
from lowerkit.common.rules.views import remove_noop_view

from .passes import QDQ_CANONICALIZATION_RULES, CadencePass
from .rules import convolutions, decompositions, masks, matmul, pooling, qdq_propagation, quantized_fusion

_CORE_ATEN_RULES = (
    decompositions.canonicalize_split,
    decompositions.canonicalize_stack,
    core_aten.convert_pad_to_core_aten,
    decompositions.decompose_activation,
    core_aten.convert_softmax_to_core_aten,
    decompositions.canonicalize_batch_norm,
    core_aten.convert_conv_to_core_aten,
    pooling.convert_global_pool_to_mean,
    convert_adaptive_pool_to_pool,
    convert_pool1d_to_pool2d,
    *CONV_POOL_3D_RULES,
    matmul.broadcast_matmul_batch_dims,
)


class DecomposeAttention(CadencePass):
    """Decomposes attention into two matmuls and a softmax, and `triu` and `tril` into constant masks."""

    rules = (
        decompose_sdpa,
        decompositions.convert_safe_softmax_to_softmax,
        masks.split_bias_and_mask_add,
        *LowerTriangularOps.rules,
    )

    def apply(self, region: Region, journal: Journal) -> bool:
        # No target has a quantized softmax, so masks are applied in float32, where they are exact.
        return apply_rules(region, self.rules, journal, precision=FP32)


class FoldScales(CadencePass):
    """Folds constant scales into weights, or sinks them to attention scores, where a dequantize absorbs them."""

    rules = (
        fold_batch_norm,
        fold_affine_into_previous_linear,
        matmul.sink_scale_through_matmul,
        matmul.fold_consecutive_scales,
    )


class CanonicalizeForQuantization(CadencePass):
    """Converts each linear layer, convolution and matmul to the form that has a quantized kernel."""

    unowned_rules = _CORE_ATEN_RULES
    rules = (
        *Canonicalize.rules,
        *_CORE_ATEN_RULES,
        matmul.batch_grouped_query_matmul,
        *LowerContractions.rules,
        fold_batch_norm,
        decompositions.convert_batch_norm_to_convolution,
        decompositions.decompose_upsample_nearest,
        convolutions.fold_pad_into_convolution,
        convolutions.decompose_conv_transpose,
        decompose_dynamic_weight_linear,
        decompositions.decompose_before_quantization,
    )


class FuseQuantizedOps(CadencePass):
    """Fuses each dequantize, float operator and quantize into a quantized operator."""

    rules = (
        *QDQ_CANONICALIZATION_RULES,
        *_CORE_ATEN_RULES,
        decompositions.convert_safe_softmax_to_softmax,
        quantized_fusion.remove_clamp_within_quant_range,
        quantized_fusion.remove_cadence_dq_q_pair,
        *quantized_fusion.QUANTIZED_FUSION_RULES,
        *qdq_propagation.QDQ_PROPAGATION_RULES,
    )
    # Later passes need the other rules to legalize the graph when this pass is disabled.
    unowned_rules = tuple(rule for rule in rules if rule not in quantized_fusion.QUANTIZED_FUSION_RULES)


class DecomposeFloatOps(CadencePass):
    """Decomposes each float operator that has no kernel into operators that have one."""

    rules = (
        *_CORE_ATEN_RULES,
        matmul.convert_linear_to_mm,
        matmul.convert_matmul_to_bmm,
        core_aten.convert_layer_norm_to_core_aten,
        pooling.select_max_pool_kernel,
        remove_noop_view,
        decompositions.decompose_op_without_kernel,
    )
