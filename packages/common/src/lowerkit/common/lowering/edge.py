"""Partitioning without retracing, which avoids the decompositions and traces of `to_edge_transform_and_lower`."""

import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torch.fx import Node

from ..compat import OpOverload, pytree
from ..decompositions.composite_ops import decompose_composite_op
from ..program.state import convert_mutations_to_outputs, get_mutable_buffers
from ..program.traversal import iterate_calls
from ..rewrite import Declined, Editor, Journal, Replacement, Value, aten, decline, rule
from ..rewrite.constant_stores import ProgramStore
from ..rewrite.driver import apply_rules
from ..rewrite.ops import bind_arguments, get_canonical_op, get_default_overload, unbind_arguments
from ..rewrite.qdq import is_qdq_node
from ..rewrite.region import Region
from ..rewrite.shape_inference import create_fake_like, get_fake_mode, is_dense
from ..rules.canonical import remove_copy
from ..rules.core_aten import CORE_ATEN_RULES
from ..rules.qdq import remove_dq_q_pair
from .edge_dialect import convert_to_edge_dialect

EDGE_CONFIG = EdgeCompileConfig(_check_ir_validity=False)
"""As in the vendors' own flows, whose graphs keep operators outside Core ATen."""

_UNIFORM_DTYPE_OP_NAMES = """
    abs add amax amin avg_pool2d bmm cat constant_pad_nd convolution cos cumsum div erf exp expand gelu hardtanh
    log log1p max_pool2d_with_indices maximum minimum mul native_layer_norm neg permute reciprocal relu reshape rsqrt
    sigmoid sin slice _softmax sqrt sub tanh
"""
_UNIFORM_DTYPE_OPS = {get_default_overload(getattr(aten, name)) for name in _UNIFORM_DTYPE_OP_NAMES.split()}
_UNIFORM_DTYPE_OPS |= {aten.clamp.default, aten.mean.dim, aten.native_group_norm.default, aten.sum.dim_IntList}
_UNIFORM_OPERAND_DTYPE_OPS = {getattr(aten, name).Tensor for name in ("eq", "ge", "gt", "le", "lt", "ne")}
_UNIFORM_OPERAND_DTYPE_OPS |= {aten.logical_and.default, aten.logical_not.default}
_CAST = torch.ops.dim_order_ops._to_dim_order_copy.default
_ANY_DTYPE_OPS = {_CAST, aten.embedding.default, aten.index_select.default, aten.where.self, operator.getitem}
_ANY_DTYPE_OPS |= {aten.gather.default, aten.index_put.default}


@rule(aten.silu, aten.glu, aten.group_norm, aten.max_pool2d)
def decompose_for_edge(edit: Editor) -> Replacement:
    """Decompose the composite operators that `to_edge` decomposes."""
    return decompose_composite_op(edit)


@rule(aten._to_copy, aten.to.dtype)
def convert_cast_to_dim_order_copy(edit: Editor, x: Value) -> Replacement:
    """Replace a dtype cast with `_to_dim_order_copy`."""
    dtype = edit.root.output.dtype
    return None if dtype == x.dtype else edit.call(_CAST, x, dtype=dtype, dim_order=list(range(x.rank)))


@rule(aten.clone)
def remove_intermediate_clone(edit: Editor, x: Value) -> Replacement:
    """Remove a `clone` that is not a graph output, since the graph has no in-place updates."""
    return None if edit.root.output.is_output else remove_copy(edit, x)


@rule(aten.index_copy.default)
def convert_index_copy_to_put(edit: Editor, x: Value, axis: int, index: Value, source: Value) -> Replacement:
    """Replace `index_copy` with `index_put`, unless an operand is 0-d."""
    return edit.call(aten.index_put.default, x, [*[None] * axis, index], source) if x.rank and index.rank else None


@rule(aten.slice)
def remove_full_slice(edit: Editor, x: Value) -> Replacement:
    """Remove a `slice` that covers the whole dimension."""
    return x if x.shape == edit.root.output.shape else None


_EDGE_RULES = (
    *CORE_ATEN_RULES,
    decompose_for_edge,
    convert_cast_to_dim_order_copy,
    remove_intermediate_clone,
    convert_index_copy_to_put,
    remove_full_slice,
    remove_dq_q_pair,
)
"""The rewrites that `to_edge_transform_and_lower` applies to the operators that this module supports."""


def lower_by_renaming(
    programs: Mapping[str, ExportedProgram],
    partitioners: Mapping[str, Partitioner],
    also_in_edge: Collection[Any] = (),
    passes: Callable[[ExportedProgram], Sequence[Any]] | None = None,
) -> EdgeProgramManager | None:
    """Return the result of `to_edge_transform_and_lower` without retracing, or None if a program requires it.

    Args:
        programs: Flat programs, by method name. They are not modified.
        partitioners: The partitioner of each method.
        also_in_edge: Additional operators that the vendor's own flow does not decompose.
        passes: Returns the vendor's passes for an Edge program.
    """
    edge_programs, preserved_ops = {}, set[Any]()
    for name, original in programs.items():
        if not (program := convert_mutations_to_outputs(original) if get_mutable_buffers(original) else original):
            return None
        candidate_ops, should_preserve = partitioners[name].ops_to_not_decompose(program)
        preserved_nodes = {
            node
            for node in program.graph.nodes
            if node.target in candidate_ops and (not should_preserve or should_preserve(node))
        }
        preprocess = functools.partial(_rewrite_to_edge_ops, {node.name for node in preserved_nodes}, also_in_edge)
        try:
            edge_program = convert_to_edge_dialect(program, EDGE_CONFIG, preprocess)
        except Declined:
            return None
        for tensors in (edge_program.state_dict, edge_program.constants):
            tensors.update({key: _make_dense(tensor) for key, tensor in tensors.items()})
        edge_programs[name], preserved_ops = edge_program, preserved_ops | {node.target for node in preserved_nodes}
    edge = EdgeProgramManager(edge_programs, compile_config=EDGE_CONFIG)
    if passes:
        edge = edge.transform({name: list(passes(program)) for name, program in edge_programs.items()})
        lifted = {name: _lift_attributes(edge.exported_program(name)) for name in edge_programs}
        edge = EdgeProgramManager(lifted, compile_config=EDGE_CONFIG)
    edge = edge.to_backend(dict(partitioners))
    remaining_nodes = (
        node for name in edge_programs for node, _ in iterate_calls(edge.exported_program(name).graph_module)
    )
    # An operator that was preserved for the accelerator may have no CPU kernel.
    return None if any(get_canonical_op(node.target) in preserved_ops for node in remaining_nodes) else edge


def _rewrite_to_edge_ops(preserved_names: set[str], also_in_edge: Collection[Any], region: Region) -> None:
    """Rewrite `region` to operators that have an Edge counterpart, or raise Declined."""
    if region.writers or region.stride_sensitive or region.graph.find_nodes(op="get_attr"):
        raise decline("the graph has an in-place update, as_strided or control flow")
    # The driver skips stride-sensitive nodes, which keeps the preserved ones from being decomposed.
    region.stride_sensitive = preserved_nodes = {node for node in region.graph.nodes if node.name in preserved_names}
    apply_rules(region, _EDGE_RULES, Journal())
    for node in region.graph.nodes:
        if node.op == "call_function":
            if node not in preserved_nodes and not _is_unchanged_by_to_edge(node, also_in_edge):
                raise decline(f"{node.target} requires to_edge")
            if isinstance(op := node.target, OpOverload):
                args, node.kwargs = unbind_arguments(op, bind_arguments(op, node.args, node.kwargs))
                node.args = tuple(args)


def _is_unchanged_by_to_edge(node: Node, also_in_edge: Collection[Any]) -> bool:
    op = get_canonical_op(node.target)
    if is_qdq_node(node) or op in _ANY_DTYPE_OPS:
        return True
    if not any(op in ops for ops in (_UNIFORM_DTYPE_OPS, _UNIFORM_OPERAND_DTYPE_OPS, also_in_edge)):
        return False
    # The stock flow casts mixed dtypes, removes empty operands, and normalizes non-default arguments.
    arguments, vals = (
        bind_arguments(op, node.args, node.kwargs),
        [operand.meta["val"] for operand in node.all_input_nodes],
    )
    result = pytree.tree_leaves(node.meta["val"])[0]
    dtypes = {val.dtype for val in vals} | ({result.dtype} if op in _UNIFORM_DTYPE_OPS else set())
    has_simple_arguments = arguments.get("alpha", 1) == 1 and arguments.get("dim", 0) is not None
    has_simple_arguments &= min(arguments.get("pad", ()), default=0) >= 0 and not isinstance(
        arguments.get("other"), int | float
    )
    return has_simple_arguments and len(dtypes) == 1 and all(val.numel() for val in [*vals, result])


def _make_dense(tensor: Any) -> Any:
    if is_dense(tensor):
        return tensor
    dense = tensor.detach().clone(memory_format=torch.contiguous_format)
    return torch.nn.Parameter(dense, requires_grad=False) if isinstance(tensor, torch.nn.Parameter) else dense


def _lift_attributes(program: ExportedProgram) -> ExportedProgram:
    """Lift the constants that a vendor's pass added as attributes, since its builders expect placeholders."""
    if not program.graph.find_nodes(op="get_attr"):
        return program
    store = ProgramStore(program)
    for node in store.graph.find_nodes(op="get_attr"):
        tensor = store.get_attribute(node)
        lifted = store.add_constant(tensor)
        lifted.meta = {**node.meta, "val": create_fake_like(tensor, get_fake_mode(store.graph))}
        node.replace_all_uses_with(lifted)
        store.graph.erase_node(node)
    return store.finish()
