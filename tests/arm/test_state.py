"""Models that mutate their buffers."""

import contextlib
import copy

import pytest
import torch
from torch import nn

from lowerkit import arm
from lowerkit.arm import compat
from lowerkit.common.errors import ToolchainError
from tests.arm.assertions import TOSA_FP, U85, compute_sqnr
from tests.cases import Stateful


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(1, 8))

    def forward(self, x):
        self.total.copy_(self.total * 0.5 + x)
        return self.total * 2


class BooleanAccumulator(Accumulator):
    def forward(self, x):
        return self.total * x + self.total.copy_(x > 0)


class KvCache(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)
        self.register_buffer("keys", torch.zeros(1, 4, 8))
        self.register_buffer("values", torch.zeros(1, 4, 8))

    def forward(self, x, position):
        y = self.project(x)
        self.keys.index_copy_(1, position, y)
        self.values[:, position] = x
        return y @ self.keys.mT @ self.values + y


def assert_state_persists(model, generate_inputs, target, **options):
    """Assert that 3 consecutive calls match eager. Return the report, or None if `lower` must reject the model."""
    batches = [generate_inputs(step) for step in range(32)]
    eager, is_unsupported = copy.deepcopy(model.eval()), target != TOSA_FP and not compat.QUANTIZES_MUTABLE_BUFFERS
    with pytest.raises(ToolchainError, match="mutates the buffer") if is_unsupported else contextlib.nullcontext():
        lowered = arm.lower(
            model,
            batches[0],
            target=target,
            precision=arm.VENDOR.targets[target].precisions[0],
            calibration=batches,
            check="off",
            **options,
        )
        with torch.no_grad():
            for inputs in map(generate_inputs, range(3)):
                assert compute_sqnr(eager(*inputs), lowered.run(*inputs)) > 20
        return lowered.report


@pytest.mark.parametrize(
    ("model", "target"), [(Accumulator, U85), (Accumulator, TOSA_FP), (BooleanAccumulator, TOSA_FP)]
)
def test_mutable_buffer_persists_between_calls(model, target):
    assert_state_persists(model(), lambda step: (torch.randn(1, 8),), target)


@pytest.mark.parametrize(("disable", "delegate_count"), [([], 1), (["FunctionalizeBufferMutations"], 2)])
def test_cache_update_splits_the_delegate_only_without_functionalization(disable, delegate_count):
    def generate_inputs(step):
        return torch.randn(1, 1, 8), torch.tensor([step % 4])

    report = assert_state_persists(KvCache(), generate_inputs, U85, disable=disable)
    assert not report or len(report.delegates) == delegate_count


def test_0d_buffer_persists_between_calls():
    model = Stateful(lambda x, count: count.add_(0.125) * x, torch.tensor(2.0))
    assert_state_persists(model, lambda step: (torch.randn(8),), U85)
