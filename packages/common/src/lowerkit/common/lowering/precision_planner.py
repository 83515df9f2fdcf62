"""Turning the estimated sensitivity of a model into a precision for each module."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch.export import ExportedProgram

from ..program.flatten import flatten_signature
from ..quantization.algorithms.mixed_precision import (
    estimate_module_costs,
    find_unprofitable_modules,
    predict_sqnr,
    select_modules,
)
from ..quantization.sensitivity import Sensitivity, estimate_sensitivity
from ..rewrite import Journal, Precision
from ..rewrite.provenance import get_module_path
from .precisions import list_module_precisions, replace_context, simplify_overrides
from .preparation import legalize_program
from .vendor import Batches, Job, Vendor

SUFFICIENT_SQNR = 25.0
"""A model that reaches this many dB in the lowest precision stays in it."""
TARGET_SQNR = 30.0
"""Otherwise modules get the higher precision until their activations alone would reach this many dB."""

_SENSITIVITY_BATCH_COUNT = 4


class PrecisionPlanner:
    """Proposes jobs that raise the most sensitive modules, in addition to the user's `precision_overrides`."""

    def __init__(self, vendor: Vendor, job: Job, programs: Sequence[tuple[ExportedProgram, Batches]]) -> None:
        """`programs` has the preconditioned program and the flat calibration batches of each method."""
        self._vendor, self._job = vendor, job
        self._programs = [program for program, _ in programs]
        self._samples = [list(itertools.islice(batches, _SENSITIVITY_BATCH_COUNT)) for _, batches in programs]
        self._high = vendor.get_higher_precision(job) or job.precision
        self._precisions = list_module_precisions(job.context, self._programs)
        overridden = replace_context(job, precision=Precision("unassigned")).context
        self._fixed = {path for path in self._precisions if overridden.get_module_precision(path) != "unassigned"}
        self._raised = {path for path in self._fixed if self._precisions[path].activation_bits > 8}

    @property
    def has_choice(self) -> bool:
        """Whether any module's precision is left to the search."""
        return self._high != self._job.precision and len(self._fixed) < len(self._precisions)

    @functools.cached_property
    def sensitivity(self) -> Sensitivity:
        total = Sensitivity()
        for probe, samples in zip(self._probes, self._samples):
            sensitivity = estimate_sensitivity(probe, samples, self._job.target.has_per_channel_weights)
            total.activation_noise.update(sensitivity.activation_noise)
            total.weight_noise.update(sensitivity.weight_noise)
        return total

    @property
    def has_estimate(self) -> bool:
        """Whether `sensitivity` has been computed."""
        return "sensitivity" in vars(self)

    def predict_unchanged_sqnr(self) -> float:
        """Return the estimated SQNR if no further module is raised."""
        return predict_sqnr(self.sensitivity, self._raised)

    def plan_job(self, min_sqnr: float) -> tuple[Job, float]:
        """Return a job whose activations are estimated to reach `min_sqnr`, and its estimated SQNR with weights."""
        nodes = (node for probe in self._probes for node in probe.graph.nodes if node.op == "call_function")
        unsupported = {get_module_path(node) for node in nodes if not self._vendor.can_raise_precision(node, self._job)}
        low = (self._fixed | unsupported) - self._raised
        if min_sqnr == math.inf:
            raised = self._precisions.keys() - low
        else:
            costs = estimate_module_costs(self._probes)
            raised = select_modules(self.sensitivity, costs, min_sqnr, self._raised, low)
            if not self._high.has_float_activations:  # Float kernels cost far more than the conversions.
                raised |= find_unprofitable_modules(self._probes, costs, raised, low)
        overrides = self._precisions | dict.fromkeys(raised - self._fixed, self._high)
        job = simplify_overrides(replace_context(self._job, precision_overrides=overrides), self._programs)
        return job, predict_sqnr(self.sensitivity, raised)

    @functools.cached_property
    def _probes(self) -> list[ExportedProgram]:
        """The programs as the quantizer would get them, so that the estimate includes what decompositions compute."""
        return list(map(self._create_probe, self._programs, self._samples))

    def _create_probe(self, program: ExportedProgram, samples: Iterable[Any]) -> ExportedProgram:
        job = replace_context(self._job, precision=self._high, precision_overrides={}, calibration=samples)
        return legalize_program(self._vendor, flatten_signature(program), Job(job.context, job.options, Journal()))
