"""Reading calibration files, one batch at a time."""

import collections
import functools
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from natsort import natsorted
from safetensors import safe_open

from ..errors import InputError, format_error
from ..program.signature import Signature, TensorSpec
from .raw_files import read_input_list, read_raw_file

SUFFIXES = (".npz", ".npy", ".pt", ".pth", ".safetensors", ".raw")
_INPUT_LIST_NAME = "input_list.txt"


class MappedArray:
    """An array that is memory-mapped again for each read, so that earlier batches use no memory."""

    def __init__(self, open_array: Callable[[], Any]) -> None:
        self._open_array = open_array
        self.shape = tuple(open_array().shape)

    def __getitem__(self, index: Any) -> Any:
        return self._open_array()[index]


class DataFiles:
    """The batches in a file or a directory tree, by input name or by position."""

    def __init__(self, path: Path, signature: Signature) -> None:
        self._signature, self._extraction_directory = signature, tempfile.TemporaryDirectory(prefix="lowerkit-")
        self._members: dict[Path, dict[str, str]] = {}
        self.location = f"in {path}"
        """The file that is being read, for error messages."""
        input_list = path / _INPUT_LIST_NAME if path.is_dir() else path
        self._input_list = input_list if input_list.suffix.lower() == ".txt" and input_list.is_file() else None
        candidates = natsorted(path.rglob("*", recurse_symlinks=True), key=str) if path.is_dir() else [path]
        self._directories: dict[Path, list[Path]] = collections.defaultdict(list)
        for file in candidates:
            is_hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
            if file.suffix.lower() in SUFFIXES and not is_hidden and not file.is_dir():
                self._directories[file.parent].append(file)
        if not (self._directories or self._input_list):
            raise InputError(f"{path} has no samples: pass a {', '.join(SUFFIXES)} file, or a directory of them.")

    def __iter__(self) -> Iterator[Any]:
        specs = {spec.name: spec for spec in self._signature.input_specs}
        if self._input_list:
            for line_number, files_by_input in read_input_list(self._input_list, list(specs)):
                self.location = f"in line {line_number} of {self._input_list}"
                yield {name: self._load_file(file, specs[name]) for name, file in files_by_input.items()}
            return
        for directory, files in self._directories.items():
            if len(specs) > 1 and {file.stem for file in files} >= specs.keys():
                self.location = f"in {directory}"
                yield {file.stem: self._load_file(file, specs[file.stem]) for file in files if file.stem in specs}
                continue
            for file in files:
                self.location = f"in {file}"
                yield from self._split_into_batches(self._load_file(file, *specs.values()))

    def _split_into_batches(self, content: Any) -> list[Any]:
        names = {spec.name for spec in self._signature.input_specs}
        if isinstance(content, Mapping) and names.isdisjoint(content) and _is_numbered(content):
            content = [content[key] for key in natsorted(content)]
        if not isinstance(content, list | tuple):
            return [content]
        is_one_batch = len(names) > 1 and all(hasattr(item, "shape") for item in content)
        return [tuple(content)] if is_one_batch and content else list(content)

    def _load_file(self, file: Path, *specs: TensorSpec) -> Any:
        """Return the contents of `file`, which has data for the inputs in `specs`."""
        if file.suffix.lower() not in SUFFIXES[:-1]:
            return read_raw_file(file, specs)
        try:
            match file.suffix.lower():
                case ".npy":
                    return _map_npy(file)
                case ".npz":
                    return self._map_npz(file)
                case ".safetensors":
                    with safe_open(file, "pt") as reader:
                        keys = reader.keys()
                    return {key: MappedArray(functools.partial(_read_safetensor, file, key)) for key in keys}
                case _:
                    return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        except Exception as error:
            if isinstance(error, OSError) and error.errno:
                raise
            if re.search("[Ww]eights.only|Python objects", str(error)):
                raise InputError(
                    f"{file} is corrupt, or contains Python objects. Save only tensors or arrays."
                ) from error
            raise InputError(f"{file} is truncated or corrupt ({format_error(error)}). Save it again.") from error

    def _map_npz(self, file: Path) -> dict[str, MappedArray]:
        """Extract the arrays of `file` on first use, since an archive cannot be memory-mapped."""
        if file not in self._members:
            with zipfile.ZipFile(file) as archive:
                directory = Path(self._extraction_directory.name, file.name)
                self._members[file] = {name: archive.extract(name, directory) for name in archive.namelist()}
        return {name.removesuffix(".npy"): _map_npy(path) for name, path in self._members[file].items()}


def _map_npy(file: Path | str) -> MappedArray:
    return MappedArray(functools.partial(np.load, file, mmap_mode="r"))


def _read_safetensor(file: Path, key: str) -> torch.Tensor:
    with safe_open(file, "pt") as reader:
        return reader.get_tensor(key)


def _is_numbered(content: Mapping[Any, Any]) -> bool:
    """Return whether all keys are positional, like the `arr_0` of `np.savez`."""
    return all(re.fullmatch(r"((arr|input|sample|batch)_?)?\d+", str(key)) for key in content)
