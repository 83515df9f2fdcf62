"""Benchmarks of the passes alone: time per node, scaling with depth, and memory."""

import copy
import functools
import gc
import importlib
import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
from executorch.exir import EdgeCompileConfig, to_edge
from torch import nn

from lowerkit import cadence, qnn
from tests.cases import Fn
from tests.cases.costs import Block

from .results import Section
from .runner import get_peak_bytes, load_flow, run_in_subprocess

NODE_COUNT = 200
CONFIGURATIONS = [
    ("qnn", "SM8650", "fp16"),
    ("qnn", "SM8650", "8a8w"),
    ("arm", "ethos-u85-256", "8a8w"),
    ("cadence", "hifi", "8a8w"),
]
OPERATORS = {
    "DecomposeEinsum": lambda x: torch.einsum("bqd,bkd->bqk", x, x),
    "DecomposeTriu": lambda x: x.triu(1),
    "DecomposeCDist": lambda x: torch.cdist(x, x),
}


def measure_seconds(function: Callable[[], Any]) -> float:
    gc.collect()  # Otherwise the measurement may include collecting earlier garbage.
    start = time.process_time()
    function()
    return time.process_time() - start


def measure_pass_times() -> Section:
    section, rows = Section(), []
    load_flow("qnn")
    stock = importlib.import_module("executorch.backends.qualcomm._passes")
    for name, operator in OPERATORS.items():
        pass_classes = getattr(stock, name), getattr(qnn, name)
        pair = [
            run_in_subprocess(functools.partial(_measure_seconds_per_node, pass_class, operator))
            for pass_class in pass_classes
        ]
        rows.append((f"`{name}`", tuple(f"{seconds * 1e3:.2f}" for seconds in pair)))
        section.ratios[f"Time of {name}"] = pair[0] / pair[1]
    section.add_table(("Pass", "Milliseconds per node"), rows)
    return section


def measure_scaling() -> Section:
    section, depths = Section(), (2, 20, 200)
    times_by_depth = [run_in_subprocess(functools.partial(_measure_microseconds_per_node, depth)) for depth in depths]
    names = [*(f"`prepare`, {':'.join(configuration)}" for configuration in CONFIGURATIONS), "Cadence pipeline, fp32"]
    rows = [
        (name, *map(round, times), f"{max(times) / min(times):.2f}") for name, *times in zip(names, *times_by_depth)
    ]
    section.add_table(("Microseconds per node", *(f"{depth} layers" for depth in depths), "Maximum / minimum"), rows)
    rows = [
        (
            ":".join(configuration),
            f"{run_in_subprocess(functools.partial(_measure_memory_overhead, *configuration)):.1%}",
            run_in_subprocess(functools.partial(_measure_mask_storage, *configuration)),
        )
        for configuration in CONFIGURATIONS
    ]
    columns = (
        "Target",
        "Peak memory of `prepare` beyond 1 GB of weights",
        "Masks stored for 8,192 tokens and 32 layers",
    )
    section.add_table(columns, rows)
    return section


def _measure_seconds_per_node(pass_class: type, operator: Callable[[torch.Tensor], torch.Tensor]) -> float:
    shapes = itertools.islice(itertools.product((1, 2, 3), range(4, 14), range(4, 18, 2)), NODE_COUNT)
    inputs = tuple(torch.randn(shape) for shape in shapes)
    module = torch.export.export(Fn(lambda *xs: [operator(x) for x in xs]), inputs).module(check_guards=False)
    return measure_seconds(lambda: pass_class()(module)) / NODE_COUNT


def _prepare_program(program: Any, inputs: Any, vendor: str, target: str, precision: str) -> Any:
    prepare = importlib.import_module(f"lowerkit.{vendor}").prepare
    return prepare(program, target=target, precision=precision, calibration=None if inputs is None else [inputs])


def _measure_microseconds_per_node(depth: int) -> list[float]:
    inputs = (torch.randn(1, 32, 32),)
    program = torch.export.export(nn.Sequential(*(Block(32, 2) for _ in range(depth))).eval(), inputs)
    edge = to_edge(copy.deepcopy(program), compile_config=EdgeCompileConfig(_check_ir_validity=False))
    runs = [
        (functools.partial(_prepare_program, program, inputs, *configuration), program)
        for configuration in CONFIGURATIONS
    ]
    runs.append((lambda: cadence.apply_exir_ops_passes(4, edge), edge.exported_program()))
    return [min(measure_seconds(run), measure_seconds(run)) / len(source.graph.nodes) * 1e6 for run, source in runs]


def _measure_memory_overhead(*configuration: str) -> float:
    inputs = (torch.randn(1, 8, 1024),)
    warm_up = torch.export.export(Block(1024, 8).eval(), inputs)
    _prepare_program(warm_up, inputs, *configuration)  # Runs the lazy imports.
    model = nn.Sequential(*(Block(1024, 8) for _ in range(21))).eval()
    program, baseline_bytes = torch.export.export(model, inputs), get_peak_bytes()
    _prepare_program(program, inputs, *configuration)
    return (get_peak_bytes() - baseline_bytes) / sum(weight.nbytes for weight in model.parameters())


def _measure_mask_storage(vendor: str, target: str, precision: str) -> str:
    """Return the element count of all constants, as a multiple of the element count of one mask."""
    token_count = 8192

    def apply_layers(x: torch.Tensor) -> torch.Tensor:
        for _ in range(32):
            x = (x @ x.mT).masked_fill(torch.ones(token_count, token_count).tril() == 0, -torch.inf).softmax(-1) @ x
        return x

    inputs = (torch.randn(1, token_count, 4),)
    prepared = _prepare_program(torch.export.export(Fn(apply_layers), inputs), inputs, vendor, target, precision)
    stored = sum(tensor.numel() for tensor in {**prepared.state_dict, **prepared.constants}.values())
    return f"{stored / token_count**2:.2f}"
