"""The differences between the supported ExecuTorch versions, and the private names that this package uses."""

from importlib.metadata import version
from typing import Any

from executorch.backends.cadence.aot import ops_registrations  # noqa: F401  (registers the `cadence::` operators)
from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from packaging.version import Version

_EXECUTORCH_VERSION = Version(version("executorch")).release[:2]

# The planner of 1.5 leaves `_cat_nop` and `_slice_copy_nop` in the `.pte`, and no target has a kernel for either.
PLANNER_SUPPORTS_ALIASING = _EXECUTORCH_VERSION >= (1, 6)

# Before 1.7 the Python references compute `-multiplier / (1 << 31)`. In C++ the shift overflows and cancels that sign.
REFERENCES_NEGATE_MULTIPLIER = _EXECUTORCH_VERSION < (1, 7)

# The Edge verifier rejects the `cadence::` operators and their dtypes, so `require_legal` replaces it.
EDGE_CONFIG = EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True)


def get_constant_methods(edge: EdgeProgramManager) -> dict[str, Any] | None:
    """Return the `constant_methods` that `to_edge` received."""
    return edge._config_methods
