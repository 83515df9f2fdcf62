"""Converting an unlifted GraphModule back to an ExportedProgram without retracing."""

import copy
import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Graph, GraphModule, Node

from ..compat import COPIED_META_FIELDS, HigherOrderOperator, pytree
from ..rewrite.constant_stores import ProgramStore
from ..rewrite.ops import get_canonical_op
from ..rewrite.shape_inference import create_fake_like, get_fake_mode, infer_result
from .flatten import create_call_graph

_PRESERVED_META_FIELDS = {*COPIED_META_FIELDS, "stack_trace"}
"""Export drops all other metadata, and backends rely on that to remove the quantizer's annotations."""


def lift_module(module: GraphModule, source: ExportedProgram) -> ExportedProgram:
    """Convert `module`, an edited `source.module()`, to a flat program. Shapes are inferred, not traced."""
    graph, root, mode = Graph(), torch.nn.Module(), get_fake_mode(source.graph)
    nodes: dict[Node, Any] = {}
    state_dict: dict[str, torch.Tensor] = {}
    inputs: list[InputSpec] = []
    placeholders: dict[str, Node] = {}
    for node in module.graph.find_nodes(op="get_attr"):
        tensor = operator.attrgetter(node.target)(module)
        if isinstance(tensor, torch.Tensor) and node.users:
            if node.target not in placeholders:
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                new_node = placeholders[node.target] = graph.placeholder(("p_" if is_parameter else "b_") + node.name)
                new_node.target, new_node.meta = new_node.name, {"val": create_fake_like(tensor, mode)}
                kind = InputKind.PARAMETER if is_parameter else InputKind.BUFFER
                inputs.append(
                    InputSpec(kind, TensorArgument(new_node.name), node.target, None if is_parameter else True)
                )
                state_dict[node.target] = tensor
            nodes[node] = placeholders[node.target]
    for node, original in zip(
        module.graph.find_nodes(op="placeholder"), ProgramStore(source, read_only=True).get_user_inputs()
    ):
        new_node = nodes[node] = graph.placeholder(original.name)
        new_node.target, new_node.meta = new_node.name, dict(original.meta)
        inputs.append(InputSpec(InputKind.USER_INPUT, TensorArgument(new_node.name), None))
    for node in module.graph.nodes:
        if node.op == "call_function" or (node.op == "get_attr" and node.users and node not in nodes):
            new_node = nodes[node] = graph.node_copy(node, nodes.__getitem__)
            # Arm's passes in ExecuTorch 1.5 can leave a static size as a symbol.
            new_node.args = torch.fx.node.map_aggregate(new_node.args, _concretize_size)  # type: ignore[assignment]
            new_node.meta = {key: copy.copy(value) for key, value in node.meta.items() if key in _PRESERVED_META_FIELDS}
            new_node.meta |= {key: node.meta[key] for key in ("val", "unbacked_bindings") if key in node.meta}
            if node.op == "get_attr":
                setattr(root, node.target, operator.attrgetter(node.target)(module))
            elif not isinstance(node.target, HigherOrderOperator) and node.users:
                new_node.meta["val"] = infer_result(get_canonical_op(node.target), new_node.args, new_node.kwargs, mode)
    output_nodes = [nodes[node] for node in pytree.tree_leaves(module.graph.output_node().args)]
    graph.output(tuple(output_nodes))
    outputs = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in output_nodes]
    signature = ExportGraphSignature(inputs, outputs)
    call_graph = create_call_graph(signature, source.call_spec.out_spec.is_leaf())
    return ExportedProgram(root, graph, signature, state_dict, {}, call_graph, verifiers=source.verifiers)


def _concretize_size(argument: Any) -> Any:
    return int(argument) if isinstance(argument, torch.SymInt) else argument
