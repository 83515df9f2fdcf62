"""Loading the model argument of a command: a `.pt2` file or `module:callable`."""

import importlib
import json
import pkgutil
import re
import runpy
import sys
import zipfile
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version
from torch.export import ExportedProgram

from ..compat import SCHEMA_VERSION
from ..errors import InputError, format_error
from ..program.export import export_model

_SAVE_HINT = "Write it with torch.export.save(torch.export.export(model.eval(), inputs), path)."


def load_program(name: str) -> ExportedProgram:
    return _read_archive(Path(name)) if Path(name).exists() else _call_factory(name)


def import_callable(name: str) -> Any:
    """Return the object that `module:name` or `file.py:name` refers to."""
    sys.path.insert(0, str(Path.cwd()))
    file, _, function = name.rpartition(":")
    if not file.endswith(".py"):
        return pkgutil.resolve_name(name)
    sys.path.insert(0, str(Path(file).parent))
    return runpy.run_path(file)[function]


def _call_factory(name: str) -> ExportedProgram:
    try:
        result = import_callable(name)()
    except Exception as error:
        raise InputError(f"Cannot load a model from {name}. {format_error(error)}") from error
    if isinstance(result, ExportedProgram):
        return result
    if not (isinstance(result, tuple | list) and len(result) in (2, 3)):
        raise InputError(f"{name} returned {type(result).__name__}. Return (model, example inputs), or a program.")
    return export_model(result[0], result[1], result[2] if len(result) == 3 else None)


def _read_archive(path: Path) -> ExportedProgram:
    if not path.is_file():
        raise InputError(f"{path} is a directory. Pass the .pt2 file.")
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is truncated, or is not a .pt2 file. Copy it again. {_SAVE_HINT}")
    with zipfile.ZipFile(path) as archive:
        graphs = [name for name in archive.namelist() if re.search(r"models/[^/]+\.json$|^serialized_exported", name)]
        if not graphs:
            is_pickle = any(name.endswith("/data.pkl") for name in archive.namelist())
            contents = (
                "a state dict or another torch.save object, not a program" if is_pickle else "no exported program"
            )
            raise InputError(f"{path} contains {contents}. {_SAVE_HINT}")
        graph: Any = {}
        try:
            text = archive.read(graphs[0]).decode()
            graph = json.loads(text)
            # Importing a Hugging Face output class registers the pytree node that loading requires.
            for module in set(re.findall(r'\\"(transformers(?:\.\w+)+)\.\w+\\"', text)):
                importlib.import_module(module)
            with path.open("rb") as file:
                return torch.export.load(file)
        except Exception as error:
            raise InputError(f"Cannot read {path}. {_explain_load_error(graph, error)}") from error


def _explain_load_error(graph: Any, error: Exception) -> str:
    saved_version, installed_version = graph.get("torch_version", "0"), torch.__version__
    is_newer = (
        saved_version[:1].isdecimal() and Version(saved_version).release[:2] > Version(installed_version).release[:2]
    )
    if is_newer or graph.get("schema_version", {}).get("major", 0) > SCHEMA_VERSION[0]:
        return f"It was saved by a newer torch ({saved_version}) than {installed_version}. Export it again, or upgrade."
    if isinstance(error, ImportError):
        return f"Its outputs are classes of a package that is not installed ({error}). Install that package."
    return f"It is corrupt, or uses operators that are not registered ({format_error(error)}). {_SAVE_HINT}"
