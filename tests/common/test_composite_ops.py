import pytest
import torch
import torch.nn.functional as F

from lowerkit.common.rewrite import GraphModulePass, aten
from lowerkit.common.rules.composite_ops import create_decomposition_rule
from tests.programs import operators, rewritten


class DecomposeCompositeOps(GraphModulePass):
    rules = (create_decomposition_rule(lambda edit: edit.root.is_a(aten.silu), name="decompose_all_but_silu"),)


@pytest.mark.parametrize(
    ("name", "fn"),
    [
        ("logsumexp", lambda x: x.logsumexp(-1)),
        ("cosine_similarity", lambda x: F.cosine_similarity(x, x[0], -1)),
        ("mish", F.mish),
        ("aminmax", lambda x: tuple(x.aminmax(dim=1))),
        ("upsample_linear1d", lambda x: F.interpolate(x, size=11, mode="linear")),
        ("addcmul", lambda x: torch.addcmul(x, x, x, value=2)),
    ],
)
def test_decomposition_matches_eager(name, fn):
    program, _ = rewritten([DecomposeCompositeOps], fn, torch.randn(2, 3, 4))
    assert name not in operators(program)
    assert not any(op_name.endswith("_") for op_name in operators(program))


def test_equal_scalars_of_different_types_are_traced_separately():
    rewritten([DecomposeCompositeOps], lambda x: (torch.rsub(x, 1), torch.rsub(x, 1.0)), torch.arange(4))


@pytest.mark.parametrize(
    ("fn", "expected"), [(torch.tanh, {}), (F.silu, {}), (F.hardswish, {"decompose_all_but_silu": 1})]
)
def test_only_unsupported_composite_op_is_decomposed(fn, expected):
    _, journal = rewritten([DecomposeCompositeOps], fn, torch.randn(4))
    assert journal.fired == expected
