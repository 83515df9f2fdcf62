"""Serializing a `.pte`, and running it on the ExecuTorch runtime."""

from collections.abc import Sequence
from typing import Any

import torch
from executorch.exir import EdgeCompileConfig, EdgeProgramManager, ExecutorchBackendConfig, ExecutorchProgramManager

from ..rewrite.constant_stores import ProgramStore


def plan_memory(edge: EdgeProgramManager, config: ExecutorchBackendConfig | None = None) -> ExecutorchProgramManager:
    """Run `to_executorch` on a copy of `edge`, since it modifies its programs."""
    programs = {name: ProgramStore(edge.exported_program(name)).finish() for name in sorted(edge.methods)}
    for program in programs.values():
        signature = program.graph_signature
        for node in program.graph.find_nodes(op="placeholder"):
            # Otherwise the file omits the buffer's contents, and it starts uninitialized.
            if signature.inputs_to_buffers.get(node.name) in signature.buffers_to_mutate.values():
                node.meta["et_init_buffer"] = True
                node.meta["val"] = node.meta["val"].detach()  # An in-place update fails if it requires a gradient.
    compile_config = EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=edge.compile_config._skip_dim_order)
    return EdgeProgramManager(programs, compile_config=compile_config).to_executorch(config)


def serialize_program(edge: EdgeProgramManager, config: ExecutorchBackendConfig | None = None) -> bytes:
    """Return the contents of the `.pte`. `edge` is not modified."""
    return plan_memory(edge, config).buffer


class RuntimeSimulator:
    """Runs a `.pte` in this process."""

    def __init__(self, pte: bytes) -> None:
        self._pte = pte
        self._methods: dict[str, Any] = {}

    def __call__(self, method: str, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        from executorch.runtime import Runtime

        if method not in self._methods:
            # Methods of one loaded program share an arena, and would overwrite each other's mutable buffers.
            program = Runtime.get().load_program(self._pte)
            self._methods[method] = program, program.load_method(method)
        outputs = self._methods[method][1].execute([x.contiguous() for x in inputs])
        return [output.clone() for output in outputs]
