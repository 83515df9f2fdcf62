"""Measuring one lowering, by stock ExecuTorch or by lowerkit, in a child process."""

import functools
import importlib
import math
import os
import resource
import signal
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from lowerkit.common import Flow, LowerkitError
from lowerkit.common.diagnostics.comparison import lower_stock
from lowerkit.common.lowering.isolation import isolated
from lowerkit.common.lowering.output_capture import capture_output
from lowerkit.common.quantization.metrics import compute_sqnr
from tests.cases import case

MIN_SQNR = {"fp32": 90, "fp16": 50, "16a8w": 35, "8a8w": 25}
"""The dB against eager that a case must reach to pass."""
CALIBRATION_BATCH_COUNT = 8
TIMEOUT_SECONDS = 600


@dataclass
class Measurement:
    error: str = ""
    delegate_count: int = 0
    fallback_count: int = 0
    metrics: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0
    """CPU time, including that of child processes."""
    prepare_seconds: float = 0
    peak_bytes: int = 0
    pte_bytes: int = 0
    accuracy: float | None = None
    passed: bool = False
    """Whether the case is fully delegated and reaches `MIN_SQNR`."""


def get_cpu_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def get_peak_bytes() -> int:
    scopes = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    return 1024 * max(resource.getrusage(scope).ru_maxrss for scope in scopes)


def run_in_subprocess[T](function: Callable[[], T]) -> T:
    """Return the result of `function` from a seeded child process, with a timeout and without its output."""

    def run_seeded() -> T:
        signal.alarm(TIMEOUT_SECONDS)
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        return function()

    with capture_output(forward=False):
        return isolated("The benchmark", run_seeded)


@functools.cache
def load_flow(vendor: str) -> Flow:
    """Return the flow of `vendor`, after a warm-up that runs the lazy imports of stock and of lowerkit."""
    flow = Flow(importlib.import_module(f"lowerkit.{vendor}").VENDOR)
    warm_up = case(torch.nn.functional.linear, (2, 8), weights=[(8, 8)])()
    with capture_output(forward=False):
        for lower in (flow.lower, functools.partial(lower_stock, flow)):
            lower(warm_up.model, warm_up.sample(), calibration=[warm_up.sample()])
    return flow


def measure_lowering(
    configuration: str,
    use_lowerkit: bool,
    model: Any,
    inputs: Any,
    calibration: Any,
    compute_accuracy: Callable[[Any], float] | None,
) -> Measurement:
    """`configuration` is `vendor:target:precision`. lowerkit runs with its defaults, including its accuracy check."""
    vendor, target, precision = configuration.split(":")
    flow = load_flow(vendor)
    lower = (
        functools.partial(flow.lower, min_sqnr=-math.inf)
        if use_lowerkit
        else functools.partial(lower_stock, flow, check="off")
    )
    cpu_start, wall_start = get_cpu_seconds(), time.perf_counter()
    lowered = lower(model, inputs, target=target, precision=precision, calibration=calibration)
    seconds, report = get_cpu_seconds() - cpu_start, lowered.report
    prepare_fraction = report.seconds.get("prepare", 0) / (time.perf_counter() - wall_start)
    measurement = Measurement(
        delegate_count=len(report.delegates),
        fallback_count=report.fallbacks,
        metrics=report.figures,
        seconds=seconds,
        prepare_seconds=prepare_fraction * seconds,
        peak_bytes=get_peak_bytes(),
        pte_bytes=len(lowered.buffer),
    )
    try:
        measurement.accuracy = compute_accuracy(lowered) if compute_accuracy else None
    except LowerkitError as error:
        measurement.error = str(error)
    return measurement


def measure_both_flows(measure: Callable[[bool], Measurement]) -> tuple[Measurement, ...]:
    """Return `measure(use_lowerkit)` for stock and for lowerkit, each from its own process. An error is recorded."""
    measurements = []
    for use_lowerkit in (False, True):
        try:
            measurements.append(run_in_subprocess(functools.partial(measure, use_lowerkit)))
        except LowerkitError as error:
            measurements.append(Measurement(error=str(error)))
    return tuple(measurements)


@functools.cache
def measure_case(builder: Callable[[], Any], configuration: str, simulate: bool = True) -> tuple[Measurement, ...]:
    """Return stock's and lowerkit's measurement of a case from `tests.cases`."""
    vendor, _, precision = configuration.split(":")
    load_flow(vendor)

    def measure(use_lowerkit: bool) -> Measurement:
        test_case = builder()
        model, batches = test_case.model.eval(), [test_case.sample() for _ in range(CALIBRATION_BATCH_COUNT)]
        with torch.no_grad():
            expected = model(*batches[0])
        compute_accuracy = (lambda lowered: compute_sqnr(expected, lowered.run(*batches[0]))) if simulate else None
        result = measure_lowering(configuration, use_lowerkit, model, batches[0], batches, compute_accuracy)
        is_delegated = test_case.cpu_allowed or (result.delegate_count <= 1 and not result.fallback_count)
        result.passed = is_delegated and result.accuracy is not None and result.accuracy >= MIN_SQNR[precision]
        return result

    return measure_both_flows(measure)
