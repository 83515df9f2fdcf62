"""The methods of a model: exporting and validating each, with its data."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from ..errors import InputError
from ..program.export import export_model, normalize_inputs
from ..program.flatten import flatten_signature
from ..program.operation_count import count_multiply_adds
from ..program.runner import ProgramRunner, execute_in_half
from ..program.signature import Signature
from ..program.validation import require_float32, require_inference_mode, require_separate_state, require_static_shapes
from ..quantization.calibration import Calibration
from ..quantization.metrics import OutputComparison, Runner, compare_outputs
from ..quantization.outputs import ReferenceOutput, ReferenceRunner
from ..rewrite import Precision
from ..rewrite.interpreter import execute_node
from .vendor import Batches, Vendor

_SAMPLE_COUNT = 2
_LARGE_MODEL_MULTIPLY_ADDS = 1e9
"""From this multiply-add count, the simulator runs one batch only."""


@dataclass
class Method:
    """One method of a model, with its flat program after each stage of the flow."""

    signature: Signature
    calibration: Batches | None
    validation: Batches | None
    samples: Sequence[tuple[torch.Tensor, ...]]
    """The inputs for the simulator: the first validation or calibration batches, or else the example inputs."""
    exported: ExportedProgram
    prepared: ExportedProgram
    quantized: ExportedProgram

    @functools.cached_property
    def expected_outputs(self) -> list[list[ReferenceOutput]]:
        """The eager outputs for each of `samples`."""
        return list(map(ReferenceRunner(self.exported), self.samples))

    def compare_on_samples(self, run: Runner) -> list[OutputComparison]:
        """Compare each output of `run` with eager on `samples`."""
        return compare_outputs(self.expected_outputs, run, self.samples)

    def create_reference_runner(self, precision: str) -> ProgramRunner:
        """Return a runner that executes the compiler's input graph in eager."""
        return ProgramRunner(self.quantized, execute_in_half if Precision(precision).is_half else execute_node)


def export_method(
    vendor: Vendor, model: Any, inputs: Any, kwargs: Mapping[str, Any] | None, calibration: Any, validation: Any = None
) -> Method:
    """Export one method, and validate the program and its data."""
    with vendor.exporting():
        program = export_model(model, inputs, kwargs)
    require_inference_mode(program)
    require_float32(program)
    require_static_shapes(program, vendor.name)
    signature = Signature(program)
    calibration = None if calibration is None else Calibration(calibration, signature)
    validation = None if validation is None else Calibration(validation, signature, "validation")
    example = normalize_inputs(inputs, kwargs) if inputs is not None or kwargs else program.example_inputs
    if batches := validation or calibration:
        is_large = count_multiply_adds(program) >= _LARGE_MODEL_MULTIPLY_ADDS
        samples = list(itertools.islice(batches, 1 if is_large else _SAMPLE_COUNT))
    else:
        samples = [signature.convert_inputs(*example)] if example else []
    flat = flatten_signature(program)
    return Method(signature, calibration, validation, samples, flat, flat, flat)


def export_methods(
    vendor: Vendor, model: Any, inputs: Any, kwargs: Any, calibration: Any, validation: Any
) -> dict[str, Method]:
    """Export `model`, which is one method or a dictionary of them, and return the methods by name."""
    if not (isinstance(model, Mapping) and model and all(_is_method(entry) for entry in model.values())):
        return {"forward": export_method(vendor, model, inputs, kwargs, calibration, validation)}
    for argument, data in (("calibration", calibration), ("validation", validation)):
        if data is not None and not (isinstance(data, Mapping) and data.keys() <= model.keys()):
            raise InputError(
                f"With several methods, {argument} must be a dictionary with keys from: {', '.join(model)}."
            )
    pairs = {name: entry if isinstance(entry, tuple) else (entry, None) for name, entry in model.items()}
    methods = {
        name: export_method(vendor, module, example, None, (calibration or {}).get(name), (validation or {}).get(name))
        for name, (module, example) in pairs.items()
    }
    require_separate_state({name: method.exported for name, method in methods.items()})
    return methods


def _is_method(entry: Any) -> bool:
    return isinstance(entry, ExportedProgram) or (isinstance(entry, tuple) and len(entry) == 2)
