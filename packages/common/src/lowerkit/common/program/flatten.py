"""Flattening a program's signature to positional tensors."""

from typing import Any

import torch
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import ExportGraphSignature, InputKind, OutputKind, TensorArgument

from ..compat import pytree, set_call_graph
from ..rewrite.constant_stores import ProgramStore
from ..rewrite.shape_inference import create_fake_like


def flatten_signature(program: ExportedProgram) -> ExportedProgram:
    """Return a program that takes and returns only contiguous positional tensors. Other inputs are inlined."""
    flat = ProgramStore(program).finish()
    signature, graph = flat.graph_signature, flat.graph
    for node, spec in list(zip(graph.find_nodes(op="placeholder"), signature.input_specs)):
        if spec.kind is InputKind.USER_INPUT and not isinstance(spec.arg, TensorArgument):
            fixed = {node: spec.arg.value}
            for user in list(node.users):
                user.args, user.kwargs = torch.fx.map_arg((user.args, user.kwargs), lambda n: fixed.get(n, n))  # noqa: B023
            graph.erase_node(node)
            signature.input_specs.remove(spec)
        elif spec.kind is InputKind.USER_INPUT:
            node.meta["val"] = create_fake_like(node.meta["val"], node.meta["val"].fake_mode)
    output: Any = graph.output_node()
    tensor_outputs = [
        pair for pair in zip(output.args[0], signature.output_specs) if isinstance(pair[1].arg, TensorArgument)
    ]
    output.args, signature.output_specs = (
        (tuple(node for node, _ in tensor_outputs),),
        [spec for _, spec in tensor_outputs],
    )
    flat.graph_module.recompile()
    set_call_graph(flat, create_call_graph(signature, program.call_spec.out_spec.is_leaf()))
    return flat


def create_example_inputs(program: ExportedProgram) -> tuple[torch.Tensor, ...]:
    """Return zero tensors for the inputs of a flat `program`, for tools that retrace it."""
    vals = (node.meta["val"] for node in ProgramStore(program, read_only=True).get_user_inputs())
    return tuple(torch.zeros(val.shape, dtype=val.dtype) for val in vals)


def create_call_graph(signature: ExportGraphSignature, has_single_output: bool) -> list[ModuleCallEntry]:
    """Return the call graph of a flat program. With `has_single_output`, its output is not wrapped in a tuple."""
    inputs = tuple(spec.arg.name for spec in signature.input_specs if spec.kind is InputKind.USER_INPUT)
    outputs = tuple(spec.arg.name for spec in signature.output_specs if spec.kind is OutputKind.USER_OUTPUT)
    in_spec = pytree.tree_structure((inputs, {}))
    out_spec = pytree.tree_structure(outputs[0] if has_single_output else outputs)
    return [ModuleCallEntry("", ModuleCallSignature([], [], in_spec, out_spec, list(inputs)))]
