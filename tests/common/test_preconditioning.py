import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lowerkit.common.quantization.algorithms.hadamard import create_rotation
from lowerkit.common.quantization.preconditioning import (
    PRECONDITIONING_PASSES,
    ClampSaturatingInputs,
    EqualizeChannels,
    FoldNormAffine,
    RotateResidualStream,
)
from lowerkit.common.rewrite import Capabilities, GraphModulePass, Pipeline, aten, rule
from lowerkit.common.rewrite.provenance import get_module_path
from lowerkit.common.rules.affine import AFFINE_RULES
from lowerkit.common.rules.batch_norm import FoldBatchNorm
from lowerkit.common.rules.simplify import Canonicalize
from tests.outlier_models import WIDTH, Between, Transformer, create_images, create_tokens
from tests.programs import export, operators, rewritten, run


def create_rows():
    return torch.randn(2, 16, WIDTH)


def precondition(passes, model, create_input, **context):
    """Check exactness on a new input, that `model` is unchanged and idempotence. Return the program and the rules."""
    context = {"precision": "8a8w", "calibration": [(create_input(),) for _ in range(4)]} | context
    state = copy.deepcopy(model.state_dict())
    program, journal = rewritten([Canonicalize, *passes], model, create_input(), tolerance=2e-4, **context)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    second_run = Pipeline(passes, **context)
    second_run(program)
    assert not second_run.journal.fired
    names = {graph_rule.name for graph_pass in passes for graph_rule in graph_pass.rules}
    return program, {name: count for name, count in journal.fired.items() if name in names}


def measure_quantized_error(program, x):
    """Return the output error when the inputs of layers and norms are rounded to 8 bits."""

    class RoundingInterpreter(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if target.overloadpacket in (aten.linear, aten.conv2d, aten.layer_norm, aten.rms_norm):
                step = (args[0].max() - args[0].min()) / 255
                args = ((args[0] / step).round() * step, *args[1:])
            return target(*args, **kwargs)

    actual = RoundingInterpreter(program.module(check_guards=False)).run(x)
    return (actual - run(program, x)).norm().item()


def attend(x):
    heads = x.view(2, 16, 4, 6).transpose(1, 2)
    keys = (3 * torch.arange(768.0).square().sin()).view(2, 4, 16, 6)
    return F.scaled_dot_product_attention(keys, keys, heads).transpose(1, 2).reshape(2, 16, WIDTH)


def create_linear():
    return nn.Linear(WIDTH, WIDTH)


def create_conv(kernel_size=1, **options):
    return nn.Conv2d(WIDTH, WIDTH, kernel_size, **options)


SCALABLE_MODELS = {
    "layer_norm": (lambda: Between(nn.LayerNorm(WIDTH), lambda x: x, create_linear()), create_rows),
    "rms_norm": (lambda: Between(nn.RMSNorm(WIDTH), lambda x: x[:, 1:], create_linear()), create_rows),
    "views": (
        lambda: Between(create_linear(), lambda x: x.transpose(0, 1).flatten(0, 1), create_linear()),
        create_rows,
    ),
    "attention": (lambda: Between(create_linear(), attend, create_linear()), create_rows),
    "pool": (lambda: Between(create_conv(), lambda x: F.max_pool2d(x.relu(), 2), create_conv()), create_images),
    "depthwise": (lambda: Between(create_conv(), F.relu, create_conv(3, padding=1, groups=WIDTH)), create_images),
    "padding": (lambda: Between(create_conv(), lambda x: x, create_conv(3, padding=1)), create_images),
    "kernel": (lambda: Between(create_conv(), lambda x: x, create_conv(3)), create_images),
    "gate": (lambda: Between(create_conv(), lambda x: x * torch.linspace(0, 1, 8), create_conv()), create_images),
    "sum": (lambda: Between(create_conv(), lambda x: x + x.mean((2, 3), True), create_conv()), create_images),
}


@pytest.mark.parametrize("has_per_channel_weights", [True, False])
@pytest.mark.parametrize("name", SCALABLE_MODELS)
def test_equalization_is_exact_and_reduces_rounding_error(name, has_per_channel_weights):
    create_model, create_input = SCALABLE_MODELS[name]
    model, x = create_model(), create_input()
    target = Capabilities(has_per_channel_weights=has_per_channel_weights)
    program, fired = precondition([EqualizeChannels], model, create_input, target=target)
    assert fired == {"equalize_channels": 1}
    assert measure_quantized_error(program, x) < measure_quantized_error(export(model, x), x) / 3


@pytest.mark.parametrize(
    "function",
    [
        F.gelu,
        F.relu6,
        lambda x: x + 1,
        lambda x: x * x,
        lambda x: x.flip(-1),
        lambda x: x.transpose(1, 2).reshape(2, 16, WIDTH),
        lambda x: x.view(2, 16, 4, 6).transpose(2, 3).flatten(2),
        lambda x: x - x.mean(-1, keepdim=True),
    ],
)
def test_equalization_skips_operators_that_do_not_commute_with_scale(function):
    assert not precondition([EqualizeChannels], Between(create_linear(), function, create_linear()), create_rows)[1]


def test_equalization_shifts_channel_with_large_mean():
    model, x = nn.Sequential(create_linear(), create_linear()), create_rows()
    model[0].bias.data += 50 * torch.randn(WIDTH)
    program, _ = precondition([EqualizeChannels], model, create_rows)
    assert measure_quantized_error(program, x) < measure_quantized_error(export(model, x), x) / 5


def test_norm_affine_folds_into_consumer():
    model = Between(nn.LayerNorm(WIDTH), lambda x: x, create_linear())
    model.producer.weight.data[1] = -2
    model.producer.bias.data.normal_()
    program, _ = precondition([FoldNormAffine], model, create_rows)
    tensors = program.state_dict.values()
    assert all(any(torch.equal(x, torch.full([WIDTH], value)) for x in tensors) for value in (0.0, 1.0))


@pytest.mark.parametrize("activation", [nn.Hardswish, nn.Hardsigmoid, nn.SiLU, nn.GELU, nn.Sigmoid, nn.Tanh])
@pytest.mark.parametrize(("gain", "clamp_count"), [(1, 0), (40, 1)])
def test_clamp_is_inserted_only_if_activation_saturates(activation, gain, clamp_count):
    model = nn.Sequential(create_linear(), activation())
    program, _ = precondition([ClampSaturatingInputs], model, lambda: gain * create_rows())
    assert operators(program)["clamp"] == clamp_count


@pytest.mark.parametrize(
    ("options", "prefers_rms_norm", "norm_name"),
    [
        ({}, True, "rms_norm"),
        ({}, False, "layer_norm"),
        ({"has_head": False}, True, "rms_norm"),
        ({"create_norm": nn.RMSNorm}, False, "rms_norm"),
    ],
)
def test_rotation_is_exact_and_reduces_rounding_error(options, prefers_rms_norm, norm_name):
    model, x = Transformer(**options), create_tokens()
    target = Capabilities(prefers_rms_norm=prefers_rms_norm)
    program, fired = precondition([RotateResidualStream], model, create_tokens, target=target)
    assert fired == {"rotate_residual_stream": 1}
    assert operators(program)[norm_name] == 3
    assert {"norms.0", "norms.2", "blocks.1.2", "embedding"} <= set(map(get_module_path, program.graph.nodes))
    assert measure_quantized_error(program, x) < measure_quantized_error(export(model, x), x) / 1.5


def test_rotation_skips_stream_that_is_an_output():
    assert not precondition([RotateResidualStream], Transformer(returns_stream=True), create_tokens)[1]


@pytest.mark.parametrize("preserves_mean", [True, False])
@pytest.mark.parametrize("size", [2, 7, 24, 36, 64, 384])
def test_rotation_matrix_is_orthogonal(size, preserves_mean):
    rotation = create_rotation(size, preserves_mean)
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(size).double())
    if preserves_mean:
        torch.testing.assert_close(rotation.sum(0), torch.ones(size).double())
    else:
        assert rotation.abs().max() <= (2.001 / size) ** 0.5


@pytest.mark.parametrize(
    ("create_model", "create_input"),
    [
        (lambda: Transformer(outlier=0), create_tokens),
        (lambda: nn.Sequential(create_conv(), nn.ReLU(), create_conv(3, groups=WIDTH), create_conv()), create_images),
    ],
)
def test_model_without_outliers_is_unchanged(create_model, create_input):
    assert not precondition(PRECONDITIONING_PASSES, create_model(), create_input)[1]


@pytest.mark.parametrize("context", [{"precision": "fp16"}, {"calibration": None}])
def test_preconditioning_requires_quantization_and_calibration(context):
    assert not precondition(PRECONDITIONING_PASSES, Transformer(), create_tokens, **context)[1]


def test_preconditioning_skips_dynamic_shapes():
    x = create_rows()
    model = Between(create_linear(), F.relu, create_linear())
    pipeline = Pipeline(PRECONDITIONING_PASSES, precision="8a8w", calibration=[(x,)] * 4)
    pipeline(export(model, x, dynamic_shapes=[{1: torch.export.Dim.DYNAMIC}]))
    assert not pipeline.journal.fired


def test_equalization_invalidates_calibration_ranges():
    maxima = []

    @rule(aten.relu)
    def record_maximum(edit):
        maxima.append(edit.root.output.range[1])

    class RecordMaximum(GraphModulePass):
        rules = (record_maximum,)

    model, x = Between(create_linear(), F.relu, create_linear()), create_rows()
    rewritten([RecordMaximum, EqualizeChannels, RecordMaximum], model, x, precision="8a8w", calibration=[(x,)] * 4)
    assert maxima[1] < maxima[0] / 2


def test_folds_keep_module_path_of_layer():
    class FoldAffine(GraphModulePass):
        rules = AFFINE_RULES

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm, self.linear = create_conv(), nn.BatchNorm2d(WIDTH), nn.Linear(8, 8)

        def forward(self, x):
            return self.linear(self.norm(self.conv(x))) * 3

    program, _ = rewritten([FoldBatchNorm, FoldAffine], Model(), create_images())
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    assert list(map(get_module_path, calls)) == ["conv", "linear"]
