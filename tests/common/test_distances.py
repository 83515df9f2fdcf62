"""Distance operators and their hand-written equivalents, compared with eager."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from torch import cdist, randn
from torch.export import Dim

from lowerkit.common.errors import InputError
from lowerkit.common.rewrite import Capabilities, Pipeline, aten
from lowerkit.common.rules.contractions import LowerContractions
from lowerkit.common.rules.distances import LowerDistances
from lowerkit.common.rules.simplify import Canonicalize, Simplify
from tests.programs import export, operators, rewritten, run

PASSES = [Canonicalize, LowerDistances, LowerContractions, Simplify]
DISTANCE_OPS = {"cdist", "_cdist_forward", "pdist", "_pdist_forward", "pairwise_distance", "cosine_similarity"}
DISTANCE_OPS |= {"linalg_vector_norm", "linalg_norm", "norm", "dist"}
SETTINGS = [("fp32", False), ("fp16", True), ("8a8w", True)]
EXACT, GRAM = "donot_use_mm_for_euclid_dist", "use_mm_for_euclid_dist"


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def lower_distances(fn, *inputs, sums_any_axis=True, is_calibrated=True, **options):
    """Return the lowered program, after comparing it with eager, and the reasons that the rules recorded."""
    target = Capabilities(max_rank=4, sums_any_axis=sums_any_axis)
    options.setdefault("calibration", [inputs] if is_calibrated else None)
    program, journal = rewritten(PASSES, fn, *inputs, target=target, tolerance=2e-4, **options)
    assert not DISTANCE_OPS & set(operators(program))
    return program, " ".join(event.reason for event in journal.events)


def run_in_fp16(program, *inputs):
    """Run `program` with every value rounded to float16, as an accelerator stores it."""

    class Fp16Interpreter(torch.fx.Interpreter):
        def run_node(self, node):
            value = super().run_node(node)
            return value.half().float() if torch.is_tensor(value) and value.is_floating_point() else value

    return torch.utils._pytree.tree_leaves(Fp16Interpreter(program.module(check_guards=False)).run(*inputs))[0]


def subtract_pairwise(a, b):
    return a[..., :, None, :] - b[..., None, :, :]


DISTANCE_FUNCTIONS = {
    **{f"p={p}": lambda a, b, p=p: cdist(a, b, p) for p in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, inf)},
    "gram": lambda a, b: cdist(a, b, compute_mode=GRAM),
    "exact": lambda a, b: cdist(a, b, compute_mode=EXACT),
    "forward": lambda a, b: aten._cdist_forward(a, b, 2.0, None),
    "broadcast": lambda a, b: cdist(a[:, None], b),
    "unbatched": lambda a, b: cdist(a[0], b),
    "one_point": lambda a, b: cdist(a[:, :1], b),
    "one_feature": lambda a, b: cdist(a[..., :1], b[..., :1], compute_mode=GRAM),
    "no_points": lambda a, b: cdist(a[:, :0], b),
    "no_features": lambda a, b: cdist(a[..., :0], b[..., :0]),
    "pdist": lambda a, b: (F.pdist(a[0]), F.pdist(b[0], 3), F.pdist(b.flatten(0, 1), 1), F.pdist(a[0, :1])),
    "pairwise": lambda a, b: (F.pairwise_distance(a, b[:, :12]), F.pairwise_distance(a[0, 0], b, 3, 0.1, True)),
    "pairwise_broadcast": lambda a, b: F.pairwise_distance(a[:, :, None], b[:, None]),
    "cosine": lambda a, b: (F.cosine_similarity(a, b[:, :12]), F.cosine_similarity(a, b[0, 0, :1], -1, 3.0)),
    "cosine_broadcast": lambda a, b: F.cosine_similarity(a[:, :, None], b[:, None], -1),
    "norm": lambda a, b: subtract_pairwise(a, b).norm(dim=-1),
    "norm_of_two_axes": lambda a, b: torch.linalg.vector_norm(subtract_pairwise(a, b), 3, (0, -1), keepdim=True),
    "linalg_norm": lambda a, b: torch.linalg.norm(subtract_pairwise(a, b), inf, -1),
    "dist": lambda a, b: torch.dist(a, b[:, :12], 3),
    "squares": lambda a, b: subtract_pairwise(a, b).square().sum(-1),
    "root": lambda a, b: (subtract_pairwise(a, b) ** 2).sum(-1, keepdim=True) ** 0.5,
    "mean": lambda a, b: subtract_pairwise(a, b).pow(2).mean(-1).sqrt(),
    "manhattan": lambda a, b: subtract_pairwise(a, b).abs().sum(-1),
    "chebyshev": lambda a, b: subtract_pairwise(a, b).abs().amax(-1),
    "cubes": lambda a, b: subtract_pairwise(a, b).abs().pow(3).sum(-1).pow(1 / 3),
    "channels_first": lambda a, b: (a.mT[..., None] - b.mT[:, :, None]).pow(2).sum(1),
    "argmin": lambda a, b: cdist(a, b).argmin(-1),
    "argmin_of_rows": lambda a, b: cdist(a, b)[1].T.argmin(-1, keepdim=True),
    "argmin_transposed": lambda a, b: cdist(a, b).mT.argmin(-1),
    "argmin_of_batch": lambda a, b: cdist(a, b).argmin(0),
    "argmin_of_all": lambda a, b: cdist(a, b).argmin(),
    "farthest": lambda a, b: cdist(a, b).max(-1).indices,
    "min": lambda a, b: cdist(a, b, 3.0).min(1),
    "chamfer": lambda a, b: (lambda d: d.amin(1).mean() + d.amin(2).mean())(cdist(a, b)),
    "topk": lambda a, b: cdist(a, b).topk(3, largest=False),
    "topk_negated": lambda a, b: (-subtract_pairwise(a, b).pow(2).sum(-1)).topk(3),
    "topk_indices": lambda a, b: ((-cdist(a, b)).topk(3).indices, cdist(b, a).topk(3, largest=False).indices),
    "argsort": lambda a, b: (cdist(a, b).argsort(-1), cdist(b, a).sort(-1, descending=True).indices),
    "also_returned": lambda a, b: (lambda d: (d, d.argmin(-1)))(cdist(a, b)),
    "negated_square": lambda a, b: (-cdist(a, b)) ** 2,
}


@pytest.mark.parametrize("name", DISTANCE_FUNCTIONS)
def test_lowered_distance_matches_eager(name):
    for precision, sums_any_axis in SETTINGS:
        lower_distances(
            DISTANCE_FUNCTIONS[name], randn(2, 12, 8), randn(2, 40, 8), precision=precision, sums_any_axis=sums_any_axis
        )


@pytest.mark.parametrize("name", ["p=2.0", "gram", "argmin", "topk", "cosine_broadcast"])
@pytest.mark.parametrize("precision", ["fp16", "8a8w"])
def test_either_point_set_may_be_constant(name, precision):
    fn, x, w = DISTANCE_FUNCTIONS[name], randn(1, 40, 32) + 3, randn(1, 50, 32) + 3
    lower_distances(fn, x, weights=[w], precision=precision)
    lower_distances(lambda x, w: fn(w, x), x, weights=[w], precision=precision)


@pytest.mark.parametrize("name", ["p=2.0", "p=3.0", "squares", "mean", "min", "topk", "pdist", "pairwise", "cosine"])
def test_small_points_are_amplified_before_they_are_squared(name):
    fn, inputs = DISTANCE_FUNCTIONS[name], (randn(2, 12, 8) / 500, randn(2, 40, 8) / 500)
    program, _ = lower_distances(fn, *inputs, precision="8a8w")
    torch.testing.assert_close(run(program, *inputs), fn(*inputs), rtol=1e-3, atol=1e-7)
    maxima = []

    class Observer(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            value = super().call_function(target, args, kwargs)
            if target is aten.pow.Tensor_Scalar:
                maxima.append(value.amax())
            return value

    Observer(program.module(check_guards=False)).run(*inputs)
    assert maxima[0] > 0.5


@pytest.mark.parametrize("name", ["p=1.0", "p=2.0", "gram", "argmin"])
def test_distance_in_edge_graph_matches_eager(name):
    lower_distances(DISTANCE_FUNCTIONS[name], randn(2, 6, 8), randn(2, 5, 8), edge=True)


INPUT_TRANSFORMS = {
    "large": lambda a, b: (a * 3000, b * 3000),
    "small": lambda a, b: (a / 1000, b / 1000),
    "offset": lambda a, b: (a + 100, b + 100),
    "near": lambda a, b: (a, a + b / 100),
    "outlier": lambda a, b: (a / 100, (b / 100).index_fill(0, torch.tensor(0), 5000)),
}


@pytest.mark.parametrize("data", INPUT_TRANSFORMS)
@pytest.mark.parametrize("name", ["p=2.0", "p=4.0", "root", "mean", "norm", "pairwise_broadcast"])
def test_fp16_is_accurate_outside_calibrated_range(name, data):
    calibration_inputs = randn(1, 32, 16), randn(1, 32, 16)
    program, _ = lower_distances(DISTANCE_FUNCTIONS[name], *calibration_inputs, precision="fp16")
    a, b = (x[None].half().float() for x in INPUT_TRANSFORMS[data](calibration_inputs[0][0], calibration_inputs[1][0]))
    expected = DISTANCE_FUNCTIONS[name](a.double(), b.double()).float()
    torch.testing.assert_close(run_in_fp16(program, a, b), expected, rtol=5e-3, atol=0)


@pytest.mark.parametrize("data", ["large", "small", "offset"])
def test_requested_gram_form_is_centered_and_scaled(data):
    a, b = (x.half().float() for x in INPUT_TRANSFORMS[data](randn(32, 16), randn(32, 16)))
    program, reasons = lower_distances(DISTANCE_FUNCTIONS["gram"], randn(32, 16), randn(32, 16), precision="fp16")
    assert "compute_mode" in reasons
    torch.testing.assert_close(run_in_fp16(program, a, b), cdist(a, b, compute_mode=EXACT), rtol=1e-2, atol=0)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("p", [0.0, 0.5, 1.0, 2.0, 3.0])
def test_nonfinite_point_affects_only_its_own_distances(p, precision):
    a, b = randn(5, 4), randn(6, 4)
    a[0, 1], b[2, 0], b[3], b[4] = inf, nan, a[3], 0
    lower_distances(lambda a, b: cdist(a, b, p), a, b, precision=precision)


def test_infinite_point_does_not_affect_centering():
    a, b = randn(5, 4), randn(6, 4)
    program, _ = lower_distances(DISTANCE_FUNCTIONS["gram"], a, b, precision="fp16")
    b[0, 0] = inf
    torch.testing.assert_close(run(program, a, b)[:, 1:], cdist(a, b[1:]))


def test_zero_vector_has_zero_cosine_similarity_in_fp16():
    a, b = randn(3, 8) * 1000, randn(3, 8)
    a[1] = 0
    program, _ = lower_distances(F.cosine_similarity, a, b, precision="fp16")
    torch.testing.assert_close(run_in_fp16(program, a, b), F.cosine_similarity(a, b), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("precision", "mode", "data", "expected"),
    [
        ("8a8w", None, lambda a, b: (a, b), "chose the Gram form"),
        ("8a8w", None, lambda a, b: (a + 5, b + 5), "chose the centered Gram form"),
        ("8a8w", None, lambda a, b: (a, torch.cat([a[:64], b[64:]])), "chose differences"),
        ("8a8w", EXACT, lambda a, b: (a, b), "chose differences"),
        ("fp16", None, lambda a, b: (a, b), "chose differences"),
    ],
)
def test_journal_records_selected_form(precision, mode, data, expected):
    options = {"compute_mode": mode} if mode else {}
    inputs = data(randn(128, 64), randn(128, 64))
    pipeline = Pipeline(PASSES, precision=precision, calibration=[inputs])
    program = pipeline(export(lambda a, b: cdist(a, b, **options), *inputs))
    assert any(event.reason.startswith(f"{expected}, because") for event in pipeline.journal.events)
    assert ("matmul" in operators(program)) == ("Gram" in expected)


@pytest.mark.parametrize("precision", ["8a8w", "fp16"])
@pytest.mark.parametrize(
    "fn", [DISTANCE_FUNCTIONS["argmin"], lambda x, w: subtract_pairwise(x, w).pow(2).sum(-1).min(-1).indices]
)
def test_codebook_search_becomes_one_linear(fn, precision):
    program, _ = lower_distances(fn, randn(256, 64), weights=[randn(128, 64)], precision=precision)
    assert set(operators(program)) - {"reshape"} == {"linear", "argmax"}


def test_codebook_with_close_entries_uses_differences_in_fp16():
    codebook = randn(128, 64)
    codebook[1] = codebook[0] + 0.01
    program, _ = lower_distances(DISTANCE_FUNCTIONS["argmin"], randn(256, 64), weights=[codebook], precision="fp16")
    assert run_in_fp16(program, codebook[1].expand(256, -1)).eq(1).all()


def test_16a8w_selects_differences_over_8_bit_codebook():
    _, reasons = lower_distances(cdist, randn(64, 64), weights=[randn(128, 64)], precision="16a8w")
    assert "chose differences" in reasons


@pytest.mark.parametrize("fn", [DISTANCE_FUNCTIONS["argmin"], lambda a, b: cdist(a, b)[0].square()])
def test_unneeded_root_is_omitted(fn):
    assert not {"sqrt", "pow"} & set(operators(lower_distances(fn, randn(1, 6, 4), randn(1, 5, 4))[0]))


def test_root_is_computed_after_amin():
    program, _ = lower_distances(lambda a, b: cdist(a, b).amin(-1), randn(6, 4), randn(5, 4))
    (root,) = program.graph.find_nodes(op="call_function", target=aten.sqrt.default)
    assert root.meta["val"].numel() == 6


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b: (a - a.mean(-1, keepdim=True)).pow(2).mean(-1).sqrt(),
        lambda a, b: subtract_pairwise(a, b).pow(3).sum(-1),
        lambda a, b: subtract_pairwise(a, b).sum(-1),
        lambda a, b: (a - b[0]).norm(),
        lambda a, b: torch.linalg.norm(subtract_pairwise(a, b), 1, (-2, -1)),
        lambda a, b: torch.linalg.vector_norm(subtract_pairwise(a, b), -1, -1),
    ],
)
def test_non_distance_expression_is_not_rewritten(fn):
    assert not rewritten([LowerDistances], fn, randn(6, 4), randn(5, 4))[1].fired


@pytest.mark.parametrize("name", ["p=2.0", "gram", "root", "argmin", "cosine_broadcast"])
def test_dynamic_sizes_are_preserved(name):
    shapes = {"inputs": ({1: Dim("n", max=20)}, {1: Dim("m", max=20)})}
    program = export(DISTANCE_FUNCTIONS[name], randn(2, 6, 8), randn(2, 5, 8), dynamic_shapes=shapes)
    program = Pipeline(PASSES, precision="fp16", target=Capabilities(sums_any_axis=True))(program)
    assert not DISTANCE_OPS & set(operators(program))
    a, b = randn(2, 3, 8), randn(2, 17, 8)
    torch.testing.assert_close(run(program, a, b), DISTANCE_FUNCTIONS[name](a, b))


@pytest.mark.parametrize("name", ["exact", "p=3.0", "root", "topk"])
@pytest.mark.parametrize("precision", ["fp16", "8a8w"])
def test_pipeline_is_idempotent(name, precision):
    inputs = randn(1, 64, 8), randn(1, 64, 8)
    program, _ = lower_distances(DISTANCE_FUNCTIONS[name], *inputs, precision=precision)
    second_pipeline = Pipeline(PASSES, precision=precision, calibration=[inputs])
    second_pipeline(program)
    assert not second_pipeline.journal.fired


def test_negative_p_raises_torch_error_message():
    module = export(cdist, randn(3, 2), randn(4, 2)).module(check_guards=False)
    (node,) = module.graph.find_nodes(op="call_function", target=aten.cdist.default)
    node.args = (*node.args[:2], -1.0)
    with pytest.raises(RuntimeError) as eager:
        cdist(randn(3, 2), randn(4, 2), -1.0)
    with pytest.raises(InputError, match=str(eager.value)):
        LowerDistances()(module)
