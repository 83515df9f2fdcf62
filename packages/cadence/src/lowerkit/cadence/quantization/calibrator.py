"""Running the float graph on calibration data: ranges, weight rounding, and the simulated accuracy of an annotation."""

import collections
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from lowerkit.common.quantization.held_out import count_held_out_batches
from lowerkit.common.quantization.histogram import Histogram
from lowerkit.common.quantization.layers import InputStatistics, extract_input_rows
from lowerkit.common.quantization.metrics import compute_sqnr
from lowerkit.common.quantization.qparams import QuantParams
from lowerkit.common.rewrite import Call
from lowerkit.common.rewrite.interpreter import Executor, Interpreter, execute_node
from lowerkit.common.rewrite.ops import bind_arguments
from lowerkit.common.rewrite.region import Region

from .annotation import WEIGHTED_OPS, Annotation, get_activation_operands
from .weights import QuantizedWeight, quantize_weight

# Accuracy is simulated until either limit is reached.
_MAX_EVALUATION_BATCHES = 8
_MAX_EVALUATION_ELEMENTS = 2000
_GPTQ_BLOCK_SIZE = 128


class Calibrator:
    """Collects the statistics for several annotations of a graph in one run over the calibration data."""

    def __init__(self, region: Region, annotations: Sequence[Annotation], float_layers: Sequence[Call]) -> None:
        """`float_layers` are the layers with float activations, whose weights get one scale per channel."""
        self._region, self._generator = region, torch.Generator().manual_seed(0)
        self._histograms = {x.node: Histogram() for annotation in annotations for x in annotation.iterate_observed()}
        calls = (call for annotation in annotations for call in annotation.quantized_calls)
        self._integer_layers = {call.node: call for call in calls if call.is_a(*WEIGHTED_OPS)}
        tied_layers = collections.defaultdict(list)
        for call in (*self._integer_layers.values(), *float_layers):
            is_per_channel = call.node not in self._integer_layers
            tied_layers[call.op, call.weight, call.bias, call.bound.get("groups"), is_per_channel].append(call)
        self._statistics: dict[Node, InputStatistics] = {}
        for layers in tied_layers.values():
            self._statistics |= dict.fromkeys((call.node for call in layers), InputStatistics(_GPTQ_BLOCK_SIZE))
        self._observe_batches()
        self.weights: dict[Node, QuantizedWeight] = {}
        for (*_, is_per_channel), layers in tied_layers.items():
            weight = quantize_weight(
                layers[0],
                is_per_channel=is_per_channel,
                statistics=self._statistics[layers[0].node],
                can_add_bias=not is_per_channel,
            )
            self.weights |= dict.fromkeys((call.node for call in layers), weight)

    def compute_qparams(self, annotation: Annotation) -> dict[Node, list[QuantParams]]:
        """Return, for each quantized node, the parameters of its activation operands and then of its output."""
        members = collections.defaultdict(set)
        for x in annotation.iterate_observed():
            members[annotation.find_group(x)].add(x.node)
        qparams = {}
        for group, nodes in members.items():
            histogram = functools.reduce(operator.or_, (self._histograms[node] for node in nodes))
            qparams[group] = QuantParams.from_range(*histogram.find_min_error_range())
        return {
            call.node: [qparams[annotation.find_group(x)] for x in (*get_activation_operands(call), call.output)]
            for call in annotation.quantized_calls
        }

    def simulate_sqnrs(self, annotation: Annotation) -> list[float]:
        """Return the lowest SQNR of any output under fake quantization, for each of the first calibration batches."""
        qparams_by_node, weights = self.compute_qparams(annotation), self.weights
        if annotation.config.is_baseline:
            weights = {node: quantize_weight(call, is_per_channel=False) for node, call in self._integer_layers.items()}

        def execute_fake_quantized(node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
            if node not in qparams_by_node:
                return execute_node(node, args, kwargs)
            *input_qparams, output_qparams = qparams_by_node[node]
            args[: len(input_qparams)] = (qparams.fake_quantize(x) for qparams, x in zip(input_qparams, args))
            if weight := weights.get(node):
                args[1:3] = weight.dequantize(), weight.bias
            return output_qparams.fake_quantize(execute_node(node, args, kwargs))

        batches = zip(self._expected_outputs, self._run_batches(execute_fake_quantized))
        return [min(map(compute_sqnr, expected, actual)) for expected, actual in batches]

    @functools.cached_property
    def _expected_outputs(self) -> list[list[torch.Tensor]]:
        batches, element_count = [], 0
        for outputs in self._run_batches(execute_node):
            batches.append([y.clone() for y in outputs])
            element_count += min(y.numel() for y in outputs)
            if element_count >= _MAX_EVALUATION_ELEMENTS or len(batches) == _MAX_EVALUATION_BATCHES:
                break
        return batches

    def _run_batches(self, execute: Executor) -> Iterator[list[torch.Tensor]]:
        interpreter = Interpreter(self._region.store, self._region.mutated_aliases, execute)
        return map(interpreter, self._region.context.calibration or ())

    def _observe_batches(self) -> None:
        """Run every calibration batch. The held-out batches set ranges, but do not affect the weights."""
        held_out_count = count_held_out_batches(self._region.context.calibration or ())
        self._is_held_out = True
        for batch_count, _ in enumerate(self._run_batches(self._observe_node), 1):
            self._is_held_out = batch_count < held_out_count or not held_out_count

    def _observe_node(self, node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        for operand, x in zip(node.args[:2], args):
            # Graph inputs and mutable buffers have no producer to observe, so they are observed at each user.
            is_source = isinstance(operand, Node) and (
                operand.op != "call_function" or operand in self._region.mutated_aliases
            )
            if is_source and operand in self._histograms:
                self._histograms[operand].add_values(x)  # type: ignore[index]
        if node in self._statistics and not self._is_held_out:
            rows = extract_input_rows(bind_arguments(node.target, args, kwargs), self._generator)
            if rows is not None:
                self._statistics[node].add_rows(rows)
        y = execute_node(node, args, kwargs)
        if node in self._histograms:
            self._histograms[node].add_values(y)
        return y
