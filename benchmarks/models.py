"""Benchmarks of complete models: coverage, lowering time, and accuracy with pretrained weights."""

import functools
from typing import Any

import torch

from examples.pretrained import TASKS
from tests.cases import architectures, dsp, operators, semantics

from .results import Section, compute_mean_ratio
from .runner import Measurement, load_flow, measure_both_flows, measure_case, measure_lowering

HTP_FP16, HTP, U55, U85 = "qnn:SM8650:fp16", "qnn:SM8650:8a8w", "arm:ethos-u55-128:8a8w", "arm:ethos-u85-256:8a8w"
HIFI = "cadence:hifi:8a8w"


def measure_operator_coverage() -> Section:
    suites = [("Operators", operators.SUITE, configuration) for configuration in (HTP_FP16, HTP, U55, U85)]
    suites += [("Float only", operators.FLOAT_ONLY, HTP_FP16), ("Semantics", semantics.SUITE, "cadence:generic:fp32")]
    return _measure_coverage(suites)


def measure_architecture_coverage() -> Section:
    configurations = HTP_FP16, HTP, U55, U85
    return _measure_coverage(
        [("Architectures", architectures.SUITE, configuration) for configuration in configurations]
    )


def measure_lowering_time() -> Section:
    section, suite = Section(), architectures.SUITE | dsp.SUITE
    for vendor, configuration in (("Qualcomm", HTP), ("Arm", U85), ("Cadence", HIFI)):
        pairs = {name: measure_case(builder, configuration) for name, builder in suite.items()}
        seconds = [(stock.seconds, lowerkit.seconds) for stock, lowerkit in pairs.values()]
        section.ratios[f"Lowering time for {vendor}, mean"] = compute_mean_ratio(seconds)
        rows = [
            (
                name,
                tuple(result.seconds or "fails" for result in pair),
                f"{pair[1].prepare_seconds / pair[0].seconds:.1%}" if pair[0].seconds and pair[1].seconds else None,
                tuple(result.peak_bytes >> 20 or None for result in pair),
                tuple(result.pte_bytes >> 10 or None for result in pair),
            )
            for name, pair in pairs.items()
        ]
        section.add_table(
            ("Model", "Seconds", "`prepare`, of stock's time", "Peak MB", "`.pte`, KB"), rows, configuration
        )
    return section


def measure_pretrained_accuracy() -> Section:
    """Compare each flow's default quantization on the HTP: 8a8w for stock, and `auto` for lowerkit."""
    configuration, rows = "qnn:SM8650:auto", []
    load_flow("qnn")
    for name in TASKS:
        pair = measure_both_flows(functools.partial(_measure_task, name, configuration))
        _, _, *cells = zip(*(_get_task_cells(result, "ddr_bytes") for result in pair))
        rows.append((name, pair[1].metrics.get("metric_name"), *cells))
        print(rows[-1], *(result.error for result in pair), flush=True)
    section = Section()
    section.add_table(("Model", "Score", "Result", "DDR bytes", "Seconds"), rows)
    return section


def measure_pretrained_models() -> Section:
    section = Section()
    for name in TASKS:
        rows, metric_name = [], ""
        for configuration in (HTP_FP16, HTP, U85):
            cost_metric = load_flow(configuration.split(":")[0]).vendor.cost_figure
            pair = measure_both_flows(functools.partial(_measure_task, name, configuration))
            rows.append((configuration, *zip(*(_get_task_cells(result, cost_metric) for result in pair))))
            metric_name = pair[1].metrics.get("metric_name", metric_name)
            print(name, rows[-1], *(result.error for result in pair), flush=True)
        columns = "Target", "Delegates", "CPU operators", metric_name.capitalize(), "DDR bytes or cycles", "Seconds"
        section.add_table(columns, rows, name)
    return section


def _measure_coverage(suites: list[tuple[str, dict[str, Any], str]]) -> Section:
    rows = []
    for title, suite, configuration in suites:
        pairs = {name: measure_case(builder, configuration) for name, builder in suite.items()}
        pass_counts = tuple(sum(result.passed for result in results) for results in zip(*pairs.values()))
        failures = [f"{name} ({_describe_failure(result)})" for name, (_, result) in pairs.items() if not result.passed]
        rows.append((title, configuration, pass_counts, len(suite), ", ".join(failures) or "none"))
    section = Section()
    section.add_table(("Suite", "Target", "Passed", "Cases", "lowerkit's failures"), rows)
    return section


def _measure_task(name: str, configuration: str, use_lowerkit: bool) -> Measurement:
    task = TASKS[name]()
    test_batch, *calibration = task.batches
    with torch.no_grad():
        expected = task.model(**test_batch)

    def compute_accuracy(lowered: Any) -> float:
        return task.compute_metric(expected, lowered.run(**test_batch))

    result = measure_lowering(configuration, use_lowerkit, task.model, test_batch, calibration, compute_accuracy)
    result.metrics["metric_name"] = task.metric_name
    return result


def _get_task_cells(result: Measurement, cost_metric: str) -> tuple[Any, ...]:
    if not result.seconds:
        return ("fails",) * 5
    accuracy = "does not run" if result.accuracy is None else f"{result.accuracy:.3f}"
    return result.delegate_count, result.fallback_count, accuracy, result.metrics.get(cost_metric), result.seconds


def _describe_failure(result: Measurement) -> str:
    if result.error or result.accuracy is None:
        return "fails"
    return f"{result.delegate_count} delegates, {result.fallback_count} CPU operators, {result.accuracy:.1f} dB"
