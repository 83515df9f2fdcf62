"""The precisions with 4-bit weights."""

import pytest
import torch
from torch import nn

from lowerkit import qnn
from lowerkit.common.quantization.metrics import compute_sqnr
from lowerkit.common.rewrite.ops import bind_arguments
from lowerkit.common.rewrite.qdq import fake_quantize
from lowerkit.qnn.quantization.int4_weights import Int4BlockObserver, Int4ChannelObserver


class Layers(nn.Module):
    """Independent layers: two whose shapes divide into blocks, two whose shapes do not, and two with 8-bit weights."""

    def __init__(self):
        super().__init__()
        self.blockwise, self.pointwise = nn.Linear(128, 48), nn.Conv2d(64, 8, 1, stride=2)
        self.indivisible, self.spatial = nn.Linear(40, 16), nn.Conv2d(64, 8, 3)
        self.depthwise, self.lm_head = nn.Conv2d(64, 64, 3, groups=64), nn.Linear(128, 24)
        with torch.no_grad():
            # These ratios are not multiples of 1/16, so the HTP cannot represent each block's own best scale.
            self.blockwise.weight *= torch.tensor([1, 0.41, 0.16, 0.09]).repeat_interleave(32)
            self.blockwise.weight[0] = 0

    def forward(self, tokens, image):
        linears = self.blockwise(tokens), self.indivisible(tokens[..., :40]), self.lm_head(tokens)
        return *linears, self.pointwise(image), self.spatial(image), self.depthwise(image)


def get_weight_formats(program):
    """Return the operator and the `quant_max` of each layer's weight, by module path."""
    formats = {}
    for node in program.graph.nodes:
        if node.target in (torch.ops.aten.linear.default, torch.ops.aten.conv2d.default):
            weight = node.args[1]
            path, _ = list(node.meta["nn_module_stack"].values())[-1]
            quant_max = bind_arguments(weight.target, weight.args, weight.kwargs)["quant_max"]
            formats[path] = (weight.target.overloadpacket.__name__.removeprefix("dequantize_"), quant_max)
    return formats


@pytest.mark.parametrize(
    ("target", "precision", "granularity", "min_agreement"),
    [("SM8650", "16a4w", "affine", 55), ("SM8350", "16a4w", "per_channel", 55), ("SM8650", "8a4w", "per_channel", 35)],
)
def test_emulator_matches_quantized_graph(target, precision, granularity, min_agreement):
    model = Layers().eval()
    inputs, *calibration = [(torch.randn(2, 8, 128), torch.randn(1, 64, 6, 6)) for _ in range(17)]
    overrides = {"lm_head": "16a8w"}
    lowered = qnn.lower(
        model, inputs, target=target, precision=precision, precision_overrides=overrides, calibration=calibration
    )
    assert (len(lowered.report.delegates), lowered.report.cpu_operators) == (1, [])
    quantized = lowered._methods["forward"].quantized
    assert get_weight_formats(quantized) == {
        **dict.fromkeys(["blockwise", "pointwise"], (granularity, 7)),
        **dict.fromkeys(["indivisible", "spatial"], ("per_channel", 7)),
        **dict.fromkeys(["depthwise", "lm_head"], ("per_channel", 127)),
    }
    outputs = zip(model(*inputs), quantized.module()(*inputs), lowered.run(*inputs), strict=True)
    for expected, simulated, actual in outputs:
        assert compute_sqnr(simulated, actual) > min_agreement
        assert compute_sqnr(expected, actual) > 17


def test_int4_weights_reduce_ddr_traffic():
    model, calibration = nn.Linear(512, 512).eval(), [(torch.randn(1, 4, 512),)]
    ddr_bytes = {
        precision: qnn.lower(
            model, calibration[0], precision=precision, calibration=calibration, check="off"
        ).report.figures["ddr_bytes"]
        for precision in ("8a4w", "16a4w", "16a8w")
    }
    assert max(ddr_bytes["8a4w"], ddr_bytes["16a4w"]) < 0.65 * ddr_bytes["16a8w"], ddr_bytes


@pytest.mark.parametrize("in_features", [48, 64], ids=["per_channel", "blocks"])
def test_biases_of_every_magnitude_are_accurate(in_features):
    class Biases(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(in_features, 8) for _ in range(6))
            for exponent, layer in enumerate(self.layers):
                layer.bias.data = torch.linspace(-1, 1, 8) * 10.0 ** (exponent - 1)

        def forward(self, x):
            return [layer(x) for layer in self.layers]

    model = Biases().eval()
    inputs, *calibration = [(torch.randn(16, in_features),) for _ in range(17)]
    lowered = qnn.lower(model, inputs, precision="16a4w", calibration=calibration, check="off")
    for expected, actual in zip(model(*inputs), lowered.run(*inputs), strict=True):
        assert (expected - actual).square().mean().sqrt() < 0.1 + 1e-4 * expected.abs().max()


def test_gptq_compensates_block_rounding_of_correlated_inputs():
    model, mixing = nn.Linear(128, 32).eval(), torch.randn(8, 128)
    inputs, *calibration = [(torch.randn(256, 8) @ mixing + 3,) for _ in range(17)]
    lowered = qnn.lower(model, inputs, precision="16a4w", calibration=calibration, check="off")
    # Rounding to nearest gives about 23 dB.
    assert compute_sqnr(model(*inputs), lowered.run(*inputs)) > 30


def test_scales_have_less_error_than_those_of_the_maximum():
    weight = torch.randn(16, 1024)
    rounded = Int4ChannelObserver(is_qat=True, weight_shape=weight.shape)(weight)
    unclipped = fake_quantize(weight, weight.abs().amax(1, keepdim=True) / 7)
    assert compute_sqnr(weight, rounded) > compute_sqnr(weight, unclipped) + 1


def test_block_scales_are_multiples_of_a_sixteenth_of_the_largest():
    weight = torch.randn(16, 256, 1, 1) * torch.logspace(0, -2, 256).view(-1, 1, 1)
    observer = Int4BlockObserver(is_qat=False, weight_shape=weight.shape, block_size=(1, 32, 1, 1))
    observer(weight)
    multipliers = 16 * observer.scale / observer.scale.amax(1, keepdim=True)
    torch.testing.assert_close(multipliers, multipliers.round().clamp(min=1))
