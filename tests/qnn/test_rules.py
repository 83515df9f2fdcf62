"""Graphs that the stock flow leaves on the CPU, rejects, or miscompiles."""

from itertools import chain

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lowerkit import qnn
from lowerkit.common import quantize_module
from lowerkit.common.rewrite import Journal, Pipeline
from lowerkit.qnn.pipeline import PIPELINE
from lowerkit.qnn.vendor import VENDOR
from tests.cases import Case, Fn, case
from tests.programs import export, operators, run
from tests.qnn.assertions import (
    assert_fully_delegated_and_close,
    assert_fully_delegated_and_close_in_stock_flow,
    find_mismatches,
    generate_sample,
    lower_sample,
)

X, NCHW, NCDHW = (2, 8, 16), (1, 4, 8, 8), (2, 2, 3, 4, 8)
INDEX = torch.tensor([[0, -3], [2, 1]])


def create_module_case(create_module, shape):
    return lambda: Case(create_module(), lambda: (torch.randn(shape),))


def generate_mask():
    return torch.rand(X) > 0.5


def generate_uniform():
    return torch.rand(X) * 2 - 1


def generate_distinct():
    """Generate values that stay distinct along axis 1 in 8 bits, so that their order is unambiguous."""
    return torch.rand(X).argsort(1).float() + torch.rand(X).argsort(2) / 1000


def interleave_columns(x):
    y = torch.zeros(2, 8, 32)
    y[..., ::2], y[..., 1::2] = x, x * 2
    return y


def overwrite_row(x):
    y = x * 0.5
    y[:, -1] = x[:, 1]
    return y


def fill_first_row(x):
    y = x * 2
    y[:, 0] = 0.5
    return y


def compute_rms_norm(x, weight):
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def create_clamped_linear_case(clamp):
    return case(lambda x, w: clamp(F.linear(x, w / 4)), X, weights=[(8, 16)])


def create_shared_layer_case(layer, weight):
    def apply_twice(x, y, w, b):
        return torch.cat([layer(x, w, b), layer(y.sigmoid() / 9, w, b)])

    return case(apply_twice, NCHW, NCHW, weights=[weight, (4,)])


def create_unit_interval_cases(*functions):
    return [case(function, lambda: torch.rand(X) / 2 + 0.25) for function in functions]


def run_lstm(x, state, *weights):
    return torch.lstm(x, [state, state], weights, False, 1, 0.0, False, False, True)[0]


REDUCTIONS = {
    "all_axes": case(lambda x: x - x.mean() + x.sum() / 100 - x.max(), X),
    "max_with_index": case(lambda x: tuple(x.max(1)), generate_distinct),
    "min_index": case(lambda x: x.min(1, keepdim=True).indices, generate_distinct),
    "topk_inner_axis": case(lambda x: tuple(x.topk(2, 1)), generate_distinct),
    "unsorted_axes": case(lambda x: x.sum((3, 0)), (2, 4, 4, 4)),
    "sort_inner_axis": case(lambda x: x.sort(1).values, X),
    "softmax_first_axis": case(lambda x: x.softmax(0), X),
    "mean_of_scalar": case(lambda x: x + x.amax().mean(0), X),
    "top1": case(lambda x: tuple(x.topk(1, 1)), generate_distinct),
    "dist": case(lambda a, b: a + a.dist(b), X, (8, 1)),
    "std": case(lambda x: x.std(-1), X),
    "var_mean": case(lambda x: torch.var_mean(x + 1, (0, 2), correction=0, keepdim=True), X),
    "logsumexp": case(lambda x: x.logsumexp(-1), X),
    "sort_booleans": case(lambda mask: mask.sort(1).values, generate_mask),
    "max_of_booleans": case(lambda mask: tuple(mask.max(1)), generate_mask),
    "near_uniform_softmax": case(lambda x: x.softmax(-1), lambda: torch.rand(X) / 50),
    "any_of_all_axes": case(lambda x, mask: x.where(mask.any(), 0.0), X, generate_mask),
    "single_element_softmax": case(lambda x: x + x.sum().log_softmax(0) + x[..., :1].softmax(-1), X),
    "cumsum_inner_axis": case(lambda x: x.cumsum(1), X),
}
INDEXING = {
    "two_indices": case(lambda x: x[:, INDEX, INDEX], X),
    "non_adjacent_indices": case(lambda x: x[INDEX[0] % 2, :, INDEX], X),
    "rank_five_rows": case(lambda x: torch.cat([(y := x[INDEX[1]]).flatten(), (y * 3).flatten()]), (3, 2, 1, 3, 2)),
    "interleave": case(interleave_columns, X),
    "overwrite_row": case(overwrite_row, X),
    "fill_first_row": case(fill_first_row, X),
    "pad_of_slice": case(lambda x, w: F.conv1d(F.pad(F.conv1d(x, w)[..., 1:], (2, 0)), w), X, weights=[(8, 8, 3)]),
    "diagonal": case(lambda x: x.diagonal(1, 2, 1), X),
    "unfold": case(lambda x: x.unfold(1, 4, 2), X),
    "empty_split": case(lambda x: x.split([4, 0, 12], -1)[2] * 2, X),
    "stack": case(lambda x: torch.stack([x.sigmoid(), x], -1), X),
    "stack_to_rank_five": case(lambda x: torch.stack([x, x * 3], -2), (5, 3, 2, 8)),
    "pad_replicate": case(lambda x: F.pad(x, (1, 2, 0, 1), "replicate"), NCHW),
    "pad_circular": case(lambda x: F.pad(x, (1, 2), "circular"), X),
    "pad_constant": case(lambda x: torch.constant_pad_nd(x, (1, 2), 1), X),
    "negative_pad": case(lambda x: F.pad(x, (-1, 2)), X),
    "dynamic_embedding_weight": case(lambda x: F.embedding(INDEX.abs(), x[0] * 2), X),
    "empty_sum": case(lambda x: x * 2 + x[..., :0].sum(-1, keepdim=True), X),
    "slice_of_rank_five": case(lambda x: x.select(2, -1) * 2, (2, 1, 2, 2, 1)),
    "out_of_range_pad_value": case(lambda x: F.pad(x.sigmoid(), (1, 2), value=5.0), X),
    "interpolate": case(lambda x: F.interpolate(x, size=24, mode="linear"), lambda: torch.rand(X)),
}
ELEMENTWISE = {
    "booleans": case(lambda x, a, b: x.masked_fill(~a.logical_or(b), 0), X, generate_mask, generate_mask),
    "where_of_activations": case(lambda x, y, mask: torch.where(mask, x.sin(), y * 3), X, X, generate_mask),
    "mul_by_boolean": case(lambda x, mask: x * mask, X, generate_mask),
    "mul_by_int64": case(lambda x, n: x * n, X, lambda: torch.randint(3, X)),
    "mul_by_int32": case(lambda x, n: x * n[..., None], X, lambda: torch.randint(-3, 9, X[:2]).int()),
    "index_as_float": case(lambda x: x.argmax(1).float() / 3, generate_distinct),
    "double": case(lambda x: (x.double() * 2).sum(-1).float(), X),
    "clamp_to_tensor": case(torch.clamp, X, X),
    "cube": case(lambda x: x**3, X),
    "selu": case(F.selu, X),
    "celu": case(lambda x: F.celu(x, 2.0), X),
    "softplus": case(lambda x: F.softplus(x, 2), X),
    "lerp": case(lambda a, b: a.lerp(b, 0.3), generate_uniform, generate_uniform),
    "nan_to_num": case(lambda x: (x * 2).nan_to_num(), X),
    "normalize": case(lambda x: F.normalize(x, dim=-1), X),
    "log": case(torch.log, lambda: torch.rand(X) + 0.1),
    "outer_product": case(lambda x, y: (x + y)[..., None] * y[:, None], (5, 8), (5, 8)),
    "expanded_operand": case(lambda x, y: x.expand(1, 1, 6) * y, (1, 1, 1), lambda: torch.rand(1, 1, 1) + 1),
    "where_of_two_dtypes": case(lambda x, mask: torch.where(mask, x, mask), X, generate_mask),
    "near_uniform_log_softmax": case(lambda x: x.log_softmax(-1), lambda: torch.rand(8, 2) / 4),
    "rank5_sub_rank3": case(lambda x, y: x.sub(y, alpha=2), (3, 2, 2, 2, 3), (2, 1, 3)),
    "rank5_where": case(lambda x, mask: x.where(mask, 0.0), NCDHW, lambda: torch.rand(1, 1, 1, 4, 8) > 0.5),
    "rank_five": case(lambda x, y: torch.maximum(x, y).tanh().cumsum(3).log_softmax(-1), NCDHW, (2, 1, 3, 1, 8)),
}
LAYERS = {
    "same_padding": create_module_case(lambda: nn.Conv1d(8, 8, 4, padding="same"), X),
    "norm_of_two_axes": create_module_case(lambda: nn.LayerNorm((8, 16)), X),
    "group_norm_1d": create_module_case(lambda: nn.GroupNorm(2, 8), X),
    "rms_norm": case(compute_rms_norm, lambda: torch.randn(X) * 300, weights=[(16,)]),
    "rms_norm_of_heads": case(compute_rms_norm, (1, 16, 4, 16), weights=[(16,)]),
    "broadcast_after_conv": case(lambda x, w, v: F.conv2d(x, w).maximum(v), (2, 4, 4, 4), weights=[(4, 4, 1, 1), (4,)]),
    "repeat_after_conv": case(lambda x, w: F.conv2d(x, w).repeat(1, 2, 1, 3), NCHW, weights=[(4, 4, 1, 1)]),
    "large_bias": case(F.linear, X, weights=[(8, 16), lambda: 100 * torch.randn(8)]),
    "large_conv_bias": case(F.conv2d, NCHW, weights=[(4, 4, 1, 1), lambda: 100 * torch.randn(4)]),
    "flattened_linear": case(lambda x, w: F.linear(x.view(16, 16), w).view(2, 8, 4), X, weights=[(4, 16)]),
    "linear_of_rank_five": case(F.linear, (1, 2, 2, 16, 16), weights=[(16, 16)]),
    "square_of_matrix": case(lambda x: x @ x, (2, 8, 8)),
    "input_as_both_matmul_operands": case(lambda a, b: (a @ b.mT / 4).softmax(-1) @ a, X, X),
    "linear_after_batch_reshape": case(lambda x, w: F.linear(x.view(6, 3, 4, 8), w), (2, 3, 4, 24), weights=[(8, 8)]),
    "linear_before_batch_reshape": case(
        lambda x, w: F.linear(x, w).view(1, 4, 4, 32), (2, 4, 4, 16), weights=[(16, 16)]
    ),
    "hadamard": case(F.linear, (8, 2), weights=[lambda: torch.tensor([[1.0, 1], [1, -1]])]),
    "tiny_weight": case(torch.matmul, X, weights=[lambda: torch.randn(16, 16) / 1e5]),
    "single_feature_rms_norm": case(lambda x: F.rms_norm(x, [1], eps=0.1), (1, 8, 1)),
    "default_stride": case(lambda x: F.max_pool2d(x, 2), NCHW),
    "even_padded_pool": case(lambda x: F.avg_pool2d(x, 2, 2, 1), NCHW),
    "ceil_pools": case(
        lambda x: (F.avg_pool2d(x, 3, 2, ceil_mode=True), F.max_pool2d(x, 2, 2, 1, 1, True)), (1, 3, 7, 10)
    ),
    "sparse_padded_pool": case(lambda x: (F.avg_pool2d(x, 3, 3, 1), F.max_pool2d(x, 2, 2, 1)), (1, 4, 11, 14)),
    "small_depthwise": case(lambda x, w: F.conv2d(x, w, stride=2, groups=4), NCHW, weights=[(4, 1, 2, 2)]),
    "large_stride": case(lambda x, w: F.conv2d(x, w, stride=4, groups=64), (1, 64, 11, 14), weights=[(64, 1, 3, 3)]),
    "depthwise_upsampling": case(lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1, 4), NCHW, weights=[(4, 2, 5, 4)]),
    "window_in_padding": case(lambda x, w: F.conv2d(x, w, stride=2, padding=1), (6, 6, 6, 2), weights=[(1, 6, 1, 2)]),
    "dilated_filters": case(lambda x, w: F.conv1d(x, w, groups=8, dilation=2), X, weights=[(16, 1, 3)]),
    "linear_of_one_element": case(F.linear, lambda: torch.rand(1, 1) + 1, weights=[(4, 1), (4,)]),
    "linear_of_one_weight": case(F.linear, (3, 1), weights=[(1, 1), (1,)]),
    "linear_of_1d_weight": case(F.linear, lambda: torch.rand(1) + 1, weights=[(1,)]),
    "adaptive_pool_1d": case(lambda x: F.adaptive_avg_pool1d(x.abs(), 2), (1, 1, 6)),
    "unbatched_pools": case(lambda x: (F.adaptive_avg_pool2d(x, (2, 1)), F.max_pool2d(x, 2)), X),
    "unbatched_convolutions": case(
        lambda x, w: (F.conv2d(x, w), F.conv_transpose2d(x, w), F.conv1d(x[:, 0], w[:, :, 0])),
        NCHW[1:],
        weights=[(4, 4, 3, 3)],
    ),
    "large_stride_pools": case(
        lambda x: (F.avg_pool2d(x, 4), F.avg_pool2d(x, 9, 2), F.adaptive_avg_pool2d(x, 2), F.max_pool2d(x, 7, 2)),
        lambda: torch.randn(1, 4, 24, 24) + torch.randn(1, 4, 1, 24) + torch.randn(1, 4, 24, 1),
    ),
    "global_pool_1d": case(lambda x: F.adaptive_avg_pool1d(x.abs(), 1), X),
    "kernel_larger_than_input": case(lambda x: F.avg_pool1d(x, 3, 2, 1, count_include_pad=False), (5, 3, 2)),
    "unbatched_pixel_shuffle": case(lambda x: F.pixel_shuffle(x, 2), (8, 2, 3)),
    "unfused_batch_norm": case(F.batch_norm, (4, 6), weights=[(6,), lambda: torch.rand(6) + 0.5]),
    "unfused_batch_norm_4d": case(F.batch_norm, NCHW, weights=[(4,), lambda: torch.rand(4) + 0.5, (4,), (4,)]),
    "positions_before_norm": case(lambda x, w: F.layer_norm(x + w, [64]), (2, 16, 64), weights=[(1, 16, 64)]),
    "flattened_norm": case(lambda x, w: F.layer_norm(x + w, [8]).flatten(), (4, 3, 8), weights=[(3, 8)]),
    "layer_norm_without_affine": case(lambda x: F.layer_norm(x, [16]), X),
    "dynamic_weight": case(lambda x, w, b: F.linear(x, w, b), X, (4, 16), weights=[(4,)]),
    "channel_multiplier": case(lambda x, w: F.conv1d(x, w, groups=8, stride=2), X, weights=[(16, 1, 3)]),
    "dilated_transposed": case(lambda x, w: F.conv_transpose1d(x, w, dilation=2, padding=2), X, weights=[(8, 2, 3)]),
    "nonuniform_adaptive_pool": case(lambda x: F.adaptive_avg_pool2d(x, (3, 5)), NCHW),
    "lstm": case(
        run_lstm, (32, 3, 8), (1, 32, 4), weights=[lambda: torch.randn(16, 8) / 3, lambda: torch.randn(16, 4) / 2]
    ),
}
GROUPS = {"reductions": REDUCTIONS, "indexing": INDEXING, "elementwise": ELEMENTWISE, "layers": LAYERS}
CLAMPS = [
    create_clamped_linear_case(clamp)
    for clamp in (lambda y: y.clamp(0.5, 3), lambda y: y.clamp(max=-1), lambda y: F.hardtanh(y, 1, 4))
]
PRECISION_SPECIFIC = {
    ("clamp_that_excludes_zero", "8a8w"): CLAMPS,
    ("clamp_that_excludes_zero", "16a8w"): CLAMPS,
    ("shared_bias", "8a8w"): [
        create_shared_layer_case(F.conv2d, (4, 4, 3, 3)),
        create_shared_layer_case(F.conv_transpose2d, (4, 4, 3, 3)),
        create_shared_layer_case(F.linear, (4, 8)),
    ],
    ("logarithms_and_powers", "16a8w"): [
        *create_unit_interval_cases(
            torch.log1p, torch.log2, torch.log10, torch.asinh, torch.atanh, lambda x: (x + 1).acosh()
        ),
        *create_unit_interval_cases(F.mish, torch.exp2, lambda x: 3**x),
    ],
    ("tied_weights", "fp16"): [
        case(lambda x, w: F.conv_transpose2d(F.conv2d(x, w), w), NCHW, weights=[(4, 4, 3, 3)]),
        case(lambda x, w: F.conv2d(F.conv2d(x[:, :1], w), w, groups=4), NCHW, weights=[(4, 1, 3, 3)]),
        case(lambda x, w: F.conv2d(x, w) + w, (4, 4, 5, 5), weights=[(4, 4, 3, 3)]),
    ],
    ("boolean_cat_and_rotary_table", "fp16"): [
        case(lambda x: x.where(torch.cat([x[:, :2] > 0, torch.full((2, 2), True)], 1), 0.0), (2, 4)),
        case(
            lambda x, positions, frequencies: (positions * frequencies).sin() * x,
            (64,),
            weights=[lambda: torch.arange(4400.0)[:, None], lambda: 0.9 ** torch.arange(64.0)],
        ),
    ],
    ("amin_after_convolution", "fp16"): [case(lambda x, w: F.conv2d(x, w).amin(1), NCHW, weights=[(4, 4, 3, 3)])],
    ("per_channel_prelu", "fp16"): [
        case(lambda x, w, weight: F.prelu(F.conv2d(x, w), weight), NCHW, weights=[(4, 4, 3, 3), (4,)]),
        *(case(F.prelu, shape, weights=[(shape[1],)]) for shape in (NCHW, (2, 8, 8), (3, 5))),
    ],
    ("ops_3d_and_norms", "fp16"): [
        case(lambda x: F.max_pool3d(x, 2), NCDHW),
        case(lambda x, w: F.conv3d(x, w, padding=1), NCDHW, weights=[(4, 2, 2, 3, 1)]),
        case(lambda x, w: F.conv2d(F.layer_norm(x, [8]).sigmoid(), w), NCHW, weights=[(4, 4, 1, 1)]),
        case(lambda x: F.hardtanh(x, 0.1), X),
    ],
}
"""Graphs that the toolchain miscompiles only at that precision."""
CASES = [*chain(*(group.values() for group in GROUPS.values()), *PRECISION_SPECIFIC.values())]


@pytest.mark.parametrize("precision", ["fp16", "8a8w", "16a8w"])
@pytest.mark.parametrize("group", GROUPS)
def test_case_group_is_fully_delegated_and_close(group, precision):
    assert_fully_delegated_and_close(GROUPS[group].values(), precision)


@pytest.mark.parametrize(("name", "precision"), PRECISION_SPECIFIC)
def test_precision_specific_cases_are_fully_delegated_and_close(name, precision):
    assert_fully_delegated_and_close(PRECISION_SPECIFIC[name, precision], precision)


def test_large_8_bit_softmax_sums_to_one():
    sample = generate_sample(case(lambda x: x.softmax(-1), lambda: torch.rand(8, 256) * 3))
    probabilities = lower_sample(sample, "8a8w").run(*sample.inputs)
    torch.testing.assert_close(probabilities.sum(-1), torch.ones(8), rtol=0, atol=0.01)


def test_16_bit_log_of_large_range_is_close():
    assert_fully_delegated_and_close([case(torch.log, lambda: (torch.rand(X) * 7 - 4).exp())], "16a8w")


def test_0d_outputs_and_boolean_powers_keep_shape_and_dtype():
    sample = generate_sample(case(lambda mask: (mask.any(), mask[0, 0, 0].any(-1), mask**2), generate_mask))
    assert find_mismatches(lower_sample(sample, "16a8w").run(*sample.inputs), sample, "16a8w") == {}


def test_prepared_cases_are_fully_delegated_in_stock_flow():
    assert_fully_delegated_and_close_in_stock_flow([*INDEXING.values(), *LAYERS.values()], "8a8w")


def test_prepare_preserves_values_and_applies_every_legalization_rule():
    model, calibration, inputs = generate_sample(*CASES)
    program, journal = export(model, *calibration[0]), Journal()
    for precision in "fp16", "16a8w", "8a8w":
        prepared = qnn.prepare(program, precision=precision, calibration=calibration, journal=journal)
        torch.testing.assert_close(run(prepared, *inputs), model(*inputs), atol=1e-4, rtol=1e-4)
    linear, x = torch.nn.Linear(64, 8), torch.randn(4, 64)
    prepared = qnn.prepare(export(linear, x), precision="16a4w", calibration=[(x,)], journal=journal)
    torch.testing.assert_close(run(prepared, -x), linear(-x))
    rules = [rule for graph_pass in Pipeline(PIPELINE).passes for rule in graph_pass.rules]
    assert {rule.name for rule in rules if ".qnn.rules." in rule.function.__module__} - set(journal.fired) == set()


@pytest.mark.parametrize(
    ("pass_name", "builder"),
    [
        ("FoldBatchNorm", create_module_case(lambda: nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)), NCHW)),
        ("LowerContractions", case(lambda a, b: torch.einsum("bij,bkj->bik", a, b), X, X)),
        ("LowerDistances", case(torch.cdist, X, X)),
    ],
)
def test_disabling_pass_disables_its_rules_in_later_passes(pass_name, builder):
    model, _, inputs = generate_sample(builder)
    owned_rules = {name for name, owner in Pipeline(PIPELINE).rule_owners.items() if owner == pass_name}
    for disable in [], [pass_name]:
        journal = Journal()
        prepared = qnn.prepare(export(model, *inputs), disable=disable, journal=journal)
        assert owned_rules.isdisjoint(journal.fired) == bool(disable)
        torch.testing.assert_close(run(prepared, *inputs), model(*inputs), atol=1e-4, rtol=1e-4)


def test_legality_check_reports_rank_above_five():
    journal = Journal()
    program = export(torch.tanh, torch.randn(2, 2, 2, 2, 2, 2))
    qnn.prepare(program, disable=["ReduceRankForHtp"], journal=journal)
    assert any("tanh has a tensor of rank 6" in event.reason for event in journal.events)


def create_twice_padded_case(start):
    return case(lambda x, w: F.conv1d(F.pad(x[..., start:], (1, 1)), w, padding=1), X, weights=[(2, 8, 2)])


@pytest.mark.parametrize(
    ("builder", "precision"),
    [
        (create_twice_padded_case(0), "fp16"),
        (create_twice_padded_case(1), "fp16"),
        (case(lambda x, y: F.layer_norm(x + y, [3]) * 2, (6, 2, 5, 3), (5, 3)), "16a8w"),
        (case(lambda x, y: F.layer_norm(x + y, [3]).flatten(), (8, 3, 3), (3, 3)), "fp16"),
        (case(lambda mask: torch.where(torch.arange(16) > 4, mask, 0.0), generate_mask), "8a8w"),
    ],
    ids=["pad_before_padded_conv", "pad_of_slice", "norm_4d", "flattened_norm", "where_of_booleans"],
)
def test_prepare_is_idempotent(builder, precision):
    model, calibration, inputs = generate_sample(builder)
    prepared = qnn.prepare(export(model, *inputs), precision=precision, calibration=calibration)
    assert operators(qnn.prepare(prepared, precision=precision, calibration=calibration)) == operators(prepared)


@pytest.mark.parametrize("precision", ["fp16", "8a8w"])
def test_integer_outputs_are_exact(precision):
    def compute_integers(x, n, fractions):
        quotients = n // 7, n % -7, torch.div(-n, 7, rounding_mode="trunc")
        casts = fractions.long(), fractions.int()
        return x.argmax(1).view(2, 2, 2, 2, 2), *quotients, *casts, torch.arange(3), n.clone()

    generators = generate_distinct, lambda: torch.randint(50000, 60000, X), lambda: torch.randint(-4, 4, X) + 0.6
    sample = generate_sample(case(compute_integers, *generators))
    torch.testing.assert_close(lower_sample(sample, precision).run(*sample.inputs), sample.model(*sample.inputs))


def test_softplus_preserves_small_values_in_fp16():
    x = torch.linspace(-8, -3, 64)
    torch.testing.assert_close(qnn.lower(nn.Softplus(), (x,)).run(x), F.softplus(x), rtol=0.01, atol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6),
        lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) - 1e-6),
        lambda x: x * torch.rsqrt((x + 1).pow(2).mean(-1, keepdim=True) + 1e-6),
        lambda x: x * torch.sqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
    ],
)
def test_pattern_similar_to_rms_norm_is_not_matched(function):
    assert "rms_norm" not in operators(qnn.prepare(export(function, torch.randn(X))))


@pytest.mark.parametrize("mask_value", [-torch.inf, torch.finfo(torch.float32).min])
def test_additive_mask_input_is_correct_with_stock_quantizer(mask_value):
    def generate_padding_mask():
        return torch.where(torch.arange(8) < torch.randint(4, 8, ()), 0, mask_value)

    builder = case(lambda q, k, v, mask: (q @ k.mT / 4 + mask).softmax(-1) @ v, X, X, X, generate_padding_mask)
    assert_fully_delegated_and_close_in_stock_flow([builder], "8a8w")


def test_cpu_cast_is_reported_as_cast():
    batches = [torch.randn(X) * 9]
    report = qnn.lower(Fn(lambda x: x.sin().int()), batches[0], calibration=batches, check="off").report
    assert ["cast" in operator.advice for operator in report.cpu_operators] == [True]


@pytest.mark.parametrize(("range_ratio", "per_channel"), [(1.0, False), (1.5, True)])
def test_linear_has_per_channel_scales_only_if_channel_ranges_differ(range_ratio, per_channel):
    weight = torch.rand(8, 16)
    weight[:, 0] = torch.linspace(1, range_ratio, 8)
    batches = [(torch.randn(X),)]
    quantizer = VENDOR.quantizer(VENDOR.create_job("SM8650", "8a8w"))
    module = quantize_module(export(Fn(F.linear, [weight]), *batches[0]), quantizer, batches)
    assert ("per_channel" in module.code) == per_channel


def test_backend_does_not_match_decomposed_unbind_as_unbind():
    def subtract_halves(x, w, b):
        return torch.sub(*F.linear((x / 9).log_softmax(-1), w, b).unflatten(-1, (2, -1)).unbind(-2))

    assert_fully_delegated_and_close_in_stock_flow([case(subtract_halves, (6, 2), weights=[(6, 2), (6,)])], "16a8w")
