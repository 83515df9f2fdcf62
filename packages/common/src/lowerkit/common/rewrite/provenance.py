"""The source line and module in the user's model that a node originates from."""

import re
from functools import lru_cache
from pathlib import Path

import executorch
import torch
from torch.fx import Node

_PROVENANCE_KEYS = ("stack_trace", "nn_module_stack", "from_node", "custom")
"""Excludes `torch_fn`, from which a vendor's pass would infer that the node is part of the original operator."""
_FRAMEWORK_PATHS = (*torch.__path__, *executorch.__path__)
_FRAME_PATTERN = re.compile(r'File "(?P<file>[^"]*)", line (?P<line>\d+)[^\n]*(?:\n {4,}(?P<code>[^\n]*))?')


def copy_provenance(node: Node, origin: Node) -> None:
    """Copy the source location and the `custom` metadata, including the precision, from `origin` to `node`."""
    for key in _PROVENANCE_KEYS:
        if key in origin.meta:
            value = origin.meta[key]
            node.meta[key] = value.copy() if isinstance(value, dict | list) else value


def get_source_line(node: Node) -> str:
    """Return the innermost line of user code as `file.py:12: code`, or else the module path."""
    return _find_innermost_user_frame(node.meta.get("stack_trace") or "") or get_module_path(node)


def get_module_path(node: Node) -> str:
    """Return the dotted path of the innermost module that ran `node`."""
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    return str(stack[-1][0]) if stack else ""


@lru_cache(maxsize=4096)
def _find_innermost_user_frame(trace: str) -> str:
    frames = [frame for frame in _FRAME_PATTERN.finditer(trace) if not frame["file"].startswith("<")]
    user_frames = [frame for frame in frames if not any(map(Path(frame["file"]).is_relative_to, _FRAMEWORK_PATHS))]
    if not user_frames:
        return ""
    frame = user_frames[-1]
    return f"{Path(frame['file']).name}:{frame['line']}: {(frame['code'] or '').strip()}".rstrip(": ")
