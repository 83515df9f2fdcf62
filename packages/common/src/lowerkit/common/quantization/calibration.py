"""Calibration data as a validated, re-iterable stream of tensor batches."""

import functools
import operator
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..errors import InputError
from ..program.signature import Signature, TensorSpec

Batch = tuple[torch.Tensor, ...]


class Calibration:
    """Validates every batch on construction. The batches of a one-shot iterator are cached on disk."""

    def __init__(self, source: Any, signature: Signature, argument: str = "calibration") -> None:
        """`argument` is the name that errors give `source`."""
        self._argument = argument
        if isinstance(source, torch.Tensor | np.ndarray | Mapping):
            source = [source]
        if isinstance(source, str | Path) or not isinstance(source, Iterable):
            raise InputError(f"{argument} must be an iterable of input tuples, not {type(source).__name__}.")
        self._source, self._signature = source, signature
        self._cache_directory = (
            tempfile.TemporaryDirectory(prefix="lowerkit-") if isinstance(source, Iterator) else None
        )
        self._batch_count = 0
        for batch in self._read_source():
            if self._cache_directory:
                torch.save(batch, Path(self._cache_directory.name, str(self._batch_count)))
            self._batch_count += 1
        if not self._batch_count:
            raise InputError(f"{argument} has no samples. Pass a few batches of real inputs.")

    def __len__(self) -> int:
        return self._batch_count

    def __iter__(self) -> Iterator[Batch]:
        if self._cache_directory:
            return (
                torch.load(Path(self._cache_directory.name, str(i)), weights_only=True)
                for i in range(self._batch_count)
            )
        return self._read_source()

    def _read_source(self) -> Iterator[Batch]:
        for index, item in enumerate(self._source):
            try:
                yield from self._convert_item(item)
            except InputError as error:
                location = getattr(self._source, "location", f"batch {index}")
                raise InputError(f"{self._argument.capitalize()} {location}: {error}.") from None

    def _convert_item(self, item: Any) -> Iterator[Batch]:
        signature, is_data_loader = self._signature, isinstance(self._source, DataLoader)
        names = {*signature.arguments, *(spec.name for spec in signature.input_specs)}
        if isinstance(item, Mapping):
            if len(signature.arguments) == 1 and isinstance(next(iter(signature.arguments.values())), Mapping):
                item = item if names & item.keys() else {next(iter(signature.arguments)): dict(item)}
            if len(item) == len(signature.input_specs) == 1:
                item = {signature.input_specs[0].name: next(iter(item.values()))} if names.isdisjoint(item) else item
            # Skip other keys, such as a dataset's labels.
            leaves = signature.bind_inputs((), {key: value for key, value in item.items() if key in names} or item)
        else:
            args = tuple(item) if isinstance(item, list | tuple) else (item,)
            leaves = signature.bind_inputs(args[: len(signature.arguments)] if is_data_loader else args, {})
        readers_by_input = [
            _split_into_batches(spec, leaf, is_data_loader) for spec, leaf in zip(signature.input_specs, leaves)
        ]
        if len(counts := {len(readers) for readers in readers_by_input}) > 1:
            raise InputError(f"the inputs have different numbers of samples ({', '.join(map(str, sorted(counts)))})")
        for batch in zip(*readers_by_input):
            tensors = tuple(spec.convert_data(read()) for spec, read in zip(signature.input_specs, batch))
            for spec, tensor in zip(signature.input_specs, tensors):
                if tensor.isnan().any():
                    raise InputError(
                        f"input '{spec.name}' contains NaN, which invalidates the observed ranges; remove that sample"
                    )
            yield tensors


class BatchesWithFixedInputs:
    """Calibration batches that also have the non-tensor inputs which export specialized."""

    def __init__(self, calibration: Calibration, signature: Signature) -> None:
        self._calibration, self._signature = calibration, signature

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return map(self._signature.insert_fixed_inputs, self._calibration)


def _split_into_batches(spec: TensorSpec, data: Any, allow_partial_batch: bool) -> list[Callable[[], Any]]:
    """Return a reader for each batch in `data`: one batch, a stack of batches, one sample or a larger batch."""
    if not hasattr(data, "shape"):
        data = spec.convert_data(data)
    shape = tuple(data.shape)
    indices: Iterable[Any]
    batch_size = spec.shape[0] if spec.shape and shape else None
    if spec.matches_shape(shape):
        indices = [...]
    elif shape and spec.matches_shape(shape[1:]):
        indices = range(shape[0])
    elif spec.matches_shape((1, *shape)):
        indices = [None]
    elif (
        batch_size
        and spec.matches_shape((batch_size, *shape[1:]))
        and (allow_partial_batch or shape[0] % batch_size == 0)
    ):
        # A DataLoader's short last batch wraps around. Repeated samples do not change any range.
        indices = (np.arange(start, start + batch_size) % shape[0] for start in range(0, shape[0], batch_size))
    else:
        raise spec.create_shape_error(data)
    return [functools.partial(operator.getitem, data, index) for index in indices]
