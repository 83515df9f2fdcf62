"""`ReduceRank` merges axes, so that no tensor exceeds the target's `max_rank`."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import randn
from torch.export import Dim

from lowerkit.common.rewrite import Capabilities, Pipeline
from lowerkit.common.rules.rank import ReduceRank
from lowerkit.common.rules.simplify import Canonicalize, Simplify
from tests.cases.operators import windows
from tests.programs import export, operators, rewritten, run

PASSES = [Canonicalize, ReduceRank, Simplify]
DETERMINISTIC_SETTINGS = settings(max_examples=40, derandomize=True, database=None, deadline=None)
SHAPE = (2, 3, 2, 4, 2, 3)


def get_max_rank(program):
    values = torch.utils._pytree.tree_leaves([node.meta.get("val") for node in program.graph.nodes])
    return max(value.ndim for value in values if isinstance(value, torch.Tensor))


def reduce_rank(fn, *shapes, max_rank=4, edge=False):
    """Lower `fn` with flattened inputs and outputs, and assert that no intermediate tensor exceeds `max_rank`."""

    def run_flattened(*inputs):
        results = fn(*(x.view(shape) for x, shape in zip(inputs, shapes)))
        return [result.flatten() for result in torch.utils._pytree.tree_leaves(results)]

    inputs = [randn(math.prod(shape)) for shape in shapes]
    program, _ = rewritten(PASSES, run_flattened, *inputs, edge=edge, target=Capabilities(max_rank=max_rank))
    assert get_max_rank(program) <= max_rank
    return program


HIGH_RANK_FUNCTIONS = {
    "reverse": lambda x: x.permute(5, 4, 3, 2, 1, 0),
    "pointwise": lambda x: torch.where(x > 0, F.gelu(x), x.amax(1, keepdim=True)).clamp(max=1).double(),
    "masked_fill": lambda x: x.masked_fill(x[:1, :, :1] > 0, -2.0),
    "scalar_tensor": lambda x: x.half() * x.amax(),
    "sum": lambda x: x.sum((0, 2, -2)),
    "mean": lambda x: x.mean((1, 2), keepdim=True),
    "sum_of_all": lambda x: x.sum(),
    "unit_axis": lambda x: x[..., None].sum(-1),
    "var": lambda x: torch.var_mean(x, (1, 3, 5)),
    "norm": lambda x: torch.linalg.vector_norm(x, 3, (-1, 2)),
    "max": lambda x: x.max(3),
    "argmin": lambda x: (x.argmin(2), x.argmin()),
    "softmax": lambda x: x.softmax(3).log_softmax(-1).cumsum(0),
    "slice": lambda x: x[:, 1:, :, ::2, 1],
    "cat": lambda x: torch.cat([x, x[:, :, :, :1].exp()], 3),
    "split": lambda x: (x.split([1, 3], 3)[1], x.unbind(1), x.chunk(2, 2)),
    "topk": lambda x: (x.topk(2, 3), x.sort(1)),
    "index_select": lambda x: x.index_select(3, torch.tensor([3, 0])),
    "flip": lambda x: x.flip(0, 2, 4),
    "roll": lambda x: (x.roll((1, -1, 2), (1, 3, 5)), x.roll(5)),
    "expand": lambda x: x[:1, :, :1, :, :1].expand(2, *SHAPE),
    "repeat": lambda x: x.repeat(2, 1, 2, 1, 1, 2),
    "repeat_interleave": lambda x: x.repeat_interleave(2, 3),
    "pad": lambda x: F.pad(x, (1, 0, 0, 0, -1, 2), value=3.0),
    "layer_norm": lambda x: F.layer_norm(x, (2, 3)).tril(),
    "linear": lambda x: F.linear(x, torch.arange(6.0).view(2, 3)),
    "matmul": lambda x: x[:, :1] @ x[:, :, :, :1].mT,
    "pixel_shuffle": lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).exp(), 2),
}


@pytest.mark.parametrize("name", HIGH_RANK_FUNCTIONS)
def test_no_tensor_exceeds_max_rank(name):
    reduce_rank(HIGH_RANK_FUNCTIONS[name], SHAPE)


@pytest.mark.parametrize("name", ["reverse", "pointwise", "sum", "softmax", "slice", "cat", "expand"])
def test_no_tensor_exceeds_max_rank_in_edge_graph(name):
    reduce_rank(HIGH_RANK_FUNCTIONS[name], SHAPE, edge=True)


@DETERMINISTIC_SETTINGS
@given(st.lists(st.integers(1, 3), min_size=5, max_size=8), st.sampled_from([4, 5]), st.data())
def test_generated_permute_broadcast_and_reduction_stay_within_max_rank(shape, max_rank, data):
    order = data.draw(st.permutations(range(len(shape))))
    axes = data.draw(st.lists(st.sampled_from(order), min_size=1, unique=True))
    a, b = ([data.draw(st.sampled_from([size, 1])) for size in shape] for _ in range(2))

    def apply_ops(x, a, b):
        return (x.permute(order), (a - b).permute(order), (x * a).amax(axes))

    reduce_rank(apply_ops, shape, a, b, max_rank=max_rank)


@pytest.mark.parametrize("max_rank", [4, 5])
def test_window_partition_remains_one_permute(max_rank):
    program, _ = rewritten(PASSES, windows, randn(2, 8, 8, 4), target=Capabilities(max_rank=max_rank))
    assert get_max_rank(program) == 4
    assert operators(program)["permute"] == 2


def test_patchify_needs_two_permutes_at_rank_four():
    program = reduce_rank(lambda x: x.permute(0, 2, 4, 3, 5, 1), (2, 3, 4, 2, 4, 2))
    assert operators(program)["permute"] == 2


@pytest.mark.parametrize("has_kernel", [False, True])
def test_pixel_shuffle_is_preserved_if_target_has_kernel(has_kernel):
    target = Capabilities(max_rank=5, has_pixel_shuffle=has_kernel)
    program, _ = rewritten(PASSES, lambda x: F.pixel_shuffle(x, 2), randn(1, 8, 3, 3), target=target)
    assert ("pixel_shuffle" in operators(program)) == has_kernel


def test_axes_within_max_rank_are_not_merged():
    assert get_max_rank(reduce_rank(HIGH_RANK_FUNCTIONS["softmax"], SHAPE, max_rank=6)) == 6


def test_dynamic_shape_is_declined_with_reason():
    program = export(HIGH_RANK_FUNCTIONS["reverse"], randn(SHAPE), dynamic_shapes={"inputs": ({0: Dim("batch")},)})
    pipeline, x = Pipeline([ReduceRank], target=Capabilities(max_rank=5)), randn(5, *SHAPE[1:])
    torch.testing.assert_close(run(pipeline(program), x), HIGH_RANK_FUNCTIONS["reverse"](x))
    assert any("static shapes" in event.reason for event in pipeline.journal.declined)
