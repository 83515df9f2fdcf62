"""Simulation of a lowered program: delegates run on the TOSA reference model, and other nodes in PyTorch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import tosa_reference_model
from executorch.exir import EdgeProgramManager
from torch.fx import Node

from lowerkit.common.errors import ToolchainError
from lowerkit.common.lowering.isolation import isolated
from lowerkit.common.program.runner import ProgramRunner
from lowerkit.common.rewrite.constant_stores import ModuleStore
from lowerkit.common.rewrite.interpreter import Interpreter, execute_node

_STEP = "Running the TOSA reference model"


class ReferenceModel:
    """A `Simulator`. The mutable buffers of each method persist between calls."""

    def __init__(self, edge: EdgeProgramManager, tosa_graphs: Mapping[bytes, bytes]) -> None:
        self._tosa_graphs = tosa_graphs
        self._runners = {name: ProgramRunner(edge.exported_program(name), self._execute_node) for name in edge.methods}

    def __call__(self, method: str, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return self._runners[method](inputs)

    def _execute_node(self, node: Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if node.target is torch.ops.higher_order.cond:
            predicate, true_branch, false_branch, operands = args
            branch = true_branch if predicate else false_branch
            return Interpreter(ModuleStore(branch), execute=self._execute_node)(operands)
        if node.target is not torch.ops.higher_order.executorch_call_delegate:
            return execute_node(node, args, kwargs)
        delegate, *inputs = args
        arrays = [np.ascontiguousarray(x.detach().numpy()) for x in inputs]
        outputs = isolated(_STEP, lambda: _run_tosa_graph(self._tosa_graphs[delegate.processed_bytes], arrays))
        specs = [output.meta["val"] for output in delegate.original_module.graph.output_node().args[0]]
        return [_convert_output(array, spec) for array, spec in zip(outputs, specs)]


def _run_tosa_graph(graph: bytes, inputs: list[np.ndarray]) -> list[np.ndarray]:
    outputs, status = tosa_reference_model.run(graph, inputs, initialize_variable_tensor_from_numpy=True)
    if status != tosa_reference_model.GraphStatus.TOSA_VALID:
        raise ToolchainError(f"{_STEP} failed with graph status {status.name}.")
    return [np.array(output) for output in outputs]


def _convert_output(array: np.ndarray, spec: torch.Tensor) -> torch.Tensor:
    if array.size != spec.numel():
        raise ToolchainError(
            f"{_STEP} failed: an output has {array.size} elements, expected shape {tuple(spec.shape)}."
        )
    return torch.from_numpy(array).reshape(spec.shape).to(spec.dtype)
