"""Selecting the modules that get a higher activation precision."""

import collections
import math
from collections.abc import Collection, Iterable, Mapping

import networkx
import torch
from torch.export import ExportedProgram

from ...program.operation_count import count_node_multiply_adds
from ...rewrite.ops import get_canonical_op, get_op_name
from ...rewrite.provenance import get_module_path
from ..sensitivity import Sensitivity

_MULTIPLY_ADDS_PER_ELEMENT = 64
"""Roughly how many multiply-adds take an accelerator as long as writing one activation."""
_CONVERSION_COST = 1.5
"""Converting an element between 8 and 16 bits moves three bytes, where a wider element adds two."""


def estimate_module_costs(programs: Iterable[ExportedProgram]) -> collections.Counter[str]:
    """Return, by module path, the added cost of a higher precision, in activation elements."""
    costs: collections.Counter[str] = collections.Counter()
    for node in (node for program in programs for node in program.graph.nodes if node.op == "call_function"):
        # An embedding table is stored in the precision of the activations.
        source = node.all_input_nodes[0] if get_op_name(get_canonical_op(node.target)) == "embedding" else node
        element_count = val.numel() if isinstance(val := source.meta.get("val"), torch.Tensor) else 0
        costs[get_module_path(node)] += (
            element_count + int(count_node_multiply_adds(node)) // _MULTIPLY_ADDS_PER_ELEMENT
        )
    return costs


def select_modules(
    sensitivity: Sensitivity, costs: Mapping[str, int], min_sqnr: float, raised: Collection[str], fixed: Collection[str]
) -> set[str]:
    """Return `raised` and the cheapest further modules whose higher precision brings activations to `min_sqnr`.

    Modules in `fixed` keep the low precision. Selection is greedy, by the noise removed per unit of cost.
    """
    selected = set(raised)
    remaining = {modules: noise for modules, noise in sensitivity.activation_noise.items() if modules.isdisjoint(fixed)}
    while True:
        pending: collections.Counter[frozenset[str]] = collections.Counter()
        for modules, noise in remaining.items():
            if missing := modules - selected:
                pending[missing] += noise
        if sum(pending.values()) <= 10 ** (-min_sqnr / 10):
            return selected
        ranking = sorted(pending, key=lambda modules: -pending[modules] / (1 + sum(costs[path] for path in modules)))
        # Taking a fixed share of the candidates per round keeps the time near linear in the model's size.
        selected.update(*ranking[: 1 + len(ranking) // 64])
        remaining = pending


def find_unprofitable_modules(
    programs: Iterable[ExportedProgram], costs: Mapping[str, int], raised: Collection[str], fixed: Collection[str]
) -> set[str]:
    """Return the connected groups of low-precision modules that save less than the conversions around them cost."""
    groups = networkx.Graph()
    groups.add_nodes_from(costs.keys() - {*raised, *fixed})
    converted_elements: collections.Counter[str] = collections.Counter()
    for node in (node for program in programs for node in program.graph.nodes if node.op == "call_function"):
        producer, val = get_module_path(node), node.meta.get("val")
        for consumer in {get_module_path(user) for user in node.users if user.op == "call_function"}:
            if producer in groups and consumer in groups:
                groups.add_edge(producer, consumer)
            elif (producer in raised) != (consumer in raised) and isinstance(val, torch.Tensor):
                converted_elements[consumer if producer in raised else producer] += val.numel()
    return {
        path
        for group in networkx.connected_components(groups)
        if sum(costs[path] - _CONVERSION_COST * converted_elements[path] for path in group) < 0
        for path in group
    }


def predict_sqnr(sensitivity: Sensitivity, raised: Collection[str]) -> float:
    """Return the estimated SQNR of the model in which the modules in `raised` have the higher precision."""
    activation_noise = (noise for modules, noise in sensitivity.activation_noise.items() if modules.difference(raised))
    noise = sum(activation_noise) + sum(sensitivity.weight_noise.values())
    return -10 * math.log10(noise) if noise else math.inf
