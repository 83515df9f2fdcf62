"""Fault injection, which shows that the oracles can fail."""

import dataclasses

import pytest

from lowerkit.common import GraphModulePass, Pipeline, aten, rule
from lowerkit.common.quantization.metrics import compute_sqnr
from tests.fuzz.generator import ProgramBuilder
from tests.fuzz.oracles import DifferentialTest


@rule(aten.add.Tensor)
def convert_add_to_sub(edit):
    """Replace `add(x, y)` with `sub(x, y)`, which is incorrect."""
    return edit.call(aten.sub.Tensor, *edit.root.args[:2])


class Miscompile(GraphModulePass):
    """Simulates a compiler defect."""

    rules = (convert_add_to_sub,)


def remove_mask(generated):
    """Return the test of a program from `generate_masked_attention_program`, with its mask removed."""
    scores, _, output = generated.lines
    return DifferentialTest(dataclasses.replace(generated, lines=[scores, "v1 = v0", output]))


def assert_miscompilation_is_detected(monkeypatch, vendor, target):
    """Assert that `check_lower` tells a correct compilation from an incorrect one, where quantization noise is high."""
    builder = ProgramBuilder(0, include_edge_cases=False)
    # The large half of the `cat` sets the scale of the linear's input, and has zero weights.
    builder.add_line(lambda g: f"torch.cat([{g.add_input(16, 16)}, {g.add_input(16, 16)} * 20], -1)")
    builder.add_line(lambda g: f"F.linear(v0, F.pad({g.add_weight(16, 16)} / 4, (0, 16))) + {g.add_input(16, 16)}")
    test = DifferentialTest(builder.build_program())
    lowered = test.lower_program(vendor, target, "8a8w")
    sqnr = compute_sqnr(test.expected[0], lowered.run(*test.inputs)[0])
    assert sqnr < 28, f"the program reaches {sqnr} dB against eager, so it does not exercise an inaccurate graph"
    test.compare_simulator(lowered)

    compile_programs = vendor.VENDOR.compile

    def miscompile_programs(programs, job):
        return compile_programs({name: Pipeline([Miscompile])(program) for name, program in programs.items()}, job)

    monkeypatch.setattr(vendor.VENDOR, "compile", miscompile_programs)
    with pytest.raises(AssertionError, match="rounding envelope"):
        test.check_lower(vendor, target, "8a8w")
