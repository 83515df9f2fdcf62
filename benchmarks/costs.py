"""Benchmarks of cost: each vendor's own metrics for the same model, lowered by stock and by lowerkit."""

import functools
import importlib
from typing import Any

import torch

from lowerkit.common import quantize_module
from lowerkit.common.quantization.metrics import compute_sqnr
from tests.cases import costs, dsp

from .models import HIFI, HTP, HTP_FP16, U55, U85
from .results import Section, compute_mean_ratio
from .runner import CALIBRATION_BATCH_COUNT, Measurement, load_flow, measure_case, run_in_subprocess


def measure_qualcomm_costs() -> Section:
    load_flow("qnn")
    section, rows, case_costs = Section(), [], {}
    for name, (builder, metric) in costs.QNN.items():
        cycles, sqnrs = zip(
            *(
                run_in_subprocess(functools.partial(_measure_htp_case, builder, metric, use_lowerkit))
                for use_lowerkit in (False, True)
            )
        )
        case_costs[name] = cycles if metric == "cycles" else _get_metric(measure_case(builder, HTP, False), metric)
        rows.append((name, metric.replace("_", " "), case_costs[name], sqnrs))
    fp16_bytes = _get_metric(measure_case(costs.QNN["einsum_attention"][0], HTP_FP16, False), "ddr_bytes")
    rows.append(("einsum_attention, fp16", "ddr bytes", fp16_bytes, None))
    section.ratios = {
        "HTP cycles, codebook": compute_mean_ratio([case_costs["codebook"]]),
        "HTP cycles, neighbours": compute_mean_ratio([case_costs["neighbours"]]),
        "HTP DDR bytes, einsum attention in 8a8w": compute_mean_ratio([case_costs["einsum_attention"]]),
        "HTP DDR bytes, einsum attention in fp16": compute_mean_ratio([fp16_bytes]),
        "HTP cost of einsums and distances, mean": compute_mean_ratio(case_costs.values()),
    }
    section.add_table(("Case, 8a8w", "Metric", "Cost", "dB of the quantized graph"), rows)
    return section


def measure_arm_costs() -> Section:
    section = Section()
    for npu, configuration in (("Ethos-U85", U85), ("Ethos-U55", U55)):
        pairs = {name: measure_case(builder, configuration) for name, (builder, _) in costs.ARM.items()}
        cycles = {name: _get_metric(pair, "cycles") for name, pair in pairs.items()}
        for name in ("causal_attention", "small_gpt"):
            section.ratios[f"{npu} cycles, {name}"] = compute_mean_ratio([cycles[name]])
        # Vela's cycles exclude CPU operators, so a case in which lowerkit delegates more has a ratio of at least 1.
        section.ratios[f"{npu} cycles, mean of all cases"] = compute_mean_ratio(
            (max(cycles[name]), cycles[name][1]) if lowerkit.fallback_count < stock.fallback_count else cycles[name]
            for name, (stock, lowerkit) in pairs.items()
        )
        rows = [
            (
                name,
                cycles[name],
                *zip(*((result.delegate_count, result.fallback_count, result.accuracy) for result in pair)),
            )
            for name, pair in pairs.items()
        ]
        section.add_table(("Case", "Cycles", "Delegates", "CPU operators", "dB"), rows, configuration)
    return section


def measure_cadence_costs() -> Section:
    section, pairs = Section(), {name: measure_case(builder, HIFI) for name, builder in dsp.SUITE.items()}
    calls = {name: _get_metric(pair, "calls") for name, pair in pairs.items()}
    bytes_written = {name: _get_metric(pair, "bytes_written") for name, pair in pairs.items()}
    stock_minima, pass_seconds = zip(
        *(run_in_subprocess(functools.partial(_measure_stock_cadence, builder)) for builder in dsp.SUITE.values())
    )
    section.ratios = {
        "Cadence kernel calls, mean": compute_mean_ratio(calls.values()),
        "Cadence bytes written, mean": compute_mean_ratio(bytes_written.values()),
        "Time of the Cadence pipeline, mean": compute_mean_ratio(pass_seconds),
    }
    rows = [
        (name, calls[name], bytes_written[name], tuple(result.accuracy for result in pair), *minima)
        for (name, pair), minima in zip(pairs.items(), stock_minima)
    ]
    columns = "Model", "Calls", "Bytes written", "dB", "Stock's fewest calls", "Stock's fewest bytes"
    section.add_table(columns, rows, HIFI)
    return section


def _get_metric(pair: tuple[Measurement, ...], metric: str) -> tuple[Any, ...]:
    return tuple(result.metrics.get(metric) for result in pair)


def _export_case(builder: Any) -> tuple[Any, Any, list[Any]]:
    test_case = builder()
    batches = [test_case.sample() for _ in range(CALIBRATION_BATCH_COUNT)]
    return test_case.model, torch.export.export(test_case.model.eval(), batches[0]), batches


def _measure_htp_case(builder: Any, metric: str, use_lowerkit: bool) -> tuple[int | None, float]:
    """Return the cycles and the SQNR from stock's quantizer and lowering, after `prepare` if `use_lowerkit`."""
    htp_cycles = importlib.import_module("benchmarks.htp_cycles")
    quantizers = importlib.import_module("lowerkit.qnn.quantization.quantizer")
    flow, (model, program, batches) = load_flow("qnn"), _export_case(builder)
    settings = {"target": htp_cycles.CHIPSET if metric == "cycles" else "SM8650", "precision": "8a8w"}
    expected = model(*batches[0])
    if use_lowerkit:
        program = flow.prepare(program, calibration=batches, **settings)
    quantizer = quantizers.create_stock_quantizer(flow.vendor.create_job(**settings))
    module = quantize_module(program, quantizer, batches)
    sqnr = compute_sqnr(expected, module(*batches[0]))
    return htp_cycles.count_cycles(module, batches[0]) if metric == "cycles" else None, sqnr


def _measure_stock_cadence(builder: Any) -> tuple[tuple[int, int], tuple[float, float]]:
    """Return stock's minimum calls and bytes written, and the pass times of stock and of lowerkit."""
    cadence_stock = importlib.import_module("benchmarks.cadence_stock")
    with load_flow("cadence").vendor.exporting():
        _, program, batches = _export_case(builder)
    pass_seconds = cadence_stock.measure_pass_seconds(program, batches)
    calls, bytes_written = zip(*cadence_stock.measure_configurations(program, batches))
    return (min(calls), min(bytes_written)), pass_seconds
