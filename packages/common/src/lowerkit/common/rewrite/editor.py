"""The builder with which a rule emits its replacement."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from ..compat import get_core_aten_decompositions
from .ops import aten
from .precision import Precision, get_node_precision
from .region import Region
from .shape_inference import Size, TensorType, is_same_shape, is_same_size
from .transaction import GraphTransaction
from .value import Call, Value

Operand = Value | torch.Tensor | float


class Editor(GraphTransaction):
    """Emits operators before the root. The shorthand methods return their input if the operator would be a no-op."""

    def __init__(self, region: Region, root: Node, memo: dict[Any, Any]) -> None:
        super().__init__(region, root)
        self.context = region.context
        self.target: Any = region.context.target
        self.precision = self.get_precision(self.root)
        """The precision of the root."""
        self.is_edge = region.is_edge
        self.memo = memo
        """A cache private to the rule, which lasts for one run of a pass on one region."""
        self.notes: list[str] = []

    @property
    def quantized(self) -> bool:
        """Whether the precision of the root is a quantized one."""
        return self.precision.is_quantized

    def get_precision(self, source: Value | Call) -> Precision:
        """Return the precision of the node that computes `source`."""
        return get_node_precision(source.node, self.context.precision)

    @contextmanager
    def override_target(self, **capabilities: Any) -> Iterator[None]:
        """Change fields of `target` within a block, to make a shared decomposition choose another form."""
        original, self.target = self.target, dataclasses.replace(self.target, **capabilities)
        try:
            yield
        finally:
            self.target = original

    def insert_barrier(self, x: Value) -> Value:
        """Emit `mul(x, 1.0)`, which has its own quantization parameters and prevents a compiler from fusing."""
        return self.mul(x, 1.0)

    def note(self, text: str) -> None:
        """Add `text` to the rule's entry in the report."""
        self.notes.append(text)

    def trace(self, function: Callable[..., Any], *operands: Value, **settings: Any) -> Any:
        """Emit `function(*operands, **settings)`. Traces are cached by operand types and `settings` (hashable)."""
        operand_types = tuple(TensorType(x.shape, x.dtype) for x in operands)
        results = self.splice(
            _trace_function(function, operand_types, tuple(settings.items()), self.is_edge), *operands
        )
        return results[0] if len(results) == 1 else tuple(results)

    def fold(self, x: Value) -> Value:
        """Return a computed constant as a stored tensor, which quantizers treat as a weight; else return `x`."""
        return self.constant(x.constant) if x.is_constant and not x.is_stored else x

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        return x if is_same_shape(x.shape, shape) else self.call(aten.reshape, x, list(shape))

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        order = [axis % x.rank for axis in order]
        return x if order == sorted(order) else self.call(aten.permute, x, order)

    def transpose(self, x: Value, a: int = -2, b: int = -1) -> Value:
        order = list(range(x.rank))
        order[a], order[b] = order[b], order[a]
        return self.permute(x, order)

    def unsqueeze(self, x: Value, axis: int) -> Value:
        axis %= x.rank + 1
        return self.reshape(x, [*x.shape[:axis], 1, *x.shape[axis:]])

    def expand(self, x: Value, shape: Sequence[Size]) -> Value:
        x = self.reshape(x, [1] * (len(shape) - x.rank) + list(x.shape))
        return x if is_same_shape(x.shape, shape) else self.call(aten.expand, x, list(shape))

    def slice(self, x: Value, axis: int, start: Size, end: Size, step: int = 1) -> Value:
        if is_same_size(start, 0) and is_same_size(end, x.shape[axis]) and step == 1:
            return x
        return self.call(aten.slice, x, axis % x.rank, start, end, step)

    def cat(self, parts: Sequence[Value], axis: int) -> Value:
        return parts[0] if len(parts) == 1 else self.call(aten.cat, list(parts), axis % parts[0].rank)

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        if x.dtype == dtype:
            return x
        if self.is_edge:
            to_dim_order = torch.ops.dim_order_ops._to_dim_order_copy.default
            return self.call(to_dim_order, x, dtype=dtype, dim_order=list(range(x.rank)))
        return self.call(aten._to_copy, x, dtype=dtype)

    def add(self, a: Value | torch.Tensor, b: Operand) -> Value:
        return self.call(aten.add, a, b)

    def sub(self, a: Value | torch.Tensor, b: Operand) -> Value:
        return self.call(aten.sub, a, b)

    def mul(self, a: Value | torch.Tensor, b: Operand) -> Value:
        return self.call(aten.mul, a, b)

    def div(self, a: Value | torch.Tensor, b: Operand) -> Value:
        return self.call(aten.div, a, b)

    def sum(self, x: Value, axes: Sequence[int], keepdim: bool = False) -> Value:
        return self.call(aten.sum.dim_IntList, x, [axis % x.rank for axis in axes], keepdim) if axes else x

    def linear(self, x: Value, weight: Value | torch.Tensor, bias: Value | torch.Tensor | None = None) -> Value:
        return self.call(aten.linear, x, weight, *([] if bias is None else [bias]))


@lru_cache(maxsize=512)
def _trace_function(
    function: Callable[..., Any], operand_types: Sequence[TensorType], settings: Any, is_edge: bool
) -> GraphModule:
    # In ATen, `linear` and `matmul` are not decomposed, since quantizers match those operators.
    trace = make_fx(
        lambda *operands: function(*operands, **dict(settings)),
        dict(get_core_aten_decompositions()) if is_edge else None,
        tracing_mode="fake",
        pre_dispatch=not is_edge,
        _allow_non_fake_inputs=True,
    )
    return trace(*(torch.empty(shape, dtype=dtype) for shape, dtype in operand_types))
