"""The interface between a vendor package and the lowering flow."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram
from torch.fx import Node

from ..errors import resolve_name
from ..quantization.pt2e import quantize_pt2e
from ..rewrite import Capabilities, Context, Journal, Passes, Precision
from ..rules.simplify import Simplify
from .runtime import RuntimeSimulator, serialize_program

Batches = Iterable[tuple[torch.Tensor, ...]]
Simulator = Callable[[str, Sequence[torch.Tensor]], Sequence[torch.Tensor]]
"""Runs the named method on flat inputs and returns its outputs. Mutable buffers persist between calls."""


@dataclass(frozen=True)
class Job:
    """The settings of one call of `prepare` or `lower`."""

    context: Context
    options: Mapping[str, Any] = field(default_factory=dict)
    """The vendor-specific options, including defaults."""
    journal: Journal = field(default_factory=Journal)
    """The rule and pass statistics for the report. Post-quantization pipelines also write to it."""
    is_qat: bool = False
    """Whether the quantizer is for quantization-aware training."""

    @property
    def target(self) -> Any:
        return self.context.target

    @property
    def precision(self) -> Precision:
        return self.context.precision


@dataclass
class Compiled:
    """The compiler's result. A vendor may subclass it to store data for its simulator."""

    edge: EdgeProgramManager
    figures: dict[str, Any] = field(default_factory=dict)
    """The compiler's metrics and other data for the report, as JSON values."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Why the partitioner rejected a node, by node name or operator name (`aten.argmax.default`)."""


class Vendor(ABC):
    """One vendor's targets, passes and toolchain. Importing it must not require the toolchain.

    The programs passed to `quantize`, `compile` and `stock` are flat: they take and return only positional tensors.
    """

    name: ClassVar[str]
    targets: ClassVar[Mapping[str, Capabilities]]
    default_target: ClassVar[str]
    options: ClassVar[Mapping[str, Any]] = {}
    """The vendor-specific keyword arguments of `lower`, with their defaults."""
    cost_figure: ClassVar[str] = ""
    """The key of the primary cost metric in `Compiled.figures`."""
    delegates: ClassVar[bool] = True
    """False if the whole program runs on the target as kernels, so that no operator is a CPU fallback."""
    simulation_budget: ClassVar[float] = 2e7
    """The maximum multiply-add count for which `check="auto"` uses the simulator instead of eager."""
    advice: ClassVar[Mapping[str, str]] = {}
    """The suggested fix for an operator that falls back to the CPU, by its short name (`argmax`)."""

    @abstractmethod
    def precisions(self, target: Any) -> Sequence[str]:
        """Return the precisions of `target`, from lowest to highest."""

    def get_higher_precision(self, job: Job) -> Precision | None:
        """Return the precision that `auto` gives sensitive modules: the next with the same weights, if there is one."""
        higher = (
            precision
            for precision in map(Precision, self.precisions(job.target))
            if precision.is_quantized
            and precision.weight_bits == job.precision.weight_bits
            and precision.activation_bits > job.precision.activation_bits
        )
        return next(higher, None)

    def can_raise_precision(self, node: Node, job: Job) -> bool:
        """Return whether the legalized `node` stays on the accelerator in the higher precision."""
        return True

    def passes(self, job: Job) -> Passes:
        """Return the passes that `prepare` runs on a float program, optionally grouped by phase."""
        return [Simplify]

    def get_passes_for_quantized_program(self, job: Job) -> Passes:
        """Return the passes for an already quantized program, in which new nodes have no quantization parameters."""
        return []

    def get_post_quantization_passes(self, job: Job) -> Passes:
        """Return the passes that `quantize` and `compile` run, so that they can be listed and disabled."""
        return []

    def requirements(self) -> list[str]:
        """Return the toolchain requirements that depend on the installed ExecuTorch version."""
        return []

    def check_toolchain(self, job: Job) -> None:  # noqa: B027
        """Initialize the toolchain, or raise ToolchainError with the command that fixes it."""

    def exporting(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context manager within which a module is exported."""
        return contextlib.nullcontext()

    def quantizer(self, job: Job) -> Any:
        """Return the vendor's PT2E quantizer for `job`."""
        raise NotImplementedError

    def quantize(self, program: ExportedProgram, calibration: Batches, job: Job) -> ExportedProgram:
        """Return a program with Q/DQ nodes that still runs in eager. `program` is not modified."""
        return quantize_pt2e(program, self.quantizer(job), calibration)

    @abstractmethod
    def compile(self, programs: Mapping[str, ExportedProgram], job: Job) -> Compiled:
        """Convert each method to Edge, then run the vendor's partitioner and compiler."""

    @abstractmethod
    def stock(self, program: ExportedProgram, calibration: Batches | None, job: Job) -> Compiled:
        """Compile an unprepared `program` with the vendor's documented ExecuTorch flow."""

    def serialize(self, compiled: Compiled, job: Job) -> bytes:
        """Return the contents of the `.pte`. `compiled.edge` is not modified."""
        return serialize_program(compiled.edge)

    def simulator(self, compiled: Compiled, job: Job, pte: Callable[[], bytes]) -> Simulator:
        """Return a new simulator. `pte()` returns the serialized program, which is cached."""
        return RuntimeSimulator(pte())

    def create_job(self, target: str, precision: str | None, calibrated: bool = False, **options: Any) -> Job:
        """Validate the settings.

        `precision` defaults to the lowest one with 8-bit weights if `calibrated` or if the target has no float one.
        """
        capabilities = self.targets[resolve_name(f"{self.name} target", target, self.targets)]
        supported = self.precisions(capabilities)
        if precision is None:
            lowest = next(name for name in supported if Precision(name).weight_bits >= 8)
            precision = lowest if calibrated or Precision(supported[-1]).is_quantized else supported[-1]
        precision = resolve_name(f"precision for {capabilities.name}", precision, supported)
        resolved_options = {
            resolve_name(f"option of {self.name}", name, self.options): value for name, value in options.items()
        }
        return Job(Context(capabilities, Precision(precision)), {**self.options, **resolved_options})
