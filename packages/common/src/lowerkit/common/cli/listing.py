"""`lowerkit targets` and `lowerkit rules`."""

import argparse
import collections
import inspect
from typing import Any

from ..lowering.vendor import Vendor
from ..reporting.report import format_table
from ..rewrite import Pipeline
from . import vendors
from .terminal import Result, Terminal


def run_targets(arguments: argparse.Namespace, terminal: Terminal) -> Result:
    precisions = {
        f"{vendor.name}:{name}": list(vendor.precisions(target))
        for vendor in map(vendors.load_vendor, vendors.list_installed_vendors(arguments.vendors))
        for name, target in vendor.targets.items()
    }
    return Result(format_table("Targets", ("target", "precisions"), precisions.items()), precisions)


def run_rules(arguments: argparse.Namespace, terminal: Terminal) -> Result:
    names = vendors.list_installed_vendors(arguments.vendors)
    passes_by_vendor = {name: list_passes(vendors.load_vendor(name)) for name in names}
    tables = []
    for vendor, passes in passes_by_vendor.items():
        rows: list[tuple[str, str, str]] = []
        for name, entry in passes.items():
            rows.append((entry["phase"], name, entry["summary"]))
            rows += [("", f"  {rule}", summary) for rule, summary in entry["rules"].items()]
        tables.append(format_table(vendor, ("phase", "pass or rule", "description"), rows))
    return Result("\n".join(tables), passes_by_vendor)


def list_passes(vendor: Vendor) -> dict[str, Any]:
    """Return the `phase`, `summary` and owned `rules` of each pass that `vendor` runs, in phase order.

    Each rule is listed once. A pass that runs several times has the phase of its first run.
    """
    jobs = [
        vendor.create_job(name, precision)
        for name, target in vendor.targets.items()
        for precision in vendor.precisions(target)
    ]
    pipelines = [Pipeline(vendor.passes(job)) for job in jobs]
    entries = sorted(
        (entry for pipeline in pipelines for entry in pipeline.phases.items()), key=lambda item: item[1] or 0
    )
    phases = [(graph_pass, phase.name.lower() if phase else "") for graph_pass, phase in entries]
    for job in jobs:
        pipelines.append(Pipeline(vendor.get_post_quantization_passes(job)))
        phases += [(graph_pass, "post_quantization") for graph_pass in pipelines[-1].passes]
    owners = collections.ChainMap(*(pipeline.rule_owners for pipeline in pipelines))
    passes: dict[str, Any] = {}
    for graph_pass, phase_name in phases:
        summary = " ".join((inspect.getdoc(graph_pass) or "").split("\n\n")[0].split())
        entry = passes.setdefault(graph_pass.name, {"phase": phase_name, "summary": summary, "rules": {}})
        entry["rules"] |= {rule.name: rule.summary for rule in graph_pass.rules if owners[rule.name] == graph_pass.name}
    return passes
