"""Lowering one model with stock ExecuTorch and with lowerkit, for comparison."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram

from ..errors import AccuracyError, LowerkitError
from ..lowering.evaluation import Evaluation
from ..lowering.flow import Flow
from ..lowering.isolation import isolated
from ..lowering.lowered import Lowered
from ..lowering.methods import export_method
from ..lowering.report_details import collect_report_details
from ..lowering.verification import measure_accuracy
from ..program.operation_count import count_multiply_adds
from ..program.validation import require_calibration
from ..reporting.html import ReportDetails
from ..reporting.report import Report, Section, format_sqnr, format_table

_LOWERKIT_ONLY_SETTINGS = ("precision_overrides", "metric", "max_accuracy_drop")


@dataclass(frozen=True)
class Outcome:
    """The report of one flow, or its error message."""

    report: Report | None = None
    error: str = ""
    details: ReportDetails | None = None

    def to_dict(self) -> dict[str, Any]:
        return self.report.to_dict() if self.report else {"error": self.error}

    def get_cells(self) -> dict[str, Any]:
        if not (report := self.report):
            return {"result": self.error}
        accuracy = report.accuracy
        return {
            "result": "lowered" if not accuracy or accuracy.usable else "below the accuracy floor",
            "precision": report.precision,
            "delegates": len(report.delegates),
            "CPU operators": report.fallbacks,
            "accuracy": f"{format_sqnr(accuracy.sqnr)} {accuracy.measured_on}" if accuracy else "not measured",
            **{name.replace("_", " "): value for name, value in report.figures.items() if not isinstance(value, list)},
            "seconds": f"{sum(report.seconds.values()):.1f}",
        }


@dataclass(frozen=True)
class Comparison:
    """The outcomes of both flows for one target and precision."""

    title: str
    stock: Outcome
    lowerkit: Outcome

    def to_dict(self) -> dict[str, Any]:
        return {"stock": self.stock.to_dict(), "lowerkit": self.lowerkit.to_dict()}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def iterate_sections(self) -> Iterator[Section]:
        stock, lowerkit = self.stock.get_cells(), self.lowerkit.get_cells()
        rows: list[Sequence[Any]] = [(name, stock.get(name, "-"), lowerkit.get(name, "-")) for name in lowerkit | stock]
        yield Section(self.title, ("", "stock", "lowerkit"), rows)

    def __str__(self) -> str:
        return "\n".join(format_table(*section) for section in self.iterate_sections())


def lower_stock(
    flow: Flow,
    model: Any,
    inputs: Any = None,
    *,
    kwargs: Any = None,
    target: str | None = None,
    precision: str | None = None,
    calibration: Any = None,
    validation: Any = None,
    check: str = "auto",
    **options: Any,
) -> Lowered:
    """Lower `model` with the stock flow. Stock quantizers may modify its tensors, so call this in a subprocess."""
    vendor, start = flow.vendor, time.perf_counter()
    job = flow.create_job(target, precision, calibration is not None, **options)
    methods = {"forward": (method := export_method(flow.vendor, model, inputs, kwargs, calibration, validation))}
    vendor.check_toolchain(job)
    # The stock flow returns no graph that runs in eager, so only the simulator can measure it.
    is_small = check == "auto" and count_multiply_adds(method.exported) <= vendor.simulation_budget
    # Compute the eager outputs before the stock quantizer modifies the weights.
    expected = method.expected_outputs if is_small or check == "simulator" else None
    lowered = Lowered(vendor, job, methods, vendor.stock(method.exported, method.calibration, job))
    lowered.report.seconds = {"lower": round(time.perf_counter() - start, 3)}
    if expected:
        lowered.report.accuracy = measure_accuracy(vendor, lowered, methods, "simulator", Evaluation())
    return lowered


def compare_with_stock(
    flow: Flow,
    program: ExportedProgram,
    *,
    with_details: bool = False,
    disable: Sequence[str] = (),
    on_stage: Callable[[str], None] = lambda stage: None,
    **settings: Any,
) -> Comparison:
    """Run each flow in its own subprocess, so that a crash becomes an Outcome and no cache is shared."""
    calibration = settings.get("calibration")
    job = flow.create_job(settings.get("target"), settings.get("precision"), calibration is not None, disable)
    export_method(
        flow.vendor, program, None, None, calibration
    )  # Invalid input raises here instead of becoming an Outcome.
    require_calibration(program, calibration is not None, job.context)

    def run_stock() -> Outcome:
        stock_settings = {name: value for name, value in settings.items() if name not in _LOWERKIT_ONLY_SETTINGS}
        return Outcome(lower_stock(flow, program, **stock_settings).report)

    def run_lowerkit() -> Outcome:
        try:
            lowered = flow.lower(program, disable=disable, verbose=True, **settings)
        except AccuracyError as error:
            lowered = error.lowered
        return Outcome(lowered.report, details=collect_report_details(lowered, flow.vendor) if with_details else None)

    def run_isolated(name: str, function: Callable[[], Outcome]) -> Outcome:
        on_stage(name)
        try:
            return isolated(name, function)
        except LowerkitError as error:
            return Outcome(error=str(error))

    title = f"{flow.vendor.name}:{job.target.name} in {job.precision}"
    return Comparison(title, run_isolated("stock", run_stock), run_isolated("lowerkit", run_lowerkit))
