"""Running Qualcomm's partitioner and compiler in a subprocess, which isolates their crashes."""

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram

from lowerkit.common.errors import ToolchainError, format_error
from lowerkit.common.lowering.edge import EDGE_CONFIG
from lowerkit.common.lowering.isolation import isolated
from lowerkit.common.lowering.output_capture import capture_output
from lowerkit.common.lowering.vendor import Compiled, Job
from lowerkit.common.program.flatten import create_example_inputs
from lowerkit.common.program.traversal import iterate_calls

from .backend import get_chipset, qc_schema, qc_schema_serialize, qnn_partitioner, utils
from .edge_lowering import lower_programs
from .log_parser import explain_failure, parse_memory_traffic, parse_rejection_reasons
from .program_pickler import ProgramSerializer

_TOOL_NAME = "Qualcomm's HTP compiler"

type Programs = Mapping[str, ExportedProgram]


def compile_programs(programs: Programs, job: Job) -> Compiled:
    """Lower the methods together, so that they can share weights, or separately if their partition counts differ."""

    def lower_together(specs: Any, methods: Programs = programs) -> Programs:
        edge = lower_programs(methods, specs, job.context.disabled)
        return {name: edge.exported_program(name) for name in methods}

    def lower_separately(specs: Any) -> Programs:
        return {name: lower_together(specs, {name: program})[name] for name, program in programs.items()}

    try:
        return _compile_in_subprocess(programs, job, lower_together)
    except ToolchainError as error:
        if "same number of partitions" not in str(error):
            raise
    return _compile_in_subprocess(programs, job, lower_separately)


def compile_with_stock_flow(module: torch.nn.Module, program: ExportedProgram, job: Job) -> Compiled:
    """Call `to_edge_transform_and_lower_to_qnn` on `module` with default options. `program` gives the input shapes."""

    def lower_module(specs: Any) -> Programs:
        edge = utils.to_edge_transform_and_lower_to_qnn(module, create_example_inputs(program), specs)
        return {"forward": edge.exported_program()}

    return _compile_in_subprocess({"forward": program}, job, lower_module)


def _compile_in_subprocess(programs: Programs, job: Job, lower_with_specs: Callable[[Any], Programs]) -> Compiled:
    serializer = ProgramSerializer(programs.values())
    shares_weights = job.options["share_weights"] and len(programs) > 1
    options = utils.generate_htp_compiler_spec(use_fp16=not job.context.quantized, use_weight_sharing=shares_weights)
    chipset = get_chipset(job.target.name)
    [spec] = utils.generate_qnn_executorch_compiler_spec(soc_model=chipset, backend_options=options)

    def run_compiler() -> tuple[bytes, dict[str, Any], dict[str, str]]:
        _redirect_partitioner_log()
        with capture_output() as log:
            try:
                lowered = lower_with_specs([_enable_info_logging(spec)])
            except Exception as error:
                cause = explain_failure(format_error(error), log.text)
                message = f"{_TOOL_NAME} failed for {job.target.name} in {job.precision}: {cause}"
                raise ToolchainError(message) from error
        for delegate in _iterate_delegates(lowered):
            # The spec is stored in the `.pte`, where it also sets the log level on the device.
            delegate.compile_specs[:] = [spec]
        return serializer.serialize(lowered), parse_memory_traffic(log.text), parse_rejection_reasons(log.text)

    data, metrics, reasons = isolated(_TOOL_NAME, run_compiler)
    return Compiled(EdgeProgramManager(serializer.deserialize(data), compile_config=EDGE_CONFIG), metrics, reasons)


def _enable_info_logging(spec: Any) -> Any:
    """Return a copy of `spec` with log level INFO, the only channel on which the compiler reports memory traffic."""
    options = qc_schema_serialize.flatbuffer_to_option(spec.value)
    options.log_level = qc_schema.QnnExecuTorchLogLevel.kLogLevelInfo
    return type(spec)(spec.key, qc_schema_serialize.option_to_flatbuffer(options))


def _redirect_partitioner_log() -> None:
    """Send the partitioner's log to file descriptor 2, so that it interleaves with the native validator's messages."""
    logging.disable(logging.NOTSET)
    logger = logging.getLogger(qnn_partitioner.__name__)
    logger.handlers, logger.propagate = [logging.StreamHandler(open(2, "w", closefd=False))], False  # noqa: SIM115


def _iterate_delegates(programs: Programs) -> Iterator[Any]:
    for program in programs.values():
        yield from (delegate for _, delegate in iterate_calls(program.graph_module) if delegate)
