"""Masked attention on the reference model."""

from math import inf

import pytest
import torch

from tests.arm.assertions import (
    TOSA_FP,
    U55,
    U85,
    assert_fully_delegated_and_close,
    build_case,
    compile_with_stock_flow,
    compute_sqnr,
    lower_case,
)
from tests.cases import case
from tests.cases.costs import ARM
from tests.cases.operators import MASKS, attention

SEQUENCE_LENGTH, UNMASKED_COUNT = 32, 11
FLOAT_MIN = torch.finfo(torch.float32).min


def generate_padding_mask(length=None):
    return (torch.arange(SEQUENCE_LENGTH) < (length or torch.randint(4, SEQUENCE_LENGTH, (1,)))).view(1, 1, 1, -1)


def create_attention_case(apply_mask, generate_mask):
    shapes = [(1, 2, SEQUENCE_LENGTH, 16)] * 3
    return case(lambda q, k, v, mask: apply_mask(q @ k.mT / 4, mask).softmax(-1) @ v, *shapes, generate_mask)


def assert_masked_positions_have_no_effect(run, inputs, rows):
    """Assert that the keys and values from index UNMASKED_COUNT on change no bit of the output in `rows`."""
    for gain in (1, 4):
        q, k, v = (x * gain for x in inputs[:3])
        # The worst case: every unmasked score is far below the calibrated range, and the masked ones are above it.
        for query, key in [(q, k), (q.abs(), -k.abs())]:
            other_key, other_value = key.clone(), v.clone()
            other_key[:, :, UNMASKED_COUNT:], other_value[:, :, UNMASKED_COUNT:] = (
                4 * key[:, :, UNMASKED_COUNT:].abs(),
                -4 * v[:, :, UNMASKED_COUNT:],
            )
            before, after = run(query, key, v, *inputs[3:]), run(query, other_key, other_value, *inputs[3:])
            assert torch.equal(before[:, :, rows], after[:, :, rows])


@pytest.mark.parametrize("target", [U55, U85])
def test_causal_mask_is_exact_and_loses_no_accuracy_in_the_stock_flow(target):
    sqnrs = {}
    for name in ("mask_none", "mask_fill_1e9"):
        model, _, inputs = build_case(MASKS[name])
        _, run = compile_with_stock_flow(MASKS[name], target)
        sqnrs[name] = compute_sqnr(model(*inputs), run(*inputs))
    assert sqnrs["mask_fill_1e9"] >= sqnrs["mask_none"] - 1 >= 29
    assert_masked_positions_have_no_effect(run, inputs, slice(UNMASKED_COUNT))


def test_mask_is_exact_without_row_maximum():
    lowered, _, inputs = lower_case(attention(lambda s: (s / 8).masked_fill(torch.ones(32, 32).tril() == 0, -inf)))
    assert any("no row maximum" in rule.reason for rule in lowered.report.rules)
    assert_masked_positions_have_no_effect(lowered.run, inputs, slice(UNMASKED_COUNT))


@pytest.mark.parametrize(
    ("target", "apply_mask", "encode", "calibrated_length"),
    [
        (U85, lambda s, m: s.masked_fill(~m, -inf), lambda m: m, None),
        (U85, lambda s, m: s + m, lambda m: m.float().log(), None),
        (U55, lambda s, m: s + (1 - m) * -1e4, lambda m: m.float(), None),
        (U55, lambda s, m: s + (1 - m.float()) * FLOAT_MIN, lambda m: m.long(), SEQUENCE_LENGTH),
    ],
    ids=["bool", "infinite_bias", "moderate_bias", "never_padded_in_calibration"],
)
def test_runtime_padding_mask_is_exact(target, apply_mask, encode, calibrated_length):
    lowered, model, inputs = lower_case(
        create_attention_case(apply_mask, lambda: encode(generate_padding_mask(calibrated_length))), target
    )
    assert len(lowered.report.delegates) == 1
    inputs = (*inputs[:3], encode(generate_padding_mask(UNMASKED_COUNT)))
    assert compute_sqnr(model(*inputs), lowered.run(*inputs)) >= (20 if calibrated_length else 28)
    assert_masked_positions_have_no_effect(lowered.run, inputs, slice(None))
    fully_masked = (*inputs[:3], encode(torch.zeros(1, 1, 1, SEQUENCE_LENGTH, dtype=torch.bool)))
    assert compute_sqnr(model(*fully_masked).nan_to_num(), lowered.run(*fully_masked)) >= 15


def test_causal_attention_takes_under_half_the_cycles_of_stock():
    builder = ARM["causal_attention"][0]
    stock, _ = compile_with_stock_flow(builder, prepare=False)
    assert assert_fully_delegated_and_close(builder, min_sqnr=29).report.figures["cycles"] * 2 < stock.figures["cycles"]


@pytest.mark.parametrize(("target", "precision", "min_sqnr"), [(U85, "16a8w", 45), (TOSA_FP, "fp32", 90)])
def test_sdpa_is_accurate_in_higher_precisions(target, precision, min_sqnr):
    assert_fully_delegated_and_close(MASKS["mask_sdpa"], target, precision, min_sqnr)


@pytest.mark.parametrize("mask_value", [-inf, FLOAT_MIN])
def test_additive_mask_input_is_exact_with_the_stock_quantizer(mask_value):
    builder = create_attention_case(lambda s, m: s + m, lambda: torch.where(generate_padding_mask(), 0, mask_value))
    model, _, inputs = build_case(builder)
    _, run = compile_with_stock_flow(builder, U55)
    assert compute_sqnr(model(*inputs), run(*inputs)) > 28
    assert_masked_positions_have_no_effect(
        run, (*inputs[:3], torch.where(generate_padding_mask(UNMASKED_COUNT), 0, mask_value)), slice(None)
    )
