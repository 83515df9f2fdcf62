"""The private torch and ExecuTorch names that lowerkit imports, and its writes to private `ExportedProgram` fields."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
import torch.utils._pytree as pytree
from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from torch._C import DispatchKey
from torch._decomp import _core_aten_decompositions_post_autograd as get_post_autograd_decompositions
from torch._decomp import core_aten_decompositions as get_core_aten_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._export.serde.schema import SCHEMA_VERSION
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export import ExportedProgram, ModuleCallEntry
from torch.fx.proxy import _COPY_META_FIELDS as COPIED_META_FIELDS

__all__ = [
    "COPIED_META_FIELDS",
    "SCHEMA_VERSION",
    "DispatchKey",
    "EdgeOpOverload",
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "copy_with_signature",
    "copy_with_tensors",
    "copy_with_verifier",
    "enable_python_dispatcher",
    "exir_ops",
    "get_core_aten_decompositions",
    "get_post_autograd_decompositions",
    "is_marked_side_effectful",
    "pytree",
    "set_call_graph",
]


def is_marked_side_effectful(op: OpOverload) -> bool:
    """Return whether torch.fx exempts `op` from dead code elimination."""
    return op in torch.fx.node._side_effectful_functions


def copy_with_tensors(program: ExportedProgram, tensors: Mapping[str, Any]) -> ExportedProgram:
    """Return a shallow copy of `program` in which `tensors` replace the stored tensors of the same names."""
    result = copy.copy(program)
    result._state_dict = {name: tensors.get(name, tensor) for name, tensor in program.state_dict.items()}
    result._constants = {name: tensors.get(name, tensor) for name, tensor in program.constants.items()}
    return result


def copy_with_signature(program: ExportedProgram) -> ExportedProgram:
    """Return a shallow copy of `program` with a deep copy of its graph signature."""
    result = copy.copy(program)
    result._graph_signature = copy.deepcopy(program.graph_signature)
    return result


def copy_with_verifier(program: ExportedProgram, verifier: type) -> ExportedProgram:
    """Return a shallow copy of `program` whose only verifier is `verifier`."""
    result = copy.copy(program)
    result._verifiers = [verifier]
    return result


def set_call_graph(program: ExportedProgram, call_graph: list[ModuleCallEntry]) -> None:
    """Replace the call graph of `program`, and remove the example inputs and guards of the old calling convention."""
    program._module_call_graph = call_graph
    program._example_inputs = None
    program._guards_code = []


def get_gradient_metadata(node: Any) -> Any:
    """Return the shape and the dtype of each gradient that the autograd `node` takes."""
    return node._input_metadata
