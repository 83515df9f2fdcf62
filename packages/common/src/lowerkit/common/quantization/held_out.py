"""Measuring accuracy on calibration batches as if they had not set the ranges (leave-one-out cross-validation)."""

import collections
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from ..rewrite.calibration_profile import get_finite_range
from ..rewrite.interpreter import execute_node
from ..rewrite.ops import get_canonical_op, get_op_name

_MAX_HELD_OUT_BATCHES = 4


def count_held_out_batches(calibration: Iterable[Any]) -> int:
    """Return how many of the first batches are held out: up to half of them, and none if there are fewer than four."""
    batch_count = sum(1 for _ in itertools.islice(calibration, 2 * _MAX_HELD_OUT_BATCHES))
    return batch_count // 2 if batch_count >= 4 else 0


class RangeRecorder:
    """Two executors for a quantized graph, each of which must see the batches in order, from the first.

    `record` notes the range of each quantized activation on every batch. `replay` then clamps each activation to the
    range that the other batches would have given it. The final model thus still covers all calibration data.
    """

    def __init__(self) -> None:
        self._ranges: dict[Node, list[tuple[float, float]]] = collections.defaultdict(list)
        self._replay_counts: collections.Counter[Node] = collections.Counter()

    def record(self, node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if _is_scalar_quantize(node, args):
            self._ranges[node].append(get_finite_range(args[0]) or (0.0, 0.0))
        return execute_node(node, args, kwargs)

    def replay(self, node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if node in self._ranges:
            ranges, index = self._ranges[node], self._replay_counts[node]
            self._replay_counts[node] += 1
            x, scale, zero_point, *limits = args[:5]
            bounds = []
            for side, select in enumerate((min, max)):
                observed = select(0.0, *(bound[side] for bound in ranges))
                without_batch = select(0.0, *(bound[side] for bound in ranges[:index] + ranges[index + 1 :]))
                # Keep the headroom that the observer adds to the observed range.
                headroom = max((limits[side] - zero_point) * scale / observed, 1) if observed else 1
                bounds.append(without_batch * headroom)
            args = [x.clamp(*bounds), *args[1:]]
        return execute_node(node, args, kwargs)


def _is_scalar_quantize(node: Node, args: list[Any]) -> bool:
    return get_op_name(get_canonical_op(node.target)) == "quantize_per_tensor" and not isinstance(args[1], torch.Tensor)
