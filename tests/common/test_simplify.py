import pytest
import torch
import torch.nn.functional as F

from lowerkit.common import Pipeline, Simplify
from tests.programs import export, operators, rewritten, run

X = torch.arange(24.0).reshape(2, 3, 4).cos()

SIMPLIFICATIONS = {
    "permutes": (lambda x: x.transpose(0, -1).movedim(1, 0).mT.relu(), {"permute": 1, "relu": 1}),
    "inverse_permutes": (lambda x: x.permute(-1, 0, 1).permute(1, 2, 0).relu(), {"relu": 1}),
    "reshapes": (lambda x: x.flatten().unsqueeze(0).view(4, 6).relu(), {"reshape": 1, "relu": 1}),
    "unit_axes": (lambda x: x[None].transpose(0, 2).transpose(0, 1).relu(), {"reshape": 1, "relu": 1}),
    "across_reshape": (lambda x: x.permute(2, 0, 1).reshape(4, 6).T.relu(), {"reshape": 1, "relu": 1}),
    "around_pointwise": (lambda x: (x.mT.exp() * torch.arange(3.0) + x.mT).mT, {"exp": 1, "mul": 1, "add": 1}),
    "around_softmax": (lambda x: x.mT.softmax(1).mT, {"softmax": 1}),
    "slices": (lambda x: x.flatten()[2:20:2][-7:5], {"reshape": 1, "slice": 1}),
    "slice_of_cat": (lambda x: torch.cat([x, x.exp()], -1)[..., 5:7], {"exp": 1, "slice": 1}),
    "empty_cat_operands": (lambda x: torch.concat([x[:0], x.exp(), torch.empty(0)]), {"exp": 1}),
    "identity_arithmetic": (lambda x: (F.dropout(x, training=False).float().contiguous() * 1 + 0).exp(), {"exp": 1}),
    "expand": (lambda x: x[:1].expand_as(x) * x, {"slice": 1, "mul": 1}),
    "common_subexpression": (lambda x: x.exp() + x.exp(), {"exp": 1, "add": 1}),
    "unequal_scalars": (lambda x: (x.int() * 2, x.int() * 2.0), {"_to_copy": 1, "mul": 2}),
    "dead_code": (lambda x: (x.sin().cos(), x.exp())[1], {"exp": 1}),
    "constants": (lambda x: x * (torch.ones_like(x).cumsum(1) + x.new_ones(4).type_as(x)), {"mul": 1}),
}


@pytest.mark.parametrize(("fn", "expected_ops"), SIMPLIFICATIONS.values(), ids=SIMPLIFICATIONS)
def test_simplified_graph_has_expected_ops(fn, expected_ops):
    program, _ = rewritten([Simplify], fn, X)
    assert operators(program) == expected_ops


@pytest.mark.parametrize("fn", [fn for fn, _ in SIMPLIFICATIONS.values()], ids=SIMPLIFICATIONS)
def test_simplified_edge_graph_matches_eager(fn):
    program, journal = rewritten([Simplify, Simplify], fn, X, edge=True)
    assert not journal.passes[1].fired
    assert len(program.graph.nodes) <= journal.passes[0].nodes_before


def count_constant_bytes(program):
    return sum(tensor.nbytes for tensor in {**program.state_dict, **program.constants}.values())


def test_broadcast_constant_is_stored_unexpanded():
    x = torch.randn(512, 512)
    program, _ = rewritten([Simplify], lambda x: torch.cat([x, torch.arange(512.0).repeat(512, 1) + 1]), x)
    assert count_constant_bytes(program) == 512 * 4


def test_constant_much_larger_than_its_sources_is_not_folded():
    row = torch.randn(1024)
    program, journal = rewritten([Simplify], lambda x, w: x + w[:, None] * w, row, weights=[row])
    assert count_constant_bytes(program) <= 2 * row.nbytes
    assert "4 MB" in journal.declined[0].reason


def test_quantized_weight_is_not_folded():
    def multiply_by_dequantized_weight(x, w):
        return x @ torch.ops.quantized_decomposed.dequantize_per_tensor(w, 0.1, 0, -128, 127, torch.int8).T

    program, _ = rewritten([Simplify], multiply_by_dequantized_weight, X, weights=[torch.ones(5, 4, dtype=torch.int8)])
    assert count_constant_bytes(program) == 20


def test_equal_masks_are_stored_once():
    def apply_masks(x, *masks):
        for mask in masks:
            x = x.sin() * mask + torch.ones(64, 64).tril()
        return x

    program, _ = rewritten(
        [Simplify], apply_masks, torch.randn(64, 64), weights=[torch.ones(64, 64).tril() for _ in range(3)]
    )
    assert count_constant_bytes(program) == 64 * 64 * 4


def test_output_does_not_alias_input():
    program, _ = rewritten([Simplify], lambda x: (x * 1, x.clone()), X)
    assert all(result.data_ptr() != X.data_ptr() for result in program.module()(X))


def test_folded_empty_constant_has_declared_shape():
    program = export(lambda x, w: (x + 1, F.pixel_unshuffle(w, 2)), torch.ones(1), weights=[torch.ones(3, 2, 2, 0)])
    assert run(Pipeline([Simplify])(program), torch.ones(1))[1].shape == (3, 8, 1, 0)
