"""Decomposition of 3-D convolutions and pools."""

import pytest
import torch
import torch.nn.functional as F

from lowerkit.common import GraphModulePass
from lowerkit.common.rules.conv_pool_3d import CONV_POOL_3D_RULES
from tests.programs import operators, rewritten


class DecomposeConvPool3d(GraphModulePass):
    rules = CONV_POOL_3D_RULES


@pytest.mark.parametrize("shape", [(2, 4, 7, 6, 5), (4, 7, 6, 5)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b: F.conv3d(x, w, b, stride=(2, 1, 2), padding=(1, 0, 2), groups=2),
        lambda x, w, b: F.conv3d(x, w, padding="same", dilation=(3, 1, 1), groups=2),
        lambda x, w, b: F.max_pool3d(x, (3, 2, 2), (2, 1, 3), (1, 0, 1), (2, 1, 1), ceil_mode=True),
        lambda x, w, b: F.avg_pool3d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        lambda x, w, b: F.avg_pool3d(x, (2, 3, 2), padding=1),
    ],
)
def test_3d_op_decomposes_to_2d_ops(function, shape):
    program, _ = rewritten(
        [DecomposeConvPool3d], function, torch.randn(shape), weights=[torch.randn(6, 2, 2, 3, 2), torch.randn(6)]
    )
    assert not any("3d" in name for name in operators(program))
