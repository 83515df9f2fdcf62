from lowerkit import arm
from tests.fuzz.faults import assert_miscompilation_is_detected
from tests.fuzz.generator import generate_masked_attention_program
from tests.fuzz.oracles import DifferentialTest
from tests.fuzz.runner import fuzz_prepare, fuzz_simulator


def test_prepare_preserves_outputs_of_generated_programs():
    fuzz_prepare(arm, 32).assert_passed()


def test_reference_model_matches_quantized_graph_of_generated_program_on_u85():
    fuzz_simulator(arm, [("ethos-u85-256", "16a8w")], first_seed=2).assert_passed()


def test_reference_model_matches_quantized_graph_of_generated_program_on_u55():
    fuzz_simulator(arm, [("ethos-u55-128", "8a8w")], first_seed=3).assert_passed()


def test_masked_attention_in_16a8w_matches_quantized_graph_and_ignores_masked_tokens():
    test = DifferentialTest(generate_masked_attention_program(0))
    lowered = test.lower_program(arm, "ethos-u85-256", "16a8w")
    test.compare_simulator(lowered)
    test.perturb_masked_tokens(lowered, gain=30)


def test_simulator_oracle_detects_miscompiled_graph(monkeypatch):
    assert_miscompilation_is_detected(monkeypatch, arm, "ethos-u85-256")
