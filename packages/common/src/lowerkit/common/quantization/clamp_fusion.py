"""Fusing clamps into the ranges that a PT2E quantizer observes."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.fx import GraphModule, Node

from ..rewrite import aten
from .algorithms.saturation import is_saturation_clamp


@contextlib.contextmanager
def fuse_clamps_into_ranges(observed: GraphModule) -> Iterator[None]:
    """Within the block, observe the input of each `relu` and saturation clamp after that operator instead of before.

    The vendors' quantizers would give the producer a range that includes the values that the operator discards.
    Afterwards each `relu` is restored, and each saturation clamp is removed, since the range now implements it.
    """
    moved: list[tuple[Node, Any]] = []
    for node in list(observed.graph.nodes):
        if node.target is aten.relu.default or is_saturation_clamp(node):
            observer: Any = node.args[0]
            if observer.op == "call_module" and len(observer.users) == 1:
                _swap_nodes(observer, node)
                moved.append((node, observer))
    yield
    for node, observer in reversed(moved):
        _swap_nodes(node, observer)
        if is_saturation_clamp(node):
            _remove_clamp(observed, node)
    observed.recompile()


def _swap_nodes(producer: Any, user: Node) -> None:
    """Replace `user(producer(x))` with `producer(user(x))`."""
    user.replace_all_uses_with(producer)
    user.update_arg(0, producer.args[0])
    producer.update_arg(0, user)
    producer.prepend(user)


def _remove_clamp(observed: GraphModule, clamp: Any) -> None:
    """Remove `clamp`, and its output observer if that has the type of its input observer."""
    input_observer = clamp.args[0]
    for node in [*clamp.users, clamp]:
        if node is clamp or _get_quantized_type(observed, node) == _get_quantized_type(observed, input_observer):
            node.replace_all_uses_with(input_observer)
            observed.graph.erase_node(node)


def _get_quantized_type(observed: GraphModule, node: Node) -> tuple[Any, ...] | None:
    if node.op != "call_module":
        return None
    observer = observed.get_submodule(str(node.target))
    return type(observer), *(getattr(observer, name, None) for name in ("dtype", "quant_min", "quant_max"))
