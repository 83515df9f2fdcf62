"""`lower_by_renaming` against `to_edge_transform_and_lower`, on the XNNPACK backend."""

import copy

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from executorch.exir import to_edge_transform_and_lower
from torch import nn

from lowerkit.common import Pipeline, Simplify
from lowerkit.common.lowering.edge import EDGE_CONFIG, lower_by_renaming
from lowerkit.common.lowering.runtime import RuntimeSimulator, serialize_program
from lowerkit.common.program.flatten import flatten_signature
from lowerkit.common.quantization.metrics import compute_sqnr
from lowerkit.common.quantization.pt2e import quantize_pt2e
from lowerkit.common.reporting.delegation import list_cpu_operators, list_delegates
from tests.cases import Fn, Stateful
from tests.programs import export

SHAPE = (1, 2, 4, 4)


def create_cnn():
    return nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3))


MODELS = {
    "cnn": (create_cnn, False),
    "quantized_cnn": (create_cnn, True),
    "cpu_fallback": (lambda: Fn(lambda x: nn.functional.silu(x).cumsum(-1).softmax(-1)), False),
    "mutable_buffer": (lambda: Stateful(lambda x, total: total.add_(x).sigmoid(), torch.ones(SHAPE)), False),
}


def count_cpu_operators(edge):
    return sorted((fallback.operator, fallback.count) for fallback in list_cpu_operators(edge, {}, {}))


@pytest.mark.parametrize(("create_model", "is_quantized"), MODELS.values(), ids=MODELS)
def test_lowering_without_retracing_matches_stock_lowering(create_model, is_quantized):
    torch.manual_seed(0)
    model = create_model().eval()
    program = Pipeline([Simplify])(flatten_signature(export(copy.deepcopy(model), torch.randn(SHAPE))))
    if is_quantized:
        quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(is_per_channel=True))
        program = quantize_pt2e(program, quantizer, [(torch.randn(SHAPE),) for _ in range(32)])

    actual = lower_by_renaming({"forward": program}, {"forward": XnnpackPartitioner()})
    expected = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()], compile_config=EDGE_CONFIG)

    assert actual is not None
    assert list_delegates(actual) == list_delegates(expected) != []
    assert count_cpu_operators(actual) == count_cpu_operators(expected)
    run_actual, run_expected = (RuntimeSimulator(serialize_program(edge)) for edge in (actual, expected))
    for x in torch.randn(3, *SHAPE):
        (output,) = run_actual("forward", [x])
        assert torch.equal(output, *run_expected("forward", [x]))
        assert compute_sqnr(model(x), output) > (25 if is_quantized else 90)


@pytest.mark.parametrize(
    "fn",
    [lambda x: x.add_(1) * 2, lambda x: x.flip(0), lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))],
    ids=["input_mutation", "unknown_operator", "control_flow"],
)
def test_unsupported_program_returns_none(fn):
    program = flatten_signature(export(fn, torch.randn(SHAPE)))
    assert lower_by_renaming({"forward": program}, {"forward": XnnpackPartitioner()}) is None
