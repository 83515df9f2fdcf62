"""Phases, rule ownership, per-node precision and editor transactions."""

import pytest
import torch
from torch import nn

from lowerkit.common import GraphModulePass, Phase, Pipeline, Precision, RewriteError, Simplify, aten, decline, rule
from lowerkit.common.rewrite.precision import get_node_precision
from lowerkit.common.rewrite.provenance import get_module_path
from lowerkit.common.rules.precision_assignment import AssignPrecisions
from tests.programs import export, operators, run

X = torch.arange(12.0).reshape(3, 4).cos()


@rule(aten.neg)
def convert_neg_to_mul(edit, x):
    return edit.mul(x, -1.0)


@rule(aten.sub)
def convert_sub_to_add(edit, a, b):
    return edit.add(a, edit.call(aten.neg, b))


class LowerNeg(GraphModulePass):
    rules = (convert_neg_to_mul,)


class LowerSub(GraphModulePass):
    rules = (convert_sub_to_add, convert_neg_to_mul)


def apply_pipeline(passes, fn, **context):
    """Return the operator counts after `passes`, and check the result against eager."""
    program = Pipeline(passes, **context)(export(fn, X))
    torch.testing.assert_close(run(program, X), fn(X))
    return operators(program)


def test_passes_run_in_phase_order():
    pipeline = Pipeline({Phase.CANONICALIZE: [Simplify], Phase.DECOMPOSE: [LowerSub], Phase.LEGALIZE: [LowerNeg]})
    pipeline(export(torch.neg, X))
    assert [pass_run.name for pass_run in pipeline.journal.passes] == ["Simplify", "LowerSub", "LowerNeg"]


def test_phases_out_of_order_are_rejected():
    with pytest.raises(RewriteError, match="Phase DECOMPOSE must run before phase LEGALIZE"):
        Pipeline({Phase.LEGALIZE: [LowerNeg], Phase.DECOMPOSE: [LowerSub]})


def test_simplifying_pass_is_rejected_in_workarounds_phase():
    with pytest.raises(RewriteError, match="Simplify would remove barriers"):
        Pipeline({Phase.WORKAROUNDS: [LowerNeg, Simplify]})


@pytest.mark.parametrize(
    ("disabled", "expected"),
    [
        ((), {"mul": 2, "add": 1}),
        (("LowerNeg",), {"neg": 2, "add": 1}),
        (("LowerSub",), {"mul": 1, "sub": 1}),
    ],
)
def test_disabling_pass_disables_only_its_own_rules_in_every_pass(disabled, expected):
    assert apply_pipeline([LowerNeg, LowerSub], lambda x: -x - x, disabled=frozenset(disabled)) == expected


@pytest.mark.parametrize(("disabled", "expected"), [("EarlyPass", {"mul": 1}), ("LowerNeg", {"neg": 1})])
def test_unowned_rule_belongs_to_later_pass(disabled, expected):
    class EarlyPass(LowerSub):
        unowned_rules = (convert_neg_to_mul,)

    passes = [EarlyPass, LowerNeg]
    assert apply_pipeline(passes, torch.neg, disabled=frozenset([disabled])) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [("16a4w", (16, 4, True, True)), ("fp16", (16, 16, False, False)), ("fp32a8w", (32, 8, True, False))],
)
def test_precision_parses_bit_widths(name, expected):
    precision = Precision(name)
    bit_widths = precision.activation_bits, precision.weight_bits
    assert (*bit_widths, precision.is_quantized, precision.has_integer_activations(16)) == expected


class Negate(nn.Module):
    def forward(self, x):
        return -x


def test_nodes_get_precision_of_longest_module_path_and_emitted_nodes_inherit_it():
    observed = []

    @rule(aten.neg)
    def decompose_neg(edit, x):
        observed.append((edit.precision, edit.get_precision(x)))
        return edit.trace(lambda operand: operand * -0.5, edit.mul(x, 2.0))

    class DecomposeNeg(GraphModulePass):
        rules = (decompose_neg,)

    model = nn.Sequential()
    model.block = nn.Sequential(Negate(), Negate())
    model.block2 = Negate()
    overrides = {"block": Precision("16a8w"), "block.1": Precision("16a4w")}
    pipeline = Pipeline([AssignPrecisions, DecomposeNeg], precision="8a8w", precision_overrides=overrides)
    nodes = pipeline(export(model, X)).graph.find_nodes(op="call_function", target=aten.mul.Tensor)

    assert observed == [("16a8w", "8a8w"), ("16a4w", "16a8w"), ("8a8w", "16a4w")]
    assert [get_node_precision(node, None) for node in nodes] == ["16a8w"] * 2 + ["16a4w"] * 2 + ["8a8w"] * 2
    assert [get_module_path(node) for node in nodes[::2]] == ["block.0", "block.1", "block2"]


def test_metadata_is_written_only_by_rule_that_commits():
    @rule(aten.neg)
    def annotate_and_decline(edit, x):
        edit.set_metadata(x, "declined", True)
        return decline("unsupported operand")

    @rule(aten.neg)
    def annotate_without_match(edit, x):
        edit.set_metadata(x, "unmatched", True)

    @rule(aten.neg)
    def annotate_and_replace(edit, x):
        edit.set_metadata(x, "committed", True)
        return edit.mul(x, -1.0)

    class Annotate(GraphModulePass):
        rules = (annotate_and_decline, annotate_without_match, annotate_and_replace)

    (placeholder,) = Pipeline([Annotate])(export(torch.neg, X)).graph.find_nodes(op="placeholder")
    assert placeholder.meta.keys() & {"declined", "unmatched", "committed"} == {"committed"}


def test_target_override_ends_when_rule_declines():
    max_ranks = []

    @rule(aten.neg)
    def decline_with_override(edit, x):
        max_ranks.append(edit.target.max_rank)
        with edit.override_target(max_rank=3):
            max_ranks.append(edit.target.max_rank)
            raise decline("unsupported operand")

    class TryTwice(GraphModulePass):
        rules = (decline_with_override, decline_with_override)

    Pipeline([TryTwice])(export(torch.neg, X))
    assert max_ranks == [None, 3, None, 3]
