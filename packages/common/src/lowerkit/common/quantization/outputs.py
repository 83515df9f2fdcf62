"""The parts of a model's outputs that are judged separately, because the SQNR of a whole tensor can hide errors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from ..program.runner import ProgramRunner
from ..rewrite.interpreter import execute_node
from ..rewrite.ops import bind_arguments, get_canonical_op, get_op_name

_ORDER_PRESERVING_OPS = frozenset(
    {"reshape", "flatten", "squeeze", "unsqueeze", "clone", "contiguous", "to", "_to_copy", "type_as"}
)
_MIN_SCALE_GAP = 16.0
"""Slices of an output whose magnitudes differ by this factor hold different quantities, such as boxes and scores."""
_MIN_GROUP_SHARE = 0.1
_MIN_SLICE_SIZE = 4
_MIN_VOCABULARY_SIZE = 4096
"""From this size the last dimension holds a language model's logits, whose common offset carries no information."""

type Projection = Callable[[torch.Tensor], torch.Tensor]


class ReferenceOutput(NamedTuple):
    """One output of the float model."""

    value: torch.Tensor
    scores: torch.Tensor | None = None
    """If `value` is the result of an `argmax`, its operand, with the reduced dimension last."""


class ReferenceRunner:
    """Runs the float program, and records the scores behind each output that is an `argmax` or an `argmin`."""

    def __init__(self, program: ExportedProgram) -> None:
        self._selections = [_find_selection(node) for node in list_output_nodes(program)]
        self._scores: dict[Node | None, torch.Tensor] = {}
        self._runner = ProgramRunner(program, self._execute)

    def __call__(self, batch: Sequence[torch.Tensor]) -> list[ReferenceOutput]:
        values = self._runner(batch)
        return [ReferenceOutput(value, self._scores.get(node)) for value, node in zip(values, self._selections)]

    def _execute(self, node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if node in self._selections:
            scores, dim = args[0], bind_arguments(node.target, args, kwargs)["dim"]
            scores = scores.flatten() if dim is None else scores.movedim(dim, -1)
            self._scores[node] = -scores if get_op_name(node.target).endswith("min") else scores.clone()
        return execute_node(node, args, kwargs)


def list_output_nodes(program: ExportedProgram) -> list[Node]:
    """Return the nodes of the user outputs."""
    nodes: Any = program.graph.output_node().args[0]
    specs = program.graph_signature.output_specs
    return [node for node, spec in zip(nodes, specs) if spec.kind is OutputKind.USER_OUTPUT]


def find_projections(x: torch.Tensor) -> list[Projection]:
    """Return linear functions of the float output `x` whose results must each be accurate, starting with `x` itself."""
    projections: list[Projection] = [torch.Tensor.contiguous]
    # Probabilities are on an absolute scale, on which small values are meant to be negligible.
    if x.numel() < 2 or not x.isfinite().all() or 0 <= x.min() <= x.max() <= 1:
        return projections
    if x.ndim > 1 and x.shape[-1] >= _MIN_VOCABULARY_SIZE:
        return [*projections, subtract_mean]
    groups = (_find_small_slices(x.detach(), dim) for dim in range(x.ndim))
    return projections + [
        functools.partial(torch.index_select, dim=dim, index=indices)
        for dim, indices in enumerate(groups)
        if indices is not None
    ]


def subtract_mean(x: torch.Tensor) -> torch.Tensor:
    """Center the last dimension of `x`."""
    return x - x.mean(-1, keepdim=True)


def _find_small_slices(x: torch.Tensor, dim: int) -> torch.Tensor | None:
    """Return the indices along `dim` of the slices below the largest gap in magnitude, if they form a group."""
    slices = x.movedim(dim, 0).reshape(x.shape[dim], -1)
    # A mostly zero slice, as after a ReLU, has a small norm without being a different quantity.
    indices = (2 * slices.count_nonzero(1) > slices.shape[1]).nonzero().flatten()
    if slices.shape[1] < _MIN_SLICE_SIZE or len(indices) < 2:
        return None
    norms, order = slices[indices].double().norm(dim=1).sort()
    gap, position = (norms[1:] / norms[:-1]).max(0)
    is_group = gap >= _MIN_SCALE_GAP and position + 1 >= _MIN_GROUP_SHARE * len(slices)
    return indices[order[: position + 1]] if is_group else None


def _find_selection(node: Any) -> Node | None:
    """Return the `argmax`, `argmin`, `max.dim` or `min.dim` of floats whose indices `node` holds, in their order."""
    while isinstance(node, Node) and get_op_name(get_canonical_op(node.target)) in _ORDER_PRESERVING_OPS:
        node = node.args[0]
    if not isinstance(node, Node) or node.op != "call_function":
        return None
    names = ("argmax", "argmin")
    if get_op_name(node.target) == "getitem" and node.args[1] == 1:
        node, names = node.args[0], ("max", "min")
    scores = node.args[0].meta["val"] if get_op_name(node.target) in names else None
    return node if scores is not None and scores.is_floating_point() and scores.ndim else None
