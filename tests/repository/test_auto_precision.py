"""Automatic mixed precision on every vendor's simulator, for inputs that calibration did not see."""

import importlib
import json
import subprocess
import sys

import pytest
import torch
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from examples.pretrained import load_minilm
from lowerkit import qnn
from lowerkit.common import AccuracyError
from lowerkit.common.quantization.metrics import compute_sqnr

TARGETS = [("qnn", "SM8650"), ("arm", "ethos-u85-256"), ("arm", "ethos-u55-128"), ("cadence", "hifi")]


class CancellingOffset(nn.Module):
    """Adds and subtracts an input that is much larger than the signal, which no float transform can repair."""

    def forward(self, x, offset):
        return (x + offset) - offset


class ProjectedCancellingOffset(nn.Module):
    """The same around a linear layer. Cadence adds an input in float in every precision, which loses nothing."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(32).flip(0))

    def forward(self, x, offset):
        return nn.functional.linear(x + offset, self.weight) - offset.flip(-1)


class Model(nn.Module):
    def __init__(self, cancel_type=CancellingOffset):
        super().__init__()
        self.first, self.cancel, self.last = nn.Linear(32, 32), cancel_type(), nn.Linear(32, 32)

    def forward(self, x, offset):
        return self.last(self.cancel(self.first(x).relu(), offset))


def create_batch(offset_scale):
    return torch.rand(16, 32) * 2 - 1, offset_scale * torch.rand(16, 32)


@pytest.mark.parametrize(("name", "target"), TARGETS)
def test_auto_raises_only_the_sensitive_module_and_its_precisions_can_be_reused(name, target):
    vendor = importlib.import_module(f"lowerkit.{name}")
    model = Model(ProjectedCancellingOffset if name == "cadence" else CancellingOffset).eval()
    batches, batch = [create_batch(300) for _ in range(8)], create_batch(290)
    lowered = vendor.lower(model, batches[0], target=target, calibration=batches)
    report = lowered.report
    assert compute_sqnr(model(*batch), lowered.run(*batch)) > 25
    assert (report.fallbacks, report.precisions["last"]) == (0, "8a8w")
    assert report.precisions["cancel"] != "8a8w"
    assert min(report.sensitivities, key=report.sensitivities.get) == "cancel"
    again = vendor.lower(model, batches[0], target=target, calibration=batches, precision_overrides=report.precisions)
    assert "search" not in again.report.seconds
    assert torch.equal(again.run(*batch), lowered.run(*batch))


@pytest.mark.parametrize(("name", "target"), TARGETS)
def test_accurate_model_stays_in_8_bits(name, target):
    vendor, batches = importlib.import_module(f"lowerkit.{name}"), [create_batch(1) for _ in range(8)]
    report = vendor.lower(Model().eval(), batches[0], target=target, calibration=batches, check="eager").report
    assert (report.precision, set(report.precisions.values())) == ("8a8w", {"8a8w"})


def test_override_takes_priority_over_the_search():
    batches = [create_batch(300) for _ in range(8)]
    with pytest.raises(AccuracyError, match="first drops at cancel"):
        qnn.lower(Model().eval(), batches[0], calibration=batches, precision_overrides={"cancel": "8a8w"})


def test_command_writes_nothing_below_the_floor_and_reuses_precisions(tmp_path):
    batches = [create_batch(300) for _ in range(8)]
    torch.export.save(torch.export.export(Model().eval(), batches[0]), tmp_path / "model.pt2")
    torch.save(dict(zip(("x", "offset"), map(torch.stack, zip(*batches)))), tmp_path / "data.pt")
    script = """
import contextlib, pathlib
from lowerkit.common.cli import main
command = "lower model.pt2 --target arm:ethos-u85-256 --calibration data.pt --log log".split()
assert main([*command, "--precision", "8a8w"]) == 1
assert not pathlib.Path("model.pte").exists()
for name, flags in (("first", ["--precision-override", "last=16a8w"]), ("second", ["--precisions-from", "first.json"])):
    with open(f"{name}.json", "w") as file, contextlib.redirect_stdout(file):
        assert main([*command, *flags, "--json", "--html", "page.html"]) == 0
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    first, second = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("first", "second"))
    assert first["precisions"] == second["precisions"]
    assert first["precisions"]["last"] == first["precisions"]["cancel"] == "16a8w"
    assert "<td>cancel</td><td>16a8w</td><td>" in (tmp_path / "page.html").read_text()


def test_pretrained_minilm_keeps_its_embedding_on_the_htp():
    task = load_minilm()
    batch, *calibration = task.batches
    lowered = qnn.lower(task.model, batch, calibration=calibration)
    assert (len(lowered.report.delegates), lowered.report.fallbacks) == (1, 0)
    assert lowered.report.figures["ddr_bytes"] < 15e6  # fp16 moves 30 MB.
    with torch.no_grad():
        assert task.compute_metric(task.model(**batch), lowered.run(**batch)) > 0.99


@pytest.mark.parametrize(("name", "target"), TARGETS)
def test_infinity_in_one_calibration_batch_is_ignored(name, target):
    model, (*batches, (x,)) = nn.Linear(8, 8).eval(), [(torch.rand(16, 8),) for _ in range(9)]
    batches[5][0][0, 0] = torch.inf
    lowered = importlib.import_module(f"lowerkit.{name}").lower(model, batches[0], target=target, calibration=batches)
    assert lowered.report.precision == "8a8w"
    assert compute_sqnr(model(x), lowered.run(x)) > 25


@pytest.mark.parametrize(("name", "target"), TARGETS)
def test_weight_only_model_gets_quantized_activations(name, target):
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8)).eval()
    quantize_(model, Int8WeightOnlyConfig())
    *batches, (x,) = [(torch.rand(32, 16),) for _ in range(9)]
    lowered = importlib.import_module(f"lowerkit.{name}").lower(model, batches[0], target=target, calibration=batches)
    assert (lowered.report.precision, lowered.report.fallbacks) == ("8a8w", 0)
    assert 28 < compute_sqnr(model(x), lowered.run(x)) < 60
