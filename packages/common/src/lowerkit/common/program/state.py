"""The mutable buffers of a program: finding, copying and functionalizing them."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument

from ..compat import copy_with_signature, copy_with_tensors
from ..rewrite import Context
from ..rewrite.alias_analysis import find_mutated_alias_sets
from ..rewrite.constant_stores import ProgramStore
from ..rewrite.functionalization import functionalize_buffer_mutations, has_single_trailing_copy
from ..rewrite.region import Region
from ..rewrite.shape_inference import get_fake_mode


def get_mutable_buffers(program: ExportedProgram) -> dict[str, torch.Tensor]:
    """Return the buffers that `program` mutates, by name."""
    store = ProgramStore(program, read_only=True)
    mutated_names = {alias_set.base.name for alias_set in find_mutated_alias_sets(store, get_fake_mode(store.graph))}
    signature = program.graph_signature
    names = {spec.target for spec in signature.input_specs if spec.arg.name in mutated_names}
    names |= set(signature.buffers_to_mutate.values())
    tensors: dict[Any, Any] = {**program.state_dict, **program.constants}
    return {name: tensors[name] for name in names if name is not None}


def clone_mutable_buffers(program: ExportedProgram) -> ExportedProgram:
    """Return `program` with copies of its mutable buffers, so that running it does not modify the originals."""
    state = {name: tensor.detach().clone() for name, tensor in get_mutable_buffers(program).items()}
    return copy_with_tensors(program, state)


def convert_mutations_to_outputs(program: ExportedProgram) -> ExportedProgram | None:
    """Return a functional `program` that outputs each buffer's new value, or None if that requires retracing."""
    program = copy_with_signature(program)
    signature = program.graph_signature
    store = ProgramStore(program, frozenset(get_mutable_buffers(program)))
    region, output = Region(store, Context()), store.graph.output_node()
    functionalize_buffer_mutations(region)
    for alias_set in region.alias_sets:
        name, value = signature.inputs_to_buffers.get(alias_set.base.name), alias_set.writers[0].all_input_nodes[-1]
        if (
            not (name and has_single_trailing_copy(region, alias_set))
            or value in region.mutated_aliases
            or region.is_constant(value)
        ):
            return None
        output.args = ((value, *output.args[0]),)  # type: ignore[misc]
        signature.output_specs.insert(0, OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(value.name), name))
        store.graph.erase_node(alias_set.writers[0])
    return store.finish()
