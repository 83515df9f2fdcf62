"""The read-only view of a graph that rules match on: values, and the calls that produce and use them."""

import math
import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from .calibration_profile import get_finite_range
from .ops import bind_arguments, get_canonical_op, get_packet, wrap_axes
from .provenance import get_source_line
from .region import Region
from .shape_inference import Size, is_same_size, is_static


@dataclass(frozen=True, slots=True)
class Value:
    """A tensor in the graph (or, with dynamic shapes, a size). Two values are equal if they are the same node."""

    node: Node
    region: Region = field(compare=False, repr=False)

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.node.meta.get("val"), torch.Tensor)

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(self.node.meta["val"].shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.node.meta["val"].dtype

    @property
    def rank(self) -> int:
        return self.node.meta["val"].ndim

    @property
    def numel(self) -> Size:
        return math.prod(self.shape)

    @property
    def is_empty(self) -> bool:
        """Whether the tensor has zero elements for every input."""
        return any(is_same_size(size, 0) for size in self.shape)

    @property
    def nbytes(self) -> Size:
        return self.numel * self.dtype.itemsize

    @property
    def has_static_shape(self) -> bool:
        return is_static(self.node.meta.get("val"))

    @property
    def is_constant(self) -> bool:
        """Whether the value is independent of the inputs: stored, or computed from stored tensors."""
        return self.region.is_constant(self.node)

    @property
    def is_stored(self) -> bool:
        """Whether the value is a stored constant, rather than a computed one."""
        return self.is_constant and self.node.op != "call_function"

    @property
    def constant(self) -> Any:
        """The tensor if the value is a constant, otherwise None. It may be the user's weight, so do not modify it."""
        return self.region.get_constant(self.node)

    @property
    def samples(self) -> list[torch.Tensor]:
        """The value on the first calibration batches. It is empty without calibration, and inside control flow."""
        return self.region.profile.get_samples(self.node)

    @property
    def looks_finite(self) -> bool:
        """Whether the constant or every sample is free of infinity and NaN. It is True without samples."""
        return all(tensor.isfinite().all() for tensor in ([self.constant] if self.is_constant else self.samples))

    @property
    def range(self) -> tuple[float, float] | None:
        """The minimum and maximum finite element over all calibration data, or None if unknown."""
        return get_finite_range(self.constant) if self.is_constant else self.region.profile.get_range(self.node)

    @property
    def producer(self) -> Call | None:
        """The call that computes this value, or None if matching it would cross an in-place update."""
        node = self.node
        if node.target is operator.getitem:
            return _get_matchable_call(node.all_input_nodes[0], self.region, node.args[1])
        return _get_matchable_call(node, self.region)

    def produced_by(self, *ops: Any) -> Call | None:
        """Return the producer if it is one of `ops` (packets or overloads)."""
        call = self.producer
        return call if call and call.is_a(*ops) else None

    @property
    def users(self) -> list[Call]:
        """The calls that use the value, in order. The graph's output counts as one, whose `op` is "output"."""
        return [Call(user, self.region) for user in sorted(self.node.users)]

    @property
    def has_one_user(self) -> bool:
        return len(self.node.users) == 1

    def only_user(self, *ops: Any) -> Call | None:
        """Return the single user of the value, if it is one of `ops` or `ops` is empty."""
        call = _get_matchable_call(next(iter(self.node.users)), self.region) if self.has_one_user else None
        return call if call and (not ops or call.is_a(*ops)) else None

    @property
    def is_output(self) -> bool:
        return self.node in self.region.graph.output_node()._input_nodes


class Call:
    """An operator node. Its arguments are attributes, named as in the schema: `call.dim`, `call.weight`.

    Defaults are filled in, axes are non-negative, and an Edge operator appears as its ATen overload, with `view`
    and `view_copy` as `reshape`, `permute_copy` as `permute`, and so on.
    """

    def __init__(self, node: Node, region: Region, item: Any = None) -> None:
        self.node, self.region = node, region
        self.op = get_canonical_op(node.target)
        self.item: int | None = item
        """The index of the result through which `Value.producer` reached a call with several results."""
        self._bound: dict[str, Any] | None = None

    def is_a(self, *ops: Any) -> bool:
        return self.op in ops or get_packet(self.op) in ops

    @property
    def bound(self) -> dict[str, Any]:
        if self._bound is None:
            arguments = bind_arguments(self.op, self.node.args, self.node.kwargs)
            self._bound = {name: self._wrap_argument(arg) for name, arg in arguments.items()}
            first = next(iter(self._bound.values()), None)
            operands = first if isinstance(first, list) else [first]
            if ranks := [x.rank for x in operands if isinstance(x, Value) and x.is_tensor]:
                wrap_axes(self.op, self._bound, max(ranks))
        return self._bound

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(self.bound.values())

    @property
    def input(self) -> Any:
        """The first argument."""
        return self.args[0]

    @property
    def operands(self) -> list[Value]:
        """The distinct tensor operands."""
        values = (Value(node, self.region) for node in self.node.all_input_nodes)
        return [value for value in values if value.is_tensor]

    @property
    def output(self) -> Value:
        return Value(self.node, self.region)

    @property
    def outputs(self) -> list[Value | None]:
        """The results of an operator that has several, with None for each unused one."""
        used = {user.args[1]: Value(user, self.region) for user in self.node.users}
        return [used.get(i) for i in range(len(self.node.meta["val"]))]

    @property
    def has_static_shapes(self) -> bool:
        nodes = (self.node, *self.node.all_input_nodes) if self.region.is_dynamic else ()
        return all(is_static(node.meta.get("val")) for node in nodes)

    @property
    def source(self) -> str:
        """The line of user code that the call originates from."""
        return get_source_line(self.node)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self.bound:
            raise AttributeError(f"{self.op} has no argument '{name}'")
        return self.bound[name]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self.node is other.node

    def __hash__(self) -> int:
        return hash(self.node)

    def __repr__(self) -> str:
        return f"Call({self.node.name}: {self.op})"

    def _wrap_argument(self, arg: Any) -> Any:
        if isinstance(arg, Node):
            return Value(arg, self.region)
        return [self._wrap_argument(item) for item in arg] if isinstance(arg, list | tuple) else arg


def _get_matchable_call(node: Node, region: Region, item: Any = None) -> Call | None:
    if node.op != "call_function":
        return None
    if region.mutated_aliases and not region.mutated_aliases.isdisjoint((node, *node.all_input_nodes)):
        return None
    call = Call(node, region, item)
    return None if region.excludes_dynamic and not call.has_static_shapes else call
