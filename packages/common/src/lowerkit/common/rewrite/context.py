"""The settings that a rule can read: the target's capabilities, the precision and the calibration data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .precision import FP32, Precision


@dataclass(frozen=True)
class Capabilities:
    """The operators and limits of a target. The defaults describe an unrestricted one; a vendor may subclass it."""

    name: str = "any"
    max_rank: int | None = None
    has_select: bool = True
    has_bool: bool = True
    has_gather: bool = True
    weight_block: int = 0
    """The maximum element count of a block-diagonal quantized weight that replaces a batched matmul."""
    sums_any_axis: bool = False
    """Whether a sum over an outer axis needs no transpose, so that the largest axis can be the last."""
    has_conv3d: bool = False
    has_pixel_shuffle: bool = False
    """Whether `pixel_shuffle` and its inverse are kernels, rather than rank-6 permutes."""
    has_softmax: bool = True
    """Whether a quantized softmax is one kernel, rather than a chain of operators that are each rounded."""
    attention_block: int | None = None
    """The minimum query count of an attention block that skips its masked keys. None disables the blocking."""
    has_per_channel_weights: bool = True
    """Whether a quantized weight has one scale per output channel, rather than one per tensor."""
    prefers_rms_norm: bool = True
    """Whether a quantized `rms_norm` costs no more than a `layer_norm`."""

    def get_activation_qspec(self, precision: Precision) -> tuple[Any, int, int] | None:
        """Return an activation's quantized dtype, minimum and maximum, if the quantizer accepts input annotations."""
        return None


@dataclass(frozen=True)
class Context:
    """The settings of one run of a pass or a pipeline."""

    target: Capabilities = Capabilities()
    precision: Precision = FP32
    """The precision of every node that has none of its own. A plain string is converted."""
    calibration: Iterable[tuple[Any, ...]] | None = None
    """Batches of the graph's flat user inputs. It is iterated more than once."""
    disabled: frozenset[str] = frozenset()
    """Names of the passes and rules to skip."""
    state: frozenset[str] = frozenset()
    """Names of the buffers that another method of the same model mutates."""
    precision_overrides: Mapping[str, Precision] = field(default_factory=dict)
    """Precisions by module path. They apply to submodules too, and the longest matching path takes priority."""
    is_auto_precision: bool = False
    """Whether a search may still raise the precision of a module."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "precision", Precision(self.precision))

    @property
    def quantized(self) -> bool:
        return self.precision.is_quantized

    @property
    def precisions(self) -> set[Precision]:
        """Every precision that a node can have."""
        return {self.precision, *self.precision_overrides.values()}

    def get_module_precision(self, path: str) -> Precision:
        """Return the precision of the nodes that the module at `path` runs."""
        while path and path not in self.precision_overrides:
            path = path.rpartition(".")[0]
        return self.precision_overrides.get(path, self.precision)
