"""Graphs with both 8a8w and 16a8w layers."""

import dataclasses

import pytest
import torch
from torch import nn

from lowerkit import qnn
from lowerkit.common.errors import InputError
from lowerkit.common.program.flatten import flatten_signature
from lowerkit.common.quantization.metrics import compute_sqnr
from lowerkit.common.rewrite import Pipeline, Precision
from lowerkit.common.rewrite.provenance import get_module_path
from lowerkit.common.rewrite.qdq import is_dequantize_node, is_qdq_node
from lowerkit.qnn.vendor import VENDOR
from tests.qnn.assertions import MIN_SQNR, assert_fully_delegated, run_on_emulator


class ResidualBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(16, 16)

    def forward(self, x):
        # The backend decomposes `glu` before annotation, and drops the precision metadata.
        y = nn.functional.glu(self.up(self.norm(x)))
        return x + self.down((y @ y.mT).softmax(-1) @ y)


def create_job(target, precision, overrides, calibration=None):
    job = VENDOR.create_job(target, precision)
    overrides = {path: Precision(name) for path, name in overrides.items()}
    context = dataclasses.replace(job.context, precision_overrides=overrides, calibration=calibration)
    return dataclasses.replace(job, context=context)


@pytest.mark.parametrize(
    ("target", "precision", "override"), [("SM8650", "8a8w", "16a8w"), ("SM8450", "16a8w", "8a8w")]
)
def test_mixed_graph_is_one_accurate_delegate(target, precision, override):
    model = nn.Sequential(ResidualBlock(), ResidualBlock(), ResidualBlock()).eval()
    x, *calibration = [(torch.randn(1, 8, 16),) for _ in range(17)]
    job = create_job(target, precision, {"1": override}, calibration)
    VENDOR.check_toolchain(job)
    prepared = Pipeline(VENDOR.passes(job), job.context)(flatten_signature(torch.export.export(model, x)))
    quantized = VENDOR.quantize(prepared, calibration, job)

    output_dtypes = {"0": set(), "1": set(), "2": set()}
    for node in quantized.graph.nodes:
        if is_qdq_node(node) and not is_dequantize_node(node):
            source = node.args[0]
            if source.op == "call_function" and not is_qdq_node(source):
                output_dtypes[get_module_path(source).split(".")[0]].add(node.meta["val"].dtype)
    dtypes = {"8a8w": {torch.uint8}, "16a8w": {torch.int32}}
    assert output_dtypes == {"0": dtypes[precision], "1": dtypes[override], "2": dtypes[precision]}

    compiled = VENDOR.compile({"forward": quantized}, job)
    assert_fully_delegated(compiled)
    [actual] = run_on_emulator(compiled, job, x)
    assert compute_sqnr(model(*x), actual) > MIN_SQNR["8a8w"]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gate = nn.Linear(16, 16), nn.Sigmoid()

    def forward(self, x):
        return x * self.gate(self.linear(x))


@pytest.mark.parametrize(("precision", "override"), [("8a8w", "16a8w"), ("16a8w", "8a8w")])
def test_sigmoid_in_another_precision_is_delegated_only_with_its_barrier(precision, override):
    model, (x, *calibration) = Gated().eval(), torch.rand(9, 32, 16)
    settings = {"precision": precision, "precision_overrides": {"gate": override}, "calibration": calibration}
    lowered = qnn.lower(model, x, check="off", **settings)
    assert (len(lowered.report.delegates), lowered.report.fallbacks) == (1, 0)
    assert compute_sqnr(model(x), lowered.run(x)) > 30
    assert qnn.lower(model, x, check="off", disable=["insert_barrier_after_sigmoid"], **settings).report.fallbacks


def test_float_override_in_quantized_graph_is_rejected():
    with pytest.raises(InputError, match="no precision 'fp16'"):
        VENDOR.quantizer(create_job("SM8650", "8a8w", {"1": "fp16"}))
