"""MkDocs hooks that generate two pages: the index from the README, and the rule reference from docstrings."""

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

from lowerkit.common.cli.listing import list_passes
from lowerkit.common.cli.vendors import list_installed_vendors, load_vendor


def on_files(files: Files, config: Any) -> Files:
    readme = (Path(__file__).parent.parent / "README.md").read_text().replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))
    files.append(File.generated(config, "rules.md", content=format_rules_page()))
    return files


def format_rules_page() -> str:
    lines = [
        "# Passes and rules",
        "",
        "Each pass is followed by the rules that it owns. `disable` accepts any of these names, and `lowerkit rules`",
        "prints the same list.",
    ]
    for vendor in list_installed_vendors():
        lines += ["", f"## {vendor}", "", "| Phase | Pass or rule | Description |", "|---|---|---|"]
        for name, entry in list_passes(load_vendor(vendor)).items():
            lines.append(_format_row(entry["phase"], f"**`{name}`**", entry["summary"]))
            lines += [_format_row("", f"`{rule}`", summary) for rule, summary in entry["rules"].items()]
    return "\n".join(lines)


def _format_row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"
