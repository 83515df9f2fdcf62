"""The ranges and sample values of nodes on the calibration data."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.fx import Node

from .analysis import GraphAnalysis
from .evaluator import Batch, Evaluator, State

SAMPLE_BATCH_COUNT = 8

Ranges = dict[Node, tuple[float, float] | None]


class CalibrationProfile:
    """Runs the graph on the calibration batches in order. Nothing runs until a rule requests a range or samples."""

    def __init__(self, analysis: GraphAnalysis, constants: Evaluator, calibration: Iterable[Batch] | None) -> None:
        self._analysis, self._constants, self._calibration = analysis, constants, calibration
        self.ranges: Ranges = {}
        self.statistics: dict[Node, Any] = {}
        """Results of `iterate_values` that several passes share."""

    def iterate_values(self) -> Iterator[tuple[Node, Any]]:
        """Yield each non-constant call with its value, on one sample batch after another, and retain none."""
        state = State()
        for batch in self._first_batches[:SAMPLE_BATCH_COUNT]:
            previous_state, state = state, State()
            yield from self._iterate_batch(batch, previous_state, state)

    def get_samples(self, node: Node) -> list[torch.Tensor]:
        return [] if self._calibration is None else self._sampler(node)

    def get_range(self, node: Node) -> tuple[float, float] | None:
        if self._calibration is not None and node not in self.ranges:
            if len(self._first_batches) > SAMPLE_BATCH_COUNT:
                self._measure_ranges(self._calibration)
            else:
                self.ranges[node] = functools.reduce(_extend_range, self._sampler(node), None)
        return self.ranges.get(node)

    @functools.cached_property
    def _first_batches(self) -> list[Batch]:
        """The sample batches and one more, whose presence shows that the samples are not all the data."""
        return list(itertools.islice(self._calibration or (), SAMPLE_BATCH_COUNT + 1))

    @functools.cached_property
    def _sampler(self) -> Evaluator:
        runs: list[tuple[Batch, State]] = []
        for batch in self._first_batches[:SAMPLE_BATCH_COUNT]:
            runs.append((batch, self._run_batch(*runs[-1], {}) if runs and self._get_mutable_buffers() else {}))
        return Evaluator(self._analysis, self._constants, runs)

    def _measure_ranges(self, calibration: Iterable[Batch]) -> None:
        """Compute the range of every node in one pass over `calibration`."""
        self.ranges, state = {}, State()
        for batch in calibration:
            state = self._run_batch(batch, state, self.ranges)

    def _run_batch(self, batch: Batch, state: State, ranges: Ranges) -> State:
        """Run the graph on `batch`, extend `ranges`, and return the mutable buffers for the next batch."""
        next_state = State()
        for node, value in self._iterate_batch(batch, state, next_state):
            ranges[node] = _extend_range(ranges.get(node), value)
        return next_state

    def _iterate_batch(self, batch: Batch, state: State, next_state: State) -> Iterator[tuple[Node, Any]]:
        analysis, buffers = self._analysis, self._get_mutable_buffers()
        nodes = [node for node in analysis.graph.nodes if node.op == "call_function" and not analysis.is_constant(node)]
        for node, [value] in Evaluator(analysis, self._constants, [(batch, state)]).run(
            [*analysis.store.get_user_inputs(), *buffers, *nodes]
        ):
            yield node, value
            if node in buffers:
                next_state[node] = value  # Later nodes update it in place.

    def _get_mutable_buffers(self) -> list[Node]:
        bases = (alias_set.base for alias_set in self._analysis.alias_sets)
        return [base for base in bases if self._analysis.store.get_tensor(base) is not None]


def get_finite_range(value: Any) -> tuple[float, float] | None:
    """Return the minimum and maximum finite element of a real tensor, or None if it has none."""
    if not isinstance(value, torch.Tensor) or not value.numel() or value.is_complex():
        return None
    low, high = float(value.amin()), float(value.amax())
    if math.isfinite(low) and math.isfinite(high):
        return low, high
    return get_finite_range(value[value.isfinite()])


def _extend_range(current: tuple[float, float] | None, value: Any) -> tuple[float, float] | None:
    observed = get_finite_range(value)
    return (min(current[0], observed[0]), max(current[1], observed[1])) if current and observed else current or observed
