import pytest
import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

from lowerkit import arm
from lowerkit.common.quantization.metrics import compute_sqnr


class SpatialMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 16, 1)

    def forward(self, x):
        return self.convolution(x).relu().mean((2, 3))


@pytest.mark.parametrize(("target", "size"), [("ethos-u85-256", (16, 32)), ("ethos-u55-128", (224, 224))])
def test_spatial_mean_is_accurate_and_takes_fewer_cycles_as_a_convolution(target, size):
    model, batches = SpatialMean().eval(), [(torch.rand(1, 3, *size) * scale,) for scale in (1.0, 0.5, 0.8, 1.0)]
    settings = {"target": target, "precision": "8a8w", "calibration": batches, "check": "off"}
    lowered, x = arm.lower(model, batches[0], **settings), torch.rand(1, 3, *size) * 0.9
    assert (len(lowered.report.delegates), lowered.report.fallbacks) == (1, 0)
    assert compute_sqnr(model(x), lowered.run(x)) > 35
    baseline = arm.lower(model, batches[0], disable=["convert_spatial_mean_to_depthwise_conv"], **settings)
    assert lowered.report.figures["cycles"] < baseline.report.figures["cycles"]


def test_16_bit_layer_with_small_inputs_keeps_its_large_bias_and_its_resolution():
    model = nn.Linear(16, 16).eval()
    model.bias.data[:2], model.weight.data[:2] = torch.tensor([0.05, -0.05]), 1e-5
    model.bias.data[2:] = 0
    *batches, (x,) = [(0.05 * torch.rand(32, 16),) for _ in range(9)]
    lowered = arm.lower(model, batches[0], precision="16a8w", calibration=batches)
    assert compute_sqnr(model(0.9 * x), lowered.run(0.9 * x)) > 45


def test_quantizer_of_a_prepared_program_trains_and_follows_its_precisions():
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)).eval()
    *batches, (x,) = [(torch.rand(64, 16),) for _ in range(9)]
    expected = model(x).detach()
    program = torch.export.export(model, batches[0])
    program = arm.prepare(program, calibration=batches, precision_overrides={"2": "16a8w"})
    module = prepare_qat_pt2e(program.module(check_guards=False), arm.create_quantizer(program, is_qat=True))
    for batch in batches:
        module(*batch).square().mean().backward()
    assert all(parameter.grad.any() for parameter in module.parameters())
    quantized = convert_pt2e(module)
    assert compute_sqnr(expected, quantized(x)) > 25
    assert "torch.int16" in quantized.code
    partitioner = EthosUPartitioner(EthosUCompileSpec("ethos-u85-256"))
    edge = to_edge_transform_and_lower(torch.export.export(quantized, (x,)), partitioner=[partitioner])
    assert edge.exported_program().graph_module.code.count("higher_order.executorch_call_delegate(") == 1
