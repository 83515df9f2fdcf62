"""Exporting a module, method or function."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from ..compat import pytree
from ..errors import InputError, format_error


class _FunctionModule(torch.nn.Module):
    """Wraps a function, or a method other than `forward`, as a module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.owner = getattr(function, "__self__", None)
        # A function written in C has no signature, which export requires.
        self.forward = (lambda *inputs: function(*inputs)) if inspect.isbuiltin(function) else function  # type: ignore[method-assign]


def export_model(model: Any, inputs: Any, kwargs: Mapping[str, Any] | None = None) -> ExportedProgram:
    """Export `model`. `inputs` is a tuple of arguments, one tensor, or a mapping of keyword arguments."""
    if isinstance(model, ExportedProgram):
        return model
    if not callable(model):
        hint = " A state dict has only weights: load it into the model." if isinstance(model, Mapping) else ""
        raise InputError(f"model must be a torch.nn.Module or an ExportedProgram, not {type(model).__name__}.{hint}")
    if inputs is None and not kwargs:
        raise InputError("inputs is None, but a module requires example inputs. Call lower(model, (x,), ...).")
    args, kwargs = normalize_inputs(inputs, kwargs)
    try:
        return torch.export.export(
            model if isinstance(model, torch.nn.Module) else _FunctionModule(model), args, kwargs
        )
    except Exception as error:
        cause = format_error(error)
        hint = " Pass use_cache=False, or keep the cache in buffers." if "Cache'" in cause else ""
        raise InputError(f"torch.export cannot capture the model with these inputs. {cause}{hint}") from error


def normalize_inputs(inputs: Any, kwargs: Mapping[str, Any] | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the example inputs as `(args, kwargs)`, with a copy of each tensor."""
    if isinstance(inputs, Mapping):
        inputs, kwargs = (), {**inputs, **(kwargs or {})}
    args = () if inputs is None else tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,)
    # Export treats a tensor that is passed twice as one input, and ignores the other placeholder.
    return pytree.tree_map_only((torch.Tensor, np.ndarray), _copy_tensor, (args, dict(kwargs or {})))


def _copy_tensor(data: Any) -> torch.Tensor:
    return torch.as_tensor(data).detach().clone(memory_format=torch.contiguous_format)
