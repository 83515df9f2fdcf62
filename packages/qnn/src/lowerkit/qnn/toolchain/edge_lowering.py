"""Lowering prepared programs with Qualcomm's backend, without retracing them where their operators allow it."""

import re
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any

import torch
from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from lowerkit.common.lowering.edge import lower_by_renaming
from lowerkit.common.program.flatten import create_example_inputs
from lowerkit.common.program.state import get_mutable_buffers
from lowerkit.common.program.traversal import iterate_calls
from lowerkit.common.rewrite import Pipeline
from lowerkit.common.rewrite.ops import aten, get_canonical_op, get_op_name
from lowerkit.common.rewrite.qdq import is_dequantize_node, is_qdq_node

from .. import compat
from ..workarounds.casts import FixInt64Casts
from .backend import QnnManagerContext, constants, get_node_visitors, qnn_partitioner, utils

_NATIVE_OP_NAMES = """
    _softmax _to_copy _to_dim_order_copy abs adaptive_avg_pool2d add amax amin argmax argmin avg_pool2d batch_norm cat
    clamp constant_pad_nd conv1d conv2d convolution cos cumsum embedding eq exp expand ge gelu getitem gt hardtanh
    index_select layer_norm le linear log lt matmul maximum mean minimum mul native_layer_norm ne neg permute relu
    reshape rms_norm rsqrt sigmoid silu sin slice softmax sqrt sub sum tanh to where
"""
_NATIVE_OPS = frozenset(_NATIVE_OP_NAMES.split())
"""Operators that the backend builds without any pass that `_OPTIONAL_PASS_PREFIXES` matches."""
_OPTIONAL_PASS_PREFIXES = ("Decompose", "Recompose", "AnnotateAvgPool1D", "AnnotateStack", "AnnotateUnbind")
_EXTRA_EDGE_OPS = {aten.argmax.default, aten.argmin.default, aten.pow.Tensor_Tensor}
_PLACEHOLDER_PREFIXES = {InputKind.PARAMETER: "p_", InputKind.BUFFER: "b_", InputKind.CONSTANT_TENSOR: "c_"}


def lower_programs(programs: Mapping[str, ExportedProgram], specs: Any, disabled: Set[str]) -> EdgeProgramManager:
    """Partition and compile `programs`. This mutates them and patches the backend, so call it in a subprocess."""
    return _lower_without_retracing(programs, specs, disabled) or _lower_with_retracing(programs, specs, disabled)


def _lower_without_retracing(
    programs: Mapping[str, ExportedProgram], specs: Any, disabled: Set[str]
) -> EdgeProgramManager | None:
    """Lower `programs` with `lower_by_renaming`, or return None if an operator needs the backend's decompositions."""

    def create_edge_passes(program: ExportedProgram) -> Any:
        manager = compat.get_pass_manager_class()()
        passes_job, dependencies = _create_passes_job(program, disabled), _create_pass_dependencies()
        return manager.get_to_edge_transform_passes(program, passes_job, dependencies, compiler_specs=specs)

    options = _get_partitioner_options(programs)
    with QnnManagerContext(dict.fromkeys(programs, specs)):
        partitioners = {name: _Partitioner(specs, **options) for name in programs}
        return lower_by_renaming(programs, partitioners, _EXTRA_EDGE_OPS, create_edge_passes)


def _lower_with_retracing(
    programs: Mapping[str, ExportedProgram], specs: Any, disabled: Set[str]
) -> EdgeProgramManager:
    options = _get_partitioner_options(programs)
    if compat.LOWERS_PROGRAMS:
        models, inputs = {name: _restore_placeholder_names(program) for name, program in programs.items()}, None
    else:
        models = {name: program.module(check_guards=False) for name, program in programs.items()}
        inputs = {name: create_example_inputs(program) for name, program in programs.items()}
    passes_jobs = {name: _create_passes_job(program, disabled) for name, program in programs.items()}
    utils.QnnPartitioner = _Partitioner  # The function below has no partitioner parameter.
    return utils.to_edge_transform_and_lower_to_qnn(
        models, inputs, specs, dep_table=_create_pass_dependencies(), passes_job=passes_jobs, **options
    )


class _Partitioner(qnn_partitioner.QnnPartitioner):
    """Keeps mutable buffers outside delegates. The base class treats a write-only buffer as an unused constant."""

    def partition(self, program: ExportedProgram) -> Any:
        result = super().partition(program)
        signature = result.tagged_exported_program.graph_signature
        buffer_names, mutated_names = signature.inputs_to_buffers, set(signature.buffers_to_mutate.values())
        for node in result.tagged_exported_program.graph.find_nodes(op="placeholder"):
            if buffer_names.get(node.name) in mutated_names:
                node.meta.pop("delegation_tag", None)
        return result


@dataclass(frozen=True)
class _SetComplement:
    excluded: frozenset[str]

    def __contains__(self, name: object) -> bool:
        return name not in self.excluded


def _get_partitioner_options(programs: Mapping[str, ExportedProgram]) -> dict[str, Any]:
    ops_with_builder = frozenset(get_node_visitors(next(iter(programs.values()))))
    skipped_ops = None if compat.SKIPS_UNKNOWN_OPERATORS else _SetComplement(ops_with_builder)
    # A buffer that a delegate owns starts at zero. One that ExecuTorch's runtime owns starts at its stored value.
    return {"skip_node_op_set": skipped_ops, "skip_mutable_buffer": True}


def _restore_placeholder_names(program: ExportedProgram) -> Any:
    """Name each weight placeholder after its attribute, as `run_decompositions` will: the backend looks up by name."""
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs):
        if spec.kind in _PLACEHOLDER_PREFIXES:
            name = _PLACEHOLDER_PREFIXES[spec.kind] + re.sub(r"[^a-z0-9]", "_", str(spec.target).lower())
            if name != node.name:
                old_name = node.name
                node._rename(name)
                node.target = node.name
                program.graph_signature.replace_all_uses(old_name, node.name)
    program.graph_module.recompile()
    return program


def _create_passes_job(program: ExportedProgram, disabled: Set[str]) -> Any:
    """Return the backend's `passes_job` table, with the passes that `program` does not need deactivated."""
    passes_job = compat.get_pass_manager_class().get_capture_program_passes()
    has_only_native_ops = all(_is_native(node) for node, _ in iterate_calls(program.graph_module))
    for pass_class, settings in passes_job.items():
        if has_only_native_ops and pass_class.__name__.startswith(_OPTIONAL_PASS_PREFIXES):
            settings[constants.QCOM_PASS_ACTIVATE_KEY] = False
        # Its constructor traces the entire program, and `prepare` has already folded the constants worth storing.
        if pass_class.__name__ == "ConstantFolding":
            settings[constants.QCOM_PASS_ACTIVATE_KEY] = _has_constant_non_native_op(program)
    fake_tensors = (node.meta.get("val") for node in program.graph.nodes)
    has_rank5_int64 = any(getattr(x, "dtype", None) == torch.int64 and x.ndim == 5 for x in fake_tensors)
    passes_job[FixInt64Casts] = {
        constants.QCOM_PASS_ACTIVATE_KEY: has_rank5_int64 and disabled.isdisjoint(Pipeline([FixInt64Casts]).names),
        constants.QCOM_PASS_ARGS_KWARGS_DEFAULTS_KEY: {},
    }
    return passes_job


def _create_pass_dependencies() -> dict[type, list[type]]:
    """Return the backend's `dep_table`, with `FixInt64Casts` between `I64toI32` and `LayoutTransform`."""
    manager_class = compat.get_pass_manager_class()
    dependencies = manager_class.get_passes_dependency_for_capture_program()
    passes_by_name = {pass_class.__name__: pass_class for pass_class in manager_class.get_capture_program_passes()}
    dependencies[FixInt64Casts] = [passes_by_name["I64toI32"]]
    dependencies[passes_by_name["LayoutTransform"]].append(FixInt64Casts)
    return dependencies


def _is_native(node: Node) -> bool:
    return is_qdq_node(node) or is_dequantize_node(node) or get_op_name(get_canonical_op(node.target)) in _NATIVE_OPS


def _has_constant_non_native_op(program: ExportedProgram) -> bool:
    """Return whether an operator outside `_NATIVE_OPS`, which the HTP may not support, has only constant inputs."""
    mutable_buffers = get_mutable_buffers(program)
    constant_names = {
        spec.arg.name
        for spec in program.graph_signature.input_specs
        if spec.kind in _PLACEHOLDER_PREFIXES and spec.target not in mutable_buffers
    }
    for node in program.graph.nodes:
        if node.op == "call_function" and all(operand.name in constant_names for operand in node.all_input_nodes):
            if not _is_native(node):
                return True
            constant_names.add(node.name)
    return False
