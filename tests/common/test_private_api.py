"""Private torch, ExecuTorch and torchao names appear only in `compat.py` modules."""

import ast
from pathlib import Path

import pytest

PACKAGES_DIRECTORY = Path(__file__).parents[2] / "packages"
LIBRARIES = {"executorch", "torch", "torchao"}
PROGRAM_FIELDS = {
    "_constants",
    "_example_inputs",
    "_graph_module",
    "_graph_signature",
    "_guards_code",
    "_module_call_graph",
    "_range_constraints",
    "_state_dict",
    "_verifiers",
}


def is_private_path(path):
    library, *names = path.split(".")
    # The name of an operator such as `torch.ops.aten._to_copy` is part of its public schema.
    if library not in LIBRARIES or path.startswith("torch.ops."):
        return False
    return any(name.startswith("_") and not name.endswith("__") for name in names)


def find_private_uses(source):
    """Return the private library names that `source` imports or accesses, and the program fields that it assigns."""
    nodes = list(ast.walk(ast.parse(source)))
    paths, bindings, assigned_fields = set(), {}, set()
    for node in nodes:
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                paths.add(prefix + alias.name)
                bindings[alias.asname or alias.name] = prefix + alias.name
    for node in nodes:
        if isinstance(node, ast.Attribute):
            root, _, attributes = ast.unparse(node).partition(".")
            if all(map(str.isidentifier, attributes.split("."))):
                paths.add(f"{bindings.get(root, root)}.{attributes}")
            if isinstance(node.ctx, ast.Store) and node.attr in PROGRAM_FIELDS and ast.unparse(node.value) != "self":
                assigned_fields.add(ast.unparse(node))
    return sorted({*filter(is_private_path, paths), *assigned_fields})


@pytest.mark.parametrize("package", sorted(path.parent.name for path in PACKAGES_DIRECTORY.glob("*/pyproject.toml")))
def test_only_compat_uses_private_names(package):
    files = [path for path in (PACKAGES_DIRECTORY / package / "src").rglob("*.py") if path.name != "compat.py"]
    assert files
    uses = {str(path.relative_to(PACKAGES_DIRECTORY)): find_private_uses(path.read_text("utf-8")) for path in files}
    assert {path: names for path, names in uses.items() if names} == {}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch.utils._pytree as pytree", ["torch.utils._pytree"]),
        ("from torch.utils import _pytree", ["torch.utils._pytree"]),
        ("from executorch.exir.dialects._ops import ops", ["executorch.exir.dialects._ops.ops"]),
        ("import torch\ntorch._ops.OpOverload", ["torch._ops", "torch._ops.OpOverload"]),
        ("from torch import fx as graphs\ngraphs.proxy._FIELDS", ["torch.fx.proxy._FIELDS"]),
        ("program._state_dict = {}", ["program._state_dict"]),
        ("import torch\ntorch.ops.aten._to_copy, torch.__version__\nself._constants = 1", []),
    ],
)
def test_check_detects_each_form_of_private_use(source, expected):
    assert find_private_uses(source) == expected
