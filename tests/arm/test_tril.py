"""`DecomposeTrilPass`, and lowered `tril` and `triu`."""

import pytest
import torch
from executorch.exir import EdgeCompileConfig, to_edge

from lowerkit.arm import DecomposeTrilPass, get_ops
from lowerkit.common.compat import exir_ops
from lowerkit.common.errors import RewriteError
from lowerkit.common.rewrite import Pipeline, aten
from lowerkit.common.rules.constants import FoldConstants
from tests.arm.assertions import TOSA_FP, U55, U85, lower_case
from tests.cases import case
from tests.programs import export, operators, rewritten, run

KEYS = {"arange", "view", "add_scalar", "ge_tensor", "where", "scalar_tensor", "bitwise_and"}


def test_get_ops_returns_operators_in_the_dialect_of_its_argument():
    aten_ops, edge_ops = get_ops(aten.tril.default), get_ops(exir_ops.edge.aten.tril.default)
    assert aten_ops.keys() == edge_ops.keys() == KEYS
    assert (aten_ops["where"], edge_ops["where"]) == (aten.where.self, exir_ops.edge.aten.where.self)
    with pytest.raises(RuntimeError, match="only tril"):
        get_ops(aten.triu.default)


@pytest.mark.parametrize("diagonal", [-2, 0, 1, 2**40])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_standalone_pass_matches_eager(diagonal, dtype):
    x = torch.randint(3, (2, 4, 5)).to(dtype)
    module = export(lambda x: x.tril(diagonal), x).module()
    assert DecomposeTrilPass()(module).modified
    assert torch.equal(module(x), x.tril(diagonal))
    assert ("bitwise_and" if dtype == torch.bool else "where") in operators(module)
    assert not DecomposeTrilPass()(module).modified


def test_pass_runs_in_a_stock_edge_transform():
    x = torch.randn(4, 4)
    config = EdgeCompileConfig(preserve_ops=[aten.tril.default], _check_ir_validity=False)
    edge = to_edge(export(lambda x: x.tril(-1), x), compile_config=config)
    assert "tril" in operators(edge.exported_program())
    program = edge.transform([DecomposeTrilPass()]).exported_program()
    assert "tril" not in operators(program)
    assert torch.equal(run(program, x), x.tril(-1))


def test_constant_folding_must_follow_and_leaves_one_where():
    with pytest.raises(RewriteError, match="FoldConstants"):
        Pipeline([DecomposeTrilPass])
    program, _ = rewritten([DecomposeTrilPass, FoldConstants], lambda x: x.tril(1), torch.randn(4, 4))
    assert operators(program) == {"where": 1}


def test_rank_below_two_is_an_error():
    module = export(lambda x: x.exp(), torch.randn(4)).module()
    (node,) = module.graph.find_nodes(op="call_function", target=aten.exp.default)
    node.target = aten.tril.default
    with pytest.raises(RuntimeError, match="rank 2"):
        DecomposeTrilPass()(module)


@pytest.mark.parametrize(
    ("target", "precision", "function", "diagonal"),
    [
        (U55, "8a8w", torch.tril, -1),
        (U55, "16a8w", torch.triu, 2),
        ("ethos-u65-256", "8a8w", torch.triu, 270),
        (U85, "8a8w", torch.tril, 1),
        ("TOSA-1.0+INT", "8a8w", torch.triu, -270),
        (TOSA_FP, "fp32", torch.tril, 3),
    ],
)
def test_lowered_triangular_mask_is_exact(target, precision, function, diagonal):
    builder = case(lambda x: function(x, diagonal), lambda: 1 + torch.rand(300, 300))
    lowered, _, (x,) = lower_case(builder, target, precision)
    assert lowered.report.cpu_operators == []
    assert torch.equal(lowered.run(x) != 0, function(x, diagonal) != 0)


def test_fp_profile_zeroes_masked_infinities():
    lowered, _, _ = lower_case(case(torch.triu, (4, 4)), TOSA_FP, "fp32")
    assert torch.equal(lowered.run(torch.full((4, 4), torch.inf)), torch.full((4, 4), torch.inf).triu())
