"""Inferring the shape and dtype of a node's result without tracing."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols, statically_known_true
from torch.fx.node import map_arg

from ..compat import FakeTensor, FakeTensorMode, OpOverload, enable_python_dispatcher
from .ops import freeze_arguments, get_schema_arguments

Size = Any
"""An int, or a SymInt in a rule that takes dynamic shapes."""

_CPU = torch.device("cpu")
_SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)


class TensorType(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def is_same_size(a: Size, b: Size) -> bool:
    """Return whether `a` equals `b` for every input. Unlike `==`, it never specializes a dynamic size."""
    return a == b if isinstance(a, int) and isinstance(b, int) else statically_known_true(a == b)


def is_same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(is_same_size, a, b))


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` has contiguous strides, even on unit dims: the runtime derives dim order from them."""
    return tensor.stride() == torch.empty(tensor.shape, device="meta").stride()


def is_static(val: Any) -> bool:
    """Return whether `val` has no symbolic size or value."""
    if isinstance(val, torch.Tensor):
        return not val._has_symbolic_sizes_strides  # type: ignore[attr-defined]
    if isinstance(val, list | tuple):
        return all(map(is_static, val))
    return not isinstance(val, _SYMBOLIC_TYPES)


def concretize_shape(val: Any) -> Any:
    """Return `val` with integer sizes, if export has specialized all of its symbolic ones."""
    if isinstance(val, list | tuple):
        return type(val)(map(concretize_shape, val))
    if not isinstance(val, FakeTensor) or has_free_symbols(val):
        return val
    shape, strides = ([int(size) for size in sizes] for sizes in (val.shape, val.stride()))
    return FakeTensor(val.fake_mode, torch.empty_strided(shape, strides, dtype=val.dtype, device="meta"), _CPU)


def get_fake_mode(graph: Graph) -> FakeTensorMode:
    vals = (node.meta.get("val") for node in graph.nodes)
    return next((val.fake_mode for val in vals if isinstance(val, FakeTensor)), None) or FakeTensorMode()


def create_fake_like(val: Any, mode: FakeTensorMode) -> Any:
    """Return `val` with each tensor or TensorType replaced by a contiguous fake tensor."""
    if isinstance(val, torch.Tensor | TensorType):
        return FakeTensor(mode, torch.empty(val.shape, dtype=val.dtype, device="meta"), _CPU)
    if isinstance(val, list | tuple):
        return type(val)(create_fake_like(item, mode) for item in val)
    return val


def run_on_fake_tensors(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], mode: FakeTensorMode) -> Any:
    """Call an operator on the fake tensors of its arguments."""
    args, kwargs = map_arg((tuple(args), dict(kwargs)), lambda node: node.meta["val"])
    # The C++ implementations of some operators would specialize a dynamic size.
    with mode, enable_python_dispatcher():
        return op(*args, **kwargs)


def infer_result(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], mode: FakeTensorMode) -> Any:
    """Return the `meta["val"]` of a node. Static shapes use meta tensors, which are faster than the fake mode."""
    inputs: list[Node] = []
    map_arg((tuple(args), dict(kwargs)), inputs.append)  # type: ignore[arg-type]
    vals = [node.meta["val"] for node in inputs]
    if isinstance(op, OpOverload) and all(isinstance(val, torch.Tensor) and is_static(val) for val in vals):
        return create_fake_like(
            _infer_tensor_types(
                op, freeze_arguments(args, _get_tensor_type), freeze_arguments(kwargs, _get_tensor_type)
            ),
            mode,
        )
    return run_on_fake_tensors(op, args, kwargs, mode)


def _unfreeze_arguments(key: Any) -> Any:
    if isinstance(key, TensorType):
        return torch.empty(key.shape, dtype=key.dtype, device="meta")
    kind, *items = key
    if kind is list:
        return [_unfreeze_arguments(item) for item in items]
    if kind is dict:
        return {name: _unfreeze_arguments(item) for name, item in items}
    return float.fromhex(items[0]) if kind is float else items[0]


def _get_tensor_type(node: Node) -> TensorType:
    return TensorType(tuple(node.meta["val"].shape), node.meta["val"].dtype)


@lru_cache(maxsize=8192)
def _infer_tensor_types(op: OpOverload, frozen_args: Any, frozen_kwargs: Any) -> Any:
    kwargs = _unfreeze_arguments(frozen_kwargs)
    if any(name == "device" and keyword_only for name, _, keyword_only in get_schema_arguments(op)):
        kwargs["device"] = "meta"
    result = op(*_unfreeze_arguments(frozen_args), **kwargs)
    if isinstance(result, list | tuple):
        return type(result)(TensorType(tuple(item.shape), item.dtype) for item in result)
    return TensorType(tuple(result.shape), result.dtype) if isinstance(result, torch.Tensor) else result
