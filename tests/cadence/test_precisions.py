"""Float activations with int8 weights, weight rounding, and the quantizer for scripts that use `prepare`."""

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import EdgeCompileConfig, to_edge
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

from lowerkit import cadence
from lowerkit.common.quantization.metrics import compute_sqnr
from tests.cadence.programs import TARGETS, count_kernels, create_module, lower_quantized, run_edge

FLOAT_LAYERS = {
    "linear": (lambda: nn.Linear(128, 128), (4, 128)),
    "convolution": (lambda: nn.Conv2d(32, 64, 3, bias=False), (1, 32, 5, 5)),
    "transposed_convolution": (lambda: nn.ConvTranspose1d(64, 64, 4, 2), (1, 64, 5)),
    "constant_matmul": (lambda: create_module(torch.matmul, [torch.randn(128, 128)]), (4, 128)),
}


@pytest.mark.parametrize(("name", "target"), list(zip(FLOAT_LAYERS, TARGETS)))
def test_fp32a8w_stores_int8_weights_and_quantizes_no_activation(name, target):
    create_layer, shape = FLOAT_LAYERS[name]
    lowered, inputs, expected = lower_quantized(create_layer(), shape, target=target, precision="fp32a8w")
    assert not [kernel for kernel in count_kernels(lowered.edge) if kernel.startswith("quantize")]
    assert 128 * 128 < len(lowered.buffer) < 2 * 128 * 128
    assert compute_sqnr(expected, lowered.run(*inputs)) > 40


@pytest.mark.parametrize("opt_level", [1, 4])
def test_per_channel_weight_is_transposed_at_compile_time(opt_level):
    lowered, _, _ = lower_quantized(nn.Linear(16, 8), (4, 16), precision="fp32a8w", opt_level=opt_level)
    assert count_kernels(lowered.edge) == {"dequantize_per_tensor": 1, "mul": 1, "addmm": 1}


@pytest.mark.parametrize("precision", ["8a8w", "fp32a8w"])
def test_embedding_table_is_int8_with_one_scale_per_row(precision):
    model, indices = nn.Embedding(256, 64).eval(), torch.arange(0, 256, 16)
    row_scales = torch.logspace(-3, 3, 256)[:, None]
    model.weight.data *= row_scales
    lowered = cadence.lower(model, indices + 1, target="hifi", precision=precision, calibration=[indices + 1])
    assert len(lowered.buffer) < 1.5 * model.weight.numel()
    assert lowered.report.figures["arena_bytes"] < model.weight.numel()
    assert compute_sqnr(model(indices).detach() / row_scales[indices], lowered.run(indices) / row_scales[indices]) > 40


class UnequalChannels(nn.Module):
    """One channel of `middle` has large weights, which cancel on its duplicated input, so all ranges are ordinary."""

    def __init__(self):
        super().__init__()
        self.middle, self.last = nn.Linear(32, 16), nn.Linear(16, 16)
        self.middle.weight.data[0] = 0
        self.middle.weight.data[0, [0, 16]] = torch.tensor([200.0, -200.0])

    def forward(self, x):
        return self.last(self.middle(torch.cat([x, x], -1)))


def test_auto_raises_the_layer_that_one_weight_scale_ruins():
    model, (x, *batches) = UnequalChannels().eval(), (torch.rand(9, 64, 16) * 2 - 1)
    lowered = cadence.lower(model, x, target="hifi", calibration=batches)
    assert (lowered.report.precisions["middle"], lowered.report.precisions["last"]) == ("fp32a8w", "8a8w")
    assert compute_sqnr(model(x).detach(), lowered.run(x)) > 25


def test_weight_rounding_uses_the_correlation_of_inputs():
    model = create_module(F.linear, [torch.randn(32, 64)])
    x, *batches = torch.randn(9, 256, 4) @ torch.randn(4, 64)
    # Fewer than four batches leave the weights rounded to nearest.
    nearest, compensated = (
        compute_sqnr(model(x), cadence.lower(model, x, precision="fp32a8w", calibration=batches[:count]).run(x))
        for count in (3, 8)
    )
    assert compensated > nearest + 6


@pytest.mark.parametrize("is_qat", [False, True])
def test_create_quantizer_follows_the_precision_of_each_module(is_qat):
    model = nn.Sequential(nn.Conv1d(4, 8, 3), nn.ReLU(), nn.Linear(14, 16), nn.Linear(16, 16)).eval()
    x, *batches = torch.rand(17, 2, 4, 16)
    overrides = dict.fromkeys("012", "fp32a8w")
    program = cadence.prepare(
        torch.export.export(model, (x,)), target="hifi", calibration=batches, precision_overrides=overrides
    )
    prepare = prepare_qat_pt2e if is_qat else prepare_pt2e
    observed = prepare(program.module(check_guards=False), cadence.create_quantizer(program, is_qat=is_qat))
    for batch in batches:
        output = observed(batch)
    if is_qat:
        assert not torch.equal(output, model(batch))
        assert all(gradient.any() for gradient in torch.autograd.grad(output.sum(), list(observed.parameters())))
    program = cadence.apply_torch_ops_passes(torch.export.export(convert_pt2e(observed), (x,)), target="hifi")
    edge = to_edge(program, compile_config=EdgeCompileConfig(_check_ir_validity=False))
    edge = cadence.apply_exir_ops_passes(4, edge, target="hifi")
    kernels = count_kernels(edge)
    assert [kernels[name] for name in ("convolution", "addmm", "quantized_linear")] == [1, 1, 1]
    assert (kernels["quantize_per_tensor"], kernels["dequantize_per_tensor"], kernels["sub"]) == (1, 3, 0)
    assert compute_sqnr(model(x).detach(), run_edge(edge, x)[0]) > 30
