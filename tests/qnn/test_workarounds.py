"""Each workaround's defect shows on the real toolchain with the workaround disabled, and not with it enabled.

If a defect no longer shows after an upgrade, restrict the versions in the workaround's `affects`, or delete it.
"""

import contextlib
import resource

import pytest
import torch
import torch.nn.functional as F

from lowerkit import qnn
from lowerkit.common import quantize_module
from lowerkit.common.errors import ToolchainError
from lowerkit.common.lowering.isolation import isolated
from lowerkit.common.quantization.metrics import compute_sqnr
from lowerkit.common.rewrite import Pipeline
from lowerkit.qnn.compat import EXECUTORCH_VERSION
from lowerkit.qnn.pipeline import PIPELINE
from lowerkit.qnn.workarounds.registry import WORKAROUNDS
from tests.cases import case
from tests.programs import export
from tests.qnn.assertions import find_mismatches, generate_sample, lower_sample

QNN_SDK_VERSION = "2.51" if EXECUTORCH_VERSION.release >= (1, 6) else "2.53"
X, NCHW, NCDHW = (2, 8, 16), (1, 4, 8, 8), (2, 2, 3, 4, 8)


def generate_mask():
    return torch.rand(X) > 0.5


def generate_distinct():
    return torch.rand(X).argsort(-1).float()


def generate_large_integers():
    return torch.randint(50000, 60000, X)


def concatenate_activations(coarse, fine, weight):
    clamped = F.relu6(F.conv2d(coarse, weight))
    upsampled = F.interpolate(F.silu(F.conv2d(coarse, weight * 0.3)), scale_factor=2.0)
    return torch.cat([clamped, coarse], -1), torch.cat([upsampled, fine], 1)


FP16_CASES = {
    "align_operand_ranks": case(lambda x, w, v: F.conv2d(x, w).maximum(v), (2, 4, 4, 4), weights=[(4, 4, 1, 1), (4,)]),
    "cast_output_to_int64_on_cpu": case(lambda n: (n + 1, n.clone()), generate_large_integers, cpu_allowed=True),
    "cast_rank5_int64_on_cpu": case(lambda n: n + 5001, lambda: torch.randint(9, NCDHW), cpu_allowed=True),
    "cast_to_float64_on_cpu": case(lambda x: x.double() * 2, X, cpu_allowed=True),
    "cast_topk_indices_from_int32": case(lambda x: tuple(x.topk(2)), generate_distinct),
    "cast_uint8_through_int32": case(lambda x: x.float() / 255, lambda: torch.randint(256, NCHW, dtype=torch.uint8)),
    "convert_avg_pool_to_depthwise_conv": case(lambda x: F.avg_pool2d(x, 2, 2, 1), NCHW),
    "convert_boolean_cat_to_float": case(lambda x: torch.cat([x > 0, torch.full((2, 2), True)], 1), (2, 2)),
    "convert_repeat_to_expand": case(lambda x, w: F.conv2d(x, w).repeat(1, 2, 1, 3), NCHW, weights=[(4, 4, 1, 1)]),
    "decompose_ceil_mode_max_pool": case(lambda x: F.max_pool2d(x, 2, 2, 1, 1, True), (1, 3, 7, 10)),
    "decompose_elu_scales": case(F.selu, X),
    "duplicate_shared_conv_weight": case(
        lambda x, w: F.conv_transpose2d(F.conv2d(x, w), w), NCHW, weights=[(4, 4, 3, 3)]
    ),
    "flatten_rms_norm_batch_dims": case(lambda x, w: F.rms_norm(x, [16], w, 1e-6), (1, 16, 4, 16), weights=[(16,)]),
    "floor_divide_integers_on_cpu": case(lambda n: (n // 7, n % -7), generate_large_integers, cpu_allowed=True),
    "force_amin_keepdim": case(lambda x, w: F.conv2d(x, w).amin(1), NCHW, weights=[(4, 4, 3, 3)]),
    "insert_barrier_after_conv_padding": case(
        lambda x, w: F.conv2d(x, w, stride=2, padding=1), (6, 6, 6, 2), weights=[(1, 6, 1, 2)]
    ),
    "insert_barrier_around_linear": case(lambda x, w: F.linear(x.view(6, 3, 4, 8), w), (2, 3, 4, 24), weights=[(8, 8)]),
    "insert_view_after_layer_norm": case(
        lambda x, w: F.conv2d(F.layer_norm(x, [8]).sigmoid(), w), NCHW, weights=[(4, 4, 1, 1)]
    ),
    "mask_front_padding_after_slice": case(lambda x: F.pad((x * 2)[:, 1:], (0, 0, 1, 0), value=0.5), X),
    "permute_prelu_to_channels_last": case(F.prelu, (2, 8, 8), weights=[(8,)]),
    "preserve_layer_norm_batch_dim": case(lambda x, w: F.layer_norm(x + w, [64]), (2, 16, 64), weights=[(1, 16, 64)]),
    "PreserveConstantOutputs": case(lambda x: (x * 2, torch.arange(3)), X, cpu_allowed=True),
    "reduce_depthwise_stride": case(
        lambda x, w: F.conv2d(x, w, stride=4, groups=64), (1, 64, 11, 14), weights=[(64, 1, 3, 3)]
    ),
    "repeat_depthwise_channels": case(lambda x, w: F.conv1d(x, w, groups=8, stride=2), X, weights=[(16, 1, 3)]),
    "replicate_pad_before_max_pool": case(lambda x: F.max_pool2d(x, 2, 2, 1), (1, 4, 11, 14)),
    "reshape_group_norm_to_4d": case(lambda x, w, b: F.group_norm(x, 2, w, b), X, weights=[(8,), (8,)]),
    "sink_expand_below_arithmetic": case(
        lambda x, y: x.expand(1, 1, 6) * y, (1, 1, 1), lambda: torch.rand(1, 1, 1) + 1
    ),
    "sort_reduction_dims": case(lambda x: x.sum((3, 0)), (2, 4, 4, 4)),
    "trunc_divide_integers_on_cpu": case(
        lambda n: n.div(-7, rounding_mode="trunc"), generate_large_integers, cpu_allowed=True
    ),
}
INT8_CASES = {
    "convert_adaptive_pool1d_to_2d": case(lambda x: F.adaptive_avg_pool1d(x.abs(), 1), X),
    "convert_clamp_to_min_max": case(lambda x, w: F.conv2d(x, w / 2).clamp(0.5, 3), NCHW, weights=[(4, 4, 1, 1)]),
    "convert_scalar_linear_to_mul": case(F.linear, lambda: torch.rand(1, 1) + 1, weights=[(4, 1), (4,)]),
    "convert_small_depthwise_to_dense": case(
        lambda x, w: F.conv2d(x, w, stride=2, groups=4), NCHW, weights=[(4, 1, 2, 2)]
    ),
    "copy_extreme_constants": case(torch.maximum, X, weights=[lambda: torch.full((16,), -1e6)]),
    "duplicate_shared_bias": case(
        lambda x, w, b: (F.conv2d(x, w, b), F.conv2d(x.sigmoid() / 9, w, b)), NCHW, weights=[(4, 4, 3, 3), (4,)]
    ),
    "insert_barrier_before_cat": case(concatenate_activations, (1, 4, 4, 4), NCHW, weights=[(4, 4, 1, 1)]),
    "insert_barrier_before_rank5_reshape": case(F.linear, (1, 2, 2, 16, 16), weights=[(16, 16)]),
    "lower_float_to_int_cast": case(lambda x: (x * 2).int(), lambda: torch.randint(-4, 4, X) + 0.3, cpu_allowed=True),
    "lower_int_to_float_cast": case(
        lambda x, n, count: (x * n[..., None], (count + 1) * x),
        X,
        lambda: torch.randint(-3, 9, X[:2]).int(),
        lambda: torch.randint(2, 4, ()),
    ),
    "prevent_hadamard_annotation": case(F.linear, (8, 2), weights=[lambda: torch.tensor([[1.0, 1], [1, -1]])]),
    "skip_annotation_of_integer_argmax": case(
        lambda n: n.argmax(-1), lambda: torch.rand(3, 8).argsort() + 5000, cpu_allowed=True
    ),
}
INT16_CASES = {
    "convert_div_to_reciprocal_mul": case(lambda x: F.normalize(x, dim=-1), X),
    "convert_int16_where_to_mul": case(lambda x, y, mask: torch.where(mask, x.sin(), y * 3), X, X, generate_mask),
    "convert_large_bias_to_add": case(F.linear, X, weights=[(8, 16), lambda: 10000 * torch.randn(8)]),
    "convert_scalar_pow_to_exp": case(lambda x: 3**x, lambda: torch.rand(X)),
    "convert_scalar_sub_to_add": case(lambda x, w: (F.linear(x, w).sigmoid() + 6) - 6, (18, 3), weights=[(4, 3)]),
    "dilate_transposed_kernel": case(
        lambda x, w: F.conv_transpose1d(x, w, dilation=2, padding=2), X, weights=[(8, 2, 3)]
    ),
    "duplicate_matmul_rhs": case(lambda x: x @ x, (2, 8, 8)),
    "expand_one_broadcast_operand": case(lambda x, y: (x + y)[..., None] * y[:, None], (5, 8), (5, 8)),
    "extend_log_range": case(torch.log, lambda: torch.rand(X) / 2 + 0.5),
    "extend_log_softmax_range": case(lambda x: x.log_softmax(-1), lambda: torch.rand(8, 2) / 4),
    "legalize_any_rank": case(lambda mask: (mask.any(), mask[0, 0, 0].any(-1)), generate_mask, cpu_allowed=True),
    "shift_softmax_input": case(lambda x: x.softmax(-1), lambda: torch.rand(X) / 50),
}
CASES = {
    name: (builder, precision)
    for precision, builders in {"fp16": FP16_CASES, "8a8w": INT8_CASES, "16a8w": INT16_CASES}.items()
    for name, builder in builders.items()
}
WITHOUT_REPRODUCER = {"convert_div_to_reciprocal_mul", "convert_int16_where_to_mul"}
"""These defects were observed in larger graphs. No small graph is known that shows them."""
WITH_OWN_TEST = {"convert_large_bias_to_add", "convert_scalar_linear_to_mul", "copy_extreme_constants"}
IN_MIXED_PRECISION_TESTS = {"insert_barrier_after_sigmoid"}
AFFECTED = {
    name
    for name, versions in WORKAROUNDS.items()
    if EXECUTORCH_VERSION in versions.executorch and QNN_SDK_VERSION in versions.qnn_sdk
}


def test_every_workaround_is_registered_and_has_case():
    rules = [rule for graph_pass in Pipeline(PIPELINE).passes for rule in graph_pass.rules]
    assert {rule.name for rule in rules if ".qnn.workarounds." in rule.function.__module__} <= WORKAROUNDS.keys()
    assert CASES.keys() | IN_MIXED_PRECISION_TESTS == WORKAROUNDS.keys()


@pytest.mark.parametrize("name", sorted(AFFECTED - WITHOUT_REPRODUCER - WITH_OWN_TEST - IN_MIXED_PRECISION_TESTS))
def test_defect_shows_with_workaround_disabled(name):
    """The defect is a toolchain error, an incorrect output, or a CPU fallback that the workaround avoids."""
    builder, precision = CASES[name]
    sample = generate_sample(builder)
    try:
        lowered = lower_sample(sample, precision, disable=[name])
        outputs = lowered.run(*sample.inputs)
    except RuntimeError as error:
        # ExecuTorch's serializer raises the second kind for an operator that has no CPU kernel.
        assert isinstance(error, ToolchainError) or "Missing out variants" in str(error)
    else:
        has_fallback = lowered.report.cpu_operators and not builder().cpu_allowed
        assert find_mismatches(outputs, sample, precision) or has_fallback


@pytest.mark.parametrize("cpu_allowed", [False, True])
@pytest.mark.parametrize("precision", ["fp16", "8a8w", "16a8w"])
def test_outputs_are_correct_with_workarounds(precision, cpu_allowed):
    builders = [
        builder
        for name, (builder, case_precision) in CASES.items()
        if (case_precision, builder().cpu_allowed) == (precision, cpu_allowed) and name != "copy_extreme_constants"
    ]
    sample = generate_sample(*builders)
    lowered = lower_sample(sample, precision)
    assert find_mismatches(lowered.run(*sample.inputs), sample, precision) == {}
    assert cpu_allowed or (len(lowered.report.delegates), lowered.report.cpu_operators) == (1, [])


def test_compiler_hangs_on_scalar_linear_with_workaround_disabled():
    name = "convert_scalar_linear_to_mul"
    builder, precision = CASES[name]
    sample = generate_sample(builder)
    lower_sample(sample, precision)  # Also initializes the backend, outside the limit.

    def lower_with_cpu_time_limit():
        resource.setrlimit(resource.RLIMIT_CPU, (4, 4))
        lower_sample(sample, precision, disable=[name])

    expects_hang = pytest.raises(ToolchainError, match=r"HTP compiler crashed \(SIGKILL\)")
    with expects_hang if name in AFFECTED else contextlib.nullcontext():
        isolated("The test subprocess", lower_with_cpu_time_limit)


@pytest.mark.parametrize("disable", [[], ["copy_extreme_constants"]], ids=["enabled", "disabled"])
def test_quantizer_overwrites_extreme_weight_only_with_workaround_disabled(disable):
    builder, precision = CASES["copy_extreme_constants"]
    sample = generate_sample(builder)
    lower_sample(sample, precision, disable=disable)
    assert bool((sample.model.weights[0] != -1e6).any()) == bool(disable)


def test_large_bias_overflows_in_a_users_own_quantization_flow_without_its_workaround():
    """`lower` also widens the weight's scales, so only a script that calls `prepare` shows the defect."""
    model, calibration, inputs = generate_sample(CASES["convert_large_bias_to_add"][0])

    def measure_sqnr(disable):
        program = qnn.prepare(
            export(model, *calibration[0]), precision="16a8w", calibration=calibration, disable=disable
        )
        return compute_sqnr(
            model(*inputs)[0], quantize_module(program, qnn.create_quantizer(program), calibration)(*inputs)[0]
        )

    assert measure_sqnr(["convert_large_bias_to_add"]) < 10
    assert measure_sqnr([]) > 40
