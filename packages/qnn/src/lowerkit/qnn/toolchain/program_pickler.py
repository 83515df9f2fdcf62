"""Serializing Edge programs, to return them from the compiler subprocess."""

import io
import operator
import pickle
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, override

import torch
from executorch.exir.verification.verifier import EXIREdgeDialectVerifier
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from lowerkit.common.compat import (
    EdgeOpOverload,
    FakeTensor,
    FakeTensorMode,
    HigherOrderOperator,
    OpOverload,
    exir_ops,
    pytree,
)
from lowerkit.common.lowering.edge import EDGE_CONFIG

_SERIALIZED_META_KEYS = ("val", "debug_handle", "stack_trace", "nn_module_stack", "torch_fn", "custom")


class ProgramSerializer:
    """Serializes the weights of `programs` by reference. Create it before the fork, so both processes have them."""

    def __init__(self, programs: Iterable[ExportedProgram]) -> None:
        values = [x for program in programs for x in (*program.state_dict.values(), *program.constants.values())]
        self._weights = {_get_tensor_key(x): x for x in values if isinstance(x, torch.Tensor)}

    def serialize(self, programs: Mapping[str, ExportedProgram]) -> bytes:
        stream = io.BytesIO()
        _Pickler(stream, self._weights).dump(dict(programs))
        return stream.getvalue()

    def deserialize(self, data: bytes) -> dict[str, ExportedProgram]:
        return _Unpickler(io.BytesIO(data), self._weights).load()


class _NodeReference(NamedTuple):
    """A node in the arguments of another node."""

    name: str


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, weights: Mapping[Any, torch.Tensor]) -> None:
        super().__init__(stream)
        self._weights = weights

    @override
    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, FakeTensor):
            return obj.shape, obj.stride(), obj.dtype
        return key if isinstance(obj, torch.Tensor) and (key := _get_tensor_key(obj)) in self._weights else None

    @override
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, ExportedProgram):
            fields = obj.graph_signature, obj.state_dict, obj.range_constraints, obj.module_call_graph
            return _restore_program, (obj.graph_module, *fields, obj.constants)
        if isinstance(obj, GraphModule):
            names = [node.target for node in obj.graph.find_nodes(op="get_attr")]
            attributes = {name: operator.attrgetter(name)(obj) for name in names}
            return _restore_module, (attributes, [_encode_node(node) for node in obj.graph.nodes])
        if isinstance(obj, EdgeOpOverload):
            return _resolve_operator, (f"{obj._op.namespace}.{obj._op.__name__}", True)
        if isinstance(obj, OpOverload | HigherOrderOperator):
            return _resolve_operator, (f"{obj.namespace}.{obj.__name__}", False)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, weights: Mapping[Any, torch.Tensor]) -> None:
        super().__init__(stream)
        self._weights = weights
        self._fake_mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)

    @override
    def persistent_load(self, key: Any) -> torch.Tensor:
        if key in self._weights:
            return self._weights[key]
        shape, stride, dtype = key
        meta_tensor = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        return FakeTensor(self._fake_mode, meta_tensor, torch.device("cpu"))


def _get_tensor_key(x: torch.Tensor) -> tuple[Any, ...]:
    return x.data_ptr(), x.shape, x.stride(), x.dtype, x._version, type(x).__name__


def _encode_node(node: Node) -> tuple[Any, ...]:
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda operand: _NodeReference(operand.name))
    meta = {key: node.meta[key] for key in _SERIALIZED_META_KEYS if key in node.meta}
    return node.op, node.target, args, kwargs, node.name, meta


def _restore_module(attributes: dict[str, Any], encoded_nodes: list[tuple[Any, ...]]) -> GraphModule:
    graph, nodes = Graph(), dict[str, Node]()
    for op, target, args, kwargs, name, meta in encoded_nodes:
        args, kwargs = pytree.tree_map_only(
            _NodeReference,
            lambda reference: nodes[reference.name],
            (args, kwargs),
            is_leaf=lambda argument: isinstance(argument, _NodeReference),
        )
        nodes[name] = node = graph.create_node(op, target, args, kwargs, name)
        # The signature refers to nodes by name, and `create_node` renames those that shadow a builtin, such as `input`.
        node.name, node.meta = name, meta
    return GraphModule(attributes, graph)


def _restore_program(
    module: GraphModule, signature: Any, state_dict: Any, range_constraints: Any, call_graph: Any, constants: Any
) -> ExportedProgram:
    verifiers = [EXIREdgeDialectVerifier(EDGE_CONFIG, class_only=True)]
    return ExportedProgram(
        module, module.graph, signature, state_dict, range_constraints, call_graph, None, constants, verifiers=verifiers
    )


def _resolve_operator(name: str, is_edge: bool) -> Any:
    return operator.attrgetter(name)(exir_ops.edge if is_edge else torch.ops)
