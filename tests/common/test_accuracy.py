"""The accuracy check, and the user's controls over it, on a vendor with one quantized precision."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lowerkit.common import AccuracyError, AccuracyWarning, InputError
from lowerkit.common.quantization.metrics import compare_outputs, compute_sqnr
from lowerkit.common.quantization.outputs import ReferenceRunner
from tests.cases import Fn
from tests.programs import export


def create_mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).eval()


def create_batches(count=8, scale=1.0):
    return [(scale * torch.randn(16, 8),) for _ in range(count)]


def compare_with_eager(function, batches, candidate):
    references = map(ReferenceRunner(export(function, *batches[0])), batches)
    (comparison,) = compare_outputs(references, lambda batch: [candidate(*batch)], batches)
    return comparison


def compute_negative_error(expected_outputs, actual_outputs):
    return -float((torch.cat(expected_outputs) - torch.cat(actual_outputs)).abs().mean())


def test_zeroed_scores_beside_large_boxes_are_detected():
    def detect(x):
        return torch.cat([300 + 100 * x[:, :4], x[:, 4:].sigmoid()], 1)

    def detect_without_scores(x):
        return F.pad(detect(x)[:, :4], (0, 0, 0, 3))

    batch = (torch.randn(1, 7, 64),)
    assert compute_sqnr(detect(*batch), detect_without_scores(*batch)) > 45
    assert compare_with_eager(detect, [batch], detect_without_scores).sqnr == 0


def test_common_offset_of_logits_is_not_signal():
    noise = torch.randn(2, 5000)
    comparison = compare_with_eager(lambda x: x - 100, [(torch.randn(2, 5000),)], lambda x: x - 100 + noise)
    assert comparison.sqnr == pytest.approx(0, abs=0.5)


@pytest.mark.parametrize("select", [lambda x: x.argmax(1), lambda x: (-x).min(1).indices.to(torch.uint8)])
def test_argmax_error_counts_by_the_score_that_it_loses(select):
    scores = torch.randn(1, 5, 16, 16)
    scores[0, :2, 0, 0] = torch.tensor([9.0, 8.999])
    perturbed = scores.clone()
    perturbed[0, 1, 0, 0] = 9.001
    assert 60 < compare_with_eager(select, [(scores,)], lambda x: select(perturbed)).sqnr < math.inf
    assert compare_with_eager(select, [(scores,)], lambda x: select(x.roll(1, 1))).sqnr < 0


def test_one_large_batch_does_not_hide_errors_in_the_others():
    batches = [*create_batches(3), *create_batches(1, scale=1e4)]
    assert compare_with_eager(torch.neg, batches, lambda x: (-x / 10).round() * 10).sqnr < 1


def test_reported_accuracy_includes_clipping_of_unseen_batches(xnnpack):
    model = Fn(lambda x: x + x)
    batches = [(F.pad(torch.rand(16, 1) * 10, (index, 7 - index)),) for index in range(8)]
    assert xnnpack.lower(model, batches[0], precision="8a8w", calibration=batches).report.accuracy.sqnr > 30
    # Each of the first two batches alone sets one end of the range.
    batches = [(5 + torch.rand(16, 8),), (-5 - torch.rand(16, 8),), *create_batches(2, scale=0.5)]
    lowered = xnnpack.lower(model, batches[0], precision="8a8w", calibration=batches, min_sqnr=-math.inf)
    assert lowered.report.accuracy.sqnr < 6
    assert compute_sqnr(model(*batches[0]), lowered.run(*batches[0])) > 30


def test_validation_outside_the_calibrated_range_raises(xnnpack):
    batches = create_batches()
    with pytest.raises(AccuracyError, match="below the accuracy floor of 15 dB") as error:
        xnnpack.lower(create_mlp(), batches[0], precision="8a8w", calibration=batches, validation=create_batches(2, 20))
    assert "the validation batches" in error.value.lowered.report.accuracy.datasets


def test_min_sqnr_lowers_or_removes_the_floor(xnnpack):
    batches = create_batches()
    settings = {"precision": "8a8w", "calibration": batches, "validation": create_batches(2, 20), "check": "eager"}
    with pytest.warns(AccuracyWarning):
        xnnpack.lower(create_mlp(), batches[0], min_sqnr=-10, **settings)
    assert not xnnpack.lower(create_mlp(), batches[0], min_sqnr=-math.inf, **settings).report.accuracy.usable


def test_max_accuracy_drop_selects_the_precision_or_raises(xnnpack):
    model, batches = create_mlp(), create_batches()
    settings = {"calibration": batches, "validation": create_batches(2), "metric": compute_negative_error}
    report = xnnpack.lower(model, batches[0], max_accuracy_drop=0.1, **settings).report
    assert (report.precision, report.accuracy.float_score) == ("8a8w", 0)
    assert -0.1 < report.accuracy.score < -1e-5
    assert xnnpack.lower(model, batches[0], max_accuracy_drop=1e-5, **settings).report.precision == "fp32"
    with pytest.raises(AccuracyError, match="by more than max_accuracy_drop=1e-05"):
        xnnpack.lower(model, batches[0], precision="8a8w", max_accuracy_drop=1e-5, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_accuracy_drop": 0.01}, "requires metric and validation"),
        ({"metric": compute_negative_error}, "metric requires validation"),
        ({"metric": lambda expected: 1, "validation": torch.ones(16, 8)}, "metric.* failed with TypeError"),
        ({"validation": [torch.ones(3, 3)]}, r"Validation batch 0.*shape \[3, 3\]"),
        ({"precision_overrides": {"head": "8a8w"}}, "Unknown module path in precision_overrides: 'head'"),
        ({"precision_overrides": {"0": "int4"}}, "Unknown precision for '0'"),
        ({"precision_overrides": {"0": "fp32"}}, "would mix fp32 with quantized"),
        ({"precision_overrides": ["0"]}, "must be a dictionary"),
        ({"min_sqnr": math.nan}, "min_sqnr must be a number"),
    ],
)
def test_invalid_accuracy_arguments_are_named(xnnpack, settings, message):
    batches = create_batches()
    with pytest.raises(InputError, match=message):
        xnnpack.lower(create_mlp(), batches[0], calibration=batches, **settings)


def test_prepare_rejects_auto_for_dynamic_shapes(xnnpack):
    batches = create_batches()
    program = export(create_mlp(), *batches[0], dynamic_shapes=({0: torch.export.Dim("rows")},))
    with pytest.raises(InputError, match="requires static shapes"):
        xnnpack.prepare(program, precision="auto", calibration=batches)
