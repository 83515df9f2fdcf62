"""A graph that is being rewritten, with its constants and calibration profile."""

import collections
import operator
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node

from ..compat import HigherOrderOperator, OpOverload
from .analysis import GraphAnalysis
from .calibration_profile import CalibrationProfile
from .constant_stores import BranchStore, ConstantStore, get_subgraphs
from .context import Context
from .evaluator import Evaluator
from .ops import get_canonical_op, get_edge_op, is_edge
from .shape_inference import concretize_shape, create_fake_like, get_fake_mode, infer_result, is_static

_CONTROL_FLOW_OPS = ("cond", "while_loop", "scan", "map_impl")
_INTEGER_DTYPE_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Region(GraphAnalysis):
    """A graph with its constants and alias analysis. Each control-flow subgraph is a separate region."""

    def __init__(self, store: ConstantStore, context: Context, outer: Region | None = None) -> None:
        super().__init__(store, outer.mode if outer else get_fake_mode(store.graph))
        self.context, self.outer = context, outer
        self.is_edge: bool = any(is_edge(node.target) for node in self.graph.nodes) or bool(outer and outer.is_edge)
        self.excludes_dynamic = False
        """While set, pattern matching skips nodes with dynamic shapes."""
        self._constants_by_fingerprint: dict[Any, list[Node]] = collections.defaultdict(list)
        self._constant_evaluator = Evaluator(self)
        for node in self.graph.nodes:
            if node.meta.get("val") is None:
                self._infer_missing_val(node)
            elif node.op == "call_function" and not is_static(node.meta["val"]):
                node.meta["val"] = concretize_shape(node.meta["val"])
        self.is_dynamic = not all(is_static(node.meta.get("val")) for node in self.graph.nodes)
        self.analyze()

    def get_constant(self, node: Node) -> Any:
        """Return the value of `node` if it does not depend on the inputs, and otherwise None. It is computed lazily."""
        return self._constant_evaluator(node)[0] if node in self._constants else None

    def add_constant(self, tensor: torch.Tensor, shared: bool = True) -> Node:
        """Return a node for `tensor`. With `shared`, an equal stored constant is reused."""
        if shared and (duplicate := self.find_duplicate(tensor)):
            return duplicate
        node = self.store.add_constant(tensor)
        node.meta["val"] = create_fake_like(tensor, self.mode)
        node.meta["lowerkit_private"] = not shared
        self._constants.add(node)
        if shared:
            self.register_for_deduplication(node, tensor)
        return node

    def find_duplicate(self, tensor: torch.Tensor) -> Node | None:
        """Return a stored constant that is bitwise equal to `tensor`, if there is one."""
        # Before quantization, operators that share a scalar or a bias would also share its observer.
        if not self.is_edge and (tensor.ndim < 2 or tensor.numel() < 64):
            return None
        for node in self._constants_by_fingerprint[_compute_fingerprint(tensor)]:
            if not node._erased and torch.equal(_view_as_integers(self.get_constant(node)), _view_as_integers(tensor)):
                return node
        return None

    def register_for_deduplication(self, node: Node, tensor: torch.Tensor) -> None:
        """Allow `find_duplicate` to return `node` for constants equal to `tensor`."""
        self._constants_by_fingerprint[_compute_fingerprint(tensor)].append(node)

    @cached_property
    def profile(self) -> CalibrationProfile:
        return CalibrationProfile(self, self._constant_evaluator, None if self.outer else self.context.calibration)

    def invalidate_profile(self) -> None:
        """Discard the calibration ranges, samples and statistics, after an edit that changed the values of nodes."""
        vars(self).pop("profile", None)

    def subregions(self) -> Iterator[Region]:
        """Yield a region for each control-flow subgraph."""
        for node in list(self.graph.nodes):
            if isinstance(node.target, HigherOrderOperator) and node.target.name() in _CONTROL_FLOW_OPS:
                for module in get_subgraphs(node, self.store):
                    yield Region(BranchStore(module, node, self), self.context, self)

    def convert_to_edge(self) -> None:
        """Replace each operator with its Edge counterpart, which must exist, without retracing."""
        for node in self.graph.nodes:
            if node.op == "call_function":
                node.target = get_edge_op(get_canonical_op(node.target))
            if node.op == "output":
                node.meta["val"] = torch.fx.map_arg(node.args[0], lambda result: result.meta["val"])
            else:
                node.meta["val"] = create_fake_like(node.meta["val"], self.mode)
        self.is_edge = True

    def _infer_missing_val(self, node: Node) -> None:
        """Infer `meta["val"]`, which a quantizer does not set on the nodes that it inserts."""
        if node.op == "get_attr" and (tensor := self.store.get_tensor(node)) is not None:
            node.meta["val"] = create_fake_like(tensor, self.mode)
        elif node.op == "call_function" and all(n.meta.get("val") is not None for n in node.all_input_nodes):
            op = get_canonical_op(node.target)
            if op is operator.getitem or (isinstance(op, OpOverload) and op._schema.returns):
                node.meta["val"] = infer_result(op, node.args, node.kwargs, self.mode)


def _view_as_integers(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_INTEGER_DTYPE_BY_SIZE.get(tensor.element_size(), tensor.dtype))


def _compute_fingerprint(tensor: torch.Tensor) -> Any:
    corner = tensor[(slice(3),) * tensor.ndim]
    return tensor.shape, tensor.dtype, str(corner.flatten()[:16].tolist())
