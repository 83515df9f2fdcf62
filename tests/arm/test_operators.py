"""Operators and layers on the reference model, compared with eager."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lowerkit import arm
from lowerkit.common.rewrite.qdq import fake_quantize, is_qdq_node
from tests.arm.assertions import (
    TOSA_FP,
    U55,
    U85,
    assert_fully_delegated_and_close,
    assert_matches_eager,
    build_case,
    compile_with_stock_flow,
    compute_sqnr,
    lower_case,
    prepare_case,
)
from tests.cases import Case, case
from tests.cases.costs import Block
from tests.cases.operators import SUITE
from tests.programs import operators, run


def create_module_case(create_module, *shape):
    return lambda: Case(create_module(), lambda: (torch.randn(shape),))


class FirstOutput(nn.Sequential):
    def forward(self, x):
        return super().forward(x)[0]


def generate_input_with_outlier():
    return torch.randn(1, 8, 256) * (1 + 30 * (torch.arange(256) == 3))


LAYERS = {
    "block": create_module_case(lambda: Block(32, 2), 1, 16, 32),
    "convolutions": create_module_case(
        lambda: nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(2), nn.Conv1d(8, 4, 3)
        ),
        *(1, 3, 8, 8),
    ),
    "patches": create_module_case(lambda: nn.Conv2d(3, 8, (8, 4), (8, 4)), 2, 3, 17, 16),
    "tiny_rms_norm": case(
        lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-9).rsqrt(), lambda: torch.randn(8, 32) / 300
    ),
    "rms_norm_with_outlier": case(lambda x: F.rms_norm(x, [256]), generate_input_with_outlier),
    "heads": case(lambda x: (x + x).view(4, 32, 2, 16).transpose(1, 2).roll(3, 2), (4, 32, 32)),
    "gather": case(lambda x: (1 - x)[:, torch.tensor([3, 1, 1, 0])], (2, 6, 8)),
    "row_minimum": case(lambda x: F.softplus(x).clamp(0.1, torch.inf).amin(-1) + x.amax(-1), (2, 8, 40)),
    "layer_norm_with_uneven_rows": case(
        lambda x: F.layer_norm(x, [64]), lambda: torch.randn(32, 64) * torch.logspace(-1, 0, 32)[:, None]
    ),
    "relative_positions": case(
        lambda x: (x + x).gather(2, torch.arange(6).outer(torch.arange(4)).expand(2, 6, 4) % 8), (2, 6, 8)
    ),
    "weight_lhs": case(lambda x, w: w @ x, (1, 64, 256), weights=[(32, 64)]),
    "lstm": create_module_case(lambda: FirstOutput(nn.LSTM(8, 8, batch_first=True)), 2, 3, 8),
    "slice_from_before_the_start": case(lambda x: x[-9:3:2].sigmoid(), (4, 1, 6)),
    "double": case(lambda x: x.double().sin().float(), (4, 6)),
    "upsampled_convolution": case(
        lambda x, w: F.interpolate(F.conv1d(x, w, dilation=2, padding=2), scale_factor=2),
        (1, 6, 4),
        weights=[(2, 6, 2)],
    ),
    "nan_to_num": case(lambda x: x.nan_to_num().masked_fill(x.isnan(), 0) * 2, (6, 3)),
    "uneven_pool": case(lambda x: F.adaptive_avg_pool2d(x, 3), (1, 4, 5, 7)),
    "transposed_1d": create_module_case(lambda: nn.ConvTranspose1d(3, 2, 3, 2, 1), 2, 3, 5),
    "scalar_lhs": case(lambda x, n, w: F.linear((n * x).mT, w), (2, 6, 8), weights=[(1, 1, 1), (4, 6)]),
    "global_pool": case(lambda x: F.adaptive_avg_pool2d(x, 1), (1, 3, 2, 5)),
    "infinity_norm": case(lambda x: x + torch.linalg.vector_norm(x, torch.inf, -1, True), (4, 6)),
    "softmax_of_scalar": case(lambda x: x + x.sum().softmax(0), (4, 6)),
    "depthwise_upsampling": create_module_case(lambda: nn.ConvTranspose2d(4, 4, 4, 2, 1, groups=4), 1, 4, 5, 6),
    "pad_value_outside_range": case(lambda x: F.pad(x.sigmoid(), (1, 2), value=5.0), (4, 6)),
    "long_cumsum": case(lambda x: x.cumsum(-1), (4, 300)),
}
LOWERED_SUITE_NAMES = ["decay", "tril_rank5", "einsum_state_space", "windows_rank6", "cdist", "pdist"]


@pytest.mark.parametrize("target", [U55, U85])
@pytest.mark.parametrize("name", SUITE | LAYERS)
def test_prepare_preserves_values(name, target):
    program, model, inputs = prepare_case((SUITE | LAYERS)[name], target)
    with torch.no_grad():
        assert compute_sqnr(model(*inputs), run(program, *inputs)) > 50


@pytest.mark.parametrize("target", [U55, U85])
@pytest.mark.parametrize("name", [*LOWERED_SUITE_NAMES, *sorted(LAYERS.keys() - {"rms_norm_with_outlier"})])
def test_is_fully_delegated_and_accurate(name, target):
    assert_fully_delegated_and_close((SUITE | LAYERS)[name], target)


@pytest.mark.parametrize("target", [U55, U85])
def test_rms_norm_with_outlier_is_accurate_for_its_quantized_input(target):
    lowered, model, (x,) = lower_case(LAYERS["rms_norm_with_outlier"], target)
    assert (len(lowered.report.delegates), lowered.report.cpu_operators) == (1, [])
    # Rounding this input to 8 bits alone gives 17 to 21 dB, which would conceal the error of the norm.
    scale, zero_point, *limits = next(filter(is_qdq_node, lowered.edge.exported_program().graph.nodes)).args[1:5]
    assert compute_sqnr(model(fake_quantize(x, scale, zero_point, limits)), lowered.run(x)) >= 25


@pytest.mark.parametrize("name", ["triu_bool", "triu_int64"])
def test_stock_flow_preserves_output_dtype(name):
    model, _, inputs = build_case(SUITE[name])
    _, simulate = compile_with_stock_flow(SUITE[name])
    torch.testing.assert_close(simulate(*inputs), model(*inputs))


@pytest.mark.parametrize("target", [U55, U85])
def test_argmin_is_delegated_on_u85_and_explained_on_u55(target):
    lowered, model, inputs = lower_case(
        case(lambda x: (x + x).argmin(-1), lambda: torch.randperm(40).view(4, 10) / 9), target
    )
    assert torch.equal(lowered.run(*inputs), model(*inputs))
    fallbacks = [fallback for fallback in lowered.report.cpu_operators if "arg" in fallback.operator]
    assert len(fallbacks) == (target == U55)
    assert all("no argmax" in fallback.advice and "gave none" not in fallback.reason for fallback in fallbacks)


@pytest.mark.parametrize("shape", [(5, 3), (1, 3, 4), (2, 3, 2, 2, 4)])
@pytest.mark.parametrize(("target", "precision", "min_sqnr"), [(TOSA_FP, "fp32", 90), (U85, "8a8w", 25)])
def test_batch_norm_scales_the_channels_at_any_rank(shape, target, precision, min_sqnr):
    statistics = [(3,), lambda: torch.rand(3) + 0.5, (3,), (3,)]
    assert_fully_delegated_and_close(case(F.batch_norm, shape, weights=statistics), target, precision, min_sqnr)


def test_output_that_copies_an_input_compiles():
    lowered, _, (x, y) = lower_case(case(lambda x, y: (x.triu(-9), y.sigmoid()), (3, 3), (5,)))
    assert compute_sqnr(x, lowered.run(x, y)[0]) > 30


def test_where_with_scalar_and_mul_with_boolean_are_delegated():
    assert_fully_delegated_and_close(
        case(lambda x, mask: torch.where(mask, x, 2.0) + x * mask, (3, 4), lambda: torch.rand(3, 4) > 0.5)
    )


def test_comparison_of_boolean_with_float_is_delegated():
    assert_fully_delegated_and_close(
        case(lambda x, mask: torch.where(mask > 0.5, x, -x), (3, 4), lambda: torch.rand(3, 4) > 0.5)
    )


@pytest.mark.parametrize(
    "builder",
    [
        case(lambda x, a, b: x.sin() + a @ b, (3, 4), (3, 0), (0, 4)),
        case(lambda x: torch.cond(x.sum() > 0, lambda a: a + 1, lambda a: a * 2, (x,)), (3, 4)),
        case(lambda n: torch.cond(n.sum() > 0, lambda a: a + 1, lambda a: a * 2, (n,)), lambda: torch.arange(6).int()),
        case(lambda x: x.sqrt().nan_to_num(), (3, 4)),
        case(lambda x, n: (x.sin(), n.amax(0)), (3, 4), lambda: torch.randint(9, (3, 4)).int()),
        case(lambda x: (x.relu(), x.clamp(max=1)), lambda: torch.tensor([-torch.inf, -1, 2, torch.inf])),
        case(lambda x: x + x.sum().var(0, correction=0), (3, 4)),
    ],
    ids=[
        "empty_operands",
        "integer_scalar_in_branch",
        "integer_tensor_in_branch",
        "sqrt_of_negative",
        "integer_maximum",
        "infinite_clamp",
        "variance_of_0d_tensor",
    ],
)
def test_fp_profile_matches_eager(builder):
    assert_matches_eager(builder, TOSA_FP)


def test_integer_clone_and_topk_of_0d_tensor_compile():
    builder = case(lambda x, n: (x * 2, n.clone(), x.sum().topk(1)[1]), (3, 4), lambda: torch.randint(9, (3,)).int())
    lowered, model, inputs = lower_case(builder)
    torch.testing.assert_close(lowered.run(*inputs)[1:], model(*inputs)[1:])


@pytest.mark.parametrize("target", [U85, TOSA_FP])
def test_0d_boolean_and_int64_outputs_keep_shape_and_dtype(target):
    operands = (6,), lambda: torch.rand(6) > 0.5, lambda: torch.randint(9, (2, 3))
    builder = case(lambda x, mask, n: (x.amax() * 3, mask.max(), n.reshape(3, 2)), *operands)
    assert_matches_eager(builder, target, rtol=0.05, atol=0.05)


def test_embedding_and_integer_pool_fall_back_to_the_cpu():
    operands = lambda: torch.randint(4, (3,)).int(), (4, 2), lambda: torch.randint(9, (1, 3, 4, 4)).int()
    builder = case(lambda rows, x, n: (F.embedding(rows, x), x.sigmoid(), F.max_pool2d(n, 2)), *operands)
    assert_matches_eager(builder, U55, rtol=0, atol=0.05)


@pytest.mark.parametrize("target", [U85, TOSA_FP])
def test_unsupported_integer_operators_fall_back_to_the_cpu(target):
    def apply_integer_operators(n):
        return n @ n, n.abs(), -n, n.relu(), n.clamp(-1, 2), F.pad(n, (1, 1)), n.sign(), n.any(0), n.all(0)

    assert_matches_eager(case(apply_integer_operators, lambda: torch.randint(-3, 4, (3, 3)).int()), target)


def test_cosine_similarity_of_boolean_and_float_compiles():
    builder = case(
        lambda mask, x: F.cosine_similarity(mask[:, None], x, dim=-1), lambda: torch.rand(1, 16) > 0.5, (7, 16)
    )
    lowered, model, inputs = lower_case(builder)
    assert compute_sqnr(model(*inputs), lowered.run(*inputs)) > 20


@pytest.mark.parametrize("function", [F.relu, lambda x: (x * torch.tensor([1.0, 1, 1, 4]))[:, :3], F.hardtanh])
def test_neg_is_correct_if_its_operand_shares_a_wider_range(function):
    assert_fully_delegated_and_close(case(lambda x: -function(x), (16, 4)))


def test_avg_pool_after_lut_compiles():
    layers = nn.Tanh(), nn.AvgPool2d(2), nn.Sigmoid(), nn.Conv2d(2, 4, 1), nn.ReLU(), nn.AvgPool2d(2)
    assert_fully_delegated_and_close(create_module_case(lambda: nn.Sequential(*layers), 1, 2, 8, 8))


def test_where_after_lut_compiles():
    assert_fully_delegated_and_close(
        case(lambda x, mask: torch.where(mask, x.tanh().mT, x), (4, 4), lambda: torch.rand(4, 4) > 0.5)
    )


@pytest.mark.parametrize("target", [U85, TOSA_FP])
def test_boolean_arithmetic_matches_eager(target):
    masks = [lambda: torch.rand(3, 4) > 0.5] * 2
    builder = case(lambda a, b: (a + b, a * b, a.maximum(b[0]), a.minimum(b), a + True), *masks)
    assert_matches_eager(builder, target)


@pytest.mark.parametrize("rows", [[1], [2, 0]])
def test_fp_profile_supports_index_copy_at_constant_rows(rows):
    builder = case(lambda x, y: x.index_copy(0, torch.tensor(rows), y) * 2, (3, 4), (len(rows), 4))
    assert_matches_eager(builder, TOSA_FP)


def apply_skip_connection(x, w):
    features = F.conv2d(x, w).relu()
    return torch.cat([F.interpolate(F.conv2d(F.max_pool2d(features, 2), w), scale_factor=2), features], 1)


def concatenate_with_unfused_relu(x, w):
    shared = F.conv2d(x.sin(), w)
    return torch.cat([F.conv2d(x, w).relu(), shared.relu()]) + shared.sigmoid()


@pytest.mark.parametrize(
    "function",
    [apply_skip_connection, concatenate_with_unfused_relu, lambda x, w: torch.cat([F.relu6(F.conv2d(x, w)).mT, x])],
)
def test_fused_relu_is_correct_if_its_range_includes_negative_values(function):
    assert_fully_delegated_and_close(case(function, (1, 4, 8, 8), weights=[(4, 4, 1, 1)]))


def test_relu_stays_fused_if_concatenated_only_with_relus():
    builder = case(lambda x, w: torch.cat([F.linear(y, w).relu() for y in (x, -x)]), (3, 4), weights=[(4, 4)])
    prepared, _, _ = prepare_case(builder)
    assert operators(prepared)["relu"] == 2


@pytest.mark.parametrize(
    "builder",
    [
        case(lambda x: x[0].relu(), (2, 2, 4, 5, 4)),
        case(lambda x: F.hardtanh(x, 0.1), (3, 4)),
        case(F.mish, (3, 4)),
        case(F.instance_norm, (1, 3, 4, 4)),
        case(lambda x: F.adaptive_max_pool2d(x, 2), (1, 3, 4, 4)),
        case(lambda x, w: F.max_pool3d(F.conv3d(x, w, groups=2), 2), (1, 2, 5, 4, 4), weights=[(4, 1, 2, 3, 1)]),
        case(lambda x, w: F.conv_transpose2d(F.conv2d(x, w), w), (4, 8, 8), weights=[(4, 4, 3, 3)]),
    ],
    ids=[
        "slice_of_rank_five",
        "default_bound",
        "mish",
        "instance_norm",
        "adaptive_max_pool",
        "conv3d_and_pool3d",
        "unbatched_input",
    ],
)
def test_is_fully_delegated_on_u55(builder):
    assert_fully_delegated_and_close(builder, U55)


@pytest.mark.parametrize("target", [U55, U85])
def test_pools_with_large_strides_and_kernels_are_delegated(target):
    def apply_pools(x):
        averages = F.avg_pool2d(x, 16), F.avg_pool2d(x, 5, 4, 2), F.avg_pool2d(x, 9, 1, 4, count_include_pad=False)
        adaptive = F.adaptive_avg_pool2d(x, 2), F.adaptive_avg_pool1d(x[0], 4)
        return torch.cat([y.flatten() for y in (*averages, *adaptive, F.max_pool2d(x, 5, 4, 1))])

    assert_fully_delegated_and_close(case(apply_pools, lambda: torch.rand(1, 4, 16, 16)), target)


def test_convolutions_with_large_strides_are_delegated_on_u55():
    def apply_convolutions(x, w, depthwise):
        grouped = F.conv2d(x, depthwise, stride=4, groups=4), F.conv1d(x[:, :, 0], depthwise[:, :, 0], None, 5, 1, 1, 4)
        dense = F.conv2d(x, w, stride=4, padding=2), F.conv_transpose2d(x[..., :3, :3], w, stride=(3, 4), padding=1)
        return torch.cat([y.flatten() for y in (*grouped, *dense)])

    assert_fully_delegated_and_close(
        case(apply_convolutions, (1, 4, 17, 16), weights=[lambda: torch.randn(4, 4, 5, 5) / 2, (4, 1, 5, 5)]), U55
    )


def test_fp_profile_pools_unbatched_input():
    builder = case(lambda x: (F.avg_pool2d(x, 2), F.max_pool2d(x, 2), F.adaptive_avg_pool2d(x, 1)), (3, 4, 4))
    assert_matches_eager(builder, TOSA_FP)


def test_adaptive_pool_that_the_quantizer_decomposes_compiles():
    builder = case(lambda x: F.adaptive_avg_pool2d(x, 2), lambda: torch.rand(1, 4, 16, 16))
    lowered, model, inputs = lower_case(builder, disable=["convert_adaptive_pool_to_pool"])
    torch.testing.assert_close(lowered.run(*inputs), model(*inputs), rtol=0, atol=0.02)


def test_max_and_min_of_booleans_return_the_first_index():
    builder = case(lambda mask: (*mask.max(1), *mask.min(-1)), lambda: torch.rand(3, 4, 5) > 0.5)
    assert_matches_eager(builder, U85)


def test_prepare_is_idempotent_for_neg_and_where():
    def apply_neg_and_where(x, mask, w):
        return -F.linear(x, w), torch.where(torch.arange(8) > 2, mask, 0.0)

    model, batches, _ = build_case(case(apply_neg_and_where, (3, 8), lambda: torch.rand(3, 8) > 0.5, weights=[(4, 8)]))
    options = {"target": U55, "precision": "8a8w", "calibration": batches}
    once = arm.prepare(torch.export.export(model, batches[0]), **options)
    assert operators(arm.prepare(once, **options)) == operators(once)
