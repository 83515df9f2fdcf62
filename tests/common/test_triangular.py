import math

import pytest
import torch

from lowerkit.common.rewrite import Capabilities, Pipeline
from lowerkit.common.rules.scans import LowerScans
from lowerkit.common.rules.triangular import LowerTriangularOps
from tests.programs import export, operators, rewritten, run

NO_SELECT = Capabilities(has_select=False, has_bool=False)


@pytest.mark.parametrize("triangular_op", [torch.triu, torch.tril])
@pytest.mark.parametrize("diagonal", [-300, -1, 0, 2, 300])
@pytest.mark.parametrize("precision", ["fp32", "8a8w"])
def test_triangular_op_matches_eager(triangular_op, diagonal, precision):
    x = torch.randn(2, 5, 7)
    result, _ = rewritten([LowerTriangularOps], lambda x: triangular_op(x, diagonal=diagonal), x, precision=precision)
    assert not {"triu", "tril", "where" if precision == "8a8w" else "mul"} & operators(result).keys()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float16])
@pytest.mark.parametrize("target", [Capabilities(), NO_SELECT])
@pytest.mark.parametrize("edge", [False, True])
def test_tril_is_lowered_for_each_dtype(dtype, target, edge):
    x = torch.randint(3, (4, 4)).to(dtype)
    result, _ = rewritten([LowerTriangularOps], lambda x: x.tril(1), x, target=target, edge=edge)
    assert "tril" not in operators(result)


@pytest.mark.parametrize("precision", ["fp16", "8a8w"])
def test_masked_nonfinite_values_become_zero(precision):
    x = torch.tensor([[1.0, math.inf], [2.0, math.nan]])
    result, _ = rewritten([LowerTriangularOps], lambda x: x.tril(-1), x, precision=precision, calibration=[(x,)])
    assert run(result, x).tolist() == [[0, 0], [2, 0]]


def test_triu_is_lowered_with_dynamic_shape():
    size = torch.export.Dim("size", max=64)
    program = export(lambda x: x.triu(1), torch.randn(4, 6), dynamic_shapes=[({0: size},)])
    result = Pipeline([LowerTriangularOps])(program)
    assert "triu" not in operators(result)
    assert torch.equal(run(result, torch.ones(9, 6)), torch.ones(9, 6).triu(1))


@pytest.mark.parametrize(("shape", "axis"), [((7,), 0), ((2, 16, 5), -2), ((3, 200), 1), ((2, 9000), -1)])
def test_quantized_cumsum_becomes_linears_with_small_weights(shape, axis):
    result, _ = rewritten([LowerScans], lambda x: x.cumsum(axis), torch.randn(shape), precision="8a8w", tolerance=1e-3)
    assert "cumsum" not in operators(result)
    assert sum(weight.numel() for weight in (result.constants | result.state_dict).values()) < 10_000


def test_float_cumsum_does_not_propagate_infinity_to_earlier_indices():
    result, _ = rewritten([LowerScans], lambda x: x.cumsum(0), torch.tensor([1.0, math.inf]))
    assert run(result, torch.tensor([1.0, math.inf])).tolist() == [1, math.inf]
