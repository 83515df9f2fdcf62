"""Copying a decomposition into a graph."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from ..errors import RewriteError
from .provenance import copy_provenance
from .shape_inference import create_fake_like, get_fake_mode, is_static

Remap = dict[Any, Any]


def merge_decomposed_graph(
    remap: Remap,
    target_node: Node,
    target_graph: Graph,
    decomposed_graph_module: GraphModule,
    predicate: Callable[[Node], bool] | None = None,
    output_processor: Callable[[Node, Node, Remap], None] | None = None,
) -> None:
    """Copy a decomposition into `target_graph`, before `target_node`.

    `remap` starts keyed by the decomposition's placeholder names, and gains each of its nodes. A node that
    `predicate` rejects is not copied; if a copied node uses it, `remap` must already have its replacement.
    The output node goes to `output_processor(target_node, output_node, remap)`. Without one, the users of
    `target_node` move to the result. `target_node` itself stays, for the caller to erase.
    """
    *body, output = decomposed_graph_module.graph.nodes
    copied = [node for node in body if _should_copy(node) and (predicate is None or predicate(node))]
    remap.update({node: remap[node.name] for node in body if node.name in remap and node.op == "placeholder"})
    _check_inputs([*copied, *([] if output_processor else [output])], remap)

    mode = get_fake_mode(target_graph)
    with target_graph.inserting_before(target_node):
        for node in copied:
            copy = target_graph.node_copy(node, remap.__getitem__)
            if node.op in ("get_attr", "call_module"):
                value = operator.attrgetter(str(node.target))(decomposed_graph_module)
                copy.target = add_attribute(target_graph.owning_module, value)  # type: ignore[arg-type]
                if isinstance(value, torch.Tensor):
                    copy.meta["val"] = value
            if "val" in copy.meta and is_static(copy.meta["val"]):
                # A graph must not mix the fake modes of two traces.
                copy.meta["val"] = create_fake_like(copy.meta["val"], mode)
            copy_provenance(copy, target_node)
            remap[node] = copy
    (output_processor or _replace_users)(target_node, output, remap)


def add_attribute(module: torch.nn.Module, value: Any) -> str:
    """Add `value` to `module` as a buffer or submodule, and return its unique name."""
    attribute_count = len(module._buffers) + len(module._modules)
    name = next(name for i in itertools.count(attribute_count) if not hasattr(module, name := f"lowerkit_{i}"))
    if isinstance(value, torch.Tensor):
        module.register_buffer(name, value.detach())
    else:
        setattr(module, name, value)
    return name


def _should_copy(node: Node) -> bool:
    # `ExportedProgram.module()` adds a guard that checks the shapes of the example inputs.
    return node.op != "placeholder" and not (node.op == "call_module" and node.target == "_guards_fn")


def _check_inputs(nodes: list[Node], remap: Remap) -> None:
    available = {*nodes, *remap}
    for node in nodes:
        for operand in node.all_input_nodes:
            if operand not in available:
                cause = "is not in remap" if operand.op == "placeholder" else "was rejected by the predicate"
                raise RewriteError(f"Cannot merge the decomposition: '{node}' uses '{operand}', which {cause}.")


def _replace_users(target_node: Node, output: Node, remap: Remap) -> None:
    returned: Any = map_arg(output.args[0], remap.__getitem__)
    results = list(returned) if isinstance(returned, list | tuple) else [returned]
    if len(results) == 1 and not isinstance(target_node.meta.get("val"), list | tuple):
        target_node.replace_all_uses_with(results[0])
        return
    if any(user.target is not operator.getitem for user in target_node.users):
        raise RewriteError(f"The decomposition has {len(results)} results, but '{target_node}' is used as one value.")
    for item in list(target_node.users):
        item.replace_all_uses_with(results[item.args[1]])  # type: ignore[index]
        item.graph.erase_node(item)
