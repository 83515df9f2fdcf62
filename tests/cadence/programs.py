"""Lowering small models for Cadence, and inspecting the kernels that they call."""

import collections
import re

import torch
from executorch.exir import EdgeCompileConfig, to_edge

from lowerkit import cadence
from lowerkit.cadence.legality import iterate_kernel_nodes
from lowerkit.cadence.toolchain.simulator import ReferenceSimulator
from tests.cases import Fn

TARGETS = ("generic", "hifi", "fusion_g3", "vision")
OPT_LEVELS = range(5)


def create_module(fn, weights=()):
    return (fn if isinstance(fn, torch.nn.Module) else Fn(fn, weights)).eval()


def create_integers(*shape, low=-20, high=20, dtype=torch.int8):
    return torch.randint(low, high, shape, dtype=dtype)


def create_int32(*shape):
    return create_integers(*shape, low=1, dtype=torch.int32)


def export_to_edge(fn, *inputs, weights=(), **options):
    program = torch.export.export(create_module(fn, weights), inputs, **options)
    return to_edge(program, compile_config=EdgeCompileConfig(_check_ir_validity=False))


def lower_quantized(fn, *shapes, weights=(), batch_count=32, precision="8a8w", **options):
    """Return the model lowered in `precision`, inputs that calibration did not see, and the eager output for them."""
    model = create_module(fn, weights)
    inputs, *batches = (tuple(map(torch.randn, shapes)) for _ in range(1 + batch_count))
    # Values outside the calibrated range saturate by design.
    inputs = tuple(x.clamp(*torch.stack(samples).aminmax()) for x, samples in zip(inputs, zip(*batches)))
    with torch.no_grad():
        expected = model(*inputs)
    return (
        cadence.lower(model, batches[0], calibration=batches, precision=precision, check="off", **options),
        inputs,
        expected,
    )


def run_edge(edge, *inputs):
    return ReferenceSimulator(edge)("forward", inputs)


def list_kernel_nodes(edge):
    return list(iterate_kernel_nodes(edge.exported_program().graph_module))


def count_kernels(edge):
    """Count the calls of each kernel, by its name without namespace, overload and dtypes."""
    names = (node.target.__name__.split(".")[1] for node in list_kernel_nodes(edge))
    return collections.Counter(re.sub(r"_copy$|(_depthwise|_dilated)?_asym.*", "", name) for name in names)
