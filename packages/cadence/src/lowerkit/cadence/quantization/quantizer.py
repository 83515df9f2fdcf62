"""Selecting an annotation by cost and accuracy, and inserting its Q/DQ nodes."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from lowerkit.common.quantization.qparams import QuantParams
from lowerkit.common.rewrite import Call, Editor, GraphModulePass, Journal, Replacement, Rule, Value, aten, rule
from lowerkit.common.rewrite.driver import apply_rules
from lowerkit.common.rewrite.region import Region
from lowerkit.common.rewrite.statistics import Event

from ..ops import emit_dequantize, emit_per_channel_dequantize, emit_quantize, match_dequantize
from ..rules.quantized_fusion import MATMUL_OPS
from .annotation import WEIGHTED_OPS, Annotation, get_quantizer_configs, is_quantizable_embedding, is_weight_only_layer
from .calibrator import Calibrator
from .weights import quantize_weight

_SUFFICIENT_SQNR = 36.0
"""The SQNR in dB after two or three 8-bit roundings. Accuracy above it is traded for fewer calls."""
_BATCH_TOLERANCE = 1.0
"""How many dB one batch may be below the baseline, if the mean over the batches is not."""
_MIN_BIAS_CORRECTION = 0.1
"""The smallest correction, in LSBs of the output, for which a layer without a bias gets one."""


class Quantize(GraphModulePass):
    """Quantizes with the cheapest of Cadence's quantizer configs that is as accurate as the default quantizer.

    On a target without quantized kernels, quantizing activations would only add calls, so only weights are quantized.
    The same holds for the nodes in `fp32a8w`, whose weights have one scale per output channel.
    """

    def apply(self, region: Region, journal: Journal) -> bool:
        target: Any = region.context.target
        calls = [Call(node, region) for node in region.graph.nodes if node.op == "call_function"]
        *candidates, baseline = (Annotation(calls, config, target) for config in get_quantizer_configs())
        float_layers = list(filter(is_weight_only_layer, calls))
        if not any(call.is_a(*WEIGHTED_OPS, *MATMUL_OPS) for call in baseline.quantized_calls):
            with torch.no_grad():
                rules = [_create_qdq_rule(Calibrator(region, [], float_layers), {})] if float_layers else []
            return apply_rules(region, [*rules, quantize_embedding_table], journal)
        # Among configs that quantize the same nodes, the report names the one with the fewest operators.
        distinct = {frozenset(annotation.quantized_calls): annotation for annotation in candidates}.values()
        ranked = sorted(
            distinct, key=lambda annotation: (annotation.estimate_qdq_count(), -len(annotation.quantized_calls))
        )
        ranked = ranked[: ranked.index(candidates[-1]) + 1]
        with torch.no_grad():
            calibrator = Calibrator(region, [*ranked, baseline] if len(ranked) > 1 else ranked, float_layers)
            selected, reason = _select_annotation(calibrator, ranked, baseline)
        qparams_by_node = calibrator.compute_qparams(selected) if target.has_quantized_kernels else {}
        journal.events[Event("choose_quantizer", True, reason if qparams_by_node else "weights only")] += 1
        return apply_rules(region, [_create_qdq_rule(calibrator, qparams_by_node), quantize_embedding_table], journal)


@rule(aten.embedding)
def quantize_embedding_table(edit: Editor, table: Value, indices: Value) -> Replacement:
    """Store an embedding table as int8 with one scale per row, and dequantize only the rows that are looked up."""
    if not is_quantizable_embedding(edit.root):
        return None
    weight = quantize_weight(edit.root, is_per_channel=True)
    rows, scales = (
        edit.call(aten.embedding, edit.constant(x), indices) for x in (weight.values, weight.channel_scales)
    )
    return emit_per_channel_dequantize(edit, rows, scales)


def _create_qdq_rule(calibrator: Calibrator, qparams_by_node: dict[Node, list[QuantParams]]) -> Rule:
    @rule(*WEIGHTED_OPS, *MATMUL_OPS, aten.add, aten.sub, aten.mul, aten.layer_norm)
    def insert_qdq(edit: Editor, *arguments: Any) -> Replacement:
        """Put Q/DQ pairs on the activations of an annotated node, quantize its weight, and correct its bias."""
        root, operands = edit.root, list(arguments[: len(edit.root.node.args)])
        weight, (*input_qparams, out) = calibrator.weights.get(root.node), qparams_by_node.get(root.node, [None])
        if not (out or (weight and (weight.channel_scales is not None or not qparams_by_node))):
            return None
        operands[: len(input_qparams)] = (
            _emit_qdq_pair(edit, x, qparams) for x, qparams in zip(arguments, input_qparams) if qparams
        )
        if weight:
            if id(weight) not in edit.memo:  # The time steps of a recurrent layer share one weight.
                values, bias = edit.constant(weight.values), weight.bias
                if weight.channel_scales is None:
                    dequantized = emit_dequantize(edit, values, weight.qparams)
                else:
                    dequantized = emit_per_channel_dequantize(edit, values, edit.constant(weight.channel_scales))
                is_omitted = bias is None or (
                    out and not root.bias and bias.abs().max() < _MIN_BIAS_CORRECTION * out.scale
                )
                edit.memo[id(weight)] = dequantized, None if is_omitted else edit.constant(bias)
            operands[1:3] = edit.memo[id(weight)]
        y = edit.call(root.op, *operands, **root.node.kwargs)
        return _emit_qdq_pair(edit, y, out) if out else y

    return insert_qdq


def _select_annotation(
    calibrator: Calibrator, candidates: Sequence[Annotation], baseline: Annotation
) -> tuple[Annotation, str]:
    """Return the first sufficiently accurate candidate, or else the last, and the explanation for the report."""
    get_min_sqnrs = functools.cache(
        lambda: [min(sqnr, _SUFFICIENT_SQNR) for sqnr in calibrator.simulate_sqnrs(baseline)]
    )
    rejections: list[str] = []
    for annotation in candidates[:-1]:
        sqnrs = calibrator.simulate_sqnrs(annotation)
        margins = [0.0] if min(sqnrs) >= _SUFFICIENT_SQNR else list(map(operator.sub, sqnrs, get_min_sqnrs()))
        if sum(margins) >= 0 and min(margins) >= -_BATCH_TOLERANCE:
            return annotation, "; ".join([annotation.config.name, *rejections])
        rejections.append(f"{annotation.config.name} was rejected at an SQNR of {min(sqnrs)} dB")
    return candidates[-1], "; ".join([candidates[-1].config.name, *rejections])


def _emit_qdq_pair(edit: Editor, x: Value, qparams: QuantParams) -> Value:
    source = match_dequantize(x)
    if source and source.qparams == qparams:
        return x
    return emit_dequantize(edit, emit_quantize(edit, x, qparams), qparams)
