from lowerkit import cadence
from tests.fuzz.faults import assert_miscompilation_is_detected
from tests.fuzz.runner import fuzz_prepare


def test_prepare_preserves_outputs_of_generated_programs():
    fuzz_prepare(cadence, 32).assert_passed()


def test_simulator_oracle_detects_miscompiled_graph(monkeypatch):
    assert_miscompilation_is_detected(monkeypatch, cadence, "hifi")
