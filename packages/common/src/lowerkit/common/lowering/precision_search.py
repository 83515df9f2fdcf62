"""Quantizing a model, with the precisions that the user named or with the cheapest ones that keep its accuracy."""

import copy
import dataclasses
import gc
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ..program.operation_count import count_multiply_adds
from ..rewrite import Precision
from ..rewrite.qdq import is_quantized
from .evaluation import Evaluation, Metric, evaluate_methods
from .layer_accuracy import mark_layers
from .methods import Method
from .precision_planner import SUFFICIENT_SQNR, TARGET_SQNR, PrecisionPlanner
from .precisions import list_module_precisions, replace_context, simplify_overrides
from .preparation import legalize_program, precondition_program
from .stages import StageRunner
from .vendor import Job, Vendor

_SMALL_MODEL_MULTIPLY_ADDS = 1e7
"""Below this, trying the lowest precision takes no longer than estimating whether it suffices."""
_ESTIMATE_TOLERANCE_DB = 4.0
_MIN_GAIN_DB = 1.0
_TARGET_SQNRS = (TARGET_SQNR, TARGET_SQNR + 15, math.inf)
_TARGET_SQNRS_WITH_METRIC = (TARGET_SQNR - 10, TARGET_SQNR, TARGET_SQNR + 10, math.inf)


@dataclass
class Candidate:
    """The prepared and quantized methods of one job."""

    job: Job
    methods: dict[str, Method]
    evaluation: Evaluation | None = None


class PrecisionSearch:
    """Builds and evaluates candidates. The phases before `ASSIGN_PRECISION` run once for all of them."""

    def __init__(
        self, vendor: Vendor, job: Job, methods: Mapping[str, Method], stages: StageRunner, metric: Metric | None = None
    ) -> None:
        self._vendor, self._job, self._methods, self._stages, self._metric = vendor, job, methods, stages, metric
        with stages("prepare"):
            self.programs = {
                name: precondition_program(
                    vendor, method.exported, replace_context(job, calibration=method.calibration)
                )
                for name, method in methods.items()
            }
        """The preconditioned program of each method."""
        calibrated = [
            (self.programs[name], method.calibration) for name, method in methods.items() if method.calibration
        ]
        self.planner = PrecisionPlanner(vendor, job, calibrated)
        self._is_small = sum(map(count_multiply_adds, self.programs.values())) < _SMALL_MODEL_MULTIPLY_ADDS

    def build_candidate(self, job: Job) -> Candidate:
        """Legalize and quantize each method for `job`."""
        job = dataclasses.replace(simplify_overrides(job, self.programs.values()), journal=copy.deepcopy(job.journal))
        methods = {}
        for name, method in self._methods.items():
            method_job = replace_context(job, calibration=method.calibration)
            with self._stages("prepare"):
                quantized = prepared = legalize_program(self._vendor, self.programs[name], method_job)
                mark_layers(prepared)
            if job.context.quantized and method.calibration and not is_quantized(prepared):
                with self._stages("quantize"):
                    quantized = self._vendor.quantize(prepared, method.calibration, method_job)
            methods[name] = dataclasses.replace(method, prepared=prepared, quantized=quantized)
        return Candidate(job, methods)

    def evaluate_candidate(self, candidate: Candidate) -> Evaluation:
        if candidate.evaluation is None:
            with self._stages("check"):
                candidate.evaluation = evaluate_methods(candidate.methods, candidate.job.precision, self._metric)
        return candidate.evaluation

    def find_candidate(self, max_accuracy_drop: float | None) -> Candidate:
        """Return the first candidate that is accurate enough, or else the cheapest of the most accurate ones."""
        best, tried = None, []
        for job, min_sqnr in self._propose_jobs(has_budget=max_accuracy_drop is not None):
            precisions = list_module_precisions(job.context, self.programs.values())
            if precisions in tried:
                continue
            tried.append(precisions)
            if best and not self._is_small:
                gc.collect()  # Free the previous candidate's graphs first.
            candidate = self.build_candidate(job)
            evaluation = self.evaluate_candidate(candidate)
            if max_accuracy_drop is None:
                if evaluation.fitted_sqnr >= min_sqnr and evaluation.is_usable:
                    return candidate
            elif evaluation.score_drop <= max_accuracy_drop and evaluation.is_usable:
                return candidate
            if not best or evaluation.fitted_sqnr > self.evaluate_candidate(best).fitted_sqnr + _MIN_GAIN_DB:
                best = candidate
        assert best
        evaluation = self.evaluate_candidate(best)
        is_acceptable = evaluation.is_usable and (
            max_accuracy_drop is None or evaluation.score_drop <= max_accuracy_drop
        )
        highest = Precision(self._vendor.precisions(self._job.target)[-1])
        if is_acceptable or highest.is_quantized or self._job.context.precision_overrides:
            return best
        fallback = self.build_candidate(replace_context(self._job, precision=highest))
        return fallback if self.evaluate_candidate(fallback).is_usable else best

    def find_usable_precision(self) -> tuple[Precision, float] | None:
        """Return the first precision above the job's that reaches its floor on the samples, and its SQNR there."""
        supported = list(map(Precision, self._vendor.precisions(self._job.target)))
        methods = {
            name: dataclasses.replace(method, calibration=method.samples, validation=None)
            for name, method in self._methods.items()
        }
        for precision in supported[supported.index(self._job.precision) + 1 :]:
            if precision.weight_bits >= self._job.precision.weight_bits:
                gc.collect()
                job = Job(
                    replace_context(self._job, precision=precision, precision_overrides={}).context, self._job.options
                )
                search = PrecisionSearch(self._vendor, job, methods, StageRunner(self._vendor.name, lambda stage: None))
                if (evaluation := search.evaluate_candidate(search.build_candidate(job))).is_usable:
                    return precision, evaluation.fitted_sqnr
        return None

    def _propose_jobs(self, has_budget: bool) -> Iterator[tuple[Job, float]]:
        """Yield jobs in the order of their cost, each with the SQNR from which it is accepted."""
        planner = self.planner
        is_promising = self._is_small or has_budget or not planner.has_choice
        if not is_promising:
            with self._stages("search"):
                is_promising = planner.predict_unchanged_sqnr() >= SUFFICIENT_SQNR - _ESTIMATE_TOLERANCE_DB
        if is_promising:
            yield self._job, SUFFICIENT_SQNR
        for target_sqnr in (_TARGET_SQNRS_WITH_METRIC if has_budget else _TARGET_SQNRS) if planner.has_choice else ():
            with self._stages("search"):
                job, predicted_sqnr = planner.plan_job(target_sqnr)
            # Where the rounding of weights dominates the error, more bits for activations would gain nothing.
            yield job, min(predicted_sqnr - _ESTIMATE_TOLERANCE_DB, SUFFICIENT_SQNR)
