"""`prepare` and `lower`: export, rewrite, quantize, compile and verify."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch.export import ExportedProgram

from ..errors import InputError, resolve_name
from ..program.signature import Signature
from ..program.validation import require_calibration
from ..quantization.calibration import BatchesWithFixedInputs, Calibration
from ..quantization.weight_only import dequantize_weights
from ..reporting.report import RuleResult
from ..rewrite import Journal, Pipeline, Precision
from ..rewrite.qdq import is_quantized
from ..rewrite.shape_inference import is_static
from .evaluation import Metric
from .lowered import Lowered
from .methods import Method, export_methods
from .precision_planner import SUFFICIENT_SQNR, TARGET_SQNR, PrecisionPlanner
from .precision_search import PrecisionSearch
from .precisions import (
    format_precisions,
    infer_precision,
    is_auto,
    list_module_precisions,
    replace_context,
    resolve_overrides,
    simplify_overrides,
)
from .preparation import legalize_program, precondition_program
from .stages import StageRunner
from .vendor import Job, Vendor
from .verification import CHECK_MODES, create_advice, enforce_accuracy, measure_accuracy, validate_accuracy_options

_SETTINGS_KEY = "lowerkit_settings_"
"""With the vendor's name appended, the key under which a prepared program records its target and precisions."""


class Flow:
    """The entry points of one vendor."""

    def __init__(self, vendor: Vendor) -> None:
        self.vendor = vendor

    def prepare(
        self,
        program: ExportedProgram,
        *,
        target: str | None = None,
        precision: str | None = None,
        calibration: Iterable[Any] | None = None,
        precision_overrides: Mapping[str, str] | None = None,
        disable: Iterable[str] = (),
        mutable_buffers: Iterable[str] = (),
        journal: Journal | None = None,
    ) -> ExportedProgram:
        """Return a copy of `program` that is rewritten for the target, for the stock quantizer and lowering.

        Args:
            program: The result of `torch.export.export`. It is not modified.
            target: The name of a target of this vendor, case-insensitive.
            precision: The precision that the program will be lowered in. With "auto", each module gets its own, which
                only the quantizer from `create_quantizer` follows.
            calibration: Batches of real inputs. Required for a quantized precision.
            precision_overrides: Precisions by module path, which also apply to submodules.
            disable: Names of passes and rules to skip.
            mutable_buffers: Names of buffers that other methods update, which must not be folded as constants.
            journal: Receives the statistics of each pass and rule.
        """
        if not isinstance(program, ExportedProgram):
            type_name = type(program).__name__
            raise InputError(
                f"prepare takes an ExportedProgram, not {type_name}. Call torch.export.export, or use lower."
            )
        job = self.create_job(target, precision, calibration is not None or is_quantized(program), disable)
        signature = Signature(program)
        batches = None if calibration is None else Calibration(calibration, signature)
        job = resolve_overrides(precision_overrides or {}, [program], job, self.vendor.precisions(job.target))
        require_calibration(program, batches is not None, job.context)
        job = replace_context(
            dataclasses.replace(job, journal=journal or job.journal),
            calibration=BatchesWithFixedInputs(batches, signature) if batches else None,
            state=frozenset(mutable_buffers),
            is_auto_precision=is_auto(precision),
        )
        if batches and job.context.quantized:
            program = dequantize_weights(program)
        program = precondition_program(self.vendor, program, job)
        if job.context.is_auto_precision and batches and job.context.quantized and not is_quantized(program):
            if not all(is_static(node.meta.get("val")) for node in program.graph.nodes):
                raise InputError(
                    'precision="auto" requires static shapes. Name a precision, or pass precision_overrides.'
                )
            planner = PrecisionPlanner(self.vendor, job, [(program, batches)])
            if planner.has_choice and planner.predict_unchanged_sqnr() < SUFFICIENT_SQNR:
                job, _ = planner.plan_job(TARGET_SQNR)
        job = simplify_overrides(job, [program])
        prepared = legalize_program(self.vendor, program, job)
        settings = [job.target.name, str(job.precision), {**job.context.precision_overrides}]
        metadata = prepared.graph_module.meta
        metadata["custom"] = {**metadata.get("custom", {}), _SETTINGS_KEY + self.vendor.name: json.dumps(settings)}
        return prepared

    def create_quantizer(self, program: ExportedProgram, *, is_qat: bool = False) -> Any:
        """Return the vendor's PT2E quantizer for the target and the precisions that `program` was prepared for.

        Args:
            program: The result of `prepare`.
            is_qat: Configure it for `prepare_qat_pt2e`, with fake quantization instead of observers.
        """
        metadata = program.graph_module.meta.get("custom", {}) if isinstance(program, ExportedProgram) else {}
        if (settings := metadata.get(_SETTINGS_KEY + self.vendor.name)) is None:
            raise InputError(f"create_quantizer takes the ExportedProgram that {self.vendor.name}.prepare returned.")
        target, precision, overrides = json.loads(settings)
        job = dataclasses.replace(self.create_job(target, precision, True), is_qat=is_qat)
        if not job.context.quantized:
            raise InputError(f"The program was prepared for {precision}. Pass calibration to prepare, to quantize it.")
        self.vendor.check_toolchain(job)
        overrides = {path: Precision(name) for path, name in overrides.items()}
        return self.vendor.quantizer(replace_context(job, precision_overrides=overrides))

    def lower(
        self,
        model: Any,
        inputs: Any = None,
        *,
        kwargs: Mapping[str, Any] | None = None,
        target: str | None = None,
        precision: str | None = None,
        calibration: Any = None,
        precision_overrides: Mapping[str, str] | None = None,
        validation: Any = None,
        metric: Metric | None = None,
        max_accuracy_drop: float | None = None,
        disable: Iterable[str] = (),
        check: str = "auto",
        min_sqnr: float | None = None,
        verbose: bool = False,
        on_stage: Callable[[str], None] | None = None,
        **options: Any,
    ) -> Lowered:
        """Export, prepare, quantize, compile and verify `model`, which is not modified.

        Args:
            model: A module or an ExportedProgram. For several methods, a dictionary from each name to an
                ExportedProgram or a pair `(module or method, inputs)`.
            inputs: Example inputs: a tuple, one tensor, or a dictionary of keyword inputs.
            kwargs: Additional keyword inputs.
            target: The name of a target of this vendor, case-insensitive.
            precision: With `calibration` it defaults to "auto", which gives each module the lowest precision that keeps
                the model accurate. Otherwise it defaults to float.
            calibration: Batches of real inputs; for several methods, a dictionary of those by name.
            precision_overrides: Precisions by module path, which also apply to submodules.
            disable: Names of passes and rules to skip.
            validation: Batches that set no range and on which accuracy is measured, in the form of `calibration`.
            metric: `metric(expected_outputs, actual_outputs)` scores the outputs for `validation`. Higher is better.
            max_accuracy_drop: How far `metric` may fall below the float model's score.
            check: Where to measure accuracy: "simulator", "eager", "off", or "auto" to choose by model size.
            min_sqnr: Replaces the accuracy floor, below which AccuracyError is raised. `-math.inf` removes it.
            verbose: Forward the output of the vendor's tools to stderr. It is always in `.log`.
            on_stage: Called with the name of each stage as it starts. By default, a terminal shows it.
            options: Vendor-specific options.
        """
        vendor, check = self.vendor, resolve_name("check", check, CHECK_MODES)
        job = self.create_job(target, precision, calibration is not None, disable, **options)
        validate_accuracy_options(check, validation, metric, max_accuracy_drop, min_sqnr)
        stages = StageRunner(vendor.name, on_stage, verbose)
        with stages("export"):
            methods = export_methods(vendor, model, inputs, kwargs, calibration, validation)
            job = self._resolve_precision(job, methods, precision, precision_overrides or {})
            if min_sqnr not in (None, -math.inf) and not all(method.samples for method in methods.values()):
                raise InputError(f"min_sqnr={min_sqnr:g} requires the accuracy check. Pass inputs or calibration.")
        with stages("toolchain"):
            vendor.check_toolchain(job)
        prequantized = [method.exported for method in methods.values() if is_quantized(method.exported)]
        is_searched = (precision is None or is_auto(precision)) and job.context.quantized and not prequantized
        search = PrecisionSearch(vendor, replace_context(job, is_auto_precision=is_searched), methods, stages, metric)
        candidate = search.find_candidate(max_accuracy_drop) if is_searched else search.build_candidate(job)
        evaluation = None if check == "off" else search.evaluate_candidate(candidate)
        with stages("compile"):
            compiled = vendor.compile(
                {name: method.quantized for name, method in candidate.methods.items()}, candidate.job
            )
        lowered = Lowered(vendor, candidate.job, candidate.methods, compiled)
        report = lowered.report
        precisions = list_module_precisions(candidate.job.context, search.programs.values())
        report.precision = format_precisions(list(map(infer_precision, prequantized)) or precisions.values())
        report.precisions = {} if prequantized else {path: str(name) for path, name in precisions.items()}
        if search.planner.has_estimate:
            report.sensitivities = search.planner.sensitivity.get_module_sqnrs()
        report.seconds = stages.seconds
        report.rules = _list_rule_results(candidate.job.journal)
        report.passes = [dataclasses.asdict(run) for run in candidate.job.journal.passes]
        if evaluation:
            with stages("check"):
                report.accuracy = accuracy = measure_accuracy(vendor, lowered, candidate.methods, check, evaluation)
                if accuracy and not accuracy.usable:
                    is_fixable = calibration is not None and not (is_searched or prequantized or min_sqnr == -math.inf)
                    report.advice += create_advice(
                        lowered, accuracy, search.find_usable_precision if is_fixable else None
                    )
        lowered.log = stages.log
        enforce_accuracy(lowered, min_sqnr, max_accuracy_drop)
        return lowered

    def create_job(
        self, target: str | None, precision: str | None, calibrated: bool, disable: Iterable[str] = (), **options: Any
    ) -> Job:
        """Validate the settings, including the names in `disable`, and return them as a Job."""
        precision = None if is_auto(precision) else precision
        job = self.vendor.create_job(
            self.vendor.default_target if target is None else target, precision, calibrated, **options
        )
        requested_names = [disable] if isinstance(disable, str) else list(disable)
        valid_names = self.list_disableable_names(job) if requested_names else ()
        disabled = frozenset(resolve_name("pass or rule", name, valid_names) for name in requested_names)
        if disabled:
            # A later pipeline may include a rule whose owner is in an earlier one.
            owners = Pipeline(self.vendor.get_post_quantization_passes(job)).rule_owners
            owners |= Pipeline(self.vendor.passes(job)).rule_owners
            disabled |= {rule for rule, owner in owners.items() if owner in disabled}
        return dataclasses.replace(job, context=dataclasses.replace(job.context, disabled=disabled))

    def list_disableable_names(self, job: Job) -> set[str]:
        """Return the names of the passes and rules that `disable` accepts."""
        return Pipeline(self.vendor.passes(job)).names | Pipeline(self.vendor.get_post_quantization_passes(job)).names

    def _resolve_precision(
        self, job: Job, methods: Mapping[str, Method], precision: str | None, overrides: Mapping[str, str]
    ) -> Job:
        """Return `job` with the precisions that the exported `methods` and the user's arguments imply."""
        supported = self.vendor.precisions(job.target)
        job = resolve_overrides(overrides, [method.exported for method in methods.values()], job, supported)
        for method in methods.values():
            if method.calibration and job.context.quantized:
                method.exported = dequantize_weights(method.exported)
            if is_quantized(method.exported):
                if overrides:
                    raise InputError("The model is already quantized, so precision_overrides cannot apply to it.")
                if precision is None or is_auto(precision):
                    inferred = infer_precision(method.exported)
                    default = self.vendor.create_job(job.target.name, None, True).precision
                    job = replace_context(job, precision=inferred if inferred in supported else default)
        for method in methods.values():
            require_calibration(method.exported, method.calibration is not None, job.context)
        return job


def _list_rule_results(journal: Journal) -> list[RuleResult]:
    events = sorted(journal.events.items(), key=lambda item: (not item[0].fired, item[0].rule))
    return [
        RuleResult(event.rule, "fired" if event.fired else "declined", count, event.reason, event.source)
        for event, count in events
    ]
