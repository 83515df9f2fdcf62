"""Measuring the accuracy of the graph that goes to the compiler, in PyTorch."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ..errors import InputError, format_error
from ..program.runner import ProgramRunner, execute_in_half
from ..quantization.held_out import RangeRecorder, count_held_out_batches
from ..quantization.metrics import OutputComparison, Runner, Tensors, compare_outputs
from ..quantization.outputs import ReferenceRunner
from ..rewrite import Precision
from ..rewrite.constant_stores import ProgramStore
from ..rewrite.interpreter import Executor, execute_node
from ..rewrite.qdq import is_dequantize_node
from .methods import Method

_DISCRETE_BONUS_DB = 5.0
"""A discrete output with one mismatch in a hundred (20 dB) is as good as a float output with 25 dB."""

type Metric = Callable[[list[Any], list[Any]], float]
"""Scores a model's outputs for the validation batches, given the float model's. Higher is better."""


class OutputAccuracy(NamedTuple):
    sqnr: float
    min_sqnr: float
    """The accuracy floor of this output."""


@dataclass
class Evaluation:
    """The accuracy of a model's methods."""

    outputs: dict[str, list[OutputAccuracy]] = field(default_factory=dict)
    """Of each output, by method name: the minimum over all measurements."""
    fitted_sqnr: float = math.inf
    """Of the worst output on the calibration batches. It excludes clipping, which no precision prevents."""
    datasets: dict[str, None] = field(default_factory=dict)
    """Descriptions of the data that was measured, as an ordered set."""
    score: float | None = None
    float_score: float | None = None

    def add_outputs(self, name: str, results: Iterable[OutputAccuracy]) -> None:
        results = list(results)
        self.outputs[name] = list(map(min, zip(self.outputs.get(name, results), results)))

    @property
    def is_usable(self) -> bool:
        return all(output.sqnr >= output.min_sqnr for outputs in self.outputs.values() for output in outputs)

    @property
    def score_drop(self) -> float:
        """By how much the metric falls against the float model. It is infinite if the score is NaN."""
        drop = 0.0 if self.score is None or self.float_score is None else self.float_score - self.score
        return math.inf if math.isnan(drop) else drop


def summarize_comparisons(comparisons: Sequence[OutputComparison], precision: str) -> list[OutputAccuracy]:
    """Return the SQNR and the floor of each output."""
    return [OutputAccuracy(comparison.sqnr, comparison.get_min_sqnr(precision)) for comparison in comparisons]


def evaluate_methods(methods: Mapping[str, Method], precision: Precision, metric: Metric | None = None) -> Evaluation:
    """Compare each method's graph with eager on every calibration batch, and on data that did not set its ranges."""
    evaluation = Evaluation()
    for name, method in methods.items():
        if method.samples:
            _evaluate_method(evaluation, name, method, precision)
    if metric:
        evaluation.float_score, evaluation.score = _compute_scores(methods.values(), precision, metric)
    return evaluation


def _evaluate_method(evaluation: Evaluation, name: str, method: Method, precision: Precision) -> None:
    cache, recorder = _WeightCache(method.quantized), RangeRecorder()

    def compare(batches: Iterable[Tensors], execute: Executor, description: str) -> list[OutputComparison]:
        evaluation.datasets[description] = None
        runner = ProgramRunner(method.quantized, execute_in_half if precision.is_half else cache.wrap(execute))
        reference_batches, candidate_batches = itertools.tee(batches)
        return compare_outputs(map(ReferenceRunner(method.exported), reference_batches), runner, candidate_batches)

    if method.calibration or not method.validation:
        description = "every calibration batch" if method.calibration else "the example inputs"
        comparisons = compare(method.calibration or method.samples, recorder.record, description)
        evaluation.add_outputs(name, summarize_comparisons(comparisons, precision))
        sqnrs = (comparison.sqnr + _DISCRETE_BONUS_DB * comparison.is_discrete for comparison in comparisons)
        evaluation.fitted_sqnr = min([evaluation.fitted_sqnr, *sqnrs])
    if method.validation:
        comparisons = compare(method.validation, execute_node, "the validation batches")
        evaluation.add_outputs(name, summarize_comparisons(comparisons, precision))
    elif precision.is_quantized and method.calibration and (count := count_held_out_batches(method.calibration)):
        comparisons = compare(itertools.islice(method.calibration, count), recorder.replay, "held-out batches")
        # With few samples, one clipped element would dominate the total.
        evaluation.add_outputs(
            name, (OutputAccuracy(output.median_sqnr, output.get_min_sqnr(precision)) for output in comparisons)
        )


def _compute_scores(methods: Iterable[Method], precision: Precision, metric: Metric) -> tuple[float, float]:
    """Return the score of the float outputs against themselves, and that of the lowered graph's outputs."""

    def collect_outputs(method: Method, run: Runner) -> list[Any]:
        return [method.signature.unflatten_outputs(run(batch)) for batch in method.validation or ()]

    expected, actual = [], []
    for method in methods:
        expected += collect_outputs(method, ProgramRunner(method.exported))
        actual += collect_outputs(method, method.create_reference_runner(precision))
    try:
        return float(metric(expected, expected)), float(metric(expected, actual))
    except Exception as error:
        raise InputError(
            f"metric(expected_outputs, actual_outputs) failed with {format_error(error)}. It takes two lists, with "
            "the model's output for each validation batch, and must return a number."
        ) from error


class _WeightCache:
    """Dequantizes each weight of a program once, instead of once per batch."""

    def __init__(self, program: ExportedProgram) -> None:
        store = ProgramStore(program, read_only=True)
        state = ProgramRunner(program).state
        self._nodes = {
            node
            for node in filter(is_dequantize_node, program.graph.nodes)
            if all(store.get_tensor(operand) is not None and operand not in state for operand in node.all_input_nodes)
        }
        self._weights: dict[Node, torch.Tensor] = {}

    def wrap(self, execute: Executor) -> Executor:
        def execute_with_cache(node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
            if node not in self._nodes:
                return execute(node, args, kwargs)
            if node not in self._weights:
                self._weights[node] = execute(node, args, kwargs)
            return self._weights[node]

        return execute_with_cache
