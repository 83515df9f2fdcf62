"""Creating Qualcomm's quantizer, with a configuration for each node's precision."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import (
    FakeQuantize,
    FusedMovingAvgObsFakeQuantize,
    MinMaxObserver,
    MovingAverageMinMaxObserver,
)
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation

from lowerkit.common.errors import InputError
from lowerkit.common.lowering.vendor import Job
from lowerkit.common.quantization.observer import MinErrorObserver
from lowerkit.common.rewrite import Context, Precision
from lowerkit.common.rewrite.ops import get_packet
from lowerkit.common.rewrite.precision import get_node_precision
from lowerkit.common.rewrite.provenance import get_module_path
from lowerkit.common.rules.masks import SOFTMAX_OPS

from ..targets import QUANTIZED_PRECISIONS
from ..toolchain import backend
from .int4_weights import annotate_int4_weight
from .trainable_weights import convert_folded_weights_to_parameters

_MIN_ARCHITECTURE_FOR_16_BY_16 = 73
_MAX_INT32_IN_FLOAT32 = 2**31 - 128
_MIN_16_BIT_SCALE = 1e-4 / 65535
_MAX_UNIFORM_CHANNEL_RATIO = 1.2
_SOFTMAX_PACKETS = tuple(map(get_packet, SOFTMAX_OPS))
_PER_CHANNEL_SETTINGS = {"is_conv_per_channel": True, "is_linear_per_channel": True}


class SoftmaxObserver(MinMaxObserver):
    """Rounds the scale up to a multiple of 2**-16.

    The HTP truncates the output scale of an 8-bit softmax to 16 fractional bits, which can increase small
    probabilities by a third.
    """

    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        scale, zero_point = super().calculate_qparams()
        return (scale * 2**16).ceil() / 2**16, zero_point


def create_quantizer(job: Job) -> Any:
    """Create the quantizer of `lower`: per-channel weights, and activation ranges from all calibration batches.

    Qualcomm's default observer is a slow moving average, which stays near the first batch and clips the others.
    """
    context = job.context
    # Training needs the moving average, which follows the activations as the weights change.
    settings = _PER_CHANNEL_SETTINGS | {"is_qat": job.is_qat, "act_observer": None if job.is_qat else MinErrorObserver}
    quantizer = backend.quantizer.QnnQuantizer(soc_model=backend.get_chipset(job.target.name))
    quantizer.set_default_quant_config(_get_quant_dtype(job.precision, weight_bits=8), **settings)
    # The first matching predicate takes priority.
    configs: list[tuple[Callable[[Node], bool], Any]] = []
    if not job.is_qat:
        per_tensor_config = backend.quantizer.ModuleQConfig(act_observer=MinErrorObserver)
        configs.append((functools.partial(_is_uniform_8_bit_linear, context), per_tensor_config))
    for precision in sorted(context.precisions - {job.precision}):
        config = backend.quantizer.ModuleQConfig(_get_quant_dtype(precision, weight_bits=8), **settings)
        configs.append((functools.partial(_has_precision, context, precision), config))
    quantizer.set_submodule_qconfig_list(configs)
    annotators: list[Callable[[GraphModule], None]] = [
        functools.partial(_set_softmax_observers, job),
        # The backend's own 4-bit configurations would also narrow the weights of norms and of depthwise convolutions.
        functools.partial(_narrow_weights_to_int4, job),
    ]
    if job.target.architecture < _MIN_ARCHITECTURE_FOR_16_BY_16:
        annotators.append(functools.partial(_narrow_int16_operands, job))
    if job.is_qat:
        annotators += [convert_folded_weights_to_parameters, _unfuse_16_bit_fake_quantizers]
    quantizer.add_custom_quant_annotations([*annotators, _annotate_mixed_precision_inputs, _limit_int32_ranges])
    return quantizer


def create_stock_quantizer(job: Job) -> Any:
    """Create the quantizer of Qualcomm's documented flow."""
    quantizer = backend.quantizer.QnnQuantizer(soc_model=backend.get_chipset(job.target.name))
    quant_dtype = _get_quant_dtype(job.precision, job.precision.weight_bits)
    quantizer.set_default_quant_config(quant_dtype, is_conv_per_channel=True)
    return quantizer


def _get_quant_dtype(precision: Precision, weight_bits: int) -> Any:
    """Return the `QuantDtype` with the activations of `precision` and weights of `weight_bits` bits."""
    if precision not in QUANTIZED_PRECISIONS:
        choices = ", ".join(QUANTIZED_PRECISIONS)
        raise InputError(f"Qualcomm's quantizer has no precision '{precision}'. Choose from: {choices}.")
    return backend.quantizer.QuantDtype[f"use_{precision.activation_bits}a{weight_bits}w"]


def _get_precision(context: Context, node: Node) -> Precision:
    # Some of the backend's decompositions copy only `nn_module_stack` to the nodes that they create.
    return get_node_precision(node, context.get_module_precision(get_module_path(node)))


def _has_precision(context: Context, precision: Precision, node: Node) -> bool:
    return _get_precision(context, node) == precision


def _is_uniform_8_bit_linear(context: Context, node: Node) -> bool:
    """Return whether `node` is an 8-bit linear whose channel ranges are so close that one scale suffices."""
    weight: Any = node.args[1] if node.target is torch.ops.aten.linear.default else None
    if not weight or weight.op != "get_attr":
        return False
    precision = _get_precision(context, node)
    if not precision.has_integer_activations(8) or precision.weight_bits != 8:
        return False
    rows = operator.attrgetter(weight.target)(node.graph.owning_module).detach()
    min_range, max_range = torch.maximum(rows.amax(-1), -rows.amin(-1)).aminmax()
    return bool(max_range < _MAX_UNIFORM_CHANNEL_RATIO * min_range)


def _narrow_weights_to_int4(job: Job, module: GraphModule) -> None:
    for node in module.graph.nodes:
        if node.op == "call_function" and (precision := _get_precision(job.context, node)).weight_bits == 4:
            annotate_int4_weight(node, job.target, precision, job.is_qat)


def _set_softmax_observers(job: Job, module: GraphModule) -> None:
    observer = FakeQuantize.with_args(observer=SoftmaxObserver) if job.is_qat else SoftmaxObserver
    for node in module.graph.nodes:
        annotation: Any = node.meta.get("quantization_annotation")
        is_annotated_softmax = get_packet(node.target) in _SOFTMAX_PACKETS and annotation and annotation.output_qspec
        if is_annotated_softmax and _get_precision(job.context, node).has_integer_activations(8):
            annotation.output_qspec = dataclasses.replace(annotation.output_qspec, observer_or_fake_quant_ctr=observer)


def _annotate_mixed_precision_inputs(module: GraphModule) -> None:
    """Quantize an input with both 8-bit and 16-bit users once, to 16 bits. The backend gives a tensor one dtype."""
    for node in module.graph.find_nodes(op="placeholder"):
        annotations = (user.meta.get("quantization_annotation") for user in node.users)
        specs = (getattr(annotation, "input_qspec_map", {}).get(node) for annotation in annotations)
        specs_by_dtype = {getattr(spec, "dtype", None): spec for spec in specs}
        if {torch.uint8, torch.int32} <= specs_by_dtype.keys():
            spec = specs_by_dtype[torch.int32]
            node.meta["quantization_annotation"] = QuantizationAnnotation(output_qspec=spec, _annotated=True)


def _unfuse_16_bit_fake_quantizers(module: GraphModule) -> None:
    """Replace the fused fake quantizer, whose minimum scale of 6e-5 hides the clipping of any range below 4."""
    observer = MovingAverageMinMaxObserver.with_args(eps=_MIN_16_BIT_SCALE)

    def unfuse_spec(spec: Any) -> Any:
        constructor = getattr(getattr(spec, "observer_or_fake_quant_ctr", None), "p", None)
        if constructor and constructor.func is FusedMovingAvgObsFakeQuantize and spec.dtype == torch.int32:
            return dataclasses.replace(spec, observer_or_fake_quant_ctr=FakeQuantize.with_args(observer=observer))
        return spec

    for node in module.graph.nodes:
        if annotation := node.meta.get("quantization_annotation"):
            annotation.input_qspec_map = {x: unfuse_spec(spec) for x, spec in annotation.input_qspec_map.items()}
            annotation.output_qspec = unfuse_spec(annotation.output_qspec)


def _limit_int32_ranges(module: GraphModule) -> None:
    """Keep each int32 bias below 2**31 in float32, in which `2**31 - 1` rounds up and then wraps to `-2**31`."""
    for node in module.graph.nodes:
        specs = getattr(node.meta.get("quantization_annotation"), "input_qspec_map", {})
        for operand, spec in specs.items():
            if (getattr(spec, "quant_max", None) or 0) > _MAX_INT32_IN_FLOAT32:
                specs[operand] = dataclasses.replace(
                    spec, quant_min=-_MAX_INT32_IN_FLOAT32, quant_max=_MAX_INT32_IN_FLOAT32
                )


def _narrow_int16_operands(job: Job, module: GraphModule) -> None:
    """Quantize the int16 operand of each matmul and norm to 8 bits: before V73 the HTP multiplies only 16 by 8 bits."""
    if job.is_qat:
        config = backend.quantizer.get_8a8w_qnn_qat_config(act_symmetric=True)
    else:
        config = backend.quantizer.get_8a8w_qnn_ptq_config(act_symmetric=True, act_observer=MinMaxObserver)
    for node in module.graph.nodes:
        specs = getattr(node.meta.get("quantization_annotation"), "input_qspec_map", {})
        int16_operands = [operand for operand, spec in specs.items() if getattr(spec, "dtype", None) is torch.int16]
        specs.update(dict.fromkeys(int16_operands, config.input_activation))
