"""The phases of `prepare`, the conversion to Edge, and the execution of the registered Edge passes."""

import dataclasses
import itertools
import operator
import time
from collections.abc import Iterable, Sequence
from typing import Any

from executorch.exir import EdgeProgramManager, to_edge
from torch.export import ExportedProgram
from torch.fx import Node

from lowerkit.common.errors import InputError, resolve_name
from lowerkit.common.lowering.edge_dialect import convert_to_edge_dialect, copy_with_edge_verifier
from lowerkit.common.quantization.preconditioning import PRECONDITIONING_PASSES
from lowerkit.common.rewrite import Context, Journal, Pass, Passes, Phase, Pipeline, aten
from lowerkit.common.rewrite.ops import get_canonical_op
from lowerkit.common.rewrite.statistics import PassRun
from lowerkit.common.rules.activations import RecognizeActivations
from lowerkit.common.rules.batch_norm import FoldBatchNorm
from lowerkit.common.rules.contractions import LowerContractions
from lowerkit.common.rules.distances import LowerDistances
from lowerkit.common.rules.precision_assignment import AssignPrecisions
from lowerkit.common.rules.recurrent import UnrollRecurrentLayers
from lowerkit.common.rules.simplify import Canonicalize, Simplify

from .aten_passes import DecomposeAttention, DecomposeFloatOps, FoldScales, FuseQuantizedOps
from .compat import EDGE_CONFIG, get_constant_methods
from .legality import require_legal
from .registry import create_cadence_pass_filter, get_passes_in_default_order
from .targets import TARGETS, Target
from .workarounds.stock_quantizer import AddSourceFnStack

PREPARE_PHASES: Passes = {
    Phase.CANONICALIZE: (Canonicalize,),
    Phase.RECOGNIZE: (RecognizeActivations,),
    Phase.PRECONDITION: (FoldBatchNorm, *PRECONDITIONING_PASSES),
    Phase.ASSIGN_PRECISION: (AssignPrecisions,),
    Phase.DECOMPOSE: (UnrollRecurrentLayers, DecomposeAttention, LowerDistances, LowerContractions),
    Phase.OPTIMIZE: (FoldScales, Simplify),
    Phase.WORKAROUNDS: (AddSourceFnStack,),
}
"""`prepare` keeps the operators that Cadence's quantizers annotate, so legalization follows quantization."""


def apply_torch_ops_passes(expo_program: ExportedProgram, *, target: str = "generic") -> ExportedProgram:
    """Fuse quantized operators before `to_edge` decomposes `linear` and `matmul`. `expo_program` is not modified."""
    if not isinstance(expo_program, ExportedProgram):
        raise InputError(f"apply_torch_ops_passes takes an ExportedProgram, not {type(expo_program).__name__}.")
    return Pipeline([FuseQuantizedOps], Context(_resolve_target(target)))(expo_program)


def apply_exir_ops_passes(
    opt_level: int,
    edge_prog_manager: EdgeProgramManager,
    *,
    target: str = "generic",
    disable: Iterable[str] = (),
    enable: Iterable[str] = (),
    journal: Journal | None = None,
) -> EdgeProgramManager:
    """Run the passes of `opt_level` on each method, and check that the target can run every node.

    Args:
        opt_level: From 0, which only legalizes, to 4.
        edge_prog_manager: The result of `to_edge`. It is not modified.
        target: `generic`, `hifi`, `fusion_g3` or `vision`.
        disable: Names of passes and rules to skip. Disabling a pass disables the rules that it owns.
        enable: Names of passes to run although `opt_level` excludes them.
        journal: Receives the rewrite statistics and the duration of each pass.
    """
    if not isinstance(edge_prog_manager, EdgeProgramManager):
        kind = type(edge_prog_manager).__name__
        raise InputError(f"apply_exir_ops_passes takes an EdgeProgramManager, not {kind}. Call to_edge first.")
    passes, registered = select_passes(opt_level, enable), get_registered_passes()
    known_names = Pipeline(registered).names
    disabled = frozenset(resolve_name("pass or rule", name, known_names) for name in _normalize_names(disable))
    # Rule ownership is resolved over the whole registry, so that it does not depend on `opt_level`.
    context = Pipeline(registered, Context(_resolve_target(target), disabled=disabled)).context
    journal = journal or Journal()
    programs = {
        name: _run_edge_passes(passes, edge_prog_manager.exported_program(name), context, journal)
        for name in sorted(edge_prog_manager.methods)
    }
    return EdgeProgramManager(programs, get_constant_methods(edge_prog_manager), EDGE_CONFIG)


def lower_to_kernels(
    program: ExportedProgram, passes: Sequence[type], context: Context, journal: Journal
) -> ExportedProgram:
    """Convert a float or quantized ATen program to Edge, and run the Edge passes `passes` on it."""
    program = Pipeline([FuseQuantizedOps, DecomposeFloatOps], context, journal)(program)
    if all(_is_edge_compatible(node, context.target) for node in program.graph.nodes if node.op == "call_function"):
        return _run_edge_passes(passes, convert_to_edge_dialect(program, EDGE_CONFIG), context, journal)
    # `to_edge` extends `preserve_ops` in place, so each call gets a new list.
    config = dataclasses.replace(EDGE_CONFIG, preserve_ops=[aten.glu.default])
    return _run_edge_passes(passes, to_edge(program, compile_config=config).exported_program(), context, journal)


def select_passes(opt_level: int, enable: Iterable[str] = ()) -> list[type]:
    """Return the registered passes that run at `opt_level` or that `enable` names."""
    is_selected, passes = create_cadence_pass_filter(opt_level), get_passes_in_default_order()
    enabled = {resolve_name("pass", name, [cls.__name__ for cls in passes]) for name in _normalize_names(enable)}
    return [cls for cls in passes if is_selected(cls) or cls.__name__ in enabled]


def get_registered_passes() -> list[type[Pass]]:
    """Return the registry for name resolution, with an empty `Pass` of the same name for each ExecuTorch pass."""
    return [cls if issubclass(cls, Pass) else type(cls.__name__, (Pass,), {}) for cls in get_passes_in_default_order()]


def _is_edge_compatible(node: Node, target: Any) -> bool:
    """Return whether `node` needs no retracing. In-place updates, control flow and `as_strided` require `to_edge`."""
    op = get_canonical_op(node.target)
    if op is operator.getitem or getattr(op, "namespace", "") == "cadence":
        return True
    return target.has_kernel(op) and not op._schema.is_mutable and op is not aten.as_strided.default


def _run_edge_passes(
    passes: Sequence[type], program: ExportedProgram, context: Context, journal: Journal
) -> ExportedProgram:
    for is_lowerkit_pass, group in itertools.groupby(passes, lambda cls: issubclass(cls, Pass)):
        enabled = [cls for cls in group if cls.__name__ not in context.disabled]
        if is_lowerkit_pass:
            program = Pipeline(enabled, context, journal)(copy_with_edge_verifier(program, EDGE_CONFIG))
        else:
            for cls in enabled:
                program = _run_executorch_pass(cls, program, journal)
    require_legal(context.target, program.graph_module)  # type: ignore[arg-type]
    return program


def _run_executorch_pass(cls: type, program: ExportedProgram, journal: Journal) -> ExportedProgram:
    """Run a pass that is not a lowerkit `Pass` in ExecuTorch's pass manager."""
    start = time.perf_counter()
    result = EdgeProgramManager(program, compile_config=EDGE_CONFIG).transform([cls()]).exported_program()
    node_counts = len(program.graph.nodes), len(result.graph.nodes)
    journal.passes.append(PassRun(cls.__name__, time.perf_counter() - start, *node_counts, {}))
    return result


def _resolve_target(name: str) -> Target:
    return TARGETS[resolve_name("cadence target", name, TARGETS)]


def _normalize_names(names: Iterable[str]) -> Iterable[str]:
    return [names] if isinstance(names, str) else names
