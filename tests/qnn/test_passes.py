"""The public passes, called directly and from a pass manager."""

import math

import pytest
import torch
from executorch.exir.pass_manager import PassManager

from lowerkit import qnn
from tests.cases import case
from tests.programs import export, operators
from tests.qnn.assertions import generate_sample

CASES = {
    "einsum": (
        qnn.DecomposeEinsum,
        case(lambda a, b: torch.einsum("bqhgd,bkhd->bhgqk", a, b), (2, 6, 2, 3, 8), (2, 5, 2, 8)),
    ),
    "einsum_weight": (
        qnn.DecomposeEinsum,
        case(lambda x, w: torch.einsum("bd,dhk", x, w), (2, 8), weights=[(8, 3, 4)]),
    ),
    "einsum_repeated_operand": (qnn.DecomposeEinsum, case(lambda x: torch.einsum("ij,kj->ik", x, x), (4, 8))),
    "triu": (qnn.DecomposeTriu, case(lambda x: x.triu(), (2, 5, 7))),
    "triu_positional": (qnn.DecomposeTriu, case(lambda x: x.triu(-2), (5, 7))),
    "triu_keyword": (qnn.DecomposeTriu, case(lambda x: torch.triu(x, diagonal=3), (5, 7))),
    "cdist": (qnn.DecomposeCDist, case(torch.cdist, (2, 1, 5, 8), (3, 4, 8))),
    "cdist_inf": (qnn.DecomposeCDist, case(lambda a, b: torch.cdist(a, b, math.inf), (5, 8), (4, 8))),
    "cdist_forward": (
        qnn.DecomposeCDist,
        case(lambda a, b: torch.ops.aten._cdist_forward(a, b, 1.0, None), (5, 8), (4, 8)),
    ),
}
REPLACED_OPS = {"einsum", "triu", "cdist", "_cdist_forward"}


@pytest.mark.parametrize("use_pass_manager", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_pass_replaces_its_operator_and_is_idempotent(name, use_pass_manager):
    pass_class, builder = CASES[name]
    model, _, inputs = generate_sample(builder)
    run_pass = PassManager([pass_class()]) if use_pass_manager else pass_class()
    result = run_pass(export(model, *inputs).module(check_guards=False))
    assert result.modified
    assert REPLACED_OPS.isdisjoint(operators(result.graph_module))
    nodes = [node for node in result.graph_module.graph.nodes if node.op == "call_function"]
    assert all(node.meta["val"].ndim <= 5 and "Scalar" not in str(node.target) for node in nodes)
    torch.testing.assert_close(result.graph_module(*inputs), model(*inputs))
    assert not pass_class()(result.graph_module).modified


def test_pass_preserves_other_operators():
    x = torch.randn(4, 4)
    program = export(lambda x: torch.cdist(torch.einsum("ij,jk", x, x).triu(), x).tril(), x)
    for pass_class, replaced_op in (
        (qnn.DecomposeEinsum, "einsum"),
        (qnn.DecomposeTriu, "triu"),
        (qnn.DecomposeCDist, "cdist"),
    ):
        remaining_ops = operators(pass_class()(program.module(check_guards=False)).graph_module)
        assert {"einsum", "triu", "cdist", "tril"} - set(remaining_ops) == {replaced_op}


def test_stock_quantizer_annotates_decomposed_einsum():
    qnn.use_sdk()
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer

    model, _, inputs = generate_sample(CASES["einsum"][1])
    module = qnn.DecomposeEinsum()(export(model, *inputs).module(check_guards=False)).graph_module
    nodes = [node for node in QnnQuantizer().annotate(module).graph.nodes if node.op == "call_function"]
    assert nodes
    assert all(node.meta["quantization_annotation"].output_qspec for node in nodes)
