"""Writing a file atomically."""

import os
import tempfile
from pathlib import Path

from ..errors import InputError


def resolve_output_path(path: str | os.PathLike[str]) -> Path:
    """Return the absolute path that a write to `path` replaces, or raise InputError if it cannot be a file."""
    destination = Path(path).expanduser().resolve()
    if not destination.parent.is_dir():
        raise InputError(f"Cannot write {path}: directory {destination.parent} does not exist.")
    if destination.exists() and not destination.is_file():
        raise InputError(f"Cannot write {path}: it is not a regular file. Pass a file name.")
    return destination


def write_atomically(path: str | os.PathLike[str], data: bytes) -> Path:
    """Write `data` to a temporary file, and rename it to `path`."""
    destination = resolve_output_path(path)
    with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".lowerkit-") as directory:
        temporary_file = Path(directory, "output")
        temporary_file.write_bytes(data)
        temporary_file.replace(destination)
    return destination
