import pytest
import torch

from lowerkit.common import Pipeline, Simplify
from tests.programs import export, operators, rewritten

X = torch.arange(24.0).reshape(2, 3, 4).cos()


def update_whole_tensor(x):
    y = x * 2
    before = y.sum()
    return y.add_(1).relu_() + before, y


def update_slices(x):
    y = x.exp()
    row = y[0]
    y[:, 1:] = x[:, :2]
    y[..., 0] *= 3
    return row + 1, y


def update_views(x):
    y = x.exp()
    flat = y.view(-1)
    y.permute(2, 0, 1)[1].zero_()
    y.transpose(0, 1).mul_(2)
    return flat * 1


def update_copying_reshape(x):
    y = x.exp()
    y.transpose(0, 2).reshape(-1).zero_()
    return y


def update_two_tensors(x):
    a, b = x.exp(), x.sin()
    b.add_(a)
    a.mul_(b)
    b[0] = a[1]
    a.sub_(b[1])
    return a, b


def update_with_promotion(x):
    return x.half().add_(x), (x > 0).__iand__(x < 0.5)


def update_constant(x):
    mask = torch.zeros(3, 4)
    before_update = x + mask.exp()
    mask[1:, :2] = 5
    return before_update + mask.exp()


def fill_diagonal(x):
    return x[0].exp().fill_diagonal_(torch.inf)


@pytest.mark.parametrize(
    "fn",
    [
        update_whole_tensor,
        update_slices,
        update_views,
        update_copying_reshape,
        update_two_tensors,
        update_with_promotion,
        update_constant,
        fill_diagonal,
    ],
)
def test_updates_of_intermediates_are_functionalized(fn):
    program, _ = rewritten([Simplify], fn, X)
    assert not [node for node in program.graph.nodes if getattr(node.target, "_schema", None) and node.is_impure()]


def update_split(x):
    y = x.exp()
    copy = y.clone()
    y.split(1)[0].zero_()
    return y.sin(), copy.sin(), y.sin()


def read_as_strided(x):
    return x.transpose(0, 2).contiguous().transpose(0, 2).as_strided((2, 3), (1, 5))


def update_input(x):
    copy, before_update = x.clone(), (x * 1).permute(1, 0, 2)
    x[0].mul_(2)
    return copy + 0, before_update.permute(1, 0, 2), x.sin()


@pytest.mark.parametrize("fn", [update_split, read_as_strided, update_input])
def test_no_rule_matches_across_remaining_update(fn):
    program, _ = rewritten([Simplify], fn, X.clone())
    assert operators(program).keys() & {"zero_", "as_strided", "mul_"}


class Cache(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3, 4))

    def forward(self, x):
        before = self.total.exp()
        with torch.no_grad():
            self.total[1:].add_(x)
        return before + self.total.exp()


@pytest.mark.parametrize("edge", [False, True])
def test_a_mutated_buffer_is_never_folded(edge):
    module, eager = Pipeline([Simplify])(export(Cache(), X[0, 0], edge=edge)).module(), Cache()
    for row in X[0]:
        torch.testing.assert_close(module(row), eager(row))


def test_a_buffer_that_another_method_updates_is_never_folded():
    program = export(lambda x, w: x + w.exp(), X, weights=[X])
    assert "exp" in operators(Pipeline([Simplify], state=frozenset(["weights.0"]))(program))


def test_random_ops_are_neither_merged_nor_folded():
    program = Pipeline([Simplify])(export(lambda x: x + torch.rand(4) - torch.rand(4), X))
    assert operators(program)["rand"] == 2
