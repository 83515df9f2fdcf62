"""The SQNR after each layer, from running the float and the quantized graph on the same batch."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ..program.runner import ProgramRunner
from ..quantization.metrics import compute_sqnr
from ..reporting.report import Layer
from ..rewrite.provenance import get_module_path, get_source_line
from ..rewrite.qdq import is_qdq_node

_MAX_SAMPLE_ELEMENTS = 1 << 20

_METADATA_KEY = "lowerkit_layer"


def mark_layers(program: ExportedProgram) -> None:
    """Store the name of each node in its `custom` metadata, which passes and quantizers preserve."""
    for node in program.graph.nodes:
        if node.op == "call_function":
            node.meta["custom"] = {**node.meta.get("custom", {}), _METADATA_KEY: node.name}


def measure_layer_sqnrs(prepared: ExportedProgram, runner: ProgramRunner, batch: Sequence[torch.Tensor]) -> list[Layer]:
    """Return the SQNR of `runner` against `prepared` for each node that `mark_layers` marked, in graph order."""
    references: dict[Any, tuple[Node, torch.Size, torch.Tensor]] = {}
    sqnrs: dict[Any, float] = {}

    def record_reference(node: Node, value: Any) -> None:
        # Quantizers fold a batch norm into its producer, which changes the producer's result.
        is_folded = any("batch_norm" in str(user.target) for user in node.users)
        if _get_layer_name(node) and isinstance(value, torch.Tensor) and value.is_floating_point() and not is_folded:
            references[_get_layer_name(node)] = node, value.shape, _subsample(value).clone()

    def compare_with_reference(node: Node, value: Any) -> None:
        if _get_layer_name(node) in references and not is_qdq_node(node):
            _, shape, expected = references[_get_layer_name(node)]
            if isinstance(value, torch.Tensor) and (value.shape, value.dtype) == (shape, expected.dtype):
                sqnrs[_get_layer_name(node)] = compute_sqnr(expected, _subsample(value))

    for interpreter, observe in ((ProgramRunner(prepared), record_reference), (runner, compare_with_reference)):
        for node, value in interpreter.iterate(batch):
            observe(node, value)
    rows = ((references[name][0], sqnrs[name]) for name in references if name in sqnrs)
    return [Layer(node.name, get_module_path(node), get_source_line(node), value) for node, value in rows]


def _subsample(x: torch.Tensor) -> torch.Tensor:
    """Return evenly spaced elements of `x`. The step is coprime to its size, so every channel is sampled."""
    step = next(n for n in itertools.count(x.numel() // _MAX_SAMPLE_ELEMENTS + 1) if math.gcd(n, x.numel() or 1) == 1)
    return x.reshape(-1)[::step]


def _get_layer_name(node: Node) -> str | None:
    return node.meta.get("custom", {}).get(_METADATA_KEY) if node.op == "call_function" else None
