"""Graphs whose nodes have different precisions."""

import dataclasses

import pytest
import torch
from torch import nn

from lowerkit.arm.vendor import VENDOR
from lowerkit.common.program.flatten import flatten_signature
from lowerkit.common.rewrite import Pipeline, Precision
from lowerkit.common.rewrite.qdq import is_dequantize_node
from tests.arm.assertions import U85, compute_sqnr


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear, self.softmax = nn.LayerNorm(16), nn.Linear(16, 16), nn.Softmax(-1)

    def forward(self, x):
        return x + self.softmax(self.linear(self.norm(x)))


def quantize_with_overrides(model, shape, target, precision, overrides):
    batches = [(torch.randn(shape),) for _ in range(16)]
    job = VENDOR.create_job(target, precision, calibrated=True)
    overrides = {path: Precision(name) for path, name in overrides.items()}
    context = dataclasses.replace(job.context, calibration=batches, precision_overrides=overrides)
    job = dataclasses.replace(job, context=context)
    program = flatten_signature(torch.export.export(model.eval(), batches[0]))
    return VENDOR.quantize(Pipeline(VENDOR.passes(job), context)(program), batches, job), job


def get_activation_dtypes(program):
    """Return the quantized dtype of each per-tensor activation, in graph order."""
    nodes = (node for node in program.graph.nodes if is_dequantize_node(node) and node.args[0].op == "call_function")
    return [node.args[0].meta["val"].dtype for node in nodes]


@pytest.mark.parametrize(
    ("target", "precision", "overrides", "boundary_dtypes"),
    [
        (U85, "8a8w", {"0": "16a8w"}, (torch.int16, torch.int8)),
        (U85, "16a8w", {"1.linear": "8a8w", "0.norm": "8a8w"}, (torch.int16, torch.int16)),
        ("TOSA-1.0+INT", "8a8w", {"1": "16a8w"}, (torch.int8, torch.int16)),
    ],
)
def test_mixed_graph_is_one_accurate_delegate(target, precision, overrides, boundary_dtypes):
    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block())
    program, job = quantize_with_overrides(model, (8, 16), target, precision, overrides)
    dtypes = get_activation_dtypes(program)
    assert (dtypes[0], dtypes[-1]) == boundary_dtypes
    assert {torch.int8, torch.int16} <= set(dtypes)
    compiled = VENDOR.compile({"forward": program}, job)
    assert (len(compiled.tosa_graphs), compiled.reasons) == (1, {})
    x = torch.randn(8, 16)
    (actual,) = VENDOR.simulator(compiled, job, bytes)("forward", [x])
    assert compute_sqnr(model(x), actual) > 33


def test_nodes_that_the_quantizer_decomposes_keep_their_precision():
    layers = [nn.GroupNorm(2, 4), nn.PReLU(), nn.LeakyReLU(), nn.LogSoftmax(-1), nn.GLU(), nn.MaxPool1d(2)]
    model = nn.Sequential(nn.Tanh(), nn.Sequential(*layers))
    program, _ = quantize_with_overrides(model, (2, 4, 8), U85, "8a8w", {"1": "16a8w"})
    dtypes = get_activation_dtypes(program)
    # Only the operand and the result of `tanh`, and views of that result, are 8-bit.
    assert set(dtypes[dtypes.index(torch.int16) :]) == {torch.int16}
    assert dtypes.count(torch.int8) <= 3
