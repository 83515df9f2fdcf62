"""Running a flat program in PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from ..compat import pytree
from ..rewrite.constant_stores import ProgramStore
from ..rewrite.interpreter import Executor, Interpreter, execute_node
from ..rewrite.ops import is_view
from .state import get_mutable_buffers


class ProgramRunner(Interpreter):
    """Returns the user outputs of a program. Mutable buffers carry over between calls; the program is not modified."""

    def __init__(self, program: ExportedProgram, execute: Executor = execute_node) -> None:
        store, signature = ProgramStore(program, read_only=True), program.graph_signature
        placeholders = zip(signature.input_specs, store.graph.find_nodes(op="placeholder"))
        names = get_mutable_buffers(program)
        self._buffers = {spec.target: node for spec, node in placeholders if spec.target in names}
        self._output_specs = signature.output_specs
        super().__init__(store, {*self._buffers.values(), *store.get_user_inputs()}, execute)

    @torch.no_grad()
    def __call__(self, batch: Sequence[Any]) -> list[Any]:
        # An output may be a view of a buffer that the next call updates.
        outputs = [x.clone() if isinstance(x, torch.Tensor) else x for x in super().__call__(batch)]
        for spec, output in zip(self._output_specs, outputs):
            if spec.kind is OutputKind.BUFFER_MUTATION:
                self.state[self._buffers[spec.target]] = output
        return [output for spec, output in zip(self._output_specs, outputs) if spec.kind is OutputKind.USER_OUTPUT]


def execute_in_half(node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Execute `node` and round its inputs, weights and result to float16, as hardware that computes in it does."""
    if not node.is_impure():
        args = args if is_view(node.target) else pytree.tree_map(_round_to_half, args)
    value = execute_node(node, args, kwargs)
    return value if is_view(node.target) or node.is_impure() else _round_to_half(value)


def _round_to_half(value: Any) -> Any:
    return value.half().float() if getattr(value, "dtype", None) is torch.float32 else value
