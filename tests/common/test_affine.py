import pytest
import torch
import torch.nn.functional as F

from lowerkit.common.rewrite import GraphModulePass
from lowerkit.common.rules.affine import AFFINE_RULES
from lowerkit.common.rules.simplify import Canonicalize
from lowerkit.common.rules.slices import SLICE_RULES
from tests.programs import operators, rewritten


class FoldAffineAndSlices(GraphModulePass):
    rules = (*Canonicalize.rules, *SLICE_RULES, *AFFINE_RULES)


def fold_affine(fn, *weights, x=None):
    torch.manual_seed(0)
    x = torch.randn(2, 6, 8) if x is None else x
    weights = [1 + torch.rand(weight) / 4 if isinstance(weight, tuple) else weight for weight in weights]
    result, journal = rewritten(
        [FoldAffineAndSlices], fn, x, weights=weights, precision="8a8w", calibration=[(x,)], tolerance=1e-3
    )
    return operators(result), journal


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w, g: F.linear(x * g + g, w),
        lambda x, w, g: F.linear((g * x - 2).reshape(12, 8), w, g),
        lambda x, w, g: (F.linear(x, w) + g) / g,
        lambda x, w, g: F.linear(x, w, g).view(2, 6, 2, 4).transpose(1, 2) * -0.5,
    ],
)
def test_scales_and_shifts_fold_into_linear(fn):
    assert fold_affine(fn, (8, 8), (8,))[0].keys() <= {"linear", "reshape", "permute"}


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w, g: (F.linear(y := x * g, w), y),
        lambda x, w, g: ((y := F.linear(x, w)) * g, y),
        lambda x, w, g: F.linear(x * g[:6, None], w),
        lambda x, w, g: F.linear(x, w) * torch.inf,
    ],
)
def test_unfoldable_scale_is_preserved(fn):
    assert fold_affine(fn, (8, 8), (8,))[0]["mul"] == 1


def test_outlier_scale_is_not_folded_into_quantized_weight():
    scale = torch.tensor([500.0, *[1.0] * 7])
    op_counts, journal = fold_affine(lambda x, w, g: F.linear(x * g, w), (8, 8), scale, x=torch.randn(6, 8) / scale)
    assert op_counts["mul"] == 1
    assert any("quantized weights" in event.reason for event in journal.events)


def test_moderate_scale_folds_into_weight_with_zero_row():
    weight = torch.linspace(-1, 1, 64).view(8, 8).index_fill(0, torch.tensor(0), 0)
    op_counts, _ = fold_affine(lambda x, w, g: F.linear(x * g, w), weight, torch.linspace(1, 2, 8))
    assert op_counts == {"linear": 1}


@pytest.mark.parametrize(
    "split_projection",
    [
        lambda y: y.chunk(3, -1),
        lambda y: y.view(2, 6, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(),
        lambda y: [y.unflatten(-1, (3, 8)).movedim(2, 0)[i] for i in (0, 1, -1)],
    ],
)
def test_fused_qkv_projection_is_split_and_absorbs_score_scale(split_projection):
    def compute_attention(x, w):
        q, k, v = split_projection(F.linear(x, w))
        return (q @ k.mT / 32).softmax(-1) @ v

    op_counts, _ = fold_affine(compute_attention, (24, 8))
    assert op_counts["linear"] == 3
    assert not {"slice", "mul", "div"} & op_counts.keys()
