"""Estimating how much the rounding of each tensor disturbs the outputs, from one backward pass per batch.

The gradient `g` of a random projection of the outputs turns a tensor's rounding error `e` into an output error of
`g · e` (Hutchinson's estimator). Each result is a noise power relative to the power of the outputs.
"""

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ..program.runner import ProgramRunner
from ..rewrite.calibration_profile import get_finite_range
from ..rewrite.interpreter import execute_node
from ..rewrite.ops import get_canonical_op, get_op_name, is_view
from ..rewrite.provenance import get_module_path
from ..rewrite.qdq import fake_quantize
from .backward import BackwardPass
from .layers import LAYER_OPS
from .outputs import find_projections, list_output_nodes

_STEP_COUNT = 255
_DATA_MOVEMENT_OPS = frozenset({"clone", "contiguous", "dropout", "flip", "repeat"})
_FUSED_ACTIVATIONS = frozenset({"relu", "hardtanh", "clamp"})
_LOOKUP_OPS = frozenset({"embedding", "index_select"})

type Modules = frozenset[str]


@dataclass
class Sensitivity:
    """The relative output noise of a model whose activations and weights all have 8 bits."""

    activation_noise: collections.Counter[Modules] = field(default_factory=collections.Counter)
    """By the module paths that must all have a higher precision for that noise to vanish.

    It includes the noise that per-tensor weight scales add, which the higher precision removes too.
    """
    weight_noise: collections.Counter[str] = field(default_factory=collections.Counter)
    """By module path, with one scale per output channel."""

    def get_module_sqnrs(self) -> dict[str, float]:
        """Return, by module path, the SQNR of the outputs if that module alone has 8 bits."""
        noise = self.weight_noise.copy()
        for modules, power in self.activation_noise.items():
            noise.update(dict.fromkeys(modules, power))
        return {path: round(-10 * math.log10(power), 1) for path, power in noise.items() if 0 < power < math.inf}


def estimate_sensitivity(
    program: ExportedProgram, batches: Sequence[Sequence[torch.Tensor]], has_per_channel_weights: bool = True
) -> Sensitivity:
    """Return the sensitivity of the flat float `program`, with the ranges that it has on `batches`.

    Without `has_per_channel_weights`, a weight has one scale in the low precision and one per channel in the higher.
    """
    estimator = _Estimator(program, batches, has_per_channel_weights)
    with torch.enable_grad():
        for batch in batches:
            estimator.add_batch(batch)
    return estimator.sensitivity


class _Estimator:
    def __init__(
        self, program: ExportedProgram, batches: Sequence[Sequence[torch.Tensor]], has_per_channel_weights: bool
    ) -> None:
        self.sensitivity, self._has_per_channel_weights = Sensitivity(), has_per_channel_weights
        self._program, self._batch_weight = program, 1 / len(batches)
        self._backward = BackwardPass()
        self._generator = torch.Generator().manual_seed(0)
        self._seed_nodes = {seed for node in list_output_nodes(program) for seed in _find_float_sources(node)}
        self._ranges: dict[Node, tuple[float, float]] = {}
        runner = ProgramRunner(program)
        for batch in batches:
            for node, value in runner.iterate(batch):
                is_known = node.op == "placeholder" and node in self._ranges and not _is_user_input(program, node)
                if not (is_known or _moves_data(node)) and (bounds := get_finite_range(value)):
                    low, high = self._ranges.get(node, (0.0, 0.0))
                    self._ranges[node] = min(low, bounds[0]), max(high, bounds[1])

    def add_batch(self, batch: Sequence[torch.Tensor]) -> None:
        loss = torch.zeros(())
        for node, value in ProgramRunner(self._program, self._execute).iterate(batch):
            if node in self._seed_nodes:
                value = self._watch_operand(value, node, set())
                for project in find_projections(value):
                    y = project(value).nan_to_num(0, 0, 0)
                    if norm := float(y.detach().norm()):
                        loss = loss + (y * torch.randn(y.shape, generator=self._generator)).sum() / norm
        self._backward.run(loss)

    def _execute(self, node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name, path = _get_name(node), get_module_path(node)
        schema = getattr(node.target, "_schema", None)
        if schema and schema.is_mutable:
            # Autograd needs the old value, so the estimate sees every buffer in its initial state.
            return execute_node(node, [args[0].clone(), *args[1:]], kwargs)
        if _moves_data(node) or (name in _FUSED_ACTIVATIONS and _get_name(node.args[0]) in LAYER_OPS):
            return execute_node(node, args, kwargs)
        if name in _LOOKUP_OPS and _is_float(args[0]):
            # The rows have the quantization parameters of the table.
            self._ranges[node] = self._ranges.get(_trace_data_movement(node.args[0])[0], (0.0, 0.0))
            return execute_node(node, args, kwargs)
        # Weights and biases keep their bit widths when activations get more bits.
        for index in range(1 if name in LAYER_OPS else len(args)):
            if isinstance(args[index], list | tuple):
                pairs = zip(args[index], node.args[index])  # type: ignore[arg-type]
                args[index] = [self._watch_operand(x, operand, {path}) for x, operand in pairs]
            else:
                args[index] = self._watch_operand(args[index], node.args[index], {path})
        y = execute_node(node, args, kwargs)
        if name in LAYER_OPS and y.requires_grad and args[1].ndim > 1:
            self._backward.watch(
                y, functools.partial(self._add_weight_noise, path, args[0].detach(), args[1].detach(), name)
            )
        return y

    def _watch_operand(self, x: Any, operand: Any, modules: set[str]) -> Any:
        """Return an alias of `x` that records, on the backward pass, the noise of rounding it for this one user."""
        if not _is_float(x) or not x.numel():
            return x
        source, paths = _trace_data_movement(operand)
        low, high = self._ranges.get(source, (0.0, 0.0))
        alias = (x if x.requires_grad else x.detach().requires_grad_()).view_as(x)
        if high > low and (modules := modules | paths):
            scale = (high - low) / _STEP_COUNT
            self._backward.watch(
                alias, functools.partial(self._add_activation_noise, frozenset(modules), x.detach(), scale)
            )
        return alias

    def _add_activation_noise(self, modules: Modules, x: torch.Tensor, scale: float, gradient: Any) -> None:
        if gradient is not None:
            error = fake_quantize(x, scale).sub_(x).mul_(gradient).nan_to_num_(0, 0, 0)
            # Errors within a channel are correlated, and add up in amplitude. Channels add up in power.
            per_channel = error.sum((0, 2, 3)) if x.ndim == 4 else error.reshape(-1, *error.shape[-1:]).sum(0)
            self.sensitivity.activation_noise[modules] += self._batch_weight * float(
                per_channel.double().square().sum()
            )  # type: ignore[assignment]

    def _add_weight_noise(self, path: str, x: torch.Tensor, weight: torch.Tensor, name: str, gradient: Any) -> None:
        channel_dim = -1 if name == "linear" else 1
        if gradient is None or gradient.shape[channel_dim] != len(weight) or x.shape[channel_dim] % weight.shape[1]:
            return
        rows = weight.flatten(1)
        scales = torch.maximum(rows.amax(1), -rows.amin(1)) / (_STEP_COUNT // 2)
        gradient, x = (
            y.nan_to_num(0, 0, 0).movedim(channel_dim, 0).reshape(y.shape[channel_dim], -1) for y in (gradient, x)
        )
        # Bias correction removes the error that the mean of the input causes.
        variances = x.var(1, correction=0) if x.shape[1] > 1 else x[:, 0].square()
        group_variances = variances.reshape(-1, weight.shape[1]).mean(1)
        if len(rows) % len(group_variances) == 0:
            gains = gradient.square().sum(1) * group_variances.repeat_interleave(len(rows) // len(group_variances))
            gains *= self._batch_weight * rows.shape[1] / 12
            self.sensitivity.weight_noise[path] += float(gains @ scales.square())  # type: ignore[assignment]
            if not self._has_per_channel_weights:
                excess = float(gains @ (scales.max().square() - scales.square()))
                self.sensitivity.activation_noise[frozenset({path})] += excess  # type: ignore[assignment]


def _trace_data_movement(node: Any) -> tuple[Node, set[str]]:
    """Return the node that computes the elements of `node`, and the module paths from there to `node`."""
    chain = [node]
    while _moves_data(chain[-1]):
        chain.append(chain[-1].args[0])
    return chain[-1], {get_module_path(link) for link in chain if link.op == "call_function"}


def _moves_data(node: Node) -> bool:
    if _get_name(node) == "getitem":
        return _moves_data(node.args[0])  # type: ignore[arg-type]
    is_copy = _get_name(node) in _DATA_MOVEMENT_OPS or is_view(get_canonical_op(node.target))
    return is_copy and _get_name(node) != "to" and not _get_name(node).endswith("_")


def _find_float_sources(output: Node) -> Iterator[Node]:
    """Yield `output` if it is a float tensor, and otherwise the nearest float tensors that it is computed from."""
    pending, visited = [output], set()
    while pending:
        if isinstance(node := pending.pop(), Node) and node not in visited:
            visited.add(node)
            if _is_float(node.meta.get("val")):
                yield node
            else:
                pending += node.all_input_nodes


def _is_user_input(program: ExportedProgram, node: Node) -> bool:
    return node.name in program.graph_signature.user_inputs


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _get_name(node: Any) -> str:
    return get_op_name(get_canonical_op(node.target)) if node.op == "call_function" else ""
