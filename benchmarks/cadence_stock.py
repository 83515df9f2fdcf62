"""Stock ExecuTorch's Cadence flow in each of its configurations, and the time of its Edge passes."""

import contextlib
import copy
import time

import torch
from executorch.backends.cadence.aot import compiler
from executorch.backends.cadence.aot.pass_utils import CompileMode
from executorch.backends.cadence.aot.quantizer import quantizer

from lowerkit import cadence
from lowerkit.cadence.toolchain.baseline import quantize_to_edge
from lowerkit.cadence.toolchain.memory import count_calls_and_bytes
from lowerkit.cadence.toolchain.simulator import ReferenceSimulator

QUANTIZER_NAMES = ("Default", "FusedConvRelu", "WakeWord", "WithLayerNorm")
MODES = list(CompileMode)[1:]


def measure_configurations(program, batches):
    """Return the kernel calls and bytes written for each stock quantizer and mode whose result compiles and runs."""
    counts = []
    for name in QUANTIZER_NAMES:
        with contextlib.suppress(Exception):
            edge = quantize_to_edge(program, batches, getattr(quantizer, f"Cadence{name}Quantizer")())
            for mode in MODES:
                with contextlib.suppress(Exception), torch.no_grad():
                    lowered = compiler.apply_exir_ops_passes(mode, copy.deepcopy(edge))
                    ReferenceSimulator(lowered)("forward", batches[0])
                    counts.append(count_calls_and_bytes(lowered))
    return counts


def measure_pass_seconds(program, batches):
    """Return the CPU time of stock's default mode and of lowerkit's level 3, on the same quantized Edge program."""
    edge, seconds = quantize_to_edge(program, batches), []
    for apply_passes, mode in (compiler.apply_exir_ops_passes, CompileMode.DEFAULT), (cadence.apply_exir_ops_passes, 3):
        edge_copy, start = copy.deepcopy(edge), time.process_time()
        apply_passes(mode, edge_copy)
        seconds.append(time.process_time() - start)
    return tuple(seconds)
