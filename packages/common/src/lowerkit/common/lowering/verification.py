"""The accuracy check at the end of `lower`, and the advice for a model below the SQNR threshold."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

from ..errors import AccuracyError, AccuracyWarning, InputError
from ..program.operation_count import count_multiply_adds
from ..quantization.metrics import get_min_sqnr
from ..reporting.report import Accuracy, Layer, Report, format_sqnr
from ..rewrite.qdq import is_quantized
from .evaluation import Evaluation, summarize_comparisons
from .lowered import Lowered
from .methods import Method
from .vendor import Vendor

CHECK_MODES = ("auto", "simulator", "eager", "off")
_SIGNIFICANT_DROP_DB = 10.0


def measure_accuracy(
    vendor: Vendor, lowered: Lowered, methods: Mapping[str, Method], check: str, evaluation: Evaluation
) -> Accuracy | None:
    """Add the simulator's results to `evaluation` if `check` selects it. Return None if no method has samples."""
    checked_methods = {name: method for name, method in methods.items() if method.samples}
    if not checked_methods:
        return None
    if check == "auto":
        multiply_add_count = sum(count_multiply_adds(method.prepared) for method in checked_methods.values())
        check = "simulator" if multiply_add_count <= vendor.simulation_budget else "eager"
    measured_on = f"from the {lowered.report.precision} graph in PyTorch"
    if check == "simulator":
        for name, method in checked_methods.items():
            comparisons = method.compare_on_samples(functools.partial(lowered.simulate, name))
            evaluation.add_outputs(name, summarize_comparisons(comparisons, lowered.report.precision))
        lowered.reset()
        measured_on = "on the simulator"
    outputs = {name: [output.sqnr for output in results] for name, results in evaluation.outputs.items()}
    is_prequantized = any(is_quantized(method.exported) for method in checked_methods.values())
    return Accuracy(
        min(itertools.chain([math.inf], *outputs.values())),
        outputs,
        measured_on,
        evaluation.is_usable,
        list(evaluation.datasets),
        "the given quantized graph" if is_prequantized else "eager",
        evaluation.score,
        evaluation.float_score,
    )


def find_first_drop(layers: Sequence[Layer], precision: str) -> Layer | None:
    """Return the first layer that is below the threshold, or within 10 dB of it and 10 dB below all earlier layers."""
    threshold, lowest_sqnr = get_min_sqnr(precision), float("inf")
    for layer in layers:
        is_significant_drop = layer.sqnr < lowest_sqnr - _SIGNIFICANT_DROP_DB
        if layer.sqnr < threshold or (is_significant_drop and layer.sqnr < threshold + _SIGNIFICANT_DROP_DB):
            return layer
        lowest_sqnr = min(lowest_sqnr, layer.sqnr)
    return None


def create_advice(
    lowered: Lowered, accuracy: Accuracy, find_usable_precision: Callable[[], tuple[str, float] | None] | None
) -> list[str]:
    """Locate the first SQNR drop, and name a higher precision that reaches its floor."""
    precision = lowered.report.precision
    advice = [
        f"The model reaches {format_sqnr(accuracy.sqnr)} against {accuracy.reference} in {precision}, "
        f"below the accuracy floor of {get_min_sqnr(precision):g} dB."
    ]
    if drop := find_first_drop(lowered.layers(lowered.least_accurate_method), precision):
        advice.append(f"Accuracy first drops at {drop.module or drop.name} ({drop.source}): {format_sqnr(drop.sqnr)}.")
    else:
        advice.append(
            "No layer loses SQNR in PyTorch, so a rule or the compiler may be the cause. Run `lowerkit bisect`."
        )
    if not find_usable_precision:
        return advice
    if result := find_usable_precision():
        return [
            *advice,
            f"Use precision auto, or {result[0]}, whose graph reaches {format_sqnr(result[1])} in PyTorch.",
        ]
    return [*advice, "No higher precision of this target reaches its accuracy floor."]


def validate_accuracy_options(
    check: str, validation: Any, metric: Any, max_accuracy_drop: float | None, min_sqnr: float | None
) -> None:
    """Reject combinations of the accuracy arguments of `lower` that could not be honored."""
    if metric is not None and not callable(metric):
        raise InputError(f"metric must be a function of (expected_outputs, actual_outputs), not {metric!r}.")
    if metric is not None and validation is None:
        raise InputError("metric requires validation: batches of real inputs that are not in calibration.")
    if max_accuracy_drop is not None and metric is None:
        raise InputError("max_accuracy_drop requires metric and validation. To bound the SQNR instead, pass min_sqnr.")
    if max_accuracy_drop is not None and not (isinstance(max_accuracy_drop, Real) and max_accuracy_drop >= 0):
        raise InputError(f"max_accuracy_drop must be a number that is not negative, not {max_accuracy_drop!r}.")
    if min_sqnr is not None and not (isinstance(min_sqnr, Real) and not math.isnan(min_sqnr)):
        raise InputError(f"min_sqnr must be a number of dB, not {min_sqnr!r}.")
    if check == "off" and (metric is not None or min_sqnr not in (None, -math.inf)):
        raise InputError('min_sqnr and metric require the accuracy check. Pass a value of check other than "off".')


def find_accuracy_failure(report: Report, min_sqnr: float | None, max_accuracy_drop: float | None) -> str | None:
    """Return why the model of `report` must be rejected, if it must."""
    if not (accuracy := report.accuracy):
        return None
    if min_sqnr is None and not accuracy.usable:
        return " ".join([*report.advice, "To accept the model as it is, lower the floor with min_sqnr."])
    if min_sqnr is not None and accuracy.sqnr < min_sqnr:
        return " ".join(
            [f"The model reaches {format_sqnr(accuracy.sqnr)}, below min_sqnr={min_sqnr:g} dB.", *report.advice]
        )
    if max_accuracy_drop is None or accuracy.score is None or accuracy.float_score is None:
        return None
    if not accuracy.float_score - accuracy.score <= max_accuracy_drop:
        return (
            f"The metric falls from {accuracy.float_score:.4g} to {accuracy.score:.4g} in {report.precision}, "
            f"by more than max_accuracy_drop={max_accuracy_drop:g}."
        )
    return None


def enforce_accuracy(lowered: Lowered, min_sqnr: float | None, max_accuracy_drop: float | None) -> None:
    """Raise AccuracyError if the model must be rejected, and warn if only a finite `min_sqnr` lets it pass."""
    report = lowered.report
    if failure := find_accuracy_failure(report, min_sqnr, max_accuracy_drop):
        error = AccuracyError(failure)
        error.lowered = lowered
        raise error
    if report.accuracy and not report.accuracy.usable and min_sqnr != -math.inf:
        warnings.warn(" ".join(report.advice), AccuracyWarning, stacklevel=3)
