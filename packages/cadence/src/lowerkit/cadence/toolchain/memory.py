"""Memory planning with Cadence's planner, and the cost metrics of the planned program."""

import math
from collections.abc import Sequence
from typing import Any

from executorch.backends.cadence.aot.memory_planning import CadenceMemoryPlanning
from executorch.backends.cadence.aot.pass_utils import CompileMode
from executorch.backends.cadence.aot.utils import MemoryConfig, MemoryPlanningAlgoFailure, get_default_memory_config
from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig, ExecutorchProgramManager

from lowerkit.common.compat import pytree
from lowerkit.common.errors import InputError
from lowerkit.common.lowering.runtime import plan_memory
from lowerkit.common.lowering.vendor import Job
from lowerkit.common.rewrite import Editor, Pipeline, Replacement, Value, aten, rule

from ..compat import PLANNER_SUPPORTS_ALIASING
from ..legality import iterate_kernel_nodes
from ..passes import CadencePass
from ..rules.strength_reduction import emit_slices_for_split

_ALIGNMENT_BYTES = 8


@rule(aten.split_with_sizes)
def convert_split_to_aliased_slices(edit: Editor, x: Value, sizes: list[int], axis: int) -> Replacement:
    """Replace a split of the outermost axis with slices, if each starts at an 8-byte offset.

    The planner aliases such slices into their input, so no kernel runs.
    """
    stride_bytes = math.prod(x.shape[axis + 1 :]) * x.dtype.itemsize
    is_aligned = all(size * stride_bytes % _ALIGNMENT_BYTES == 0 for size in sizes[:-1])
    if math.prod(x.shape[:axis]) != 1 or x.is_constant or not is_aligned:
        return None
    return emit_slices_for_split(edit, x, sizes, axis)


class ConvertSplitsToAliasedSlices(CadencePass):
    """Converts the splits that the planner can alias to slices, directly before memory planning."""

    rules = (convert_split_to_aliased_slices,)


def require_memory_sizes(sizes: Any) -> None:
    """Raise `InputError` unless `sizes` is None or a list of positive integers."""
    if sizes is not None and not (isinstance(sizes, list | tuple) and all(type(n) is int and n > 0 for n in sizes)):
        raise InputError(f"memory_sizes must list the size in bytes of each memory, fastest first, but is {sizes!r}.")


def plan_memories(
    edge: EdgeProgramManager, job: Job, sizes: Sequence[int] | None, *, alias: bool
) -> ExecutorchProgramManager:
    """Allocate every tensor in memories of `sizes` bytes, fastest first. With `alias`, slices and cats copy no data."""
    if any(list(edge.exported_program(name).graph_module.children()) for name in edge.methods):
        # Cadence's planner overlaps a subgraph's tensors with live ones outside it, so ExecuTorch's planner is used.
        planned = plan_memory(edge)
        if sizes and _get_arena_bytes(planned) > sizes[0]:
            raise _create_capacity_error(planned, sizes[:1])
        return planned
    alias = alias and PLANNER_SUPPORTS_ALIASING
    memory = MemoryConfig(list(sizes)) if sizes else get_default_memory_config()
    mode = CompileMode.DEFAULT if alias else CompileMode.MINIMAL
    config = ExecutorchBackendConfig(memory_planning_pass=CadenceMemoryPlanning(memory, mode, mem_algo=0))
    if alias:
        convert_splits = Pipeline([ConvertSplitsToAliasedSlices], job.context, job.journal)
        programs = {name: convert_splits(edge.exported_program(name)) for name in edge.methods}
        edge = EdgeProgramManager(programs, compile_config=edge.compile_config)
    try:
        return plan_memory(edge, config)
    except MemoryPlanningAlgoFailure as error:
        if not sizes:
            raise
        raise _create_capacity_error(plan_memories(edge, job, None, alias=alias), sizes) from error


def count_calls_and_bytes(edge: EdgeProgramManager) -> tuple[int, int]:
    """Return the number of kernel calls before memory planning, and the total size of their outputs in bytes."""
    nodes = [node for name in edge.methods for node in iterate_kernel_nodes(edge.exported_program(name).graph_module)]
    outputs = pytree.tree_leaves([node.meta["val"] for node in nodes])
    return len(nodes), sum(output.numel() * output.element_size() for output in outputs)


def collect_metrics(edge: EdgeProgramManager, planned: ExecutorchProgramManager) -> dict[str, Any]:
    """Return the contents of `report.figures`."""
    call_count, bytes_written = count_calls_and_bytes(edge)
    plans = planned.executorch_program.execution_plan
    return {
        "calls": call_count,
        "bytes_written": bytes_written,
        "arena_bytes": _get_arena_bytes(planned),
        "kernels": sorted({f"{op.name}.{op.overload}" for plan in plans for op in plan.operators}),
    }


def _get_arena_bytes(planned: ExecutorchProgramManager) -> int:
    return max(sum(plan.non_const_buffer_sizes[1:]) for plan in planned.executorch_program.execution_plan)


def _create_capacity_error(planned: ExecutorchProgramManager, sizes: Sequence[int]) -> InputError:
    return InputError(
        f"The model needs an arena of {_get_arena_bytes(planned)} bytes, but memory_sizes is {list(sizes)}."
    )
