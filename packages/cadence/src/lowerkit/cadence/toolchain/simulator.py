"""Running an Edge program on Cadence's Python reference kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from executorch.exir import EdgeProgramManager
from torch.fx import GraphModule, Node

from lowerkit.common.program.runner import ProgramRunner
from lowerkit.common.rewrite.constant_stores import ModuleStore
from lowerkit.common.rewrite.interpreter import Interpreter

from ..workarounds.reference_kernels import call_reference_kernel
from .vision_kernels import call_vision_kernel


class ReferenceSimulator:
    """Runs the methods of an Edge program, with the rounding of a target. Mutable buffers carry over between calls."""

    def __init__(self, edge: EdgeProgramManager, target_name: str = "generic") -> None:
        self._call_kernel = call_vision_kernel if target_name == "vision" else call_reference_kernel
        self._runners = {name: ProgramRunner(edge.exported_program(name), self._execute_node) for name in edge.methods}

    def __call__(self, method: str, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return self._runners[method](inputs)

    def _execute_node(self, node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        args = [functools.partial(self._run_subgraph, x) if isinstance(x, GraphModule) else x for x in args]
        return self._call_kernel(node.target, args, kwargs)

    def _run_subgraph(self, module: GraphModule, *inputs: Any) -> Any:
        """Run a branch of `cond` or the body of a loop on the reference kernels too."""
        outputs = Interpreter(ModuleStore(module), execute=self._execute_node)(inputs)
        return outputs[0] if isinstance(module.graph.output_node().args[0], Node) else tuple(outputs)
