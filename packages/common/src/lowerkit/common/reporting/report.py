"""The report of one lowering: dataclasses that print as tables and convert to JSON."""

import collections
import dataclasses
import io
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


class Section(NamedTuple):
    """One table of a report."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Delegate:
    """A subgraph that runs on the accelerator, with its operator count and the sizes of its inputs and outputs."""

    method: str
    backend: str
    operators: int
    bytes_in: int
    bytes_out: int


@dataclass(frozen=True)
class CpuOperator:
    """The nodes of one operator and source line that fall back to the CPU."""

    method: str
    operator: str
    count: int
    source: str
    reason: str
    advice: str


@dataclass(frozen=True)
class RuleResult:
    """How often a rule fired or declined for one reason."""

    rule: str
    outcome: str
    """Either "fired" or "declined"."""
    count: int
    reason: str
    source: str


@dataclass(frozen=True)
class Layer:
    """The SQNR of one node's result, in dB."""

    name: str
    module: str
    source: str
    sqnr: float


@dataclass(frozen=True)
class Accuracy:
    """The SQNR of the lowered model against eager."""

    sqnr: float
    """The minimum over all outputs, in dB."""
    outputs: dict[str, list[float]]
    """The SQNR of each output, by method name."""
    measured_on: str
    usable: bool
    """Whether every output reaches its accuracy floor."""
    datasets: list[str] = field(default_factory=list)
    """The data on which the graph was measured in PyTorch. `sqnr` is the minimum of all measurements."""
    reference: str = "eager"
    """What the outputs were compared with."""
    score: float | None = None
    """The result of `metric` on the validation batches."""
    float_score: float | None = None
    """The same for the float model."""


@dataclass
class Report:
    """The results of one `lower` call."""

    vendor: str
    target: str
    precision: str
    """For mixed precision, the precisions joined by `+`."""
    precisions: dict[str, str] = field(default_factory=dict)
    """By module path. `precision_overrides` accepts it."""
    sensitivities: dict[str, float] = field(default_factory=dict)
    """By module path, the estimated SQNR of the outputs if only that module had 8 bits. Empty without an estimate."""
    delegates: list[Delegate] = field(default_factory=list)
    cpu_operators: list[CpuOperator] = field(default_factory=list)
    """The operators that fall back to the CPU, except Q/DQ nodes."""
    rules: list[RuleResult] = field(default_factory=list)
    passes: list[dict[str, Any]] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    accuracy: Accuracy | None = None
    advice: list[str] = field(default_factory=list)

    @property
    def fallbacks(self) -> int:
        """The number of nodes that fall back to the CPU."""
        return sum(operator.count for operator in self.cpu_operators)

    def to_dict(self) -> dict[str, Any]:
        return to_json_value(dataclasses.asdict(self))

    def to_json(self, indent: int | None = 2) -> str:
        return json.dumps(self.to_dict(), indent=indent)

    def iterate_sections(self) -> Iterator[Section]:
        """Yield the tables of the report, starting with the summary."""
        summary: list[Sequence[Any]] = [("delegates", len(self.delegates)), ("CPU operators", self.fallbacks)]
        if accuracy := self.accuracy:
            summary.append(
                ("accuracy", f"{format_sqnr(accuracy.sqnr)} against {accuracy.reference}, {accuracy.measured_on}")
            )
            if accuracy.datasets:
                summary.append(("checked in PyTorch on", accuracy.datasets))
            if accuracy.score is not None:
                summary.append(("score", f"{accuracy.score:.4g}, and {accuracy.float_score:.4g} in float"))
        if len(counts := collections.Counter(self.precisions.values())) > 1:
            summary.append(("modules", [f"{count} in {precision}" for precision, count in counts.items()]))
        summary += [(name.replace("_", " "), value) for name, value in self.figures.items()]
        summary.append(("seconds", ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in self.seconds.items())))
        yield Section(f"{self.vendor}:{self.target} in {self.precision}", (), summary)
        yield Section("Advice", (), [(line,) for line in self.advice])
        yield Section(
            "Delegates", ("method", "backend", "operators", "bytes in", "bytes out"), _to_rows(self.delegates)
        )
        columns = ("method", "operator", "count", "source", "reason", "suggested fix")
        yield Section("CPU fallbacks", columns, _to_rows(self.cpu_operators))
        yield Section("Rules", ("rule", "outcome", "count", "reason", "source"), _to_rows(self.rules))

    def get_precision_section(self) -> Section:
        """Return the precision and the sensitivity of each module. It is too long for the text report."""
        rows = [
            (path or "(root)", precision, format_sqnr(self.sensitivities[path]) if path in self.sensitivities else "")
            for path, precision in self.precisions.items()
        ]
        return Section("Precisions", ("module", "precision", "estimated SQNR if only this module has 8 bits"), rows)

    def __str__(self) -> str:
        return "\n".join(format_table(*section) for section in self.iterate_sections() if section.rows)


def format_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Return a text table. Cells are never parsed as markup."""
    table = Table(box=box.SIMPLE_HEAD, show_header=bool(columns), show_edge=False)
    rows = list(rows)
    for name in columns or [""] * len(rows[0]):
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*(Text(format_cell(value)) for value in row))
    console = Console(file=(text := io.StringIO()), width=120, color_system=None)
    console.print(table)
    return "\n".join([title, *(line.rstrip() for line in text.getvalue().splitlines()), ""])


def format_cell(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(format_cell, value))
    text = f"{value:,}" if type(value) is int else str(value)
    return "".join(character if character.isprintable() else " " for character in text)


def format_sqnr(sqnr: float) -> str:
    return f"{sqnr:.1f} dB" if math.isfinite(sqnr) else "exact" if sqnr > 0 else "mismatch"


def to_json_value(value: Any) -> Any:
    """Return `value` with non-finite floats as strings ("inf", "-inf"), which strict JSON has no literal for."""
    if isinstance(value, dict):
        return {key: to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _to_rows(items: Iterable[Any]) -> list[Sequence[Any]]:
    return [dataclasses.astuple(item) for item in items]
