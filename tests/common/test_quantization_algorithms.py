import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao.quantization.pt2e import MinMaxObserver

from lowerkit.common.lowering.isolation import isolated
from lowerkit.common.quantization.algorithms.gptq import compute_bias_correction, round_weight
from lowerkit.common.quantization.algorithms.mixed_precision import estimate_module_costs, predict_sqnr, select_modules
from lowerkit.common.quantization.backward import BackwardPass
from lowerkit.common.quantization.layers import InputStatistics, extract_input_rows
from lowerkit.common.quantization.metrics import compute_sqnr
from lowerkit.common.quantization.observer import MinErrorObserver
from lowerkit.common.quantization.sensitivity import estimate_sensitivity
from lowerkit.common.rewrite.qdq import fake_quantize
from tests.programs import export

LAYERS = {
    "linear": (F.linear, (24, 40), {}),
    "convolution": (F.conv2d, (6, 4, 3, 2), {"stride": [2, 1], "padding": [1, 0], "dilation": [1, 2], "groups": 1}),
    "grouped": (F.conv2d, (6, 2, 3, 3), {"stride": [1], "padding": [1], "dilation": [1], "groups": 2}),
    "depthwise": (F.conv1d, (4, 1, 5), {"stride": [1], "padding": [2], "dilation": [1], "groups": 4}),
}


def create_correlated_input(weight):
    shape = (64, 40) if weight.ndim == 2 else (2, 4, *[9] * (weight.ndim - 2))
    return 1 + 0.3 * torch.randn(shape) + torch.randn(shape[0], *[1] * (len(shape) - 1))


@pytest.mark.parametrize("name", LAYERS)
def test_input_rows_times_weight_is_the_layer(name):
    function, shape, settings = LAYERS[name]
    weight = torch.randn(shape)
    x = create_correlated_input(weight)
    rows = extract_input_rows({"input": x, "weight": weight, **settings}, torch.Generator())
    actual = (rows @ weight.flatten(1).unflatten(0, (len(rows), -1)).mT).transpose(0, 1).flatten(1)
    expected = function(x, weight, **settings).movedim(1, -1).flatten(0, -2)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_gptq_stays_on_the_scale_and_beats_nearest_rounding_on_new_inputs(name, has_bias):
    function, shape, settings = LAYERS[name]
    weight, statistics = torch.randn(shape), InputStatistics(max_block_size=20)
    for _ in range(16):
        arguments = {"input": create_correlated_input(weight), "weight": weight, **settings}
        statistics.add_rows(extract_input_rows(arguments, torch.Generator()))
    scale = weight.flatten(1).abs().amax(1, keepdim=True) / 7
    rounded = round_weight(weight, scale, (torch.tensor(-7), torch.tensor(7)), statistics, has_bias)
    torch.testing.assert_close(rounded.flatten(1), fake_quantize(rounded.flatten(1), scale, 0, (-7, 7)))
    bias = compute_bias_correction(weight, rounded, statistics) if has_bias else None
    nearest = fake_quantize(weight.flatten(1), scale).view(shape)
    x = torch.cat([create_correlated_input(weight) for _ in range(16)])
    expected = function(x, weight, **settings)
    nearest_sqnr = compute_sqnr(expected, function(x, nearest, **settings))
    assert compute_sqnr(expected, function(x, rounded, bias, **settings)) > nearest_sqnr + 2


def test_backward_pass_matches_autograd_in_a_process_forked_after_autograd_ran():
    def compute_loss(x, bias):
        first, _, third, _ = (x + bias).chunk(4, 1)
        return (F.layer_norm(x, [8]).topk(2).values * first * third + first.exp()).sum()

    def compute_gradients():
        backward, gradients, views = BackwardPass(), {}, [leaf.view_as(leaf) for leaf in leaves]
        for index, view in enumerate(views):
            backward.watch(view, functools.partial(gradients.__setitem__, index))
        backward.run(compute_loss(*views))
        return gradients[0], gradients[1]

    export(torch.neg, torch.ones(1))  # From here on, autograd starts threads.
    leaves = torch.randn(3, 8, requires_grad=True), torch.randn(8, dtype=torch.float64, requires_grad=True)
    expected = torch.autograd.grad(compute_loss(*leaves), leaves)
    torch.testing.assert_close(isolated("Differentiating", compute_gradients), expected)


@pytest.mark.parametrize(("distribution", "is_clipped"), [("normal", False), ("heavy_tailed", True), ("mask", False)])
def test_observer_clips_only_heavy_tails(distribution, is_clipped):
    observers = MinErrorObserver(), MinMaxObserver()
    for _ in range(16):
        x = torch.randn(1 << 17)
        x = {"normal": x, "heavy_tailed": x**3, "mask": torch.where(x > 2, -100, x)}[distribution]
        for observer in observers:
            observer(x)
    scale, full_scale = (float(observer.calculate_qparams()[0]) for observer in observers)
    assert scale < 0.8 * full_scale if is_clipped else scale == full_scale


class OutlierChannel(nn.Module):
    """The output of `wide` has one huge channel, which `narrow` ignores."""

    def __init__(self):
        super().__init__()
        self.first, self.wide, self.narrow, self.last = (nn.Linear(32, 32) for _ in range(4))
        self.wide.bias.data[0], self.narrow.weight.data[:, 0] = 100, 0

    def forward(self, x):
        return self.last(self.narrow(self.wide(self.first(x))))


def test_sensitivity_counts_one_scale_per_weight_as_noise_that_a_higher_precision_removes():
    model, batches = nn.Sequential(nn.Linear(32, 32)), [(torch.randn(64, 32),) for _ in range(8)]
    model[0].weight.data[0, 0] = 5
    sensitivity = estimate_sensitivity(export(model, *batches[0]), batches, has_per_channel_weights=False)
    with torch.no_grad():
        x, layer = torch.randn(512, 32), model[0]
        actual = nn.functional.linear(x, fake_quantize(layer.weight, 5 / 127), layer.bias)
        measured_sqnr = compute_sqnr(model(x), actual)
    assert predict_sqnr(sensitivity, ()) == pytest.approx(measured_sqnr, abs=2)
    assert predict_sqnr(sensitivity, {"0"}) > measured_sqnr + 10


def test_sensitivity_predicts_the_measured_error_and_selects_its_modules():
    model, batches = OutlierChannel(), [(torch.randn(64, 32),) for _ in range(8)]
    program = export(model, *batches[0])
    sensitivity = estimate_sensitivity(program, batches)
    with torch.no_grad():
        hidden = model.wide(model.first(torch.randn(512, 32)))
        rounded = fake_quantize(hidden, (hidden.max() - hidden.min()) / 255)
        measured_sqnr = compute_sqnr(*(model.last(model.narrow(x)) for x in (hidden, rounded)))
    assert measured_sqnr < 25
    assert predict_sqnr(sensitivity, ()) == pytest.approx(measured_sqnr, abs=2)
    costs = estimate_module_costs([program])
    assert select_modules(sensitivity, costs, 30, raised=(), fixed=()) == {"wide", "narrow"}
    assert select_modules(sensitivity, costs, 30, raised=(), fixed={"wide"}) == set()
