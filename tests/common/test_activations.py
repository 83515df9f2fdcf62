import math

import pytest
import torch

from lowerkit.common.rules.activations import RecognizeActivations
from tests.programs import operators, rewritten

SQRT_2_OVER_PI = math.sqrt(2 / math.pi)


@pytest.mark.parametrize(
    "gelu",
    [
        lambda x: 0.5 * x * (1.0 + torch.tanh(SQRT_2_OVER_PI * (x + 0.044715 * torch.pow(x, 3.0)))),
        lambda x: 0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x))),
        lambda x: x * torch.sigmoid(2 * SQRT_2_OVER_PI * (x + 0.044715 * x**3)),
        lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))),
        lambda x: (x + x * torch.erf(x * torch.tensor(0.5).sqrt())) / 2,
    ],
)
def test_gelu_expression_becomes_gelu_op(gelu):
    program, _ = rewritten([RecognizeActivations], lambda x: gelu(x.relu() - 1), torch.randn(4, 8) * 3)
    assert operators(program) == {"relu": 1, "sub": 1, "gelu": 1}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x * torch.sigmoid(1.702 * x),
        lambda x, y: 0.5 * x * (1.0 + torch.tanh(SQRT_2_OVER_PI * (x + 0.045 * x**3))),
        lambda x, y: y * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))),
        lambda x, y: x * torch.full((8,), 0.5).cumprod(0) * (1.0 + torch.erf(x / math.sqrt(2.0))),
    ],
)
def test_expression_that_differs_from_gelu_is_not_replaced(function):
    program, _ = rewritten([RecognizeActivations], function, torch.randn(4, 8), torch.randn(4, 8))
    assert "gelu" not in operators(program)
