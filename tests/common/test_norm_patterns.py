"""Matching hand-written RMSNorm."""

import pytest
import torch

from lowerkit.common.patterns.norms import match_mean_square, match_rms_norm
from lowerkit.common.rewrite import GraphModulePass, aten, rule
from tests.programs import operators, rewritten


@rule(aten.mul, aten.div)
def fuse_rms_norm(edit):
    match = match_rms_norm(edit.root)
    return match and edit.call(aten.rms_norm, match.input, match.input.shape[-1:], None, match.eps)


@rule(aten.add, aten.mean)
def convert_mean_square_to_norm(edit):
    match = edit.root.output.is_output and match_mean_square(edit.root.output)
    if not match:
        return None
    norm = edit.call(aten.linalg_vector_norm, match.input, 2, [-1], True)
    return edit.add(edit.div(edit.mul(norm, norm), match.input.shape[-1]), match.eps)


class FuseRmsNorm(GraphModulePass):
    rules = (fuse_rms_norm,)


class ConvertMeanSquare(GraphModulePass):
    rules = (convert_mean_square_to_norm,)


def compute_mean_square(x):
    return x.pow(2).mean(-1, keepdim=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * torch.rsqrt(compute_mean_square(x) + 0.1),
        lambda x: (x.square().mean(-1, keepdim=True) + 0.2) ** -0.5 * x,
        lambda x: x / ((x * x).mean(1, keepdim=True) + 0.3).sqrt(),
    ],
)
def test_rms_norm_is_matched_with_its_input_and_eps(function):
    program, _ = rewritten([FuseRmsNorm], function, torch.randn(4, 4))
    assert operators(program) == {"rms_norm": 1}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.exp() * torch.rsqrt(compute_mean_square(x) + 0.1),
        lambda x: x * torch.sqrt(compute_mean_square(x) + 0.1),
        lambda x: torch.sqrt(compute_mean_square(x) + 0.1) / x,
        lambda x: x * torch.rsqrt(compute_mean_square(x).add(0.1, alpha=2)),
        lambda x: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 0.1),
        lambda x: x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 0.1),
        lambda x: x * torch.rsqrt(x.pow(2).mean(-1) + 0.1),
    ],
)
def test_similar_expression_is_not_matched_as_rms_norm(function):
    _, journal = rewritten([FuseRmsNorm], function, torch.randn(4, 4))
    assert not journal.fired


@pytest.mark.parametrize(
    ("function", "is_matched"),
    [
        (compute_mean_square, True),
        (lambda x: compute_mean_square(x) + torch.tensor(0.5), True),
        (lambda x: compute_mean_square(x) + torch.arange(4.0)[:, None], False),
        (lambda x: compute_mean_square(x) + x, False),
    ],
)
def test_mean_square_is_matched_if_eps_is_absent_or_uniform(function, is_matched):
    program, _ = rewritten([ConvertMeanSquare], function, torch.randn(4, 4))
    assert ("mean" not in operators(program)) == is_matched
