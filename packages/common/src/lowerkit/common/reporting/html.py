"""The report as one self-contained HTML page."""

from collections.abc import Iterable
from dataclasses import dataclass

import jinja2

from .graph_layout import Box
from .report import Layer, Section, format_cell, format_sqnr

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("lowerkit.common", "reporting"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass(frozen=True)
class ReportDetails:
    """The data of the graph diagram and the accuracy plot."""

    boxes: list[Box]
    layers: list[Layer]
    first_drop: Layer | None


def render_html(title: str, sections: Iterable[Section], details: ReportDetails | None) -> str:
    """Return the page with the non-empty `sections` as tables, and the diagrams of `details`."""
    return _TEMPLATES.get_template("page.html.j2").render(
        title=title,
        sections=[section for section in sections if section.rows],
        details=details,
        format_cell=format_cell,
        format_sqnr=format_sqnr,
    )
