"""Constants that could make the `.pte` larger than stock's: masks, lookup tables, biases and pooling filters."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lowerkit import cadence
from lowerkit.common.quantization.metrics import compute_sqnr
from tests.cadence.programs import (
    TARGETS,
    count_kernels,
    create_module,
    lower_quantized,
)
from tests.cases import dsp


def list_constants(lowered):
    program = lowered.edge.exported_program()
    return list((program.state_dict | program.constants).values())


def count_constant_bytes(lowered):
    return sum(tensor.nbytes for tensor in list_constants(lowered))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("mask_value", [-100.0, -torch.inf])
@pytest.mark.parametrize(("shift", "max_bytes"), [(0, 1100), (7, 128 * 128 + 8)])
def test_large_mask_is_stored_as_lengths_or_as_booleans(target, mask_value, shift, max_bytes):
    mask, x = torch.full((128, 128), mask_value).triu(1).roll(shift, 1), torch.randn(2, 128, 128)
    lowered = cadence.lower(create_module(torch.add, [mask]), x, target=target)
    assert count_constant_bytes(lowered) <= max_bytes
    assert torch.equal(lowered.run(x), x + mask)


@pytest.mark.parametrize("mask_first", [False, True])
def test_bias_and_a_mask_are_not_stored_as_their_sum(mask_first):
    weights = [torch.randn(8, 16, 16), (torch.rand(6, 1, 16, 16) > 0.5) * -100.0][:: -1 if mask_first else 1]
    model, x = create_module(lambda x, a, b: x + (a + b), weights), torch.randn(6, 8, 16, 16)
    lowered = cadence.lower(model, x)
    assert count_constant_bytes(lowered) == (8 + 6) * 16 * 16 * 4
    torch.testing.assert_close(lowered.run(x), model(x))


@pytest.mark.parametrize("target", ["hifi", "vision"])
def test_global_average_stores_sixteen_filters(target):
    model = nn.Sequential(nn.Conv2d(1, 48, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 20))
    lowered, inputs, expected = lower_quantized(model, (2, 1, 5, 7), target=target)
    assert [tensor.numel() for tensor in list_constants(lowered) if (tensor == 1).all() and tensor.numel() > 1] == [
        35 * 16
    ]
    assert compute_sqnr(expected, lowered.run(*inputs)) > 30


def test_lstm_steps_share_one_lookup_table():
    case = dsp.SUITE["lstm"]()
    lowered, _, _ = lower_quantized(case.model, case.sample()[0].shape, target="hifi")
    assert count_kernels(lowered.edge)["embedding"] == 4
    assert sum(tensor.shape == (512, 1) for tensor in list_constants(lowered)) == 1


@pytest.mark.parametrize(("offset", "is_corrected"), [(0, False), (30, True)])
def test_layer_without_a_bias_gets_one_only_for_a_significant_correction(offset, is_corrected):
    weight = torch.randn(8, 64)
    weight -= weight.mean(1, keepdim=True)
    lowered, _, _ = lower_quantized(lambda x, w: F.linear(x + offset, w), (256, 64), weights=[weight])
    assert any(tensor.dtype == torch.int32 and tensor.any() for tensor in list_constants(lowered)) == is_corrected


@pytest.mark.parametrize("batch", [1, 2])
def test_grouped_query_attention_does_not_copy_keys_and_values(batch):
    def compute_attention(q, *shared):
        k, v = (x[:, :, None].expand(batch, 2, 3, 7, 8).reshape(batch, 6, 7, 8) for x in shared)
        return (q @ k.mT / 4).softmax(-1) @ v

    # Attention outputs are heavy-tailed, so few batches would underestimate their range.
    shapes = (batch, 6, 5, 8), *[(batch, 2, 7, 8)] * 2
    lowered, inputs, expected = lower_quantized(compute_attention, *shapes, batch_count=256)
    assert "expand" not in count_kernels(lowered.edge)
    assert compute_sqnr(expected, lowered.run(*inputs)) > 30
