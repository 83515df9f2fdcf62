"""Locating and loading the QNN SDK, so that ExecuTorch never downloads one."""

import atexit
import ctypes
import importlib.util
import os
import platform
import shutil
import sys
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

from lowerkit.common.errors import ToolchainError, describe_missing_wheels

from ..compat import EXECUTORCH_VERSION, get_wheel_requirement

_LIBRARIES = ("libQnnHtp.so", "libQnnSystem.so")
_LIBRARY_DIRECTORY = Path("lib", "x86_64-linux-clang")


@cache
def use_sdk() -> Path:
    """Load the QNN SDK into this process, and return its root directory. `lower` calls this automatically.

    The SDK is the one at `QNN_SDK_ROOT`, or else the one in the `onnxruntime-qnn` wheel. In your own script, call this
    before importing ExecuTorch's Qualcomm backend, which downloads an SDK when it finds none.
    """
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise ToolchainError(
            f"Qualcomm's HTP compiler requires x86-64 Linux, and this host is {platform.machine()} {platform.system()}."
            " `prepare` and the passes work here; run `lower` on x86-64 Linux."
        )
    root = Path(os.environ.get("QNN_SDK_ROOT") or _create_sdk_root_from_wheel())
    for name in _LIBRARIES:
        # The backend loads them by file name, and the dynamic loader reads LD_LIBRARY_PATH only at process start.
        try:
            ctypes.CDLL(str(root / _LIBRARY_DIRECTORY / name), ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise ToolchainError(
                f"The QNN SDK at {root} cannot be loaded: {error}. Set QNN_SDK_ROOT to a directory that contains "
                f"{_LIBRARY_DIRECTORY / name}, or unset it to use the installed wheel."
            ) from None
    os.environ["QNN_SDK_ROOT"] = str(root)
    return root


def _create_sdk_root_from_wheel() -> Path:
    """Create a temporary directory with the SDK's layout, which links to the wheel's libraries."""
    module_spec, requirement = importlib.util.find_spec("onnxruntime_qnn"), get_wheel_requirement()
    advice = f"{describe_missing_wheels([str(requirement)])} Alternatively, set QNN_SDK_ROOT to your own SDK."
    if not (module_spec and module_spec.origin):
        raise ToolchainError(f"Qualcomm's HTP compiler is not installed. {advice}")
    if (installed_version := version(requirement.name)) not in requirement.specifier:
        raise ToolchainError(
            f"ExecuTorch {EXECUTORCH_VERSION} is incompatible with {requirement.name} {installed_version}. {advice}"
        )
    root = Path(tempfile.mkdtemp(prefix="lowerkit-qnn-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    (root / _LIBRARY_DIRECTORY).parent.mkdir()
    (root / _LIBRARY_DIRECTORY).symlink_to(Path(module_spec.origin).parent)
    return root
