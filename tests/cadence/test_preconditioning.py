import pytest

from lowerkit import cadence
from tests.outlier_models import measure_sqnr_gain


@pytest.mark.parametrize("pass_name", ["ClampSaturatingInputs", "EqualizeChannels"])
def test_preconditioning_improves_accuracy(pass_name):
    assert measure_sqnr_gain(cadence, pass_name) > 3


def test_rotation_keeps_accuracy_of_float_residual_stream():
    assert measure_sqnr_gain(cadence, "RotateResidualStream") > -1
