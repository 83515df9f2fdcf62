"""Selecting the nodes that a quantizer config quantizes, and the tensors that share quantization parameters."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from executorch.backends.cadence.aot.quantizer import quantizer as stock

from lowerkit.common.rewrite import Call, Value, aten
from lowerkit.common.rewrite.precision import get_node_precision

from ..rules.qdq_propagation import DATA_MOVEMENT_OPS, EXPANDING_OPS, REORDERING_OPS, get_data_operands, get_outputs
from ..rules.quantized_fusion import MATMUL_OPS, get_clamp_bounds
from ..targets import Target

WEIGHTED_OPS = (aten.linear, aten.convolution)
_ARITHMETIC_FAMILIES = {
    aten.add.Tensor: "quantized_add",
    aten.sub.Tensor: "quantized_add",
    aten.mul.Tensor: "quantized_mul",
}
_AVERAGING_OPS = (aten.avg_pool2d, aten.mean.dim)
_MIN_TABLE_SAVING_BYTES = 1024
"""An int8 embedding table needs three more calls, whose instructions and tensors take about this much space."""


@dataclass(frozen=True)
class QuantizerConfig:
    """The operators that one of Cadence's quantizers annotates."""

    name: str
    operators: frozenset[Any]
    is_baseline: bool = False
    """Whether to reproduce the stock flow, where a relu has its own parameters and weights round to nearest."""


@functools.cache
def get_quantizer_configs() -> tuple[QuantizerConfig, ...]:
    """Return the configs from the most quantized operators to the fewest, followed by the baseline."""

    def create_config(name: str, quantizer: Any, is_baseline: bool = False) -> QuantizerConfig:
        return QuantizerConfig(name, frozenset(quantizer.get_ops_to_preserve_from_decomposition()), is_baseline)

    fused, default = stock.CadenceFusedConvReluQuantizer(), stock.CadenceDefaultQuantizer()
    return (
        create_config("FusedConvRelu with LayerNorm", stock.CadenceWithLayerNormQuantizer(list(fused.quantizers))),
        create_config("FusedConvRelu", fused),
        create_config("WithLayerNorm", stock.CadenceWithLayerNormQuantizer()),
        create_config("Default", default),
        create_config("Default, as in stock", default, is_baseline=True),
    )


class Annotation:
    """The quantized nodes of a float graph under one config."""

    def __init__(self, calls: Sequence[Call], config: QuantizerConfig, target: Target) -> None:
        self.config, self._target = config, target
        self._calls = [call for call in calls if _is_quantizable(call) and not _has_float_activations(call)]
        self.quantized_calls = {call for call in self._calls if self._is_always_quantized(call)}
        self._propagate_backward()
        self._propagate_forward()
        self._propagate_backward()
        self._parents: dict[Value, Value] = {}
        self._sharing_calls = {call for call in self._calls if self._shares_qparams(call)}
        for call in self._calls:
            if call in self._sharing_calls:
                operands = _get_forwarded_operands(call)
                for x in [*operands, *_get_float_outputs(call)]:
                    self._parents[self.find_group(x)] = self.find_group(operands[0])
            # If the gates of all time steps share their parameters, they also share one lookup table.
            if call in self.quantized_calls and _is_recurrent_add(call):
                self._parents[self.find_group(call.output)] = self.find_group(call.input)

    def find_group(self, x: Value) -> Value:
        """Return the representative of the tensors that share quantization parameters with `x` (union-find)."""
        while (parent := self._parents.get(x, x)) != x:
            self._parents[x] = x = self._parents.get(parent, parent)
        return x

    def iterate_observed(self) -> Iterator[Value]:
        """Yield the tensors that determine their group's range: those with a user that does not share parameters."""
        for call in self._calls:
            if call in self.quantized_calls:
                yield from get_activation_operands(call)
            for y in _get_float_outputs(call):
                is_quantized = y in self._produced or call in self._sharing_calls
                if is_quantized and any(user not in self._sharing_calls for user in y.users):
                    yield y

    def estimate_qdq_count(self) -> int:
        """Estimate the number of Q/DQ nodes that remain after fusion."""
        forwarding = {call for call in self._sharing_calls if not self._consumed.isdisjoint(_get_float_outputs(call))}
        integer_calls = self.quantized_calls | forwarding
        outputs = {y for call in integer_calls for y in _get_float_outputs(call) if y in self._produced}
        operands = {x for call in self.quantized_calls for x in get_activation_operands(call)}
        dequantized = [y for y in outputs if any(user not in integer_calls for user in y.users)]
        return len(operands - self._produced) + len(dequantized)

    def _is_always_quantized(self, call: Call) -> bool:
        if call.is_a(*WEIGHTED_OPS):
            return _has_quantizable_weight(call) and not _is_per_channel_affine(call)
        return call.is_a(*MATMUL_OPS) or (self.config.is_baseline and call.is_a(aten.relu))

    def _propagate_backward(self) -> None:
        """Find the tensors that a quantized node consumes, and quantize the layer norms that have only such users."""
        self._consumed: set[Value] = set()
        quantized_consumers: set[Call] = set()
        for call in reversed(self._calls):
            outputs, forwarded = _get_float_outputs(call), _get_forwarded_operands(call)
            has_only_quantized_users = all(user in quantized_consumers for y in outputs for user in y.users)
            if has_only_quantized_users and self._is_supported_layer_norm(call):
                self.quantized_calls.add(call)
            if call in self.quantized_calls:
                self._consumed.update(get_activation_operands(call))
                quantized_consumers.add(call)
            elif (forwarded or call.is_a(*_AVERAGING_OPS)) and not self._consumed.isdisjoint(outputs):
                self._consumed.update(forwarded or [call.input])
                quantized_consumers.update([call] if has_only_quantized_users else [])

    def _propagate_forward(self) -> None:
        """Find the tensors that a quantized node produces, and quantize the optional operators that use them."""
        self._produced: set[Value] = set()
        optional_calls = set()
        for call in self._calls:
            if call not in self.quantized_calls and self._can_extend_quantization(call):
                self.quantized_calls.add(call)
                optional_calls.add(call)
            forwarded = _get_forwarded_operands(call)
            if call in self.quantized_calls or (forwarded and self._produced.issuperset(forwarded)):
                self._produced.update(_get_float_outputs(call))
        # An optional node stays quantized only if that removes a quantize after it, or one of two dequantizes before.
        required = set(self._consumed)
        for call in reversed(self._calls):
            operands = get_activation_operands(call) if call in self.quantized_calls else _get_forwarded_operands(call)
            is_required = not required.isdisjoint(_get_float_outputs(call))
            if call in optional_calls and not is_required and len(self._produced.intersection(operands)) < 2:
                self.quantized_calls.remove(call)
                self._produced.discard(call.output)
            elif is_required or call in self.quantized_calls:
                required.update(operands)

    def _can_extend_quantization(self, call: Call) -> bool:
        if self._is_supported_layer_norm(call):
            return call.input in self._produced
        if _is_per_channel_affine(call):
            return (
                aten.batch_norm.default in self.config.operators
                and call.input in self._produced
                and _has_quantizable_weight(call)
            )
        family = _ARITHMETIC_FAMILIES.get(call.op)
        if not family or aten.add.Tensor not in self.config.operators or not self._target.has_kernel_family(family):
            return False
        operands = call.args[:2]
        are_quantized = all(x in self._produced or x in self._consumed for x in operands)
        return are_quantized and not self._produced.isdisjoint(operands) and not any(x.is_constant for x in operands)

    def _is_supported_layer_norm(self, call: Call) -> bool:
        is_supported = call.op in self.config.operators and self._target.has_kernel_family("quantized_layer_norm")
        return call.is_a(aten.layer_norm) and is_supported and len(call.normalized_shape) == 1

    def _shares_qparams(self, call: Call) -> bool:
        forwarded = _get_forwarded_operands(call)
        if call in self.quantized_calls or not forwarded:
            return False
        can_hoist_quantize = call.is_a(*REORDERING_OPS, *EXPANDING_OPS) and call.output in self._consumed
        return can_hoist_quantize or self._produced.issuperset(forwarded)


def get_activation_operands(call: Call) -> list[Value]:
    """Return the activations that the quantized form of `call` takes as integers."""
    return list(call.args[:2]) if call.is_a(*MATMUL_OPS, *_ARITHMETIC_FAMILIES) else [call.input]


def is_weight_only_layer(call: Call) -> bool:
    """Return whether `call` is a linear layer or convolution with float activations and an int8 weight."""
    if not (call.is_a(*WEIGHTED_OPS) and _is_quantizable(call) and _has_float_activations(call)):
        return False
    return _has_finite_constants(call) and call.weight.rank > 1 and _count_saved_bytes(call.weight) > 0


def is_quantizable_embedding(call: Call) -> bool:
    """Return whether `call` is an embedding whose table is stored as int8. Its output is float in every precision."""
    if not (call.is_a(aten.embedding) and _is_quantizable(call) and call.weight.is_constant):
        return False
    return _count_saved_bytes(call.weight) >= _MIN_TABLE_SAVING_BYTES and bool(call.weight.constant.isfinite().all())


def _count_saved_bytes(weight: Value) -> int:
    """Return how much smaller the float32 `weight` is as int8 with a float32 scale for each slice of its first axis."""
    return 3 * weight.numel - 4 * weight.shape[0]


def _has_float_activations(call: Call) -> bool:
    return get_node_precision(call.node, call.region.context.precision).has_float_activations


def _has_quantizable_weight(call: Call) -> bool:
    has_kernel = call.is_a(aten.linear) or not (call.transposed or call.output.rank > 4)
    return has_kernel and _has_finite_constants(call)


def _has_finite_constants(call: Call) -> bool:
    return all(x.is_constant and x.constant.isfinite().all() for x in (call.weight, call.bias) if x)


def _is_per_channel_affine(call: Call) -> bool:
    """Return whether `call` is a converted batch norm, whose weights can span too wide a range for one scale."""
    return call.is_a(aten.convolution) and 1 < call.groups == call.weight.numel


def _is_recurrent_add(call: Call) -> bool:
    """Return whether `call` adds one time step's input projection to a linear layer whose weight all steps share."""
    layer = call.other.produced_by(aten.linear) if call.is_a(aten.add) else None
    return bool(layer and not layer.weight.has_one_user and call.input.produced_by(aten.split_with_sizes))


def _is_quantizable(call: Call) -> bool:
    region = call.region
    y = next(iter(_get_float_outputs(call)), None) if call.output.is_tensor or call.is_a(*DATA_MOVEMENT_OPS) else None
    if not y or y.is_constant or y.node in region.mutated_aliases or y.node in region.stride_sensitive:
        return False
    is_quantized = get_node_precision(call.node, region.context.precision).is_quantized
    return is_quantized and call.has_static_shapes and all(x.numel for x in (y, *call.operands))


def _get_forwarded_operands(call: Call) -> list[Value]:
    """Return the operands whose elements reach the output unchanged or clamped."""
    return get_data_operands(call) if call.is_a(*DATA_MOVEMENT_OPS) or get_clamp_bounds(call) else []


def _get_float_outputs(call: Call) -> list[Value]:
    return [y for y in get_outputs(call) if y and y.dtype == torch.float32]
