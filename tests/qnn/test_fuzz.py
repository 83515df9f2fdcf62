import dataclasses

import pytest
import torch

from lowerkit import qnn
from tests.fuzz import grammar
from tests.fuzz.faults import assert_miscompilation_is_detected, remove_mask
from tests.fuzz.generator import generate_masked_attention_program, generate_program
from tests.fuzz.oracles import DifferentialTest
from tests.fuzz.runner import Check, FuzzResult, fuzz_prepare, fuzz_simulator
from tests.programs import export, run

TARGET = "SM8650"


def expect_failure(*values, reason):
    return pytest.param(*values, marks=pytest.mark.xfail(strict=True, raises=AssertionError, reason=reason))


def test_prepare_preserves_outputs_of_generated_programs():
    fuzz_prepare(qnn, 32).assert_passed()


def test_emulator_matches_quantized_graph_of_generated_programs():
    fuzz_simulator(qnn, [(TARGET, "8a8w"), (TARGET, "16a8w"), (TARGET, "fp16")], first_seed=2).assert_passed()


@pytest.mark.parametrize(
    ("precision", "gain"),
    [
        ("8a8w", 1),
        ("16a8w", 30),
        expect_failure("8a8w", 30, reason="in 8a8w on the HTP, large masked tokens change the unmasked rows"),
    ],
)
def test_masked_tokens_do_not_change_outputs(precision, gain):
    test = DifferentialTest(generate_masked_attention_program(0))
    test.perturb_masked_tokens(test.lower_program(qnn, TARGET, precision), gain)


@pytest.mark.parametrize(
    "precision",
    ["16a8w", expect_failure("8a8w", reason="in 8a8w on the HTP, masked scores take up to 5% of a row's probability")],
)
def test_masked_softmax_rows_sum_to_one_at_bottom_of_calibrated_range(precision):
    calibration = [(torch.rand(16, 16) * 4 - 2,) for _ in range(4)]
    program = export(lambda x: (x + torch.full((16, 16), -torch.inf).triu(1)).softmax(-1), *calibration[0])
    prepared = qnn.prepare(program, target=TARGET, precision=precision, calibration=calibration)
    row_sums = run(prepared, torch.full((16, 16), -1.9)).sum(-1)
    torch.testing.assert_close(row_sums, torch.ones(16), atol=5e-3, rtol=0)


# For five of these seeds, removing the mask changes the probabilities by less than an rtol and atol of 0.25.
@pytest.mark.parametrize("seed", range(26, 34))
def test_prepare_oracle_detects_removed_mask(monkeypatch, seed):
    attention = generate_masked_attention_program(seed, token_count=64)
    softmax = dataclasses.replace(attention, lines=[*attention.lines[:2], "v2 = v1.softmax(-1)"])
    unmasked, prepare = remove_mask(softmax).program, qnn.prepare

    def prepare_without_mask(program, **settings):
        prepare(program, **settings)  # Records `lower_masked_softmax`, which enables the leakage envelope.
        return unmasked

    monkeypatch.setattr(qnn, "prepare", prepare_without_mask)
    with pytest.raises(AssertionError, match=r"output 0: .*lower_masked_softmax"):
        DifferentialTest(softmax).check_prepare(qnn, TARGET, "8a8w")


def test_perturbation_oracle_detects_removed_mask():
    generated = generate_masked_attention_program(0)
    lowered = remove_mask(generated).lower_program(qnn, TARGET, "8a8w")
    with pytest.raises(AssertionError, match="masked token"):
        DifferentialTest(generated).perturb_masked_tokens(lowered)


def test_simulator_oracle_detects_miscompiled_graph(monkeypatch):
    assert_miscompilation_is_detected(monkeypatch, qnn, TARGET)


def test_run_fails_when_most_programs_are_discarded():
    result = FuzzResult()
    for seed in range(3):
        unstable = generate_program(seed, False, [lambda g: f"({g.add_input(8)} * 1e6).sin()"])
        result.run_checks(unstable, [Check(DifferentialTest.check_prepare, qnn, TARGET, "fp16")])
    with pytest.raises(AssertionError, match="3 of 3 programs were discarded"):
        result.assert_passed()


@pytest.mark.parametrize(
    ("guard", "faulty_guard", "productions"),
    [
        (
            "rewrite.analysis.find_mutated_alias_sets",
            lambda *_: [],
            [grammar.generate_buffer_mutation, grammar.generate_in_place_update],
        ),
        (
            "rules.scans.can_mask_with_mul",
            lambda *_: True,
            [lambda g: f"{g.add_input(4, 5, kind='special')}.cumsum(-1)"],
        ),
        ("rewrite.value.wrap_axes", lambda *_: None, [grammar.generate_permute, grammar.generate_reduction]),
        ("rules.canonical._is_filled_with", lambda edit, x, scalar: isinstance(x, int), [grammar.generate_arithmetic]),
    ],
    ids=["in_place_updates", "infinities", "negative_dims", "identity_operands"],
)
def test_generated_programs_detect_faulty_guard(monkeypatch, guard, faulty_guard, productions):
    checks = [Check(DifferentialTest.check_prepare, qnn, TARGET, "fp16")]
    faulty, control = FuzzResult(), FuzzResult()
    monkeypatch.setattr(f"lowerkit.common.{guard}", faulty_guard)
    for seed in range(60):
        faulty.run_checks(generated := generate_program(seed, True, productions), checks)
        if faulty.failures:
            break
    assert faulty.failures
    monkeypatch.undo()
    control.run_checks(generated, checks)
    control.assert_passed()
