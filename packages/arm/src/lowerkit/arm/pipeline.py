"""Arm's passes, and their order in each phase. Within a pass, an earlier rule takes priority."""

from collections.abc import Mapping

from lowerkit.common.quantization.preconditioning import PRECONDITIONING_PASSES
from lowerkit.common.rewrite import GraphModulePass, Pass, Phase
from lowerkit.common.rules.activations import (
    RecognizeActivations,
    convert_hardtanh_to_clamp,
    decompose_mish,
    decompose_softplus,
    decompose_tensor_clamp,
)
from lowerkit.common.rules.affine import AFFINE_RULES
from lowerkit.common.rules.attention import SkipMaskedAttentionBlocks, sink_softmax_normalization
from lowerkit.common.rules.batch_norm import FoldBatchNorm, decompose_batch_norm
from lowerkit.common.rules.buffer_mutations import FunctionalizeBufferMutations
from lowerkit.common.rules.comparisons import promote_comparison_operands
from lowerkit.common.rules.constants import fold_empty_tensor
from lowerkit.common.rules.contractions import LowerContractions, decompose_dynamic_weight_linear, lower_sum_of_mul
from lowerkit.common.rules.conv_pool_3d import CONV_POOL_3D_RULES
from lowerkit.common.rules.conv_transpose import decompose_grouped_conv_transpose
from lowerkit.common.rules.distances import LowerDistances
from lowerkit.common.rules.dtypes import PROMOTION_RULES, convert_bool_cast_to_where, demote_float64_to_float32
from lowerkit.common.rules.indexing import INDEXING_RULES
from lowerkit.common.rules.legality import CheckLegality
from lowerkit.common.rules.masks import LowerMasks, convert_where_to_mul
from lowerkit.common.rules.nonfinite_checks import NONFINITE_CHECK_RULES
from lowerkit.common.rules.pooling import POOLING_RULES
from lowerkit.common.rules.precision_assignment import AssignPrecisions
from lowerkit.common.rules.rank import ReduceRank
from lowerkit.common.rules.recurrent import UnrollRecurrentLayers
from lowerkit.common.rules.reductions import REDUCTION_RULES
from lowerkit.common.rules.scans import LowerScans
from lowerkit.common.rules.simplify import Canonicalize, Simplify
from lowerkit.common.rules.slices import SLICE_RULES
from lowerkit.common.rules.triangular import LowerTriangularOps
from lowerkit.common.rules.unbatched_inputs import insert_batch_axis

from . import compat
from .rules import argmax, gather, layout, legalization, norms, permutes, spatial_mean, strides
from .workarounds import backend, quantizer, relu_fusion, rescaling, vela
from .workarounds.releases import select_required

_TOSA_OPERATOR_RULES = select_required(
    quantizer.convert_rsub_to_sub,
    legalization.convert_conv_transpose1d_to_2d,
    backend.move_scalar_operand_to_rhs,
    backend.cast_scalar_in_subgraph,
    legalization.decompose_vector_norm,
    backend.decompose_sqrt_to_rsqrt,
    argmax.convert_argmin_to_argmax,
    legalization.remove_float_cast_round_trip,
    legalization.remove_infinite_clamp_bounds,
    backend.convert_one_sided_clamp_to_min_max,
    backend.align_logical_operand_ranks,
)
"""Their workarounds insert no barrier, and run before the workarounds phase so that their results are optimized."""


class LegalizeForTosa(Canonicalize):
    """Canonicalizes, and replaces the operators that Arm's quantizer or partitioner does not support."""

    rules = select_required(
        *Canonicalize.rules,
        fold_empty_tensor,
        insert_batch_axis,
        *SLICE_RULES,
        *INDEXING_RULES,
        *REDUCTION_RULES,
        *POOLING_RULES,
        *CONV_POOL_3D_RULES,
        *NONFINITE_CHECK_RULES,
        gather.convert_gather_to_one_hot_matmul,
        gather.convert_index_select_to_linear,
        backend.cast_constant_indices_to_int64,
        strides.convert_patch_embedding_to_linear,
        decompose_grouped_conv_transpose,
        *strides.STRIDE_RULES,
        *_TOSA_OPERATOR_RULES,
        decompose_tensor_clamp,
        convert_hardtanh_to_clamp,
        decompose_mish,
        norms.convert_instance_norm_to_group_norm,
        *(() if compat.HAS_SOFTPLUS_LUT else (decompose_softplus,)),
        demote_float64_to_float32,
        *LowerDistances.rules,
        decompose_dynamic_weight_linear,
        *LowerContractions.rules,
        *FoldBatchNorm.rules,
        legalization.decompose_unsupported_op,
    )


class LowerNorms(GraphModulePass):
    """Decomposes LayerNorm, RMSNorm and batch norm, so that their weights and biases can fold into the next linear."""

    rules = (
        norms.decompose_layer_norm,
        norms.decompose_rms_norm,
        norms.lower_rsqrt_of_mean_square,
        decompose_batch_norm,
    )


class FoldIntoLinears(Canonicalize):
    """Folds scales and shifts into linears, and legalizes the nodes and dtypes that the preceding passes emitted."""

    rules = select_required(
        *LegalizeForTosa.rules,
        *AFFINE_RULES,
        legalization.convert_where_scalars_to_tensors,
        promote_comparison_operands,
        *PROMOTION_RULES,
        convert_bool_cast_to_where,
        convert_where_to_mul,
        rescaling.convert_neg_to_mul,
    )
    unowned_rules = (rescaling.convert_neg_to_mul,)


class ChooseLayouts(GraphModulePass):
    """Reshapes the operands of matmuls, reductions and elementwise operators for the NPU."""

    rules = (*layout.LAYOUT_RULES, spatial_mean.convert_spatial_mean_to_depthwise_conv)


class OptimizePermutes(Simplify):
    """Simplifies, and replaces the remaining permutes with forms that take fewer NPU cycles."""

    rules = select_required(
        *Simplify.rules,
        *_TOSA_OPERATOR_RULES,
        sink_softmax_normalization,
        lower_sum_of_mul,
        *layout.LAYOUT_RULES,
        vela.flatten_rank5_input_before_slice,
        *permutes.PERMUTE_RULES,
    )


class InsertRescales(GraphModulePass):
    """Rewrites the quantized nodes for which Arm's backend would use incorrect quantization parameters or dtypes."""

    rules = select_required(
        rescaling.convert_neg_to_mul,
        rescaling.insert_rescale_after_lut,
        relu_fusion.replace_fused_relu_with_clamp,
        vela.convert_min_max_to_reduction,
    )


class PreserveOutputs(GraphModulePass):
    """Prevents Arm's toolchain from changing the dtype of an output, or removing the node that writes it."""

    rules = select_required(quantizer.cast_output_to_int64, vela.replace_output_clone_with_mul)


class FuseQuantizedArgmax(GraphModulePass):
    """Applies `argmax` to quantized values, so that it is delegated."""

    rules = (argmax.fuse_dequantize_into_argmax,)


PHASES: Mapping[Phase, tuple[type[Pass], ...]] = {
    Phase.CANONICALIZE: (FunctionalizeBufferMutations, Canonicalize),
    Phase.RECOGNIZE: (RecognizeActivations,),
    Phase.PRECONDITION: (FoldBatchNorm, *PRECONDITIONING_PASSES),
    Phase.ASSIGN_PRECISION: (AssignPrecisions,),
    Phase.DECOMPOSE: (UnrollRecurrentLayers, LowerDistances, LowerContractions),
    Phase.LEGALIZE: (
        LegalizeForTosa,
        SkipMaskedAttentionBlocks,
        LowerMasks,
        LowerTriangularOps,
        LowerScans,
        LowerNorms,
        FoldIntoLinears,
        ChooseLayouts,
        ReduceRank,
        CheckLegality,
    ),
    Phase.OPTIMIZE: (Simplify, OptimizePermutes),
    Phase.WORKAROUNDS: (InsertRescales, PreserveOutputs),
}
"""The passes of `prepare`."""

PRE_QUANTIZATION_PASSES = select_required(quantizer.RemoveFloat64OutputCasts, quantizer.PreserveScalarBuffers)
"""The passes that `lower` runs between `prepare` and the quantizer."""

PRE_COMPILATION_PASSES = select_required(FuseQuantizedArgmax, vela.RemoveNoopViews)
"""The passes that `lower` runs between the quantizer and the partitioner."""
