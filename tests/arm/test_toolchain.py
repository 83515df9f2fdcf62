"""Vela's options, output and failures."""

import os
import signal
import subprocess
import sys
import tempfile

import pytest
from executorch.exir._serialize._program import deserialize_pte_binary

from lowerkit.common.errors import InputError, ToolchainError
from tests.arm.assertions import U55, U85, lower_case
from tests.cases import case

LINEAR = case(lambda x, w: (x @ w).relu(), (4, 32), weights=[(32, 32)])


def test_pte_names_the_arm_backend_and_is_reproducible(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    first, second = (lower_case(LINEAR)[0].buffer for _ in range(2))
    assert first == second
    assert b"EthosUBackend" in first and b"Lowerkit" not in first and bytes(tmp_path) not in first
    assert deserialize_pte_binary(first)
    assert not [path for path in tmp_path.iterdir() if path.name.startswith("tmp")]


def test_memory_mode_moves_the_weights():
    def get_metrics(**options):
        return lower_case(LINEAR, U85, **options)[0].report.figures

    on_chip = get_metrics()
    off_chip = get_metrics(system_config="Ethos_U85_SYS_DRAM_Low", memory_mode="Dedicated_Sram")
    assert on_chip["dram_bytes"] == 0 < on_chip["sram_bytes"]
    assert min(on_chip["flash_bytes"], off_chip["dram_bytes"]) >= 32 * 32 / 2
    assert off_chip["cycles"] > on_chip["cycles"] > 0


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (U55, {"memory_mode": "Shared"}, "Shared_Sram"),
        (U55, {"config_ini": "missing.ini"}, "Cannot read"),
        ("TOSA-1.0+INT", {"memory_mode": "Sram_Only"}, "Ethos-U targets"),
        ("ethos-u85", {}, "ethos-u85-"),
    ],
)
def test_invalid_option_raises_with_the_valid_values(target, options, message):
    with pytest.raises(InputError, match=message):
        lower_case(LINEAR, target, **options)


def test_vela_failure_raises_with_its_message():
    with pytest.raises(ToolchainError, match=r"Vela.*no-such-flag"):
        lower_case(LINEAR, vela_flags=["--no-such-flag"])


def test_log_contains_vela_output():
    lowered, _, _ = lower_case(LINEAR, vela_flags=["--verbose-performance"])
    assert "Performance for NPU" in lowered.log


def test_vela_crash_raises_with_the_signal(monkeypatch):
    monkeypatch.setattr("ethosu.vela.vela.main", lambda arguments: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(ToolchainError, match=r"Vela crashed \(SIGKILL\)"):
        lower_case(LINEAR)


WITHOUT_TOOLCHAIN = """
import sys
sys.modules.update(dict.fromkeys(["ethosu", "tosa_serializer", "tosa_reference_model"]))
import torch
from lowerkit import arm
model, x = torch.nn.Softmax(-1).eval(), (torch.randn(4, 8),)
arm.prepare(torch.export.export(model, x), calibration=[x])
print("prepared")
arm.lower(model, x, calibration=[x])
"""


def test_only_lower_requires_the_toolchain():
    process = subprocess.run([sys.executable, "-c", WITHOUT_TOOLCHAIN], capture_output=True, text=True)
    assert "prepared" in process.stdout
    assert "pip install tosa-tools ethos-u-vela" in process.stderr
