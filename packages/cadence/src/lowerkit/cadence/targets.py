"""The four Xtensa targets, and the kernels that each one can link."""

import functools
import re
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

from lowerkit.common.rewrite import Capabilities
from lowerkit.common.rewrite.ops import get_canonical_op, get_edge_op


def _read_kernel_registry(path: str) -> frozenset[str]:
    """Return the kernel names in the `functions*.yaml` file at `path` in the `executorch` package."""
    names = re.findall(r"^- (?:op|func): *([\w:.]+)", files("executorch").joinpath(path).read_text(), re.MULTILINE)
    return frozenset(name if "::" in name else f"aten::{name}" for name in names)


_PORTABLE_KERNELS = _read_kernel_registry("kernels/portable/functions.yaml")


@functools.cache
def _get_kernel_name(op: Any) -> str | None:
    """Return the name under which the runtime looks up `op`, or None if it has no out variant."""
    try:
        schema = get_edge_op(get_canonical_op(op)).to_out_variant()._schema
    except RuntimeError, AttributeError:
        return None
    return f"{schema.name}.{schema.overload_name}"


@dataclass(frozen=True)
class Target(Capabilities):
    """A Cadence core and its kernel registry."""

    own_kernels: frozenset[str] = field(default=frozenset(), repr=False)
    channels_last: bool = False
    """Whether quantized convolutions use the NHWC kernel instead of the NCHW one."""
    has_per_channel_weights: bool = False
    prefers_rms_norm: bool = False

    def has_kernel(self, op: Any) -> bool:
        """Return whether the target's registry or the portable one has a kernel for `op`."""
        return self.has_own_kernel(op) or _get_kernel_name(op) in _PORTABLE_KERNELS

    def has_own_kernel(self, op: Any) -> bool:
        """Return whether the target's registry has a kernel for `op`."""
        return _get_kernel_name(op) in self.own_kernels

    def has_kernel_family(self, family: str) -> bool:
        """Return whether the target has any overload or typed variant of `cadence::<family>`."""
        return family in self._kernel_families

    @property
    def has_quantized_kernels(self) -> bool:
        """Whether the target has quantized arithmetic, and not only quantize and dequantize."""
        return self.has_kernel_family("quantized_linear")

    @functools.cached_property
    def _kernel_families(self) -> set[str]:
        return {get_kernel_family(kernel) for kernel in self.own_kernels if kernel.startswith("cadence::")}


def get_kernel_family(name: str) -> str:
    """Strip the namespace, dtypes and overload: `cadence::quantized_add_asym8s....out` gives `quantized_add`."""
    return re.split(r"_depthwise_asym|_dilated_asym|_asym|\.", name.partition("::")[2])[0]


def _load_target(name: str, suffix: str, *, channels_last: bool) -> Target:
    # The generic `linear` of ExecuTorch 1.7 assumes float32, a 2-D weight and a 1-D bias. `addmm` is also one call.
    kernels = _read_kernel_registry(f"backends/cadence/aot/functions{suffix}.yaml") - {"aten::linear.out"}
    return Target(name, own_kernels=kernels, channels_last=channels_last)


TARGETS = {
    "generic": _load_target("generic", "", channels_last=True),
    # The NCHW kernel transposes its input and weight on every call, and writes no output for a grouped convolution.
    "hifi": _load_target("hifi", "_hifi", channels_last=True),
    "fusion_g3": _load_target("fusion_g3", "_fusion_g3", channels_last=False),
    # The NHWC kernel and its shape function disagree on the layout of depthwise weights.
    "vision": _load_target("vision", "_vision", channels_last=False),
}
