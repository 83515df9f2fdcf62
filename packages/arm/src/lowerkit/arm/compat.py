"""Differences between the supported releases of ExecuTorch."""

from importlib.metadata import version

EXECUTORCH_RELEASE = tuple(int(part) for part in version("executorch").split(".")[:2])
"""The installed major and minor version."""

HAS_SOFTPLUS_LUT = EXECUTORCH_RELEASE >= (1, 6)
"""Whether Arm's backend lowers `softplus` to a lookup table."""
PRESERVES_COMMON_LUT_DTYPES = EXECUTORCH_RELEASE >= (1, 7)
"""Whether the backend infers the quantized dtype for `tanh`, `sigmoid` and the other common lookup tables."""
QUANTIZES_MUTABLE_BUFFERS = EXECUTORCH_RELEASE >= (1, 6)
"""Whether Arm's quantizer supports mutable buffers. In 1.5 it folds them as constants."""
