"""Conversion between a model's Python arguments and outputs, and the flat tensors of its program."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument

from ..compat import pytree
from ..errors import InputError


@dataclass(frozen=True)
class TensorSpec:
    """An input or output tensor of a model. A dynamic dimension is None."""

    name: str
    shape: tuple[int | None, ...]
    dtype: torch.dtype

    def matches_shape(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.shape) and all(
            expected in (None, actual) for expected, actual in zip(self.shape, shape)
        )

    def convert_data(self, data: Any) -> torch.Tensor:
        """Return a contiguous copy of `data` in this dtype. Float casts and lossless casts are accepted."""
        if isinstance(data, np.ndarray | np.generic) and data.dtype.kind in "biufc":
            data = torch.from_numpy(np.array(data, dtype=data.dtype.newbyteorder("="), order="C"))
        if not isinstance(data, torch.Tensor):
            raise InputError(f"input '{self.name}' must be a tensor, not {type(data).__name__}")
        converted = data.detach().to("cpu", self.dtype, copy=True, memory_format=torch.contiguous_format)
        if data.dtype != self.dtype and not (data.is_floating_point() and self.dtype.is_floating_point):
            # uint8 data for a float input is almost always an unnormalized image.
            if data.dtype is torch.uint8 is not self.dtype and self.dtype.is_floating_point:
                raise InputError(f"input '{self.name}' has dtype torch.uint8, expected {self.dtype}; preprocess it")
            if not torch.equal(converted.to(data.dtype), data):
                raise InputError(f"input '{self.name}' has {data.dtype} values that {self.dtype} cannot represent")
        return converted

    def create_shape_error(self, tensor: torch.Tensor) -> InputError:
        expected = ", ".join("any" if size is None else str(size) for size in self.shape)
        return InputError(f"input '{self.name}' has shape {list(tensor.shape)}, expected [{expected}]")


class Signature:
    """The inputs and outputs of an exported program, as the model's `forward` structures them."""

    def __init__(self, program: ExportedProgram) -> None:
        signature, call_spec = program.graph_signature, program.call_spec
        nodes = {node.name: node for node in program.graph.nodes}
        self._inputs = [
            _create_leaf(spec.arg, nodes) for spec in signature.input_specs if spec.kind is InputKind.USER_INPUT
        ]
        self._outputs = [
            _create_leaf(spec.arg, nodes) for spec in signature.output_specs if spec.kind is OutputKind.USER_OUTPUT
        ]
        self._out_spec = call_spec.out_spec
        self.input_specs = [leaf for leaf in self._inputs if isinstance(leaf, TensorSpec)]
        args, kwargs = pytree.tree_unflatten(self._inputs, call_spec.in_spec)
        names = getattr(program.module_call_graph[0].signature, "forward_arg_names", None)
        positional = names[: len(args)] if names else [f"input_{i}" for i in range(len(args))]
        self.arguments: dict[str, Any] = dict(zip(positional, args)) | kwargs
        """Each argument of `forward`: a TensorSpec, a value that export fixed, or a pytree of those."""

    def bind_inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Return the argument for each of `input_specs`. Arguments that export fixed may be omitted."""
        required = [name for name, template in self.arguments.items() if _get_tensor_specs(template)]
        expectation = f"the model takes {len(required)} ({', '.join(required)})"
        if len(args) == len(self.input_specs) and not kwargs and all(_is_array(arg) for arg in args):
            return list(args)
        if not kwargs and len(args) == len(required):
            bound = dict(zip(required, args))
        elif len(args) > len(self.arguments):
            raise InputError(f"{len(args)} inputs were given, but {expectation}")
        else:
            bound = dict(zip(self.arguments, args)) | dict(kwargs)
        if bound.keys() == {spec.name for spec in self.input_specs} != set(required):
            return [bound[spec.name] for spec in self.input_specs]
        if missing := [name for name in required if name not in bound]:
            received = f" Received: {', '.join(map(str, kwargs))}." if kwargs else ""
            raise InputError(f"input '{missing[0]}' is missing; {expectation}.{received}".rstrip("."))
        if unknown := sorted(bound.keys() - self.arguments.keys()):
            raise InputError(f"there is no input '{unknown[0]}'; {expectation}")
        return [leaf for name in self.arguments if name in bound for leaf in self._flatten_argument(name, bound[name])]

    def convert_inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[torch.Tensor, ...]:
        """Return copies of the tensor arguments, validated against the exported shapes and dtypes."""
        tensors = tuple(spec.convert_data(leaf) for spec, leaf in zip(self.input_specs, self.bind_inputs(args, kwargs)))
        for spec, tensor in zip(self.input_specs, tensors):
            if not spec.matches_shape(tensor.shape):
                raise spec.create_shape_error(tensor)
        return tensors

    def insert_fixed_inputs(self, tensors: Iterable[torch.Tensor]) -> tuple[Any, ...]:
        """Return all flat inputs of the exported graph: `tensors`, and the values that export fixed."""
        return tuple(_substitute_tensors(self._inputs, tensors))

    def unflatten_outputs(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Return `tensors` in eager's output structure. Mutated inputs, which a runtime lists first, are skipped."""
        count = sum(isinstance(leaf, TensorSpec) for leaf in self._outputs)
        return pytree.tree_unflatten(
            _substitute_tensors(self._outputs, tensors[len(tensors) - count :]), self._out_spec
        )

    def _flatten_argument(self, name: str, argument: Any) -> list[Any]:
        template = self.arguments[name]
        if isinstance(template, TensorSpec):
            return [argument]
        expected_leaves, structure = pytree.tree_flatten(template)
        try:
            leaves = structure.flatten_up_to(argument)
        except ValueError as error:
            raise InputError(f"input '{name}' has a different structure than at export: {error}") from None
        for expected, leaf in zip(expected_leaves, leaves):
            if not isinstance(expected, TensorSpec) and (_is_array(leaf) or expected != leaf):
                raise InputError(f"export fixed input '{name}' at {expected!r}, so it cannot be {leaf!r}")
        return [leaf for expected, leaf in zip(expected_leaves, leaves) if isinstance(expected, TensorSpec)]


def _create_leaf(argument: Any, nodes: Mapping[str, Any]) -> Any:
    if not isinstance(argument, TensorArgument):
        return getattr(argument, "value", None)
    val = nodes[argument.name].meta["val"]
    return TensorSpec(argument.name, tuple(size if isinstance(size, int) else None for size in val.shape), val.dtype)


def _get_tensor_specs(template: Any) -> list[TensorSpec]:
    return [leaf for leaf in pytree.tree_leaves(template) if isinstance(leaf, TensorSpec)]


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape")


def _substitute_tensors(leaves: Sequence[Any], tensors: Iterable[torch.Tensor]) -> list[Any]:
    remaining = iter(tensors)
    return [next(remaining) if isinstance(leaf, TensorSpec) else leaf for leaf in leaves]
