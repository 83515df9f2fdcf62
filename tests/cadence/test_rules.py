"""Each rewrite of the pipeline: the kernels that remain, and equality with eager."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lowerkit import cadence
from lowerkit.common.compat import pytree
from lowerkit.common.quantization.metrics import compute_sqnr
from tests.cadence.programs import (
    count_kernels,
    create_integers,
    create_module,
    export_to_edge,
    list_kernel_nodes,
    lower_quantized,
    run_edge,
)
from tests.fuzz.quantized import dq, q

decomposed = torch.ops.quantized_decomposed
Q, DQ = "quantize_per_tensor", "dequantize_per_tensor"


def create_floats(*shape):
    return torch.randn(shape)


def create_int8(*shape):
    return create_integers(*shape, low=-128, high=128)


def append_batch_norm(layer, channels):
    norm = (nn.BatchNorm1d if isinstance(layer, nn.Linear) else nn.BatchNorm2d)(channels)
    for tensor in (norm.running_var, norm.running_mean, norm.weight.data, norm.bias.data):
        tensor.uniform_(0.5, 2)
    return nn.Sequential(layer, norm)


def split_heads(x):
    a, b, c = (chunk.reshape(5, 2, 4).transpose(0, 1) for chunk in x.chunk(3, -1))
    return a.sin(), b.cos(), c.sinh()


REWRITES = {
    "copies": (0, lambda x: x.detach().clone().to(torch.float32).expand(2, 3).sin(), create_floats(2, 3), {"sin": 1}),
    "empty_cat_operand": (0, lambda x: torch.cat([x, x[:0]]).sin(), create_floats(2, 3), {"sin": 1}),
    "squeeze": (0, lambda x: x.unsqueeze(0).sin().squeeze(0), create_floats(2, 3), {"sin": 1}),
    "scalar_sum": (0, lambda x: x.sin().sum(0), torch.tensor(2.0), {"sin": 1}),
    "add_zeros": (1, lambda x: (x + torch.zeros(3)).sin(), create_floats(2, 3), {"sin": 1}),
    "times_zero": (1, lambda x: x * torch.zeros(3, dtype=torch.int8) + x, create_int8(3), {"clone": 1}),
    "infinity_times_zero": (1, lambda x: x * torch.zeros(2), torch.tensor([1, torch.inf]), {"mul": 1}),
    "negated_where": (1, lambda x: torch.where(~(x > 0), x, 1.0), create_floats(5), {"gt": 1, "where": 1}),
    "slice_of_cat": (1, lambda x: torch.cat([x.sin(), x.cos()])[2:], create_floats(2, 3), {"cos": 1}),
    "mm_and_add": (1, lambda x: torch.add(x[0], x @ x, alpha=2), create_floats(3, 3), {"select": 1, "addmm": 1}),
    "batch_norm": (
        1,
        append_batch_norm(nn.Conv2d(2, 4, 2, bias=False), 4),
        create_floats(1, 2, 4, 4),
        {"convolution": 1},
    ),
    "transposed_norm": (
        1,
        append_batch_norm(nn.ConvTranspose2d(4, 6, 2, groups=2), 6),
        create_floats(1, 4, 3, 3),
        {"convolution": 1},
    ),
    "linear_norm": (1, append_batch_norm(nn.Linear(3, 4), 4), create_floats(2, 3), {"addmm": 1}),
    "pad": (
        1,
        nn.Sequential(nn.ZeroPad2d((1, 1, 2, 2)), nn.Conv2d(1, 1, 3)),
        create_floats(1, 1, 4, 4),
        {"convolution": 1},
    ),
    "round_trip": (1, lambda x: (q(dq(x)).neg(), dq(x)), create_int8(9), {DQ: 1, "neg": 1}),
    "data_movement": (
        1,
        lambda x: q(F.pad(dq(x).t()[1:], (1, 0))),
        create_int8(3, 4),
        {"permute": 1, "slice": 1, "constant_pad_nd": 1},
    ),
    "cat": (1, lambda x: q(torch.cat([dq(x), dq(x.neg())])), create_int8(3), {"neg": 1, "cat": 1}),
    "fan_out": (1, lambda x: [q(chunk) for chunk in x.chunk(3)], create_floats(6), {Q: 1, "split_with_sizes": 1}),
    "scalar_scales": (1, lambda x: q((dq(x) * 0.5).sin() / 4), create_int8(9), {DQ: 1, "sin": 1, Q: 1}),
    "add": (1, lambda x: q(dq(x) - dq(x, 0.02, 1), 0.04), create_int8(9), {"quantized_add": 1}),
    "mul": (1, lambda x: q(dq(x) * dq(x, 0.02, 1), 0.2), create_int8(9), {"quantized_mul": 1}),
    "relu": (1, lambda x: q(dq(x).relu(), 0.03, -100), create_int8(99), {"quantized_relu": 1}),
    "relu_in_range": (1, lambda x: q(x.relu(), 0.01, -128), create_floats(99), {Q: 1}),
    "clamp": (1, lambda x: q(dq(x).clamp(-1, 2)), create_int8(99), {"clamp": 1}),
    "average": (1, lambda x: q(dq(x).mean((1, 2)), 0.02), create_int8(1, 3, 3, 8), {"quantized_conv2d_nhwc": 1}),
    "sort": (0, lambda x: x.sort(0)[0], create_floats(5, 2), {"topk": 1}),
    "sort_of_scalar": (0, lambda x: x.sin().sort(0)[0], torch.tensor(2.0), {"sin": 1}),
    "requantize": (2, lambda x: q(dq(x), 0.07, -5), create_int8(99), {"requantize": 1}),
    "square": (2, lambda x: x**2, create_floats(5), {"mul": 1}),
    "unit_select": (2, lambda x: x.sin()[0], create_floats(1, 5), {"sin": 1}),
    "sibling_slices": (
        2,
        lambda x: x[:, :2].sin() + x[:, 2:],
        create_floats(3, 4),
        {"split_with_sizes": 1, "sin": 1, "add": 1},
    ),
    "split_with_one_user": (2, lambda x: x.split(2)[1].sin(), create_floats(6), {"slice": 1, "sin": 1}),
    "transpose": (2, lambda x: x.permute(2, 1, 0), create_floats(2, 3, 4), {"transpose": 1}),
    "lookup_table": (2, lambda x: q(F.silu(dq(x)) + 1), torch.arange(-128, 128).char(), {"sub": 1, "embedding": 1}),
    "permuted_mean": (3, lambda x: x.permute(2, 0, 1).mean(0), create_floats(2, 3, 4), {"mean": 1}),
    "permuted_region": (
        3,
        lambda x: torch.cat([y := F.pad(x.t(), (1, 0)), y.sin()], 1).t(),
        create_floats(2, 3),
        {"constant_pad_nd": 1, "sin": 1, "cat": 1},
    ),
    "heads": (
        3,
        split_heads,
        create_floats(5, 24),
        {"permute": 1, "split_with_sizes": 1, "sin": 1, "cos": 1, "sinh": 1},
    ),
}


@pytest.mark.parametrize("name", REWRITES)
def test_rewrite_leaves_expected_kernels_and_matches_eager(name):
    level, fn, x, expected = REWRITES[name]
    edge = cadence.apply_exir_ops_passes(level, export_to_edge(fn, x))
    assert count_kernels(edge) == expected
    expected_output = pytree.tree_leaves(create_module(fn)(x))
    tolerance = {"atol": 1, "rtol": 0} if name in ("add", "mul", "relu", "average", "scalar_scales") else {}
    torch.testing.assert_close(run_edge(edge, x), expected_output, equal_nan=True, **tolerance)


@pytest.mark.parametrize(("weight_shape", "bias_shape"), [((4,), ()), ((3, 4), (2, 3))])
def test_linear_is_decomposed_on_the_generic_target(weight_shape, bias_shape):
    model, x = (
        create_module(F.linear, [create_floats(*weight_shape), create_floats(*bias_shape)][: len(weight_shape)]),
        create_floats(2, 4),
    )
    lowered = cadence.lower(model, x, target="generic", disable=["LowerContractions"])
    assert "linear" not in count_kernels(lowered.edge)
    torch.testing.assert_close(lowered.run(x), model(x))


def test_dequantize_is_scheduled_before_its_user():
    edge = cadence.apply_exir_ops_passes(
        1, export_to_edge(lambda x, y: dq(x) + y.sin().cos(), create_int8(3), create_floats(3))
    )
    assert [node.target.__name__.split(".")[1] for node in list_kernel_nodes(edge)] == ["sin", "cos", DQ, "add"]


def test_quantized_embedding_matches_dequantized_rows():
    def fn(indices, table, scales):
        return decomposed.embedding_byte(table, scales, None, -128, 127, indices)

    indices, weights = torch.tensor([3, 0]), [create_int8(5, 4), torch.rand(5, 2)]
    edge = cadence.apply_exir_ops_passes(4, export_to_edge(fn, indices, weights=weights))
    expected = (weights[0].view(5, 2, 2) * weights[1][..., None]).view(5, 4)[indices]
    torch.testing.assert_close(run_edge(edge, indices)[0], expected)


LAYERS = {
    "relu6": ([nn.Conv2d(1, 4, 3), nn.ReLU6(), nn.Conv2d(4, 1, 3)], {"quantized_conv2d_nhwc": 2}),
    "full_size_kernel": ([nn.Conv2d(1, 4, 8)], {"quantized_fully_connected": 1}),
    "flattened": (
        [nn.Conv2d(1, 4, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 40)],
        {"quantized_conv2d_nhwc": 1, "quantized_max_pool2d_nhwc": 1, "quantized_fully_connected": 1},
    ),
    "upsampled": (
        [nn.Conv2d(1, 4, 3), nn.Upsample(scale_factor=2), nn.Conv2d(4, 1, 1)],
        {"quantized_conv2d_nhwc": 1, "index_select": 2, "quantized_linear": 1},
    ),
    "norm_after_relu": (
        [nn.Conv2d(1, 4, 3), nn.ReLU(), nn.BatchNorm2d(4), nn.Conv2d(4, 1, 3)],
        {"quantized_conv2d_nhwc": 3},
    ),
    "transposed": ([nn.ConvTranspose2d(1, 1, 2, 2)], {"quantized_linear": 1, "permute": 1}),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_need_no_intermediate_qdq(name):
    layers, expected = LAYERS[name]
    lowered, inputs, expected_output = lower_quantized(nn.Sequential(*layers), (1, 1, 8, 8), target="hifi")
    assert count_kernels(lowered.edge) == {Q: 1, **expected, DQ: 1}
    assert compute_sqnr(expected_output, lowered.run(*inputs)) > 30


def test_im2row_runs_only_when_enabled_and_preserves_output():
    model, batches = nn.Conv2d(3, 4, (3, 2), (1, 2), 1).eval(), [create_floats(2, 3, 6, 7)]
    direct, im2row = (
        cadence.lower(model, batches[0], calibration=batches, enable=enable)
        for enable in ([], "ReplaceConvolutionsByIm2Row")
    )
    assert "im2row" in count_kernels(im2row.edge)
    assert "im2row" not in count_kernels(direct.edge)
    x = create_floats(2, 3, 6, 7)
    assert compute_sqnr(direct.run(x), im2row.run(x)) > 55


RECURRENT = {
    "lstm": lambda: nn.LSTM(5, 6, 2, bidirectional=True),
    "lstm_projected": lambda: nn.LSTM(5, 6, bias=False, proj_size=3, batch_first=True),
    "gru": lambda: nn.GRU(5, 6, 2, batch_first=True, bidirectional=True),
    "gru_without_bias": lambda: nn.GRU(5, 6, bias=False),
    "rnn": lambda: nn.RNN(5, 6, nonlinearity="relu"),
}


@pytest.mark.parametrize("shape", [(3, 2, 5), (1, 1, 5), (4, 5)])
@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layer_equals_eager_with_and_without_a_state(name, shape):
    model, x = RECURRENT[name]().eval(), create_floats(*shape)
    with torch.no_grad():
        for inputs in (x,), (x, model(x)[1]):
            program = cadence.prepare(torch.export.export(model, inputs))
            assert not any(word in str(node.target) for node in program.graph.nodes for word in ("lstm", "gru", "rnn"))
            torch.testing.assert_close(program.module()(*inputs), model(*inputs))


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_recurrent_cell_equals_eager(kind):
    model, x = kind(5, 6).eval(), create_floats(2, 5)
    with torch.no_grad():
        inputs = x, model(x)
        torch.testing.assert_close(cadence.lower(model, inputs).run(*inputs), model(*inputs))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_steps_share_one_projection_and_one_copy_of_the_weights(kind):
    lowered, _, _ = lower_quantized(kind(16, 16), (6, 1, 16), target="hifi")
    kernel_counts = count_kernels(lowered.edge)
    assert (kernel_counts["quantized_linear"], kernel_counts["quantized_fully_connected"]) == (1, 5)
    tensors = lowered.edge.exported_program().state_dict.values()
    assert sum(tensor.dtype == torch.int8 and tensor.shape[1:] == (16,) for tensor in tensors) == 2


def test_causal_attention_has_a_constant_mask_and_no_scale_or_key_transpose():
    def fn(*operands):
        return F.scaled_dot_product_attention(*operands, is_causal=True)

    lowered, inputs, expected = lower_quantized(fn, *[(1, 2, 12, 8)] * 3)
    assert count_kernels(lowered.edge) == {Q: 4, "quantized_matmul": 2, DQ: 2, "where": 1, "_softmax": 1}
    assert compute_sqnr(expected, lowered.run(*inputs)) > 30


@pytest.mark.parametrize(("masked_columns", "is_kept"), [([0, 1], False), ([0, 1, 2], True)])
def test_safe_softmax_is_converted_only_if_no_row_is_fully_masked(masked_columns, is_kept):
    mask, x = torch.zeros(3, 3), create_floats(3, 3)
    mask[1, masked_columns] = -torch.inf
    model = create_module(lambda x, mask: torch.ops.aten._safe_softmax(x @ x + mask, -1), [mask])
    program = cadence.apply_torch_ops_passes(torch.export.export(model, (x,)))
    assert any("safe" in str(node.target) for node in program.graph.nodes) == is_kept
    torch.testing.assert_close(program.module()(x), model(x))
