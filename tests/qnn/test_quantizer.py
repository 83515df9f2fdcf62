"""`create_quantizer` in the stock PT2E flow, after training and with it."""

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

from lowerkit import qnn
from lowerkit.common.quantization.metrics import compute_sqnr
from lowerkit.common.rewrite.qdq import is_dequantize_node, is_qdq_node
from tests.qnn.assertions import MIN_SQNR, assert_fully_delegated, run_on_emulator


def run_with_stock_lowering(quantized, program, inputs):
    from lowerkit.qnn.toolchain.compiler import compile_with_stock_flow

    job = qnn.VENDOR.create_job("SM8650", "8a8w")
    compiled = compile_with_stock_flow(quantized, program, job)
    assert_fully_delegated(compiled)
    [output] = run_on_emulator(compiled, job, inputs)
    return output


class CancelingOffset(nn.Module):
    """Adds a large offset that the next operator removes, which leaves the signal few of 8 bits."""

    def forward(self, x, offset):
        return (x + offset) - offset


class SensitiveModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.sensitive, self.last = nn.Linear(32, 32), CancelingOffset(), nn.Linear(32, 8)

    def forward(self, x, y):
        return self.last(self.sensitive(self.first(x), y))


def test_auto_precision_gives_one_accurate_mixed_delegate_in_stock_flow():
    model = SensitiveModel().eval()
    inputs, *calibration = [(torch.randn(16, 32), torch.rand(16, 32) * 200) for _ in range(17)]
    program = qnn.prepare(torch.export.export(model, inputs), precision="auto", calibration=calibration)
    observed = prepare_pt2e(program.module(check_guards=False), qnn.create_quantizer(program))
    for batch in calibration:
        observed(*batch)
    quantized = convert_pt2e(observed)
    dtypes = {node.args[-1] for node in quantized.graph.nodes if is_qdq_node(node) and not is_dequantize_node(node)}
    assert dtypes == {torch.uint8, torch.int32}
    assert compute_sqnr(model(*inputs), run_with_stock_lowering(quantized, program, inputs)) > MIN_SQNR["8a8w"]


@pytest.mark.parametrize("precision", ["8a8w", "8a4w", "16a4w"])
def test_training_updates_folded_weights_and_converts(precision):
    layers = nn.Conv2d(4, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.AvgPool2d(2, 2, 1), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(64, 8), nn.Softmax(-1)).eval()
    inputs, *batches = [(torch.randn(16, 4, 4, 4),) for _ in range(13)]
    program = qnn.prepare(torch.export.export(model, inputs), precision=precision, calibration=batches)
    trained = prepare_qat_pt2e(program.module(check_guards=False), qnn.create_quantizer(program, is_qat=True))
    initial = {name: parameter.detach().clone() for name, parameter in trained.named_parameters()}
    # The weights and biases of the convolution and the linear, but not the kernel that replaces the pool.
    assert sorted(parameter.numel() for parameter in initial.values()) == [8, 16, 8 * 64, 16 * 4 * 9]

    optimizer, losses = torch.optim.SGD(trained.parameters(), lr=0.05), []
    for batch in batches:
        optimizer.zero_grad()
        loss = -trained(*batch)[:, 0].log().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.9 * losses[0]
    assert not any(torch.equal(initial[name], parameter) for name, parameter in trained.named_parameters())

    expected = trained(*inputs).detach()
    assert compute_sqnr(expected, run_with_stock_lowering(convert_pt2e(trained), program, inputs)) > MIN_SQNR["8a8w"]


@pytest.mark.parametrize(("precision", "bias"), [("8a8w", 1024), ("16a8w", 4)])
def test_largest_positive_layer_norm_bias_keeps_its_sign(precision, bias):
    """Each `bias` is large enough that its scale exceeds the observer's minimum."""
    model = nn.LayerNorm(16).eval()
    model.bias.data[3] = bias
    inputs, *calibration = [(torch.randn(1, 8, 16),) for _ in range(17)]
    lowered = qnn.lower(model, inputs, precision=precision, calibration=calibration, check="off")
    assert compute_sqnr(model(*inputs), lowered.run(*inputs)) > MIN_SQNR["8a8w"]
