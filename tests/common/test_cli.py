import json
import os
import resource
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from lowerkit.common import Canonicalize, FoldConstants, InputError, Phase, Simplify
from lowerkit.common.cli import main
from lowerkit.common.cli.data_files import DataFiles
from lowerkit.common.cli.doctor import MATRIX, check_versions
from lowerkit.common.cli.listing import list_passes
from lowerkit.common.program.signature import Signature
from lowerkit.common.quantization.calibration import Calibration
from tests.programs import export

X, IDS = torch.arange(96.0).reshape(12, 1, 8).cos(), torch.arange(12).reshape(12, 1) % 5
LOWER = "lower model.pt2 --target XNNPACK:Cpu -o out.pte"


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.embed = nn.Linear(8, 8), nn.Embedding(5, 8)

    def forward(self, x, ids):
        return self.linear(x) + self.embed(ids)


@pytest.fixture
def cli(xnnpack, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    torch.export.save(export(Tagger(), X[0].clone(), IDS[0].clone()), "model.pt2")
    np.savez("data.npz", x=X.numpy(), ids=IDS.numpy())
    Path("out.pte").write_bytes(b"old")

    def run_command(command):
        capfd.readouterr()
        return main(command.split()), *capfd.readouterr()

    yield run_command
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def test_lower_writes_the_file_and_prints_only_json(cli):
    status, stdout, stderr = cli(f"{LOWER} --calibration data.npz --json --min-sqnr 25")
    assert (status, stderr, json.loads(stdout)["precision"]) == (0, "", "8a8w")
    assert Path("out.pte").read_bytes()[4:8] == b"ET12"


@pytest.mark.parametrize(("flag", "message"), [("--fail-on-fallback", "aten.embedding"), ("--min-sqnr 99", "99 dB")])
def test_failed_check_exits_with_status_1_and_writes_no_file(cli, flag, message):
    status, stdout, stderr = cli(f"{LOWER} -c data.npz {flag}")
    assert (status, Path("out.pte").read_bytes()) == (1, b"old")
    assert message in stderr
    assert "CPU fallbacks" in stdout


def test_compare_and_bisect_accept_callable_as_model(cli):
    Path("net.py").write_text("import torch\ndef build():\n    return torch.nn.Linear(8, 2), (torch.ones(1, 8),)\n")
    status, stdout, _ = cli("compare net:build --target xnnpack --json")
    assert (status, [len(report["delegates"]) for report in json.loads(stdout).values()]) == (0, [1, 1])
    assert cli("bisect net.py:build --target xnnpack")[1].startswith("No rule changed the result")


def test_third_party_vendor_appears_in_targets_rules_and_doctor(cli, xnnpack):
    assert json.loads(cli("targets xnnpack --json")[1]) == {"xnnpack:cpu": ["8a8w", "fp32"]}
    assert "fuse_consecutive_permutes" in cli("rules xnnpack")[1]
    assert "compiled and ran a test model" in cli("doctor xnnpack")[1]
    assert len(Path(xnnpack.__file__).read_text().splitlines()) < 100


@pytest.mark.parametrize(("option", "message"), [("--min-sqnr nan", "not a number"), ("--option x", "NAME=VALUE.")])
def test_malformed_option_is_rejected_with_expected_format(option, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(f"{LOWER} {option}".split())
    assert message in capsys.readouterr().err


def test_rules_are_listed_once_under_owning_pass_with_its_phase(xnnpack):
    class PhasedVendor(xnnpack.Xnnpack):
        def passes(self, job):
            return {Phase.CANONICALIZE: [Canonicalize], Phase.OPTIMIZE: [Simplify, Canonicalize]}

    passes = list_passes(PhasedVendor())
    assert {name: entry["phase"] for name, entry in passes.items()} == {
        "Canonicalize": "canonicalize",
        "Simplify": "optimize",
    }
    assert set(passes["Canonicalize"]["rules"]) == {rule.name for rule in Canonicalize.rules}
    assert set(passes["Simplify"]["rules"]) == {rule.name for rule in FoldConstants.rules}


def test_doctor_suggests_torch_version_for_installed_executorch():
    oldest, torch_version = next(iter(MATRIX.items()))
    assert check_versions(oldest, f"{torch_version}+cpu").ok
    assert check_versions(oldest, "2.0.0").fix == f"pip install executorch=={oldest} torch=={torch_version}"


def write_program_from_newer_torch():
    with zipfile.ZipFile("model.pt2") as old, zipfile.ZipFile("bad.pt2", "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if name.endswith("models/model.json"):
                data = json.dumps(json.loads(data) | {"torch_version": "9.1.0", "schema_version": {"major": 99}})
            new.writestr(name, data)


def create_truncating_setup(name, destination):
    return lambda: Path(destination).write_bytes(Path(name).read_bytes()[:300])


LOWER_INVALID_MODEL = "lower bad.pt2 --target xnnpack:cpu -o out.pte"
INVALID_INPUTS = {
    "missing": (None, LOWER_INVALID_MODEL, "bad.pt2 does not exist"),
    "truncated": (create_truncating_setup("model.pt2", "bad.pt2"), LOWER_INVALID_MODEL, "truncated"),
    "newer": (write_program_from_newer_torch, LOWER_INVALID_MODEL, "newer torch (9.1.0)"),
    "state_dict": (lambda: torch.save(Tagger().state_dict(), "bad.pt2"), LOWER_INVALID_MODEL, "state dict"),
    "module": (None, "lower nowhere:build --target xnnpack", "No module named 'nowhere'"),
    "vendor": (None, "lower model.pt2 --target acme:x", "install lowerkit-acme"),
    "target": (None, "lower model.pt2 --target xnnpack:cpuu", "Choose from: cpu"),
    "uncalibrated": (None, f"{LOWER} -p 8a8w", "needs calibration"),
    "output_directory": (None, "lower model.pt2 -t xnnpack -o no/out.pte", "/no does not exist"),
    "overwrite": (None, "lower model.pt2 -t xnnpack -o model.pt2", "overwritten"),
    "missing_data": (None, f"{LOWER} -c bad.npz", "--calibration path 'bad.npz' does not exist"),
    "truncated_data": (create_truncating_setup("data.npz", "bad.npz"), f"{LOWER} -c bad.npz", "bad.npz is truncated"),
    "shape": (lambda: np.savez("bad.npz", x=X[..., :7], ids=IDS), f"{LOWER} -c bad.npz", "[12, 1, 7]"),
    "nan": (lambda: np.savez("bad.npz", x=X * np.nan, ids=IDS), f"{LOWER} -c bad.npz", "'x' contains NaN"),
    "empty": (lambda: np.savez("bad.npz", x=X[:0], ids=IDS[:0]), f"{LOWER} -c bad.npz", "no samples"),
    "sample_counts": (lambda: np.savez("bad.npz", x=X[:3], ids=IDS), f"{LOWER} -c bad.npz", "different numbers"),
    "names": (lambda: np.savez("bad.npz", a=X, ids=IDS), f"{LOWER} -c bad.npz", "'x' is missing"),
    "pickle": (lambda: torch.save(Path(), "bad.pt"), f"{LOWER} -c bad.pt", "Python objects"),
}


@pytest.mark.parametrize(("setup", "command", "cause"), INVALID_INPUTS.values(), ids=INVALID_INPUTS)
def test_invalid_input_prints_one_line_and_modifies_no_file(cli, setup, command, cause):
    if setup:
        setup()
    before = {file: file.read_bytes() for file in Path().iterdir()}
    status, stdout, stderr = cli(command)
    assert (status, stdout, len(stderr.splitlines())) == (2, "", 1)
    assert cause in stderr
    assert {file: file.read_bytes() for file in Path().iterdir()} == before


def write_directory_of_samples(path):
    path.mkdir()
    (path / "._0.npz").write_bytes(b"resource fork")
    (path / "README.txt").write_text("notes")
    for i, (x, ids) in enumerate(zip(X, IDS)):
        np.savez(path / f"sample{i}.npz", ids=ids, x=x)


def write_directory_of_inputs(path):
    path.mkdir()
    np.save(path / "x.npy", np.asfortranarray(X))
    np.save(path / "ids.npy", IDS)


CALIBRATION_WRITERS = {
    "named.npz": lambda path: np.savez_compressed(path, ids=IDS.int(), x=X.double(), labels=np.ones(3)),
    "positional.npz": lambda path: np.savez(path, X[:, 0], IDS[:, 0]),
    "batches.pt": lambda path: torch.save(list(zip(X, IDS)), path),
    "dictionaries.PT": lambda path: torch.save([{"ids": ids, "x": x} for x, ids in zip(X, IDS)], path),
    "stacked.pt": lambda path: torch.save((X.clone().requires_grad_(), IDS), path),
    "named.safetensors": lambda path: save_file({"x": X, "ids": IDS}, path),
    "samples": write_directory_of_samples,
    "inputs": write_directory_of_inputs,
}


@pytest.mark.parametrize("name", CALIBRATION_WRITERS)
def test_calibration_file_formats_yield_same_batches(name, tmp_path):
    CALIBRATION_WRITERS[name](tmp_path / name)
    signature = Signature(export(Tagger(), X[0], IDS[0]))
    batches = list(Calibration(DataFiles(tmp_path / name, signature), signature))
    torch.testing.assert_close(batches, list(zip(X, IDS)), rtol=0, atol=0)


def test_failed_write_preserves_existing_file(cli):
    Path("big.py").write_text("import torch\ndef build():\n    return torch.nn.Embedding(9, 9999), torch.tensor([1])\n")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        status, _, stderr = cli("lower big.py:build -t xnnpack -o out.pte")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, Path("out.pte").read_bytes()) == (3, b"old")
    assert "File too large" in stderr
    assert {file.name for file in Path().iterdir()} == {"big.py", "data.npz", "model.pt2", "out.pte"}


def test_sigint_preserves_existing_file_and_removes_temporary_files(cli, tmp_path):
    (temporary_directory := tmp_path / "scratch").mkdir()
    Path("stop.py").write_text("import os, signal\ndef build():\n    os.kill(os.getpid(), signal.SIGINT)\n")
    command = [sys.executable, "-m", "lowerkit.common", "lower", "stop:build", "-t", "xnnpack", "-o", "out.pte"]
    process = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"TMPDIR": str(temporary_directory)}
    )
    assert (process.returncode, process.stderr) == (130, "lowerkit: interrupted.\n")
    assert Path("out.pte").read_bytes() == b"old"
    assert not [file for file in temporary_directory.rglob("*") if file.is_file()]


@pytest.mark.parametrize(
    "arguments", ["--help", "lower --help", "lower missing.pt2 -t acme", "lower m.pt2 -t acme --min-sqnr nan"]
)
def test_help_and_invalid_arguments_do_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "lowerkit.common", *arguments.split()]
    imported = subprocess.run(command, capture_output=True, text=True).stderr.split()
    assert "lowerkit.common.cli" in imported
    assert "torch" not in imported


@pytest.mark.parametrize("layout", ["subdirectories", "input_list"])
def test_raw_files_give_the_batches_that_were_written(tmp_path, layout):
    lines = ["# outputs", ""]
    for index, (x, ids) in enumerate(zip(X, IDS)):
        (tmp_path / f"batch{index}").mkdir()
        x.numpy().tofile(tmp_path / f"batch{index}/x.raw")
        ids.numpy().tofile(tmp_path / f"batch{index}/ids.raw")
        by_name, by_position = "ids:={0}/ids.raw x:={0}/x.raw", "{0}/x.raw {0}/ids.raw"
        lines.append((by_name if index % 2 else by_position).format(f"batch{index}"))
    if layout == "input_list":
        (tmp_path / "input_list.txt").write_text("\r\n".join(lines), "utf-8-sig")
    signature = Signature(export(Tagger(), X[0].clone(), IDS[0].clone()))
    torch.testing.assert_close(list(Calibration(DataFiles(tmp_path, signature), signature)), list(zip(X, IDS)))


def test_raw_file_of_the_wrong_size_is_named(tmp_path):
    np.save(tmp_path / "0.npy", X[0].numpy())
    (tmp_path / "1.raw").write_bytes(bytes(33))
    signature = Signature(export(nn.Linear(8, 4), X[0].clone()))
    with pytest.raises(InputError, match=r"1\.raw has 33 bytes, which is not a multiple of the 32 bytes"):
        Calibration(DataFiles(tmp_path, signature), signature)
