"""Reading the `.raw` files and the `input_list.txt` that Qualcomm's tools take."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ..errors import InputError
from ..program.signature import TensorSpec


def read_raw_file(file: Path, specs: Sequence[TensorSpec]) -> torch.Tensor:
    """Return the batches in `file`, which has the bytes of the one input in `specs`, stacked."""
    if len(specs) != 1:
        raise InputError(
            f"{file} holds one input, but the model takes {len(specs)}. "
            "List the files of each batch in input_list.txt, or name each file after its input"
        )
    (spec,), byte_count = specs, file.stat().st_size
    shape: Any = spec.shape
    batch_bytes = 0 if None in shape else math.prod(shape) * spec.dtype.itemsize
    if not (batch_bytes and byte_count) or byte_count % batch_bytes:
        raise InputError(
            f"{file} has {byte_count} bytes, which is not a multiple of the {batch_bytes} bytes of "
            f"input '{spec.name}' ({spec.dtype}, shape {list(shape)})"
        )
    return torch.from_file(str(file), size=byte_count // spec.dtype.itemsize, dtype=spec.dtype).view(-1, *shape)


def read_input_list(path: Path, input_names: Sequence[str]) -> Iterator[tuple[int, dict[str, Path]]]:
    """Yield the number of each line and its files by input name. An entry is `name:=file`, or a file by position."""
    for number, line in enumerate(path.read_text("utf-8-sig").splitlines(), 1):
        entries = [entry.rpartition(":=") for entry in line.split()]
        if not entries or line.lstrip().startswith(("#", "%")):
            continue
        files = {name or default: path.parent / file for (name, _, file), default in zip(entries, input_names)}
        if len(entries) != len(input_names) or files.keys() != set(input_names):
            raise InputError(f"line {number} of {path} must list one file for each input: {', '.join(input_names)}")
        if missing := [file for file in files.values() if not file.is_file()]:
            raise InputError(f"line {number} of {path} names {missing[0]}, which does not exist")
        yield number, files
