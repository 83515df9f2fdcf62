import pytest

from lowerkit import qnn
from tests.outlier_models import MODELS_BY_PASS, measure_sqnr_gain


@pytest.mark.parametrize("pass_name", MODELS_BY_PASS)
def test_preconditioning_improves_accuracy(pass_name):
    assert measure_sqnr_gain(qnn, pass_name) > 3
