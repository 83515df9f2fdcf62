import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def xnnpack(tmp_path_factory):
    """Build and install a third-party vendor package, and return its module."""
    site_directory, source_directory = tmp_path_factory.mktemp("site"), Path(__file__).parent / "xnnpack_vendor"
    install_command = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable, "--no-deps"]
    subprocess.run([*install_command, "--target", site_directory, source_directory], check=True, capture_output=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site_directory)
        patch.setenv("PYTHONPATH", str(site_directory), prepend=os.pathsep)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield importlib.import_module("lowerkit.xnnpack")
