"""The passes that `prepare` runs for the HTP, by phase. Within a pass, the order of the rules is their priority."""

from lowerkit.common.quantization.preconditioning import PRECONDITIONING_PASSES
from lowerkit.common.rewrite import GraphModulePass, Passes, Phase
from lowerkit.common.rules.activations import (
    RecognizeActivations,
    convert_hardtanh_to_clamp,
    decompose_mish,
    decompose_softplus,
    decompose_tensor_clamp,
)
from lowerkit.common.rules.affine import AFFINE_RULES
from lowerkit.common.rules.batch_norm import FoldBatchNorm, decompose_batch_norm
from lowerkit.common.rules.buffer_mutations import FunctionalizeBufferMutations
from lowerkit.common.rules.comparisons import convert_comparison_scalar_to_tensor
from lowerkit.common.rules.constants import fold_empty_tensor
from lowerkit.common.rules.contractions import LowerContractions, decompose_dynamic_weight_linear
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
from lowerkit.common.rules.reductions import REDUCTION_RULES, convert_sort_to_topk
from lowerkit.common.rules.scans import LowerScans
from lowerkit.common.rules.simplify import Canonicalize, Simplify
from lowerkit.common.rules.slices import SLICE_RULES
from lowerkit.common.rules.triangular import LowerTriangularOps
from lowerkit.common.rules.unbatched_inputs import insert_batch_axis

from .rules import axes, backend_forms, composite_ops, convolutions, elementwise, linear, norms, rank
from .workarounds import casts, exponentials, fusion_barriers, layouts, pooling, quantizer, reductions
from .workarounds import convolutions as convolution_workarounds
from .workarounds import elementwise as elementwise_workarounds

_AXIS_RULES = (
    reductions.force_amin_keepdim,
    reductions.legalize_any_rank,
    reductions.sort_reduction_dims,
    convert_sort_to_topk,
    axes.move_op_axis_to_last,
    reductions.cast_topk_indices_from_int32,
)
_ELEMENTWISE_RULES = (
    elementwise_workarounds.convert_boolean_cat_to_float,
    elementwise.fold_constant_sin_cos,
    elementwise.canonicalize_boolean_operator,
    convert_comparison_scalar_to_tensor,
    *NONFINITE_CHECK_RULES,
    elementwise.fold_where_with_constant_condition,
    elementwise_workarounds.convert_int16_where_to_mul,
    *PROMOTION_RULES,
    layouts.align_operand_ranks,
    convert_bool_cast_to_where,
    demote_float64_to_float32,
    decompose_tensor_clamp,
    convert_hardtanh_to_clamp,
    decompose_mish,
    elementwise_workarounds.sink_expand_below_arithmetic,
    elementwise.convert_celu_to_elu,
    elementwise_workarounds.decompose_elu_scales,
    decompose_softplus,
    elementwise.convert_exp2_to_exp,
    exponentials.convert_scalar_pow_to_exp,
    exponentials.shift_softmax_input,
    exponentials.extend_log_softmax_range,
    elementwise.canonicalize_logarithm,
    exponentials.extend_log_range,
    elementwise_workarounds.convert_div_to_reciprocal_mul,
)
_LAYER_RULES = (
    layouts.permute_prelu_to_channels_last,
    linear.remove_reshapes_around_linear,
    convolution_workarounds.convert_scalar_linear_to_mul,
    linear.convert_embedding_to_index_select,
    rank.reshape_pixel_shuffle_to_4d,
    convolutions.convert_string_padding_to_explicit,
    convolution_workarounds.repeat_depthwise_channels,
    decompose_grouped_conv_transpose,
    convolution_workarounds.dilate_transposed_kernel,
    convolution_workarounds.convert_small_depthwise_to_dense,
    convolution_workarounds.reduce_depthwise_stride,
    layouts.insert_view_after_layer_norm,
    norms.merge_normalized_axes,
    norms.add_default_layer_norm_weight,
    layouts.flatten_rms_norm_batch_dims,
    layouts.reshape_group_norm_to_4d,
    *POOLING_RULES,
    *CONV_POOL_3D_RULES,
    pooling.convert_adaptive_pool1d_to_2d,
    pooling.convert_avg_pool_to_depthwise_conv,
    pooling.decompose_ceil_mode_max_pool,
    pooling.replicate_pad_before_max_pool,
)


class RecognizeNorms(GraphModulePass):
    """Replaces a decomposed RMSNorm with `rms_norm`, which the HTP has as one operator."""

    rules = (norms.recognize_rms_norm,)


class LegalizeForHtp(GraphModulePass):
    """Replaces the operators that the HTP does not support.

    It also has the workarounds whose replacements need further legalization and that `Simplify` does not revert.
    """

    rules = (
        *Canonicalize.rules,
        fold_empty_tensor,
        insert_batch_axis,
        *REDUCTION_RULES,
        *_AXIS_RULES,
        *INDEXING_RULES,
        *SLICE_RULES,
        *_ELEMENTWISE_RULES,
        *_LAYER_RULES,
        *LowerDistances.rules,
        decompose_dynamic_weight_linear,
        *LowerContractions.rules,
        *FoldBatchNorm.rules,
        decompose_batch_norm,
        *AFFINE_RULES,
        composite_ops.decompose_unsupported_op,
    )


class ReduceRankForHtp(ReduceRank):
    """Merges axes down to rank 5, or to rank 4 for the operators that require it, and lowers casts."""

    rules = (
        *ReduceRank.rules,
        rank.merge_to_rank_four,
        layouts.convert_repeat_to_expand,
        linear.remove_reshapes_around_linear,
        demote_float64_to_float32,
        casts.lower_int_to_float_cast,
        casts.lower_float_to_int_cast,
        casts.floor_divide_integers_on_cpu,
        casts.trunc_divide_integers_on_cpu,
        convert_where_to_mul,
    )  # type: ignore[assignment]


class ApplyHtpWorkarounds(GraphModulePass):
    """Applies the workarounds and the backend-specific overloads that `Simplify` would revert."""

    rules = (
        casts.cast_to_float64_on_cpu,
        casts.cast_uint8_through_int32,
        casts.cast_output_to_int64_on_cpu,
        convolution_workarounds.duplicate_shared_conv_weight,
        quantizer.duplicate_shared_bias,
        elementwise_workarounds.convert_clamp_to_min_max,
        quantizer.copy_extreme_constants,
        backend_forms.convert_to_copy_to_to_dtype,
        backend_forms.convert_constant_pad_nd_to_pad,
        backend_forms.convert_pow_exponent_to_tensor,
        elementwise_workarounds.convert_scalar_sub_to_add,
        quantizer.skip_annotation_of_integer_argmax,
        quantizer.duplicate_matmul_rhs,
        elementwise_workarounds.expand_one_broadcast_operand,
        quantizer.convert_large_bias_to_add,
        quantizer.prevent_hadamard_annotation,
        fusion_barriers.insert_barrier_before_rank5_reshape,
        fusion_barriers.insert_barrier_around_linear,
        fusion_barriers.insert_barrier_after_conv_padding,
        fusion_barriers.insert_barrier_before_cat,
        fusion_barriers.insert_barrier_after_sigmoid,
        fusion_barriers.mask_front_padding_after_slice,
        fusion_barriers.preserve_layer_norm_batch_dim,
        backend_forms.fuse_inserted_reshapes,
    )


class ConvertBlockwiseLinears(GraphModulePass):
    """Replaces each `linear` that has a weight scale for each block with a 1x1 convolution."""

    # In `ApplyHtpWorkarounds`, each new convolution's input range would require another run over the calibration data.
    rules = (linear.convert_blockwise_linear_to_conv,)


PIPELINE: Passes = {
    Phase.CANONICALIZE: (FunctionalizeBufferMutations, Canonicalize),
    Phase.RECOGNIZE: (RecognizeActivations, RecognizeNorms),
    Phase.PRECONDITION: (FoldBatchNorm, *PRECONDITIONING_PASSES),
    Phase.ASSIGN_PRECISION: (AssignPrecisions,),
    Phase.DECOMPOSE: (
        UnrollRecurrentLayers,
        LowerDistances,
        LowerTriangularOps,
        LowerContractions,
        LowerScans,
        LowerMasks,
    ),
    Phase.LEGALIZE: (LegalizeForHtp, ReduceRankForHtp, CheckLegality),
    Phase.OPTIMIZE: (Simplify,),
    Phase.WORKAROUNDS: (ApplyHtpWorkarounds, ConvertBlockwiseLinears, casts.PreserveConstantOutputs),
}
