"""The layout of the graph diagram in the HTML report."""

import collections
import operator
from dataclasses import dataclass
from typing import Any, Literal

from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram
from torch.fx import Node

from ..program.traversal import get_operator_name, iterate_calls
from ..rewrite.provenance import get_module_path, get_source_line
from ..rewrite.qdq import is_qdq_node

type BoxKind = Literal["input", "accelerator", "cpu"]


@dataclass(frozen=True)
class Box:
    """One node of the diagram."""

    label: str
    kind: BoxKind
    scope: str
    """The method or delegate that contains the node."""
    module: str
    source: str
    operand_indices: tuple[int, ...]
    """The indices of the boxes that compute the node's operands."""
    row: int
    column: int


def compute_graph_layout(edge: EdgeProgramManager, has_delegates: bool) -> list[Box]:
    """Return a box for each input and operator. Without `has_delegates`, every operator runs on the accelerator."""
    builder = _LayoutBuilder()
    for method in sorted(edge.methods):
        program = edge.exported_program(method)
        inputs = [(builder.add_box(node, node.name, "input", method, ()),) for node in _get_user_inputs(program)]
        builder.add_program(program, inputs, "cpu" if has_delegates else "accelerator", method)
    return builder.boxes


class _LayoutBuilder:
    """Inlines each delegate, and omits constants and Q/DQ nodes."""

    def __init__(self) -> None:
        self.boxes: list[Box] = []
        self._row_lengths: collections.Counter[int] = collections.Counter()
        self._delegate_count = 0

    def add_box(self, node: Node, label: str, kind: BoxKind, scope: str, operand_indices: tuple[int, ...]) -> int:
        """Add a box in the row below its operands, and return its index."""
        row = max((self.boxes[index].row + 1 for index in operand_indices), default=0)
        module, source = get_module_path(node), get_source_line(node)
        self.boxes.append(Box(label, kind, scope, module, source, operand_indices, row, self._row_lengths[row]))
        self._row_lengths[row] += 1
        return len(self.boxes) - 1

    def add_program(self, program: ExportedProgram, inputs: list[Any], kind: BoxKind, scope: str) -> list[Any]:
        """Add `program`. `inputs` has the box indices of each input; return those of each output."""
        box_indices: dict[Any, Any] = collections.defaultdict(tuple, zip(_get_user_inputs(program), inputs))
        delegates = dict(iterate_calls(program.graph_module))
        for node in program.graph.nodes:
            if node.op != "call_function":
                continue
            if delegate := delegates.get(node):
                self._delegate_count += 1
                operands = [box_indices[operand] for operand in node.args[1:]]
                box_indices[node] = self.add_program(
                    delegate.original_module, operands, "accelerator", f"delegate {self._delegate_count}"
                )
            elif node.target is operator.getitem and delegates.get(node.args[0]):
                box_indices[node] = box_indices[node.args[0]][node.args[1]]
            else:
                indices = tuple(dict.fromkeys(i for operand in node.all_input_nodes for i in box_indices[operand]))
                is_omitted = is_qdq_node(node) or node.target is operator.getitem
                label = get_operator_name(node).removeprefix("aten.").removesuffix(".default")
                box_indices[node] = indices if is_omitted else (self.add_box(node, label, kind, scope, indices),)
        return [box_indices[node] for node in program.graph.output_node().args[0]]


def _get_user_inputs(program: ExportedProgram) -> list[Node]:
    names = program.graph_signature.user_inputs
    return [node for node in program.graph.find_nodes(op="placeholder") if node.name in names]
