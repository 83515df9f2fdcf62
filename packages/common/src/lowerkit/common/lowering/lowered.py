"""The result of `lower`."""

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from executorch.exir import EdgeProgramManager

from ..errors import InputError, resolve_name
from ..quantization.sensitivity import estimate_sensitivity
from ..reporting.delegation import list_cpu_operators, list_delegates
from ..reporting.report import Layer, Report
from .atomic_write import write_atomically
from .layer_accuracy import measure_layer_sqnrs
from .methods import Method
from .output_capture import capture_output
from .vendor import Compiled, Job, Simulator, Vendor


class Lowered:
    """A compiled model."""

    def __init__(self, vendor: Vendor, job: Job, methods: Mapping[str, Method], compiled: Compiled) -> None:
        self._vendor, self._job, self._methods, self._compiled = vendor, job, methods, compiled
        self._simulator: Simulator | None = None
        self.report = Report(vendor.name, job.target.name, job.precision)
        self.report.delegates = list_delegates(compiled.edge)
        if vendor.delegates:
            self.report.cpu_operators = list_cpu_operators(compiled.edge, compiled.reasons, vendor.advice)
        self.report.figures = compiled.figures
        self.log = ""
        """The output of the vendor's tools."""

    @property
    def edge(self) -> EdgeProgramManager:
        """The Edge program, before memory planning."""
        return self._compiled.edge

    @functools.cached_property
    def buffer(self) -> bytes:
        """The contents of the `.pte`."""
        with capture_output(forward=False):
            return self._vendor.serialize(self._compiled, self._job)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the `.pte` atomically: on failure, an existing file at `path` is unchanged."""
        return write_atomically(path, self.buffer)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model on the vendor's simulator. Mutable buffers persist between calls."""
        return self.method(self._get_default_method())(*args, **kwargs)

    def method(self, name: str) -> Callable[..., Any]:
        """Return a function that runs the method `name` as `run` does."""
        name = name if name in self._methods else resolve_name("method", name, self._methods)
        signature = self._methods[name].signature

        def run_method(*args: Any, **kwargs: Any) -> Any:
            try:
                tensors = signature.convert_inputs(args, kwargs)
            except InputError as error:
                raise InputError(f"Cannot run '{name}': {error}.") from None
            return signature.unflatten_outputs(self.simulate(name, tensors))

        return run_method

    def simulate(self, name: str, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Run the method `name` with the calling convention of the `.pte`: flat input and output tensors."""
        with capture_output(forward=False):
            self._simulator = self._simulator or self._vendor.simulator(self._compiled, self._job, lambda: self.buffer)
            return self._simulator(name, tensors)

    def reset(self) -> None:
        """Restore the initial values of the simulator's mutable buffers."""
        self._simulator = None

    def layers(self, name: str | None = None) -> list[Layer]:
        """Return the SQNR after each layer of method `name`, from the quantized graph in eager on one sample."""
        method = self._methods[name or self._get_default_method()]
        runner = method.create_reference_runner(self._job.precision)
        return measure_layer_sqnrs(method.prepared, runner, method.samples[0]) if method.samples else []

    def estimate_sensitivities(self, name: str) -> dict[str, float]:
        """Return, by module path, the estimated SQNR of method `name` if only that module had 8 bits."""
        method = self._methods[name]
        if not (method.samples and self._job.context.quantized):
            return {}
        return estimate_sensitivity(method.prepared, method.samples).get_module_sqnrs()

    @property
    def least_accurate_method(self) -> str:
        """The name of the least accurate method."""
        outputs = self.report.accuracy.outputs if self.report.accuracy else {}
        return min(self._methods, key=lambda name: min(outputs.get(name) or [math.inf]))

    def _get_default_method(self) -> str:
        if len(self._methods) > 1 and "forward" not in self._methods:
            raise InputError(f"The model has several methods. Use .method(name), with: {', '.join(self._methods)}.")
        return "forward" if "forward" in self._methods else next(iter(self._methods))
