"""Arm's PT2E quantizer, configured with the precision of each node."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, override

from executorch.backends.arm.quantizer import (
    TOSAQuantizer,
    get_symmetric_a16w8_quantization_config,
    get_symmetric_quantization_config,
)
from executorch.backends.arm.quantizer.arm_quantizer_utils import NodeFinder
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import MinMaxObserver

from lowerkit.common.lowering.vendor import Job
from lowerkit.common.rewrite import Precision
from lowerkit.common.rewrite.precision import get_node_precision

from ..toolchain.compile_spec import create_compile_spec
from .observer import RangeObserver

_STOCK_MIN_INT16_SCALE = 2**-12
MIN_INT16_SCALE = 2**-20
"""The stock minimum wastes bits on every tensor whose magnitude is below 8. With this one, a bias can overflow unless
`quantize_pt2e` widens the scales of its weight."""


def create_quantizer(job: Job, min_int16_scale: float = _STOCK_MIN_INT16_SCALE) -> TOSAQuantizer:
    """Return a quantizer that annotates each node in its assigned precision, by default in `job.precision`."""
    configs = {
        precision: _create_config(precision, job.is_qat, min_int16_scale) for precision in job.context.precisions
    }
    quantizer = TOSAQuantizer(create_compile_spec(job)).set_global(configs.pop(job.precision))
    for precision, config in sorted(configs.items()):
        quantizer.set_node_finder(config, _PrecisionNodeFinder(precision, job.precision))
    return quantizer


def create_stock_quantizer(job: Job) -> TOSAQuantizer:
    """Return the quantizer of Arm's documented flow, with its own observer and one precision."""
    return TOSAQuantizer(create_compile_spec(job)).set_global(_get_stock_config(job.precision))


def _get_stock_config(precision: Precision, is_qat: bool = False) -> Any:
    if precision.has_integer_activations(16):
        return get_symmetric_a16w8_quantization_config(is_qat=is_qat)
    return get_symmetric_quantization_config(is_qat=is_qat)


def _create_config(precision: Precision, is_qat: bool, min_int16_scale: float) -> Any:
    config = _get_stock_config(precision, is_qat)
    if is_qat:
        return config
    if precision.has_integer_activations(16):
        observer = MinMaxObserver.with_args(eps=min_int16_scale)  # Clipping cannot pay off with 16 bits.
    else:
        observer = RangeObserver.with_args(eps=float(config.input_activation.observer_or_fake_quant_ctr().eps))
    qspec = dataclasses.replace(config.input_activation, observer_or_fake_quant_ctr=observer)
    return dataclasses.replace(config, input_activation=qspec, output_activation=qspec)


class _PrecisionNodeFinder(NodeFinder):
    """Finds the nodes that have one precision.

    The quantizer also annotates nodes without an assigned precision. A graph input takes the highest precision of its
    users. The graph's output, and a node that Arm's own passes create without metadata, take that of their operands.
    """

    def __init__(self, precision: Precision, default: Precision) -> None:
        self._precision, self._default = precision, default

    @override
    def find_nodes(self, model: GraphModule) -> Iterator[Node]:
        precisions: dict[Node, Precision] = {}
        for node in model.graph.nodes:
            if node.op == "placeholder":
                precisions[node] = self._select_highest(get_node_precision(user, self._default) for user in node.users)
            elif node.op != "get_attr":
                inherited = self._select_highest(precisions[x] for x in node.all_input_nodes if x in precisions)
                precisions[node] = get_node_precision(node, inherited)
        return (node for node, precision in precisions.items() if precision == self._precision)

    def _select_highest(self, precisions: Iterable[Precision]) -> Precision:
        return max(precisions, key=lambda precision: precision.activation_bits, default=self._default)
