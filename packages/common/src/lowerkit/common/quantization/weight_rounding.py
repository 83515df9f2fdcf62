"""Calibrating a module that a PT2E quantizer has prepared, and rounding its weights to that quantizer's scales."""

import collections
import operator
from collections.abc import Collection, Iterable
from typing import Any, Protocol, runtime_checkable

import torch
from torch.fx import GraphModule, Node

from ..rewrite.constant_stores import ModuleStore
from ..rewrite.interpreter import Interpreter, execute_node
from ..rewrite.merge import add_attribute
from ..rewrite.ops import bind_arguments, get_op_name
from .algorithms.gptq import compute_bias_correction, round_weight
from .held_out import count_held_out_batches
from .layers import LAYER_OPS, InputStatistics, extract_input_rows

_BLOCK_SIZES = {8: 128, 4: 512}
"""By weight bits, how many input features compensate each other's errors. The time is proportional to it."""
_MIN_IMPORTANCE = 0.1
"""As a fraction of the mean. It limits the clipping of a weight whose input happened to be small in calibration."""


@runtime_checkable
class ScaleFitter(Protocol):
    """A symmetric weight observer that selects its scales by their error, possibly several for each output channel."""

    def fit_scales(self, weight: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
        """Store the scales with the least squared error, and return that of each element of `weight.flatten(1)`.

        `importance` weights the error of each element. It has the shape of the result, or one row.
        """


class WeightRounder:
    """Runs the observers, collects the statistics of each layer's input, and then applies GPTQ and bias correction."""

    def __init__(self, observed: GraphModule, mutable_buffers: Collection[str]) -> None:
        self._module, self._mutable_buffers = observed, mutable_buffers
        self._generator = torch.Generator().manual_seed(0)
        self._untie_weights()
        self._readers: dict[Any, list[Node]] = collections.defaultdict(list)
        for attribute in observed.graph.find_nodes(op="get_attr"):
            self._readers[attribute.target] += _list_readers(attribute)
        self._weights = {node: name for node in observed.graph.nodes if (name := self._get_weight_name(node))}
        self._statistics = {
            name: InputStatistics(_BLOCK_SIZES[4 if self._count_levels(node) <= 16 else 8])
            for node, name in self._weights.items()
        }
        self._observed_constants: dict[Node, Any] = {}
        self._is_held_out = False

    def calibrate(self, calibration: Iterable[tuple[Any, ...]]) -> None:
        """Run every batch through the observers. The held-out batches set ranges, but do not affect the weights."""
        held_out_count = count_held_out_batches(calibration)
        interpreter = Interpreter(ModuleStore(self._module), execute=self._execute)
        for index, batch in enumerate(calibration):
            self._is_held_out = index < held_out_count or not held_out_count
            interpreter(batch)

    def round_weights(self) -> None:
        """Replace each weight with one that the quantizer represents exactly, and correct the layer's bias."""
        for name, statistics in self._statistics.items():
            if not statistics.row_count:
                continue
            layer, *other_layers = self._readers[name]
            weight, observer = self._get_tensor(name), self._get_observer(layer)
            bias_name = self._get_constant_name(layer.args[2]) if len(layer.args) > 2 and not other_layers else None
            has_bias = bias_name is not None and len(self._readers[bias_name]) == 1
            has_bias = has_bias and self._get_tensor(bias_name).shape == weight.shape[:1]
            if isinstance(observer, ScaleFitter):
                importance = _compute_importance(statistics, len(weight), has_bias)
                scale, zero_point = observer.fit_scales(weight, importance), torch.zeros(1, 1)
            else:
                scale, zero_point = (x.reshape(-1, 1) for x in observer.calculate_qparams())
            limits = observer.quant_min - zero_point, observer.quant_max - zero_point
            rounded = round_weight(weight, scale, limits, statistics, has_bias)
            self._set_tensor(name, rounded)
            if has_bias:
                correction = compute_bias_correction(weight, rounded, statistics)
                self._set_tensor(bias_name, self._get_tensor(bias_name) + correction)
                if layer.args[2].op == "call_module":  # type: ignore[union-attr]
                    self._get_observer(layer, 2)(self._get_tensor(bias_name))

    def _untie_weights(self) -> None:
        """Give a layer's weight its own name if another kind of operator reads it too, as a tied embedding does."""
        graph = self._module.graph
        readers = [(node.target, _list_readers(node)) for node in graph.find_nodes(op="get_attr")]
        tied_names = {name for name, nodes in readers if not all(map(_is_layer, nodes))}
        for layer in filter(_is_layer, list(graph.nodes)):
            observer: Any = layer.args[1]
            name = self._get_constant_name(observer)
            if name in tied_names and observer.op == "call_module" and len(observer.users) == 1:
                with graph.inserting_before(observer):
                    weight = graph.get_attr(add_attribute(self._module, self._get_tensor(name)))
                weight.meta = dict(observer.args[0].meta)
                observer.update_arg(0, weight)

    def _execute(self, node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if node.op == "call_module":
            if node in self._observed_constants:
                return self._observed_constants[node]
            result = self._module.get_submodule(str(node.target))(*args, **kwargs)
            if node.args and self._get_constant_name(node):
                self._observed_constants[node] = result
            return result
        if node in self._weights and not self._is_held_out:
            rows = extract_input_rows(bind_arguments(node.target, args, kwargs), self._generator)
            if rows is not None:
                self._statistics[self._weights[node]].add_rows(rows)
        return execute_node(node, args, kwargs)

    def _get_weight_name(self, node: Node) -> str | None:
        """Return the name of the weight of `node`, if only equal layers with supported scales read it."""
        if not _is_layer(node) or (name := self._get_constant_name(node.args[1])) is None:
            return None
        for layer in self._readers[name]:
            weight: Any = layer.args[1] if layer.target is node.target and layer.args[3:] == node.args[3:] else None
            if not weight or weight.op != "call_module" or self._get_constant_name(weight) != name:
                return None
            observer = self._get_observer(layer)
            has_row_scales = getattr(observer, "ch_axis", 0) == 0 and hasattr(observer, "min_val")
            if not (has_row_scales or isinstance(observer, ScaleFitter)):
                return None
            if node.args[1].op == "call_module" and self._count_levels(layer) != self._count_levels(node):  # type: ignore[union-attr]
                return None
        return name if self._get_tensor(name).isfinite().all() else None

    def _get_constant_name(self, node: Any) -> Any:
        while isinstance(node, Node) and node.op == "call_module":
            node = node.args[0]
        is_constant = isinstance(node, Node) and node.op == "get_attr" and node.target not in self._mutable_buffers
        return node.target if is_constant else None

    def _get_observer(self, layer: Any, argument_index: int = 1) -> Any:
        return self._module.get_submodule(layer.args[argument_index].target)

    def _count_levels(self, layer: Node) -> int:
        observer = self._get_observer(layer)
        return observer.quant_max - observer.quant_min + 1

    def _get_tensor(self, name: Any) -> torch.Tensor:
        return operator.attrgetter(name)(self._module).detach()

    def _set_tensor(self, name: Any, tensor: torch.Tensor) -> None:
        # The old tensor may be the user's, so it is replaced and not overwritten.
        path, _, attribute = name.rpartition(".")
        owner = self._module.get_submodule(path)
        is_parameter = isinstance(getattr(owner, attribute), torch.nn.Parameter)
        setattr(owner, attribute, torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)


def _compute_importance(statistics: InputStatistics, out_channels: int, has_bias: bool) -> torch.Tensor:
    """Return the power of the input that each weight multiplies, without the mean if bias correction removes it."""
    group_count, _, fan_in = statistics.mean.shape
    diagonal = statistics.get_second_moment(centered=has_bias).diagonal(dim1=1, dim2=2)
    power = diagonal.reshape(group_count, -1)[:, :fan_in].float()
    importance = (power / power.mean(1, keepdim=True)).nan_to_num(1).clamp(min=_MIN_IMPORTANCE)
    return importance if group_count == 1 else importance.repeat_interleave(out_channels // group_count, 0)


def _is_layer(node: Node) -> bool:
    return node.op == "call_function" and get_op_name(node.target) in LAYER_OPS


def _list_readers(node: Node) -> list[Node]:
    """Return the users of `node`, looking through observers."""
    return [reader for user in node.users for reader in (_list_readers(user) if user.op == "call_module" else [user])]
