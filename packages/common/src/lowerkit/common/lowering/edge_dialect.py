"""Converting a program to the Edge dialect without retracing."""

from collections.abc import Callable

from executorch.exir import EdgeCompileConfig
from executorch.exir.verification.verifier import EXIREdgeDialectVerifier
from torch.export import ExportedProgram

from ..compat import copy_with_verifier
from ..rewrite import Context
from ..rewrite.constant_stores import ProgramStore
from ..rewrite.region import Region


def copy_with_edge_verifier(program: ExportedProgram, config: EdgeCompileConfig) -> ExportedProgram:
    """Return a shallow copy of `program` that is verified as an Edge program under `config`."""
    return copy_with_verifier(program, EXIREdgeDialectVerifier(config, class_only=True))


def convert_to_edge_dialect(
    program: ExportedProgram, config: EdgeCompileConfig, preprocess: Callable[[Region], None] | None = None
) -> ExportedProgram:
    """Return a copy of `program` in which each operator is replaced with its Edge counterpart.

    Nothing is decomposed, so the graph must have no in-place update, control flow or `as_strided`.
    `preprocess` can edit the copy before its operators are replaced.
    """
    store = ProgramStore(copy_with_edge_verifier(program, config))
    region = Region(store, Context())
    if preprocess:
        preprocess(region)
    region.convert_to_edge()
    return store.finish()
