"""Planning a contraction: the order of the pairwise contractions, and their layouts. It does not access a graph."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import opt_einsum

from .einsum_equation import Labels

_MAX_CANDIDATE_LAYOUTS = 6
_MAX_BATCH_AXES = 2


class Operand(NamedTuple):
    """An input of the contraction."""

    operand_index: int
    labels: Labels
    is_constant: bool
    cost: int = 0


class PairwiseContraction(NamedTuple):
    """`left[batch, rows, inner] @ right[batch, inner, columns]`, or an elementwise `mul` if `inner` is empty."""

    left: Plan
    right: Plan
    batch: Labels
    rows: Labels = ()
    inner: Labels = ()
    columns: Labels = ()
    cost: int = 0
    """The number of elements that are copied, including those for the operands."""

    @property
    def labels(self) -> Labels:
        return self.batch + self.rows + self.columns

    @property
    def is_constant(self) -> bool:
        return self.left.is_constant and self.right.is_constant


type Plan = Operand | PairwiseContraction


def filter_labels(labels: Labels, kept: Collection[int]) -> Labels:
    """Return the `labels` that are in `kept`, in their original order."""
    return tuple(label for label in labels if label in kept)


def group_batch_labels(batch: Labels, left: Labels, right: Labels) -> list[Labels]:
    """Group adjacent `batch` labels that occur in the same operands."""
    return [tuple(run) for _, run in itertools.groupby(batch, lambda label: (label in left, label in right))]


class ContractionPlanner:
    """Plans contractions whose result has the labels `output`, given the size of each label."""

    def __init__(self, sizes: Mapping[int, int], output: Labels) -> None:
        self.sizes, self.output = sizes, output

    def find_plan(self, operands: Sequence[Operand], path: Sequence[int] | None = None) -> Plan:
        """Return the cheapest plan found. A label must not repeat within an operand, or occur only once overall."""
        # Each pending value has several candidate layouts, because the best one depends on the next contraction.
        pending: list[list[Plan]] = [[operand] for operand in operands]
        while pair := self._find_foldable_pair(pending):
            pending, path = self._contract_step(pending, pair), None
        for step in list(zip(path[::2], path[1::2])) if path else self._find_path(pending):
            pending = self._contract_step(pending, step)
        return min(pending[0], key=lambda plan: plan.cost + self._estimate_permute_cost(plan, self.output))

    def _find_path(self, pending: Sequence[list[Plan]]) -> Sequence[Sequence[int]]:
        if len(pending) <= 2:
            return [range(len(pending))]
        inputs = [frozenset(layouts[0].labels) for layouts in pending]
        return opt_einsum.paths.auto(inputs, frozenset(self.output), dict(self.sizes))  # type: ignore[arg-type]

    def _find_foldable_pair(self, pending: Sequence[list[Plan]]) -> tuple[int, int] | None:
        """Return the indices of two constants whose contraction is no larger than they are, so it can be folded."""
        constants = [index for index, layouts in enumerate(pending) if layouts[0].is_constant]
        for i, j in itertools.combinations(constants, 2):
            a, b = pending[i][0].labels, pending[j][0].labels
            kept_labels = set(self.output).union(
                *(candidates[0].labels for k, candidates in enumerate(pending) if k not in (i, j))
            )
            if self._count_elements(kept_labels & {*a, *b}) <= self._count_elements(a) + self._count_elements(b):
                return i, j
        return None

    def _contract_step(self, pending: Sequence[list[Plan]], step: Sequence[int]) -> list[list[Plan]]:
        """Replace the `pending` entries at the indices `step` with the cheapest layouts of their contraction."""
        result, *others = (pending[index] for index in sorted(step))
        remaining = [layouts for index, layouts in enumerate(pending) if index not in step]
        while others:
            pairs = itertools.product(result, others.pop(0))
            later_labels = [self.output, *(layouts[0].labels for layouts in remaining + others)]
            candidates = [candidate for a, b in pairs for candidate in self._enumerate_contractions(a, b, later_labels)]
            best: dict[Labels, Plan] = {}
            for candidate in sorted(candidates, key=lambda candidate: candidate.cost):
                best.setdefault(candidate.labels, candidate)
            result = list(best.values())[: _MAX_CANDIDATE_LAYOUTS if remaining or others else None]
        return [*remaining, result]

    def _enumerate_contractions(
        self, a: Plan, b: Plan, later_labels: Sequence[Labels]
    ) -> Iterator[PairwiseContraction]:
        """Yield the contractions of `a` and `b` in their own layouts and in those of `later_labels`."""
        if summed := set(a.labels).difference(*later_labels):
            # A constant must be the right operand to become the weight of a linear.
            for left, right in [(a, b), (b, a)]:
                if right.is_constant or not left.is_constant:
                    yield from self._enumerate_matmuls(left, right, summed, later_labels)
            return
        all_labels = {*a.labels, *b.labels}
        for first in (a.labels, b.labels, *(filter_labels(labels, all_labels) for labels in later_labels)):
            order = tuple(dict.fromkeys(first + a.labels + b.labels))
            yield PairwiseContraction(
                a,
                b,
                order,
                cost=sum(x.cost + self._estimate_permute_cost(x, filter_labels(order, x.labels)) for x in (a, b)),
            )

    def _enumerate_matmuls(
        self, left: Plan, right: Plan, summed: set[int], later_labels: Sequence[Labels]
    ) -> Iterator[PairwiseContraction]:
        for batch in _enumerate_batch_labels(left, right, summed, later_labels):
            assigned_labels = summed.union(batch)
            rows, columns = (
                _enumerate_orders([x for x in side.labels if x not in assigned_labels], later_labels)
                for side in (left, right)
            )
            inner_orders = dict.fromkeys(filter_labels(side.labels, summed) for side in (left, right))
            for row, inner, column in itertools.product(rows, inner_orders, columns):
                cost = left.cost + right.cost
                for operand, matrix in (left, row + inner), (right, inner + column):
                    operand_batch = filter_labels(batch, operand.labels)
                    cost += self._estimate_permute_cost(operand, operand_batch + matrix)
                    # Most targets broadcast a batch by copying it.
                    cost += self._count_elements(batch + matrix) if operand_batch != batch else 0
                yield PairwiseContraction(left, right, batch, row, inner, column, cost)

    def _estimate_permute_cost(self, plan: Plan, order: Labels) -> int:
        """Return the cost of permuting the result of `plan` to `order`."""
        if plan.is_constant or plan.labels == order:
            return 0
        # A permute that keeps the last axis is faster.
        return self._count_elements(order) * (2 if plan.labels[-1] != order[-1] else 1)

    def _count_elements(self, labels: Collection[int]) -> int:
        return math.prod(self.sizes[label] for label in labels)


def _enumerate_batch_labels(left: Plan, right: Plan, summed: set[int], later_labels: Sequence[Labels]) -> list[Labels]:
    """Return the candidate batch labels: the shared unsummed labels, optionally with interleaved broadcast ones."""
    all_labels = {*left.labels, *right.labels}
    shared = set(left.labels).intersection(right.labels) - summed
    if right.is_constant and not shared:
        return [()]
    orders = (left.labels, right.labels, *(filter_labels(labels, all_labels) for labels in later_labels))
    candidates = [filter_labels(order, shared) for order in orders]
    candidates += [order[: order.index(batch[-1]) + 1] for order, batch in zip(orders, candidates) if batch]
    candidates.append(tuple(itertools.takewhile(lambda label: label not in summed, right.labels)))
    return [
        batch
        for batch in dict.fromkeys(candidates)
        if shared.issubset(batch)
        and summed.isdisjoint(batch)
        and len(group_batch_labels(batch, left.labels, right.labels)) <= _MAX_BATCH_AXES
    ]


def _enumerate_orders(labels: Sequence[int], later_labels: Sequence[Labels]) -> list[Labels]:
    """Return `labels` in their current order, and in each order that `later_labels` has them in."""
    orders = dict.fromkeys([tuple(labels), *(filter_labels(later_order, labels) for later_order in later_labels)])
    return [order for order in orders if len(order) == len(labels)]
