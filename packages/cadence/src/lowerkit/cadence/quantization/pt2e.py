"""Cadence's default PT2E quantizer, extended to follow the precision of each node."""

import torch
from executorch.backends.cadence.aot.quantizer.quantizer import CadenceDefaultQuantizer
from torch.fx import GraphModule
from torchao.quantization.pt2e import (
    FusedMovingAvgObsFakeQuantize,
    MovingAveragePerChannelMinMaxObserver,
    PerChannelMinMaxObserver,
)
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from lowerkit.common.quantization.layers import LAYER_OPS
from lowerkit.common.rewrite import Precision
from lowerkit.common.rewrite.ops import get_op_name
from lowerkit.common.rewrite.precision import get_node_precision


class MixedPrecisionQuantizer(CadenceDefaultQuantizer):
    """Annotates the nodes in `8a8w` as the default quantizer does, and only the weights of those in `fp32a8w`."""

    def __init__(self, default_precision: Precision, *, is_qat: bool) -> None:
        super().__init__(is_qat=is_qat)
        self._default_precision = default_precision
        fake_quantize = FusedMovingAvgObsFakeQuantize.with_args(observer=MovingAveragePerChannelMinMaxObserver)
        self._weight_qspec = QuantizationSpec(
            dtype=torch.int8,
            observer_or_fake_quant_ctr=fake_quantize if is_qat else PerChannelMinMaxObserver,
            quant_min=-127,
            quant_max=127,
            qscheme=torch.per_channel_symmetric,
            ch_axis=0,
        )

    def annotate(self, model: GraphModule) -> GraphModule:
        for node in model.graph.nodes:
            if node.op == "call_function" and get_node_precision(node, self._default_precision).has_float_activations:
                has_weight = get_op_name(node.target) in LAYER_OPS and node.args[1].op == "get_attr"
                qspecs = {node.args[1]: self._weight_qspec} if has_weight else {}
                # The stock patterns skip a node that is already annotated.
                node.meta[Q_ANNOTATION_KEY] = QuantizationAnnotation(input_qspec_map=qspecs, _annotated=True)
        return super().annotate(model)
