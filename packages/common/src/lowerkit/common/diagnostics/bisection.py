"""Finding the first rule that changes a model's outputs."""

import bisect
import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram

from ..errors import InputError, LowerkitError
from ..lowering.flow import Flow
from ..lowering.methods import export_method
from ..program.runner import ProgramRunner
from ..quantization.metrics import get_min_sqnr
from ..reporting.report import format_sqnr
from ..rewrite import Journal

_UNCHANGED_SQNR = {"fp32": 80.0}
_DEFAULT_UNCHANGED_SQNR = 50.0
"""A rewrite for a low precision may add rounding error that is small compared with that of the precision."""


@dataclass(frozen=True)
class BisectResult:
    """The failing rule, if there is one, and the SQNR with it enabled."""

    rule: str | None
    sqnr: float
    explanation: str


def find_first_failing_rule(
    flow: Flow,
    program: ExportedProgram,
    *,
    min_sqnr: float | None = None,
    disable: Sequence[str] = (),
    on_stage: Callable[[str], None] = lambda stage: None,
    **settings: Any,
) -> BisectResult:
    """Find the first rewrite that changes the float outputs, or else a rule whose removal restores `min_sqnr`."""
    prepare_settings: dict[str, Any] = {
        name: settings.get(name) for name in ("target", "precision", "calibration", "precision_overrides")
    }
    precision = flow.create_job(
        prepare_settings["target"], prepare_settings["precision"], prepare_settings["calibration"] is not None
    ).precision
    method = export_method(flow.vendor, program, None, None, prepare_settings["calibration"])
    if not method.samples:
        raise InputError("Bisection requires data, but the program has no example inputs. Pass calibration.")
    prepare_settings["calibration"] = method.calibration

    def evaluate_rewrites(limit: int | None) -> tuple[float, Journal]:
        journal = Journal(limit=limit)
        prepared = flow.prepare(method.exported, journal=journal, disable=disable, **prepare_settings)
        return min(output.sqnr for output in method.compare_on_samples(ProgramRunner(prepared))), journal

    def lower_without(*rules: str) -> Any:
        return flow.lower(program, disable=[*disable, *rules], min_sqnr=-math.inf, **settings).report

    on_stage("replaying the rewrites")
    unchanged_sqnr = _UNCHANGED_SQNR.get(precision, _DEFAULT_UNCHANGED_SQNR)
    sqnr, journal = evaluate_rewrites(None)
    if sqnr < unchanged_sqnr:
        sqnr, journal = evaluate_rewrites(
            bisect.bisect(range(journal.count), False, key=lambda n: evaluate_rewrites(n)[0] < unchanged_sqnr)
        )
        if event := journal.last:
            location = f" at {event.source}" if event.source else ""
            return BisectResult(
                event.rule, sqnr, f"Rule {event.rule} changes the result{location}: {format_sqnr(sqnr)}."
            )

    on_stage("lowering with every rule")
    threshold, report = get_min_sqnr(precision) if min_sqnr is None else min_sqnr, lower_without()
    sqnr = report.accuracy.sqnr
    if sqnr >= threshold:
        return BisectResult(None, sqnr, f"No rule changed the result. The lowered model reaches {format_sqnr(sqnr)}.")
    for rule in dict.fromkeys(result.rule for result in report.rules if result.outcome == "fired"):
        on_stage(f"lowering without {rule}")
        with contextlib.suppress(LowerkitError):  # The target may require the rule.
            if (sqnr_without_rule := lower_without(rule).accuracy.sqnr) >= threshold:
                comparison = f"{format_sqnr(sqnr)} with it, {format_sqnr(sqnr_without_rule)} without"
                return BisectResult(
                    rule,
                    sqnr,
                    f"Rule {rule} is correct in float, but reduces the SQNR of the lowered model: {comparison}.",
                )
    return BisectResult(
        None, sqnr, " ".join([f"No single rule causes the SQNR of {format_sqnr(sqnr)}.", *report.advice[1:]])
    )
