"""The base classes of passes, and the pipeline that runs passes on one copy of a program."""

import contextlib
import dataclasses
import gc
import itertools
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from ..errors import InputError, RewriteError
from .constant_stores import ModuleStore, ProgramStore
from .context import Context
from .driver import apply_rules
from .phases import Phase
from .region import Region
from .rule import Rule
from .statistics import Journal, PassRun


@contextlib.contextmanager
def _disable_gc() -> Iterator[None]:
    """Disable the collector: a full collection traverses every graph, so the time per node grows with the model."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Pass:
    """A named set of rules, applied until none matches. It runs on both ATen and Edge graphs."""

    rules: Sequence[Rule] = ()
    unowned_rules: Sequence[Rule] = ()
    """Those of `rules` that a later pass owns, so that disabling this pass does not disable them."""
    _passes_required_after: ClassVar[set[type]] = set()
    """Passes that a pipeline must run later."""
    is_simplifying: ClassVar[bool] = False
    """Whether the pass removes no-ops, and with them the barriers that workarounds insert."""
    context = Context()
    """The context when the pass runs alone. A pipeline uses its own."""

    def __init__(self, context: Context | None = None) -> None:
        self.context = context or self.context
        self.journal = Journal()
        """The statistics of the runs outside a pipeline."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def apply(self, region: Region, journal: Journal) -> bool:
        """Edit `region` in place, and return whether it changed."""
        return apply_rules(region, self.rules, journal)


class GraphModulePass(Pass, PassBase):
    """An ExecuTorch-style pass: `MyPass()(graph_module)` edits in place, and returns a PassResult."""

    @_disable_gc()
    def call(self, graph_module: GraphModule) -> PassResult:
        if not isinstance(graph_module, GraphModule):
            type_name = type(graph_module).__name__
            raise InputError(
                f"{self.name} takes a GraphModule, not {type_name}; for an ExportedProgram use a Pipeline."
            )
        store = ModuleStore(graph_module)
        modified = _run_passes([self], Region(store, self.context), self.journal)
        if modified:
            store.finish()
        return PassResult(graph_module, modified)


class ExportedProgramPass(Pass, ExportedProgramPassBase):
    """`MyPass()(program)` treats the program's weights as constants, and returns a new program in its result."""

    @_disable_gc()
    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        store = ProgramStore(exported_program, self.context.state)
        modified = _run_passes([self], Region(store, self.context), self.journal)
        return ExportedProgramPassResult(store.finish() if modified else exported_program, modified)


type Passes = Iterable[Pass | type[Pass]] | Mapping[Phase, Iterable[Pass | type[Pass]]]
"""Passes in order, optionally grouped by phase."""


class Pipeline:
    """Runs passes in order on one copy of a graph.

    The first pass that lists a rule owns it, unless the rule is in its `unowned_rules`. Later passes may include the
    rule, so that it also applies to the nodes that they create. Disabling a pass disables the rules that it owns, in
    every pass.
    """

    def __init__(
        self, passes: Passes, context: Context | None = None, journal: Journal | None = None, **settings: Any
    ) -> None:
        groups: Mapping[Any, Iterable[Any]] = passes if isinstance(passes, Mapping) else {None: passes}
        self.phases: dict[Pass, Phase | None] = {}
        self.passes: list[Pass] = []
        self.rule_owners: dict[str, str] = {}
        """The name of the owning pass, by rule name."""
        for phase, group in groups.items():
            for entry in group:
                self.passes.append(graph_pass := entry() if isinstance(entry, type) else entry)
                self.phases[graph_pass] = phase
        listings = [(rule, graph_pass) for graph_pass in self.passes for rule in graph_pass.rules]
        for rule, graph_pass in sorted(listings, key=lambda listing: listing[0] in listing[1].unowned_rules):
            self.rule_owners.setdefault(rule.name, graph_pass.name)
        context = dataclasses.replace(context or Context(), **settings)
        owned = {rule for rule, owner in self.rule_owners.items() if owner in context.disabled}
        self.context = dataclasses.replace(context, disabled=frozenset({*context.disabled, *owned}))
        self.journal = journal or Journal()
        self._enabled = [graph_pass for graph_pass in self.passes if graph_pass.name not in context.disabled]
        self._check_order(list(groups))

    def _check_order(self, phases: Sequence[Phase]) -> None:
        for earlier, later in itertools.pairwise(phases):
            if earlier > later:
                raise RewriteError(f"Phase {later.name} must run before phase {earlier.name}.")
        for index, graph_pass in enumerate(self._enabled):
            if graph_pass.is_simplifying and self.phases[graph_pass] is Phase.WORKAROUNDS:
                raise RewriteError(f"{graph_pass.name} would remove barriers, so it must run before phase WORKAROUNDS.")
            for required in graph_pass._passes_required_after:
                if not any(isinstance(successor, required) for successor in self._enabled[index + 1 :]):
                    raise RewriteError(f"{graph_pass.name} requires {required.__name__} to run after it.")

    @property
    def names(self) -> set[str]:
        """The names of the passes and rules that can be disabled."""
        return {*(graph_pass.name for graph_pass in self.passes), *self.rule_owners}

    def __call__(self, program: ExportedProgram) -> ExportedProgram:
        """Return a rewritten program that shares the weights of `program`, which is not modified."""
        return self.run_phases(program, {None, *Phase})

    @_disable_gc()
    def run_phases(self, program: ExportedProgram, phases: Collection[Phase | None]) -> ExportedProgram:
        """Like a call, but with only the passes of `phases`. None stands for the passes without a phase."""
        store = ProgramStore(program, self.context.state)
        passes = [graph_pass for graph_pass in self._enabled if self.phases[graph_pass] in phases]
        _run_passes(passes, Region(store, self.context), self.journal)
        return store.finish()

    @_disable_gc()
    def edit(self, graph_module: GraphModule) -> PassResult:
        """Rewrite a GraphModule in place."""
        store = ModuleStore(graph_module)
        modified = _run_passes(self._enabled, Region(store, self.context), self.journal)
        store.finish()
        return PassResult(graph_module, modified)


def _run_passes(passes: Sequence[Pass], region: Region, journal: Journal) -> bool:
    modified = False
    for graph_pass in passes:
        fired, node_count, start = journal.fired, len(region.graph.nodes), time.perf_counter()
        modified |= graph_pass.apply(region, journal)
        seconds = time.perf_counter() - start
        journal.passes.append(
            PassRun(graph_pass.name, seconds, node_count, len(region.graph.nodes), dict(journal.fired - fired))
        )
    return modified
