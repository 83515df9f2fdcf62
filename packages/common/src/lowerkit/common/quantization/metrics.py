"""The signal-to-quantization-noise ratio (SQNR) of outputs against eager."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence

import torch

from .outputs import Projection, ReferenceOutput, find_projections, subtract_mean

_MIN_SQNR = {"fp32": 60.0, "fp16": 30.0}
_MIN_QUANTIZED_SQNR = 15.0
_MIN_DISCRETE_SQNR = 10.0
"""For integers and booleans other than the indices of an `argmax`: one element in ten differs."""

type Tensors = Sequence[torch.Tensor]
type Runner = Callable[[Tensors], Tensors]


def get_min_sqnr(precision: str) -> float:
    """Return the accuracy floor: the SQNR, in dB, below which a model in `precision` is unusable."""
    return _MIN_SQNR.get(precision, _MIN_QUANTIZED_SQNR)


class SqnrAccumulator:
    """Accumulates the SQNR over batches, in dB. For integers it is the ratio of elements to mismatched elements."""

    def __init__(self) -> None:
        self._signal = self._noise = 0.0

    def add(self, expected: torch.Tensor, actual: torch.Tensor) -> None:
        """Add one batch. A different shape or dtype makes the SQNR -inf."""
        if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
            self._noise = math.inf
        elif expected.is_floating_point():
            signal, noise = (
                float(torch.linalg.vector_norm(x, dtype=torch.float64)) for x in (expected, expected - actual)
            )
            if math.isfinite(signal + noise):
                self.add_power(signal**2, noise**2)
                return
            is_equal = (expected == actual) | (expected.isnan() & actual.isnan())
            self._noise += float(torch.where(is_equal, 0, expected.double() - actual.double()).square().sum())
            self._signal += float(expected[expected.isfinite()].double().square().sum())
        else:
            self._noise += int((expected != actual).sum())
            self._signal += expected.numel()

    def add_power(self, signal: float, noise: float) -> None:
        """Add sums of squares."""
        self._signal, self._noise = self._signal + signal, self._noise + noise

    def merge(self, other: SqnrAccumulator) -> None:
        self.add_power(other._signal, other._noise)

    @property
    def sqnr(self) -> float:
        if self._noise == 0:
            return math.inf
        if not (math.isfinite(self._noise) and self._signal):
            return -math.inf
        return round(10 * math.log10(self._signal / self._noise), 1)


def compute_sqnr(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """Return the SQNR of `actual` against `expected`, in dB."""
    accumulator = SqnrAccumulator()
    accumulator.add(expected.detach(), actual.detach())
    return accumulator.sqnr


class OutputComparison:
    """The SQNR of one output over several batches, as its consumer sees it.

    It is the minimum over the projections of the output. A wrong index from an `argmax` counts by how much lower its
    score is, so that a near tie is no error.
    """

    def __init__(self, first: ReferenceOutput) -> None:
        is_float = first.value.is_floating_point() and first.scores is None
        self._projections: list[Projection] = find_projections(first.value) if is_float else [torch.Tensor.contiguous]
        self._totals = [SqnrAccumulator() for _ in self._projections]
        self._batch_sqnrs: list[float] = []
        self.is_discrete = not is_float and first.scores is None
        """Whether the SQNR counts mismatched elements."""

    def add(self, reference: ReferenceOutput, actual: torch.Tensor) -> None:
        """Add one batch."""
        expected, accumulators = reference.value, [SqnrAccumulator() for _ in self._projections]
        if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
            accumulators[0].add_power(0, math.inf)
        elif reference.scores is not None:
            accumulators[0].add_power(*_compute_selection_power(reference.scores, expected, actual))
        else:
            for accumulator, project in zip(accumulators, self._projections):
                accumulator.add(project(expected), project(actual))
        for total, accumulator in zip(self._totals, accumulators):
            total.merge(accumulator)
        if expected.any():
            self._batch_sqnrs.append(min(accumulator.sqnr for accumulator in accumulators))

    @property
    def median_sqnr(self) -> float:
        """The SQNR of a typical batch."""
        return statistics.median_high(self._batch_sqnrs or [math.inf])

    @property
    def sqnr(self) -> float:
        """The lower of the total and the median SQNR, since one large batch can dominate the total."""
        return min(self.median_sqnr, *(total.sqnr for total in self._totals))

    def get_min_sqnr(self, precision: str) -> float:
        """Return the accuracy floor of this output."""
        return _MIN_DISCRETE_SQNR if self.is_discrete and precision != "fp32" else get_min_sqnr(precision)


def compare_outputs(
    references: Iterable[Sequence[ReferenceOutput]], candidate: Runner, batches: Iterable[Tensors]
) -> list[OutputComparison]:
    """Run `candidate` on `batches`, and compare each output with the `references` of the same batch."""
    comparisons: list[OutputComparison] = []
    for outputs, batch in zip(references, batches):
        comparisons = comparisons or list(map(OutputComparison, outputs))
        actual = candidate([x.clone() for x in batch])
        has_infinite_input = any(x.isinf().any() for x in batch)
        # A runtime returns mutated inputs first.
        for comparison, reference, y in zip(comparisons, outputs, actual[len(actual) - len(outputs) :], strict=True):
            expected = reference.value
            # Quantization saturates an infinite input, so the non-finite outputs that it causes in eager are ignored.
            is_masked = has_infinite_input and (y.shape, y.dtype) == (expected.shape, expected.dtype)
            comparison.add(reference, y.where(expected.isfinite(), expected) if is_masked else y)
    return comparisons


def _compute_selection_power(scores: torch.Tensor, expected: torch.Tensor, actual: torch.Tensor) -> tuple[float, float]:
    """Return the variance of `scores`, and the squared score that the `actual` indices lose, summed over rows."""
    rows = scores.double().reshape(-1, scores.shape[-1])
    indices = actual.reshape(-1, 1).long()
    if ((indices < 0) | (indices >= rows.shape[1])).any():
        return 0, math.inf
    loss = torch.where((actual == expected).reshape(-1, 1), 0, rows.amax(1, keepdim=True) - rows.gather(1, indices))
    # A mask value is far below the scores that compete, and would dominate their variance.
    rows = (
        rows.maximum(2 * rows.median(1, keepdim=True).values - rows.amax(1, keepdim=True)) if len(rows.T) > 2 else rows
    )
    return float(subtract_mean(rows).square().mean(1).nansum()), float(loss.square().sum())
