import io
import sys

import pytest
import torch
from executorch.exir import to_edge
from executorch.exir.pass_manager import PassManager
from torch.export import Dim

from lowerkit.common import (
    ExportedProgramPass,
    FoldConstants,
    GraphModulePass,
    InputError,
    Pipeline,
    RewriteError,
    Simplify,
    aten,
    decline,
    rule,
)
from lowerkit.common.compat import OpOverloadPacket
from tests.cases import Stateful
from tests.programs import export, operators, rewritten, run

X = torch.arange(12.0).reshape(3, 4).cos()


def create_pass(*rules, base=GraphModulePass, **fields):
    return type("CustomPass", (base,), {"rules": rules, **fields})


@rule(aten.neg, dynamic=True)
def decompose_neg(edit, x):
    flat = edit.reshape(x, [x.numel])
    return edit.reshape(edit.mul(flat, torch.tensor([-1.0])), x.shape)


def compute_scaled_difference(a, b, *, scale):
    return (a + b * torch.tensor([-1.0])) * scale


@rule(aten.sub)
def decompose_sub(edit, a, b):
    return edit.trace(compute_scaled_difference, a, b, scale=1.0)


@pytest.mark.parametrize("edge", [False, True])
def test_a_rule_emits_in_the_dialect_of_the_graph_with_its_metadata(edge):
    passes = [create_pass(decompose_neg, decompose_sub)]
    program, journal = rewritten(passes, lambda x: (x.neg() - x).relu(), X, edge=edge)
    nodes = [node for node in program.graph.nodes if node.op == "call_function"]
    assert journal.fired == {"decompose_neg": 1, "decompose_sub": 1}
    assert all(("Edge" in type(node.target).__name__) == edge for node in nodes)
    assert all(node.meta["stack_trace"] and node.meta["val"].dtype is torch.float32 for node in nodes)


def test_arguments_are_bound_with_non_negative_axes():
    recorded = []

    @rule(aten.sum, aten.unsqueeze, aten.add)
    def record_arguments(edit, x, *rest):
        recorded.append(rest)

    rewritten([create_pass(record_arguments)], lambda x: torch.add(x.sum(dim=[-1]).unsqueeze(-1), other=2, alpha=3), X)
    assert recorded == [([1], False, None), (1,), (2, 3)]


def test_declined_rule_is_rolled_back_and_records_reason():
    @rule(aten.neg)
    def decline_neg(edit, x):
        edit.add(x, torch.ones(4))
        return decline("unsupported operand")

    program, journal = rewritten([create_pass(decline_neg)], lambda x: -x, X)
    assert (operators(program), program.state_dict) == ({"neg": 1}, {})
    (event,) = journal.declined
    assert (event.rule, event.reason) == ("decline_neg", "unsupported operand")
    assert "self.fn(" in event.source


@pytest.mark.parametrize(
    "emit_replacement", [lambda edit, x: edit.transpose(x), lambda edit, x: edit.cast(x, torch.float64)]
)
def test_a_replacement_of_another_shape_or_dtype_is_an_error(emit_replacement):
    @rule(aten.neg)
    def replace_neg(edit, x):
        return emit_replacement(edit, x)

    with pytest.raises(RewriteError, match=r"'replace_neg' failed on neg.*replaces torch.float32\[3, 4\]"):
        rewritten([create_pass(replace_neg)], torch.neg, X)


def test_non_converging_rules_are_named_in_error():
    @rule(aten.neg)
    def convert_neg_to_mul(edit, x):
        return edit.mul(x, -1)

    @rule(aten.mul)
    def convert_mul_to_neg(edit, x):
        return edit.call(aten.neg, x)

    with pytest.raises(RewriteError, match="convert_mul_to_neg, convert_neg_to_mul"):
        rewritten([create_pass(convert_neg_to_mul, convert_mul_to_neg)], torch.neg, X)


def test_pipeline_checks_passes_required_after():
    dependent_pass = create_pass(decompose_neg, _passes_required_after={FoldConstants})
    assert Pipeline([dependent_pass, Simplify])
    for passes, disabled in [
        ([dependent_pass], ()),
        ([FoldConstants, dependent_pass], ()),
        ([dependent_pass, FoldConstants], ["FoldConstants"]),
    ]:
        with pytest.raises(RewriteError, match="CustomPass requires FoldConstants"):
            Pipeline(passes, disabled=frozenset(disabled))


@pytest.mark.parametrize("name", ["CustomPass", "decompose_neg"])
def test_passes_and_rules_are_disabled_by_name(name):
    program, _ = rewritten([create_pass(decompose_neg)], torch.neg, X, disabled=frozenset([name]))
    assert operators(program) == {"neg": 1}


def test_a_module_pass_derives_modified_and_runs_in_stock_managers():
    pass_class, module = create_pass(decompose_neg), export(torch.neg, X).module()
    assert PassManager([pass_class()])(module).modified
    assert not pass_class()(module).modified
    assert torch.equal(module(X), -X)
    edge = to_edge(export(torch.neg, X)).transform([pass_class()])
    assert "neg" not in operators(edge.exported_program())
    assert edge.to_executorch().buffer
    with pytest.raises(InputError, match="takes a GraphModule"):
        pass_class()(export(torch.neg, X))


def test_a_program_pass_folds_weights_in_a_stock_manager():
    edge = to_edge(export(lambda x, w: x + w.exp(), X, weights=[X]))
    folded = edge.transform([create_pass(*FoldConstants.rules, base=ExportedProgramPass)()]).exported_program()
    assert (operators(folded), operators(edge.exported_program())["exp"]) == ({"add": 1}, 1)
    assert torch.equal(run(folded, X), X + X.exp())


def test_result_shares_weights_serializes_and_does_not_modify_original():
    program = export(lambda x, w, v: -(x @ w) + v.exp(), X, weights=[X.T.contiguous(), X[:, 0].clone()])
    before = str(program), list(program.state_dict)
    result = Pipeline([create_pass(decompose_neg), Simplify])(program)
    assert (str(program), list(program.state_dict)) == before
    assert result.state_dict["weights.0"] is program.state_dict["weights.0"]
    assert "weights.1" not in result.state_dict
    torch.export.save(result, file := io.BytesIO())
    file.seek(0)
    torch.testing.assert_close(run(torch.export.load(file), X), run(program, X))


def test_dynamic_sizes_stay_dynamic_or_the_rule_declines():
    program = export(lambda x: -x - x, X, dynamic_shapes={"inputs": ({0: Dim("rows"), 1: Dim("columns")},)})
    pipeline = Pipeline([create_pass(decompose_neg, decompose_sub), Simplify])
    result, other = pipeline(program), torch.randn(5, 7)
    assert torch.equal(result.module()(other), -2 * other)
    assert pipeline.journal.fired["decompose_neg"] == 1
    assert "dynamic" in next(event.reason for event in pipeline.journal.declined if event.rule == "decompose_sub")


def test_size_that_export_specialized_is_static():
    shapes = {"inputs": ({0: Dim.AUTO, 1: Dim.AUTO},)}
    program = export(lambda x: ((y := x.sin()) - y.cos()) @ torch.ones(4, 3) + torch.eye(3), X, dynamic_shapes=shapes)
    pipeline = Pipeline([create_pass(decompose_sub)])
    torch.testing.assert_close(pipeline(program).module()(X), program.module()(X))
    assert pipeline.journal.fired["decompose_sub"] == 1


def test_rewritten_branches_return_same_strides():
    @rule(aten.neg)
    def negate_transposed(edit, x):
        return edit.mul(edit.transpose(edit.reshape(edit.reshape(edit.transpose(x), [12]), [4, 3])), -1)

    program, _ = rewritten(
        [create_pass(negate_transposed)], lambda x: torch.cond(x.sum() > 0, lambda a: -a, lambda a: a + 1, (x,)), X
    )
    assert torch.equal(run(torch.export.export(program.module(), (X,)), X.abs()), -X.abs())


def apply_cond(x, w):
    return torch.cond(x.sum() > 0, lambda a: -a + w.exp(), lambda a: -(a.T.T.clone()), (x,))


def apply_while_loop(x, w):
    step = lambda i, a: (i + 1, -a + w.exp())  # noqa: E731
    return torch._higher_order_ops.while_loop(lambda i, a: i < 3, step, (torch.tensor(0), x))[1]


def apply_scan(x, w):
    step = lambda carry, row: (-carry + w.exp() + row, row * 2)  # noqa: E731
    return torch._higher_order_ops.scan(step, torch.zeros(4), x)[0]


@pytest.mark.parametrize("fn", [apply_cond, apply_while_loop, apply_scan])
def test_subgraphs_of_control_flow_are_rewritten(fn):
    original = export(fn, X, weights=[X[0].clone()])
    before = original.graph_module.print_readable(print_output=False)
    result = Pipeline([create_pass(decompose_neg), Simplify])(original)
    code = result.graph_module.print_readable(print_output=False)
    assert "aten.neg" not in code
    assert "aten.exp." not in code
    assert original.graph_module.print_readable(print_output=False) == before
    reexported = torch.export.export(result.module(), (X,))
    for x in (X, -X):
        torch.testing.assert_close(run(reexported, x), run(original, x))


def test_range_covers_all_batches_and_samples_cover_first_eight():
    recorded = {}

    @rule(aten.neg)
    def record_arguments(edit, x):
        recorded.update(range=x.range, samples=x.samples)

    batches = [(torch.tensor([float(i), -torch.inf]),) for i in range(20)]
    rewritten([create_pass(record_arguments)], lambda x: -(x * 2), torch.ones(2), calibration=batches)
    assert recorded["range"] == (0, 38)
    assert [float(sample[0]) for sample in recorded["samples"]] == list(range(0, 16, 2))


@pytest.mark.parametrize("batch_count", [3, 20])
def test_range_and_samples_include_buffer_updates_of_earlier_batches(batch_count):
    recorded = {}

    @rule(aten.neg)
    def record_arguments(edit, x):
        recorded.update(range=x.range, samples=x.samples)

    model, x = Stateful(lambda x, total: -(total.add_(x) * 2), torch.zeros(1)), torch.ones(1)
    Pipeline([create_pass(record_arguments)], calibration=[(x,)] * batch_count)(export(model, x))
    assert recorded["range"] == (2, 2 * batch_count)
    assert [float(sample) for sample in recorded["samples"]] == [2 * (n + 1) for n in range(min(batch_count, 8))]


def test_no_module_level_collection_is_keyed_by_overload_packet():
    # The hash of a packet changes whenever an overload is registered.
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("lowerkit.")]
    tables = {
        f"{m.__name__}.{name}": x
        for m in modules
        for name, x in vars(m).items()
        if isinstance(x, dict | set | frozenset)
    }
    assert [name for name, table in tables.items() if any(isinstance(key, OpOverloadPacket) for key in table)] == []
