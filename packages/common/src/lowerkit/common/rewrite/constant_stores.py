"""The storage of a graph's constants: lifted inputs, module attributes, or operands from the enclosing graph."""

import collections
import copy
import dataclasses
import operator
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ConstantArgument,
    ExportGraphSignature,
    InputKind,
    InputSpec,
    TensorArgument,
)
from torch.fx import Graph, GraphModule, Node

from .merge import add_attribute


class ConstantStore(ABC):
    """A graph with its stored tensors."""

    graph: Graph
    module: torch.nn.Module
    """The module that owns the targets of the graph's `get_attr` nodes."""

    @abstractmethod
    def get_tensor(self, node: Node) -> torch.Tensor | None:
        """Return the stored tensor of a placeholder or `get_attr` node, or None if it has none."""

    @abstractmethod
    def add_constant(self, tensor: torch.Tensor) -> Node:
        """Store `tensor`, and return a node for it that precedes every operator."""

    def is_state(self, node: Node) -> bool:
        """Return whether the tensor of `node` changes between runs without an in-place update in this graph."""
        return False

    def get_attribute(self, node: Node) -> Any:
        return operator.attrgetter(str(node.target))(self.module)

    def get_user_inputs(self) -> list[Node]:
        """Return the placeholders that the caller supplies."""
        return [node for node in self.graph.find_nodes(op="placeholder") if self.get_tensor(node) is None]


class ModuleStore(ConstantStore):
    """A GraphModule, edited in place."""

    module: GraphModule

    def __init__(self, module: GraphModule) -> None:
        self.module, self.graph = module, module.graph
        self._used_attributes = self._get_attribute_names()
        self._insertion_point = _get_last_placeholder(self.graph)

    def get_tensor(self, node: Node) -> torch.Tensor | None:
        attribute = self.get_attribute(node) if node.op == "get_attr" else None
        return attribute.detach() if isinstance(attribute, torch.Tensor) else None

    def add_constant(self, tensor: torch.Tensor) -> Node:
        name = add_attribute(self.module, tensor)
        self._used_attributes.add(name)
        with self.graph.inserting_after(self._insertion_point):
            return self.graph.get_attr(name)

    def finish(self) -> None:
        """Delete the tensors that the edits left unused, and regenerate `forward`."""
        for name in self._used_attributes - self._get_attribute_names():
            module_path, _, leaf = name.rpartition(".")
            # A submodule may be shared with the user's model, which must keep its weights.
            if not module_path and isinstance(getattr(self.module, leaf), torch.Tensor):
                delattr(self.module, leaf)
        self.module.recompile()

    def _get_attribute_names(self) -> set[str]:
        return {str(node.target) for node in self.graph.find_nodes(op="get_attr")}


class ProgramStore(ConstantStore):
    """A copy of an ExportedProgram that shares its weights."""

    def __init__(self, program: ExportedProgram, state: frozenset[str] = frozenset(), read_only: bool = False) -> None:
        self._program = program
        self.module, self.graph = (
            (program.graph_module, program.graph) if read_only else _copy_graph(program.graph_module)
        )
        signature = program.graph_signature
        placeholders = self.graph.find_nodes(op="placeholder")
        self._specs = dict(zip(placeholders, signature.input_specs))
        self._tensors: dict[Any, Any] = {**program.state_dict, **program.constants}
        self._state = {*state, *(spec.target for spec in signature.output_specs)} - {None}
        self._first_input = next(
            node for node in self.graph.nodes if node not in self._specs or self._specs[node].target is None
        )

    def get_tensor(self, node: Node) -> torch.Tensor | None:
        if node.op == "get_attr":
            attribute = self.get_attribute(node)
        else:
            attribute = self._tensors.get(self._specs[node].target) if node in self._specs else None
        return attribute.detach() if isinstance(attribute, torch.Tensor) else None

    def is_state(self, node: Node) -> bool:
        return node in self._specs and self._specs[node].target in self._state

    def add_constant(self, tensor: torch.Tensor) -> Node:
        index = len(self._tensors)
        while (name := f"lowerkit_{index}") in self._tensors:
            index += 1
        is_input = self._first_input in self._specs
        insertion_point = (
            self.graph.inserting_before(self._first_input) if is_input else self.graph.inserting_before(None)
        )
        with insertion_point:
            node = self.graph.placeholder(f"b_{name}")
        node.target = node.name
        self._tensors[name] = tensor
        self._specs[node] = InputSpec(InputKind.BUFFER, TensorArgument(node.name), name, persistent=True)
        return node

    def finish(self) -> ExportedProgram:
        """Return the edited program, without unused weights."""
        original = self._program
        for node in self.graph.find_nodes(op="placeholder"):
            if not node.users and self.get_tensor(node) is not None and not self.is_state(node):
                self.graph.erase_node(node)
        inputs = [_rename_spec(self._specs[node], node) for node in self.graph.find_nodes(op="placeholder")]
        results: Any = self.graph.output_node().args[0]
        outputs = list(map(_rename_spec, original.graph_signature.output_specs, results))
        tensors = {spec.target: self._tensors[spec.target] for spec in inputs if spec.target is not None}
        program = ExportedProgram(
            root=self.module,
            graph=self.graph,
            graph_signature=ExportGraphSignature(inputs, outputs),
            state_dict={name: tensor for name, tensor in tensors.items() if name not in original.constants},
            range_constraints=dict(original.range_constraints),
            # The signatures of submodules may refer to erased nodes.
            module_call_graph=[
                dataclasses.replace(entry, signature=None if entry.fqn else entry.signature)
                for entry in original.module_call_graph
            ],
            example_inputs=original.example_inputs,
            constants={name: tensor for name, tensor in tensors.items() if name in original.constants},
            verifiers=original.verifiers,
        )
        program.graph_module.meta.update(original.graph_module.meta)
        return program


class BranchStore(ConstantStore):
    """A subgraph of `cond`, `while_loop`, `scan` or `map`, which gets its constants as trailing operands."""

    def __init__(self, module: GraphModule, call: Node, outer: Any) -> None:
        self.module, self.graph = module, module.graph
        self._call, self._outer = call, outer

    def get_tensor(self, node: Node) -> torch.Tensor | None:
        operands: Any = self._call.args[-1]
        operand = dict(zip(reversed(self.graph.find_nodes(op="placeholder")), reversed(operands))).get(node)
        return self._outer.get_constant(operand) if isinstance(operand, Node) else None

    def add_constant(self, tensor: torch.Tensor) -> Node:
        outer = self._outer.add_constant(tensor, shared=False)
        operands: Any = self._call.args[-1]
        self._call.update_arg(len(self._call.args) - 1, (*operands, outer))
        added: dict[torch.nn.Module, Node] = {}
        for branch in get_subgraphs(self._call, self._outer.store):
            with branch.graph.inserting_after(_get_last_placeholder(branch.graph)):
                node = added[branch] = branch.graph.placeholder(outer.name)
            node.target, node.meta["val"] = node.name, outer.meta["val"]
        return added[self.module]


def get_subgraphs(call: Node, store: ConstantStore) -> list[GraphModule]:
    """Return the subgraphs of the higher-order operator `call`."""
    attributes = [store.get_attribute(node) for node in call.all_input_nodes if node.op == "get_attr"]
    return [module for module in attributes if isinstance(module, GraphModule)]


def _get_last_placeholder(graph: Graph) -> Node:
    return [graph._root, *graph.find_nodes(op="placeholder")][-1]


def _rename_spec(spec: Any, node: Any) -> Any:
    if isinstance(spec.arg, ConstantArgument) or not isinstance(node, Node):
        return copy.copy(spec)
    return dataclasses.replace(spec, arg=dataclasses.replace(spec.arg, name=node.name))


def _copy_graph(source: GraphModule) -> tuple[torch.nn.Module, Graph]:
    """Return a copy of the attributes and graph of `source`. Subgraphs are copied for each use; tensors are shared."""
    graph, root = Graph(), torch.nn.Module()
    nodes: dict[Node, Node] = {}
    use_counts: collections.Counter[str] = collections.Counter()
    for node in source.graph.nodes:
        new = nodes[node] = graph.create_node(
            node.op,
            node.target,
            torch.fx.map_arg(node.args, nodes.__getitem__),  # type: ignore[arg-type]
            torch.fx.map_arg(node.kwargs, nodes.__getitem__),  # type: ignore[arg-type]
            node.name,
            node.type,
        )
        new.meta = copy.copy(node.meta)
        if node.op == "get_attr":
            attribute = operator.attrgetter(node.target)(source)
            name = node.target.replace(".", "_")
            new.target = f"{name}_use{use_counts[name]}" if use_counts[name] else name
            use_counts[name] += 1
            setattr(
                root,
                new.target,
                GraphModule(*_copy_graph(attribute)) if isinstance(attribute, GraphModule) else attribute,
            )
    graph.owning_module = root  # type: ignore[assignment]
    return root, graph
