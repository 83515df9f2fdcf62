"""The results of a benchmark section, and writing them into the manual and the README."""

import math
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
README, PAGE, CHART = ROOT / "README.md", ROOT / "docs/benchmarks.md", ROOT / "docs/benchmarks.svg"
_DISTRIBUTIONS = {
    "ExecuTorch": "executorch",
    "torch": "torch",
    "onnxruntime-qnn": "onnxruntime-qnn",
    "Vela": "ethos-u-vela",
}
_RATIO_ROW = re.compile(r"^\| ([^|]+) \| \*\*([\d.,]+)x\*\* \|$", re.MULTILINE)
_COVERAGE_ROW = re.compile(r"^\| (Operators|Architectures) \| (\S+:8a8w) \| (\d+) / (\d+) \| (\d+) \|", re.MULTILINE)
_ACCURACY_ROW = re.compile(r"^\| (\w+) \| ([a-z][^|]+) \| (\d\.\d{3}|[a-z ]+) / (\d\.\d{3}) \|", re.MULTILINE)
_VERSION_LINE = re.compile(r"^Measured with (.*)\.$", re.MULTILINE)
_HEADLINE_METRIC = re.compile(r"(, mean|cycles, causal_attention|cycles, small_gpt)$")


@dataclass
class Section:
    tables: list[str] = field(default_factory=list)
    ratios: dict[str, float] = field(default_factory=dict)
    """Stock's value divided by lowerkit's, by metric name."""

    def add_table(self, columns: Sequence[str], rows: Iterable[Sequence[Any]], title: str = "") -> None:
        self.tables.append((f"### {title}\n\n" if title else "") + format_table(columns, rows))

    def __str__(self) -> str:
        versions = ", ".join(f"{name} {version(distribution)}" for name, distribution in _DISTRIBUTIONS.items())
        rows = [(metric, f"**{ratio:,.2f}x**") for metric, ratio in self.ratios.items()]
        ratio_tables = [format_table(("Metric", "Stock divided by lowerkit"), rows)] if rows else []
        return "\n\n".join([f"Measured with {versions}.", *ratio_tables, *self.tables])


def format_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(map(format_cell, line))} |" for line in lines)


def format_cell(value: Any) -> str:
    """Format a value, or a pair of stock's value and lowerkit's."""
    if isinstance(value, tuple):
        return " / ".join(map(format_cell, value))
    if isinstance(value, float):
        return f"{value:,.1f}" if math.isfinite(value) else "exact" if value > 0 else "mismatch"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def compute_mean_ratio(pairs: Iterable[tuple[Any, Any]]) -> float:
    """Return the geometric mean of stock's value divided by lowerkit's, over the pairs that have both."""
    return statistics.geometric_mean(stock / lowerkit for stock, lowerkit in pairs if stock and lowerkit)


def publish_section(name: str, section: Section) -> None:
    _replace_marked_text(PAGE, name, str(section))
    update_summaries()


def update_summaries() -> None:
    """Regenerate the README's headline table and the chart from the tables of the benchmark page."""
    page = PAGE.read_text()
    ratios = {metric: float(ratio.replace(",", "")) for metric, ratio in _RATIO_ROW.findall(page)}
    _replace_marked_text(README, "headline", _format_headline(page, ratios))
    _save_chart(ratios)


def _format_headline(page: str, ratios: dict[str, float]) -> str:
    accuracy_table = page.split("<!-- accuracy -->")[1].split("<!-- end accuracy -->")[0]
    rows = [
        (f"Pretrained {name} on the HTP, default quantization: {score}", stock, lowerkit)
        for name, score, stock, lowerkit in _ACCURACY_ROW.findall(accuracy_table)
    ]
    rows += [
        (
            f"{suite} fully delegated and within tolerance, `{configuration}`",
            f"{stock} of {total}",
            f"{passed} of {total}",
        )
        for suite, configuration, stock, passed, total in _COVERAGE_ROW.findall(page)
        if "u55" not in configuration
    ]
    rows += [(metric, f"{ratio:.1f}x", "1x") for metric, ratio in ratios.items() if _HEADLINE_METRIC.search(metric)]
    versions = "; other rows with ".join(dict.fromkeys(_VERSION_LINE.findall(page)))
    return f"Measured with {versions}.\n\n{format_table(('Metric', 'Stock', 'lowerkit'), rows)}"


def _replace_marked_text(path: Path, name: str, text: str) -> None:
    start_marker, end_marker = f"<!-- {name} -->\n", f"<!-- end {name} -->"
    prefix, rest = path.read_text().split(start_marker)
    path.write_text(f"{prefix}{start_marker}{text}\n{end_marker}{rest.split(end_marker)[1]}")


def _save_chart(ratios: dict[str, float]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    metrics, values = zip(*reversed(ratios.items()))
    figure = Figure(figsize=(9, 0.28 * len(ratios) + 1), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(metrics, [value - 1 for value in values], left=1, color="#1769aa", height=0.6)
    axes.bar_label(bars, [f"{value:.1f}" for value in values], padding=3, fontsize=8)
    axes.set(xscale="log", xlabel="Stock divided by lowerkit (higher is better)")
    axes.xaxis.set_major_formatter("{x:g}")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "lowerkit"}):
        figure.savefig(CHART, metadata={"Date": None, "Creator": None})
