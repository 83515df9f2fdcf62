"""The phases that every vendor's pipeline consists of."""

import enum


class Phase(enum.IntEnum):
    """A stage of a pipeline. `Pipeline` requires its phases in this order; a vendor may omit any."""

    CANONICALIZE = enum.auto()
    """Convert equivalent operators to one form."""
    RECOGNIZE = enum.auto()
    """Replace decomposed patterns with the operator that they compute."""
    PRECONDITION = enum.auto()
    """Apply transforms that are exact in float and make tensors easier to quantize."""
    ASSIGN_PRECISION = enum.auto()
    """Assign a precision to each node."""
    DECOMPOSE = enum.auto()
    """Replace composite operators with simpler ones."""
    LEGALIZE = enum.auto()
    """Replace the operators, ranks and dtypes that the target does not support."""
    OPTIMIZE = enum.auto()
    """Reduce the cost on the target."""
    WORKAROUNDS = enum.auto()
    """Avoid toolchain defects. Their barriers look like no-ops, so no simplifying pass runs from here on."""
