"""Validating `precision_overrides`, and listing the precision of each module."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram

from ..errors import InputError, resolve_name
from ..rewrite import Context, Precision
from ..rewrite.ops import bind_arguments, get_canonical_op
from ..rewrite.provenance import get_module_path
from ..rewrite.qdq import is_dequantize_node, is_qdq_node
from .vendor import Job

AUTO = "auto"


def is_auto(precision: str | None) -> bool:
    """Return whether `precision` requests the search."""
    return str(precision).strip().lower() == AUTO


def resolve_overrides(overrides: Any, programs: Iterable[ExportedProgram], job: Job, supported: Sequence[str]) -> Job:
    """Return `job` with the user's `precision_overrides`, whose paths and precisions are validated."""
    if not isinstance(overrides, Mapping):
        raise InputError(
            f"precision_overrides must be a dictionary from module paths to precisions, not {type(overrides).__name__}."
        )
    paths = {""}
    for node in (node for program in programs for node in program.graph.nodes):
        for path, _ in (node.meta.get("nn_module_stack") or {}).values():
            parts = path.split(".")
            paths.update(".".join(parts[:length]) for length in range(1, len(parts) + 1))
    resolved = {
        path if path in paths else resolve_name("module path in precision_overrides", path, paths - {""}): Precision(
            resolve_name(f"precision for '{path}' on {job.target.name}", precision, supported)
        )
        for path, precision in overrides.items()
    }
    precisions = {resolved.get("", job.precision), *resolved.values()}
    if len(precisions) == 1 and not (precision := precisions.pop()).is_quantized:
        return replace_context(job, precision=precision)
    if float_precisions := [precision for precision in precisions if not precision.is_quantized]:
        choices = ", ".join(name for name in supported if Precision(name).is_quantized)
        raise InputError(
            f"precision_overrides would mix {float_precisions[0]} with quantized precisions. Choose from: {choices}."
        )
    job = replace_context(job, precision_overrides=resolved)
    return job if job.context.quantized else replace_context(job, precision=resolved[""])


def replace_context(job: Job, **changes: Any) -> Job:
    """Return `job` with other values for fields of its context."""
    return dataclasses.replace(job, context=dataclasses.replace(job.context, **changes))


def simplify_overrides(job: Job, programs: Iterable[ExportedProgram]) -> Job:
    """Return `job` without overrides, if they give every module of `programs` the same precision."""
    precisions = set(list_module_precisions(job.context, programs).values())
    return replace_context(job, precision=precisions.pop(), precision_overrides={}) if len(precisions) == 1 else job


def list_module_precisions(context: Context, programs: Iterable[ExportedProgram]) -> dict[str, Precision]:
    """Return the precision of each module that runs a node of `programs`, and of the root, whose path is empty."""
    nodes = (node for program in programs for node in program.graph.nodes if node.op == "call_function")
    return {path: context.get_module_precision(path) for path in ["", *map(get_module_path, nodes)]}


def format_precisions(precisions: Iterable[Precision]) -> str:
    """Return the distinct `precisions` from lowest to highest, as in `8a8w+16a8w`."""
    ordered = sorted(set(precisions), key=lambda name: (name.activation_bits, name.weight_bits))
    return "+".join(ordered)


def infer_precision(program: ExportedProgram) -> Precision:
    """Return the widest activations and the narrowest weights that the Q/DQ nodes of a quantized `program` have."""
    activation_bits, weight_bits, user_inputs = set(), set(), program.graph_signature.user_inputs
    for node in filter(is_qdq_node, program.graph.nodes):
        arguments, source = (
            bind_arguments(get_canonical_op(node.target), node.args, node.kwargs),
            node.all_input_nodes[0],
        )
        bits = (arguments["quant_max"] - arguments["quant_min"]).bit_length()
        if not is_dequantize_node(node):
            activation_bits.add(bits)
        elif source.op != "call_function" and source.name not in user_inputs:
            weight_bits.add(bits)
    weights = min(weight_bits | {8})
    return Precision(f"{max(activation_bits)}a{weights}w" if activation_bits else f"fp32a{weights}w")
