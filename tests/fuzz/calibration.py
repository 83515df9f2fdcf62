"""Calibration batches that differ from a test input, and whose ranges contain it."""

import torch

from lowerkit.common.rewrite.interpreter import execute_node
from tests.fuzz.execution import run_program

NOISE_SCALES = (1.0, 0.3, 0.1)
RANGE_TOLERANCE = 0.01
"""The fraction of a calibrated range by which a value may exceed it."""


def create_calibration(program, inputs):
    """Return three batches whose ranges contain every tensor that `program` computes from `inputs`, or None.

    Two batches are `inputs` plus and minus the same noise, so that they bracket every locally monotonic function. The
    third is a shuffle of `inputs`, which also changes masks and indices.
    """
    test_ranges = measure_ranges(program, [inputs])
    shuffled = tuple(x.flatten()[torch.randperm(x.numel())].view(x.shape) for x in inputs)
    for scale in NOISE_SCALES:
        noise = [scale * torch.randn_like(x) if x.is_floating_point() else None for x in inputs]
        batches = [tuple(x if d is None else x + sign * d for x, d in zip(inputs, noise)) for sign in (1, -1)]
        batches.append(shuffled)
        ranges = measure_ranges(program, batches)
        if all(node in ranges and contains_range(ranges[node], bounds) for node, bounds in test_ranges.items()):
            return batches
    return None


def measure_ranges(program, batches):
    """Return the minimum and maximum of the finite elements of each float input and node."""
    ranges = {}

    def record_range(node, value):
        if isinstance(value, torch.Tensor) and value.is_floating_point() and value.isfinite().any():
            low, high = map(float, value[value.isfinite()].aminmax())
            previous_low, previous_high = ranges.get(node, (low, high))
            ranges[node] = min(low, previous_low), max(high, previous_high)

    def execute(node, args, kwargs):
        record_range(node, value := execute_node(node, args, kwargs))
        return value

    for batch in batches:
        for index, x in enumerate(batch):
            record_range(index, x)
        run_program(program, batch, execute)
    return ranges


def contains_range(outer, inner):
    margin = RANGE_TOLERANCE * (outer[1] - outer[0])
    return outer[0] - margin <= inner[0] and inner[1] <= outer[1] + margin
