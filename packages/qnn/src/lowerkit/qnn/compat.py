"""Differences between the supported ExecuTorch versions, and the private names of Qualcomm's backend."""

from importlib.metadata import version
from typing import Any

from packaging.requirements import Requirement
from packaging.version import Version

EXECUTORCH_VERSION = Version(Version(version("executorch")).base_version)

LOWERS_PROGRAMS = EXECUTORCH_VERSION.release >= (1, 6)
"""Whether the backend accepts an ExportedProgram. Otherwise it accepts a module, which it exports again."""
SKIPS_UNKNOWN_OPERATORS = EXECUTORCH_VERSION.release >= (1, 6)
"""Whether the partitioner leaves an operator without a builder on the CPU. Otherwise it raises KeyError."""
KEEPS_ROTARY_ON_CPU = EXECUTORCH_VERSION.release >= (1, 7)
"""Whether, in fp16, the backend computes `sin` and `cos` of run-time positions on the CPU, in float32."""


def get_wheel_requirement() -> Requirement:
    """Return the SDK wheel for the installed ExecuTorch. The ABI of the SDK's options differs between releases."""
    is_recent = EXECUTORCH_VERSION.release >= (1, 6)
    return Requirement("onnxruntime-qnn>=2.6,<2.8" if is_recent else "onnxruntime-qnn>=2.9,<2.10")


def get_pass_manager_class() -> Any:
    """Return the backend's pass manager class for the HTP. `use_sdk` must have been called."""
    from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls

    return get_qnn_pass_manager_cls()
