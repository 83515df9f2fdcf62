"""The passes of the Edge pipeline, in execution order. Within a pass, the order of the rules is their priority."""

from collections.abc import Callable

from lowerkit.common.rewrite import Context, GraphModulePass, Journal
from lowerkit.common.rewrite.region import Region
from lowerkit.common.rules import canonical, views
from lowerkit.common.rules.batch_norm import fold_batch_norm
from lowerkit.common.rules.constants import FoldConstants, MergeCommonSubexpressions, RemoveDeadCode, fold_empty_tensor
from lowerkit.common.rules.conv_pool_3d import CONV_POOL_3D_RULES
from lowerkit.common.rules.core_aten import convert_conv_to_core_aten, convert_scalars_to_tensors
from lowerkit.common.rules.pooling import convert_adaptive_pool_to_pool
from lowerkit.common.rules.reductions import convert_sort_to_topk, fold_scalar_sort, remove_single_element_reduction
from lowerkit.common.rules.slices import convert_negative_pad_to_slice

from .ops import DEQUANTIZE, QUANTIZE
from .registry import CadencePassAttribute, register_cadence_pass
from .rules import (
    arguments,
    convolutions,
    decompositions,
    layouts,
    lookup_tables,
    masks,
    matmul,
    pooling,
    qdq_propagation,
    qparam_folding,
    quantized_fusion,
    strength_reduction,
)
from .rules.float_fallback import FLOAT_FALLBACK_RULES
from .scheduling import schedule_after_producer, schedule_before_first_user
from .targets import TARGETS
from .workarounds import fusion_g3, hifi, reference_kernels, shared_kernels, vision

QDQ_CANONICALIZATION_RULES = (
    quantized_fusion.convert_quantize_to_cadence,
    shared_kernels.insert_clamp_after_quantize,
    quantized_fusion.convert_dequantize_to_cadence,
    arguments.convert_qparams_to_scalars,
    reference_kernels.fold_constant_quantized_op,
)
_CLEANUP_RULES = (
    *views.VIEW_RULES,
    qdq_propagation.merge_duplicate_quantize,
    quantized_fusion.remove_cadence_dq_q_pair,
)


class CadencePass(GraphModulePass):
    """A pass of rules. Outside a pipeline it assumes the `generic` target."""

    context = Context(TARGETS["generic"])


def _register_pass[PassType: type](phase: str, opt_level: int | None) -> Callable[[PassType], PassType]:
    return register_cadence_pass(CadencePassAttribute(opt_level, phase=phase))


@_register_pass("initialize", 0)
class InitializePipeline(CadencePass):
    """Removes dead code and copies, and converts equivalent operators to the canonical form that later rules match."""

    rules = (
        *QDQ_CANONICALIZATION_RULES,
        canonical.remove_dtype_assertion,
        canonical.remove_copy,
        canonical.remove_edge_copy,
        canonical.canonicalize_cast,
        canonical.canonicalize_tensor_factory,
        canonical.canonicalize_reshape,
        canonical.canonicalize_permute,
        views.remove_noop_view,
        views.remove_empty_cat_operands,
        fold_empty_tensor,
        decompositions.canonicalize_split,
    )

    def apply(self, region: Region, journal: Journal) -> bool:
        return RemoveDeadCode().apply(region, journal) | super().apply(region, journal)


@_register_pass("remove", 1)
class RemoveRedundantOperators(CadencePass):
    """Removes no-ops and folds constants."""

    rules = (
        *_CLEANUP_RULES,
        canonical.remove_identity_arithmetic,
        canonical.remove_expand_before_pointwise,
        strength_reduction.fold_mul_by_zero,
        strength_reduction.remove_noop_pad,
        strength_reduction.fold_not_into_where,
        qparam_folding.remove_noop_requantize,
        quantized_fusion.remove_clamp_within_quant_range,
        *FoldConstants.rules,
    )


@_register_pass("reorder", 1)
class PropagateQuantDequant(CadencePass):
    """Hoists quantize and sinks dequantize, so that data-movement operators run on quantized values."""

    rules = (
        *_CLEANUP_RULES,
        *qdq_propagation.QDQ_PROPAGATION_RULES,
        qparam_folding.fold_scalar_mul_into_qparams,
        qparam_folding.hoist_quantized_relu,
    )


@_register_pass("fuse", 1)
class FuseOperators(CadencePass):
    """Fuses adjacent operators, so that values stay quantized between kernels."""

    rules = (
        *PropagateQuantDequant.rules,
        *quantized_fusion.QUANTIZED_FUSION_RULES,
        qparam_folding.fold_relu_into_producer,
        fold_batch_norm,
        convolutions.fold_pad_into_convolution,
        matmul.fuse_mm_and_add,
        matmul.fold_transpose_into_quantized_matmul,
    )


@_register_pass("replace", 0)
class LegalizeOps(CadencePass):
    """Replaces each operator that has no kernel on the target, or whose kernel would miscompute it."""

    rules = (
        matmul.remove_zero_matmul_bias,
        hifi.transpose_quantized_matmul_rhs,
        hifi.swap_quantized_matmul_operands,
        hifi.convert_quantized_relu_to_clamp,
        *FLOAT_FALLBACK_RULES,
        convolutions.select_convolution_kernel,
        pooling.select_max_pool_kernel,
        hifi.pad_max_pool_input,
        pooling.convert_global_pool_to_mean,
        convert_adaptive_pool_to_pool,
        *CONV_POOL_3D_RULES,
        convert_conv_to_core_aten,
        matmul.convert_linear_to_mm,
        matmul.convert_matmul_to_bmm,
        convert_negative_pad_to_slice,
        remove_single_element_reduction,
        fold_scalar_sort,
        convert_sort_to_topk,
        decompositions.decompose_op_without_kernel,
    )


@_register_pass("replace", 1)
class MergeViews(CadencePass):
    """Merges the reshapes and permutes that kernel selection inserted."""

    rules = (
        *_CLEANUP_RULES,
        qdq_propagation.fold_view_into_quantized_weight,
        qdq_propagation.fold_permute_into_per_channel_weight,
    )


@_register_pass("replace", 2)
class MergeSlicesIntoSplits(CadencePass):
    """Merges the slices that partition an axis into one split, and converts a split with one used output to a slice."""

    rules = (
        strength_reduction.convert_unit_select_to_reshape,
        strength_reduction.merge_slices_into_split,
        strength_reduction.convert_split_to_slice,
    )


@_register_pass("replace", 3)
class ChooseLayouts(CadencePass):
    """Keeps connected regions in the layout of their convolutions, and permutes weights instead of activations."""

    rules = (
        *_CLEANUP_RULES,
        layouts.select_region_layout,
        layouts.fold_permute_into_linear_weight,
        layouts.remove_permute_before_split,
    )

    def apply(self, region: Region, journal: Journal) -> bool:
        # Each iteration evaluates a region once, and the layout of an adjacent region can change its cost.
        changed = super().apply(region, journal)
        if changed:
            super().apply(region, journal)
        return changed


@_register_pass("replace", 3)
class MoveSplitsToOutermostDim(CadencePass):
    """Moves splits to the outermost axis where that saves calls. The memory planner can alias their outputs there."""

    rules = (*_CLEANUP_RULES, layouts.hoist_permute_above_split)


@_register_pass("replace", None)
class ReplaceConvolutionsByIm2Row(CadencePass):
    """Converts each convolution to `im2row` and a linear layer, which adds a call and a copy of every window."""

    unowned_rules = (convolutions.convert_convolution_to_linear,)
    rules = (*unowned_rules, convolutions.convert_convolution_to_im2row)


@_register_pass("replace", 2)
class ReduceOpStrength(CadencePass):
    """Replaces operators with cheaper equivalents."""

    rules = (
        convolutions.convert_convolution_to_linear,
        convolutions.deduplicate_avg_pool_filters,
        strength_reduction.convert_square_to_mul,
        lookup_tables.look_up_activation,
        lookup_tables.look_up_gates,
        strength_reduction.fuse_consecutive_splits,
        qparam_folding.fuse_dq_q_into_requantize,
    )


@_register_pass("simplify", 1)
class FoldConstantsAndCse(CadencePass):
    """Eliminates common subexpressions, and folds the constants and views that earlier passes created."""

    rules = (*_CLEANUP_RULES, *MergeCommonSubexpressions.rules, *FoldConstants.rules)


@_register_pass("simplify", 2)
class SelectSpecializedKernels(CadencePass):
    """Selects special-case kernels, after the last rule that matches the general operator."""

    rules = (strength_reduction.convert_linear_to_fully_connected, strength_reduction.convert_permute_to_transpose)


@_register_pass("finalize", 0)
class PackMasks(CadencePass):
    """Compresses large masks in the `.pte`. It adds up to two calls for each mask, so it runs at every opt level."""

    rules = (masks.unpack_large_mask,)


@_register_pass("finalize", 0)
class FinalizePipeline(CadencePass):
    """Converts each node's arguments to the form that the target's kernel supports."""

    rules = (
        convert_scalars_to_tensors,
        hifi.materialize_mean_dims,
        hifi.cast_operands_to_float32,
        hifi.broadcast_pow_atan2_operands,
        hifi.align_bitwise_operand_ranks,
        hifi.convert_scaled_sub_to_add,
        hifi.replace_int64_full,
        fusion_g3.merge_axes_above_max_rank,
        vision.legalize_add_dtypes,
        hifi.decompose_integer_fmod,
        vision.cast_indices_to_int64,
        shared_kernels.promote_cat_operands,
        hifi.split_cat_by_operand_limit,
        arguments.remove_dim_order_from_copy,
        arguments.convert_tensor_factory_to_full,
        shared_kernels.materialize_default_arguments,
        arguments.convert_qparams_to_tensors,
        arguments.make_constant_contiguous,
        arguments.select_required_typed_kernel,
        hifi.decompose_bmm_to_mm,
    )


@_register_pass("finalize", 1)
class ScheduleQuantDequant(CadencePass):
    """Schedules quantize as early and dequantize as late as possible, to shorten the lifetimes of float tensors."""

    def apply(self, region: Region, journal: Journal) -> bool:
        return schedule_after_producer(region.graph, QUANTIZE) | schedule_before_first_user(region.graph, DEQUANTIZE)


@_register_pass("type dispatch", 4)
class CompileTimeTypeDispatchPass(CadencePass):
    """Selects the typed kernel for each node's dtypes, so that the firmware links no code for other dtypes."""

    rules = (arguments.select_typed_kernel,)
