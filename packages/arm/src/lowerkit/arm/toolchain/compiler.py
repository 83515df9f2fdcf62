"""Compilation to delegates with Arm's partitioner and backends. Each backend runs in a child process."""

import copy
import csv
import logging
import pickle
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, override

from executorch.backends.arm import arm_vela
from executorch.backends.arm.ethosu import EthosUBackend
from executorch.backends.arm.tosa.backend import TOSABackend
from executorch.exir import EdgeProgramManager, to_edge_transform_and_lower
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram
from torch.fx import GraphModule

from lowerkit.common.errors import ToolchainError
from lowerkit.common.lowering.edge import EDGE_CONFIG, lower_by_renaming
from lowerkit.common.lowering.isolation import isolated
from lowerkit.common.lowering.output_capture import capture_output
from lowerkit.common.lowering.vendor import Compiled, Job
from lowerkit.common.rewrite import aten

from .partitioner import ExplainingPartitioner

_EXTRA_EDGE_OPS = {aten.pow.Tensor_Scalar}
"""Operators that `to_edge_transform_and_lower` preserves for Arm, besides those that it preserves for all vendors."""
_ARTIFACT_DIRECTORY_KEY = "debug_artifact_path"
_VELA_MEMORIES = {"sram_bytes": ["sram"], "dram_bytes": ["dram"], "flash_bytes": ["on_chip_flash", "off_chip_flash"]}


@dataclass
class ArmCompiled(Compiled):
    """A compile result that includes the input of the TOSA reference model."""

    tosa_graphs: dict[bytes, bytes] = field(default_factory=dict)
    """The serialized TOSA graph of each delegate, by the delegate's `processed_bytes`."""


@dataclass(frozen=True)
class _CompiledPartition:
    backend_id: str
    processed_bytes: bytes
    tosa_graph: bytes
    metrics: dict[str, int]


class LowerkitArmBackend(BackendDetails):
    """A proxy for Arm's backends during compilation, which isolates crashes and collects Vela's output files."""

    @staticmethod
    @override
    def preprocess(edge_program: ExportedProgram, compile_specs: list[CompileSpec]) -> PreprocessResult:
        if CompileSpec("output_format", b"vela") in compile_specs:
            with tempfile.TemporaryDirectory() as directory:
                partition = isolated(
                    "Compiling with Vela", lambda: _run_vela(edge_program, compile_specs, Path(directory))
                )
        else:
            graph = isolated(
                "Serializing TOSA", lambda: TOSABackend.preprocess(edge_program, compile_specs).processed_bytes
            )
            partition = _CompiledPartition(TOSABackend.__name__, graph, graph, {})
        return PreprocessResult(pickle.dumps(partition))


def compile_programs(programs: Mapping[str, ExportedProgram], job: Job) -> ArmCompiled:
    """Compile each method, without retracing if every program allows it."""
    return compile_by_renaming(programs, job) or compile_with_retracing(programs, job)


def compile_by_renaming(programs: Mapping[str, ExportedProgram], job: Job) -> ArmCompiled | None:
    """Compile with `lower_by_renaming`. Return None if a program requires retracing."""
    partitioner = ExplainingPartitioner(job, LowerkitArmBackend.__name__)
    edge = lower_by_renaming(programs, dict.fromkeys(programs, partitioner), _EXTRA_EDGE_OPS)
    return _create_result(edge, partitioner.reasons, job) if edge else None


def compile_with_retracing(programs: Mapping[str, ExportedProgram], job: Job) -> ArmCompiled:
    """Compile with `to_edge_transform_and_lower`."""
    partitioner = ExplainingPartitioner(job, LowerkitArmBackend.__name__)
    config = copy.copy(EDGE_CONFIG)  # ExecuTorch mutates the configuration.
    edge = to_edge_transform_and_lower(dict(programs), partitioner=[partitioner], compile_config=config)
    return _create_result(edge, partitioner.reasons, job)


def _create_result(edge: EdgeProgramManager, reasons: dict[str, str], job: Job) -> ArmCompiled:
    modules = (edge.exported_program(name).graph_module for name in sorted(edge.methods))
    partitions = [partition for module in modules for partition in _unwrap_delegates(module)]
    tosa_graphs = {partition.processed_bytes: partition.tosa_graph for partition in partitions}
    return ArmCompiled(edge, _aggregate_metrics(partitions) if job.target.is_npu else {}, reasons, tosa_graphs)


def _run_vela(program: ExportedProgram, specs: Sequence[CompileSpec], output_directory: Path) -> _CompiledPartition:
    # ExecuTorch 1.7 redirects Vela's output to this logger. This is a child process, so the logger is not restored.
    logger = logging.getLogger(arm_vela.__name__)
    logger.handlers, logger.propagate = [logging.StreamHandler(sys.__stdout__)], False
    logger.setLevel(logging.INFO)
    specs = [*specs, CompileSpec(_ARTIFACT_DIRECTORY_KEY, bytes(output_directory))]
    with capture_output() as log:
        try:
            result = EthosUBackend.preprocess(program, specs)
        except FileNotFoundError, SystemExit:
            # Vela prints the reason, and then exits or writes no output file.
            raise ToolchainError(f"Vela failed: {' '.join(log.text.strip().splitlines()[-1:])}") from None
    (summary_path,) = output_directory.glob("output/*summary*.csv")
    summary = next(csv.DictReader(summary_path.read_text().splitlines()))
    metrics = {"cycles": int(float(summary["cycles_total"]))}
    for name, memories in _VELA_MEMORIES.items():
        metrics[name] = round(1024 * sum(float(summary[f"{memory}_memory_used"]) for memory in memories))
    tosa_graph = (output_directory / "out.tosa").read_bytes()
    return _CompiledPartition(EthosUBackend.__name__, result.processed_bytes, tosa_graph, metrics)


def _unwrap_delegates(module: GraphModule) -> list[_CompiledPartition]:
    """Replace each proxy delegate with one for Arm's own backend, which the runtime registers."""
    partitions = []
    for name, child in list(module.named_children()):
        if isinstance(child, LoweredBackendModule):
            partition = pickle.loads(child.processed_bytes)
            delegate = LoweredBackendModule(
                child.original_module, partition.backend_id, partition.processed_bytes, child.compile_specs
            )
            delegate.meta = child.meta
            setattr(module, name, delegate)
            partitions.append(partition)
        elif isinstance(child, GraphModule):
            partitions += _unwrap_delegates(child)
    return partitions


def _aggregate_metrics(partitions: Sequence[_CompiledPartition]) -> dict[str, Any]:
    """Sum each metric over `partitions`, except SRAM, which they share because they run sequentially."""
    reductions: dict[str, Any] = {"cycles": sum, "sram_bytes": max, "dram_bytes": sum, "flash_bytes": sum}
    return {
        name: reduce([0, *(partition.metrics[name] for partition in partitions)]) for name, reduce in reductions.items()
    }
