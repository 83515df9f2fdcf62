"""ExecuTorch's Qualcomm backend. It is imported only here, because it downloads an SDK unless `use_sdk` ran first."""

from typing import Any

from lowerkit.common.errors import ToolchainError

from ..compat import EXECUTORCH_VERSION
from .sdk import use_sdk

use_sdk()

# ruff: noqa: E402
from executorch.backends.qualcomm.builders.node_visitor_manager import get_node_visitors
from executorch.backends.qualcomm.partition import qnn_partitioner
from executorch.backends.qualcomm.quantizer import quantizer
from executorch.backends.qualcomm.serialization import qc_schema, qc_schema_serialize
from executorch.backends.qualcomm.utils import constants, utils
from executorch.backends.qualcomm.utils.qnn_manager_lifecycle import QnnManagerContext

__all__ = [
    "QnnManagerContext",
    "constants",
    "get_chipset",
    "get_node_visitors",
    "initialize_backend",
    "qc_schema",
    "qc_schema_serialize",
    "qnn_partitioner",
    "quantizer",
    "utils",
]


def get_chipset(target_name: str) -> Any:
    """Return the `QcomChipset` member named `target_name`."""
    if target_name not in qc_schema.QcomChipset.__members__:
        raise ToolchainError(f"ExecuTorch {EXECUTORCH_VERSION} has no chipset {target_name}. Install a newer version.")
    return qc_schema.QcomChipset[target_name]


def initialize_backend(target_name: str) -> None:
    """Run the backend's one-second probe of the host CPU, so that forked subprocesses inherit its cached result."""
    quantizer.QnnQuantizer(soc_model=get_chipset(target_name))
