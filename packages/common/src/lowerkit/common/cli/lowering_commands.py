"""`lowerkit lower`, `compare` and `bisect`. Arguments are validated before torch is imported, where possible."""

import argparse
import dataclasses
import json
import math
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import AccuracyError, InputError, format_error
from ..lowering.atomic_write import resolve_output_path, write_atomically
from ..reporting.report import Report, to_json_value
from . import vendors
from .terminal import CHECK_FAILED, Result, Terminal

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from ..lowering.flow import Flow

_DATA_ARGUMENTS = ("calibration", "validation")


def run_lower(arguments: argparse.Namespace, terminal: Terminal) -> Result:
    output = arguments.output or f"{Path(arguments.model).stem.split(':')[0]}.pte"
    flow, program, settings = _load_inputs(arguments, terminal, output, arguments.html)
    from ..lowering.report_details import collect_report_details
    from ..reporting.html import render_html

    try:
        with warnings.catch_warnings(action="ignore"):
            lowered = flow.lower(program, min_sqnr=arguments.min_sqnr, verbose=True, **settings)
    except AccuracyError as error:
        lowered = error.lowered
    report = lowered.report
    result = _apply_checks(Result(str(report), report.to_dict()), report, arguments)
    if arguments.html:
        terminal.show_stage("rendering the HTML report")
        details = collect_report_details(lowered, flow.vendor)
        html = render_html(arguments.model, [*report.iterate_sections(), report.get_precision_section()], details)
        write_atomically(arguments.html, html.encode(errors="replace"))
    if result.status:
        result.messages.append(f"{output} was not written")
    else:
        terminal.show_stage("writing")
        lowered.save(output)
        result.text += f"\nWrote {output} ({len(lowered.buffer):,} bytes)."
    return result


def run_compare(arguments: argparse.Namespace, terminal: Terminal) -> Result:
    flow, program, settings = _load_inputs(arguments, terminal, arguments.html)
    from ..diagnostics.comparison import compare_with_stock
    from ..reporting.html import render_html

    comparison = compare_with_stock(flow, program, with_details=bool(arguments.html), **settings)
    outcome = comparison.lowerkit
    if arguments.html:
        sections = [
            *comparison.iterate_sections(),
            *(
                [*outcome.report.iterate_sections(), outcome.report.get_precision_section()][1:]
                if outcome.report
                else ()
            ),
        ]
        write_atomically(
            arguments.html, render_html(arguments.model, sections, outcome.details).encode(errors="replace")
        )
    result = Result(str(comparison), comparison.to_dict())
    return (
        _apply_checks(result, outcome.report, arguments)
        if outcome.report
        else dataclasses.replace(result, status=CHECK_FAILED)
    )


def run_bisect(arguments: argparse.Namespace, terminal: Terminal) -> Result:
    if arguments.check == "off":
        raise InputError("bisect measures accuracy, so --check cannot be off. Use auto, simulator or eager.")
    flow, program, settings = _load_inputs(arguments, terminal)
    from ..diagnostics.bisection import find_first_failing_rule

    result = find_first_failing_rule(flow, program, min_sqnr=arguments.min_sqnr, **settings)
    return Result(result.explanation, to_json_value(dataclasses.asdict(result)), CHECK_FAILED if result.rule else 0)


def _load_inputs(
    arguments: argparse.Namespace, terminal: Terminal, *outputs: str | None
) -> tuple[Flow, ExportedProgram, Any]:
    _check_paths(arguments, [path for path in (*outputs, arguments.log) if path])
    name, _, target = arguments.target.partition(":")
    vendor = vendors.load_vendor(name)
    from ..lowering.flow import Flow
    from ..program.signature import Signature
    from .data_files import DataFiles
    from .model_files import import_callable, load_program

    flow, options = Flow(vendor), dict(arguments.option)
    settings = {"target": target or None, "precision": arguments.precision, "disable": arguments.disable}
    flow.create_job(calibrated=bool(arguments.calibration), **settings, **options)
    terminal.show_stage("reading the model")
    with vendor.exporting():
        program = load_program(arguments.model)
    for name in _DATA_ARGUMENTS:
        if path := getattr(arguments, name):
            settings[name] = DataFiles(Path(path), Signature(program))
    settings["precision_overrides"] = _read_precisions(arguments.precisions_from) | dict(arguments.precision_override)
    if "metric" in arguments:
        try:
            settings["metric"] = arguments.metric and import_callable(arguments.metric)
        except Exception as error:
            raise InputError(f"Cannot load --metric {arguments.metric}. {format_error(error)}") from error
        settings["max_accuracy_drop"] = arguments.max_accuracy_drop
    return flow, program, settings | options | {"check": arguments.check, "on_stage": terminal.show_stage}


def _read_precisions(path: str | None) -> dict[str, str]:
    try:
        return dict(json.loads(Path(path).read_bytes())["precisions"]) if path else {}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"Cannot read --precisions-from {path} ({format_error(error)}). Pass the output of `lowerkit lower --json`."
        ) from error


def _check_paths(arguments: argparse.Namespace, outputs: list[str]) -> None:
    if not Path(arguments.model).exists() and not re.fullmatch(r".+:[\w.]+", arguments.model):
        raise InputError(f"Model file {arguments.model} does not exist. Pass a .pt2 file or module:callable.")
    data_paths = {name: getattr(arguments, name) for name in _DATA_ARGUMENTS}
    for name, path in data_paths.items():
        if path is not None and not (path and Path(path).exists()):
            raise InputError(f"--{name} path '{path}' does not exist. Pass a file or a directory.")
    inputs = arguments.model, arguments.precisions_from, *data_paths.values()
    used_paths = {Path(path).resolve() for path in inputs if path}
    for path in outputs:
        if (destination := resolve_output_path(path)) in used_paths:
            raise InputError(f"{path} is passed twice, and would be overwritten. Choose another output path.")
        used_paths.add(destination)


def _apply_checks(result: Result, report: Report, arguments: argparse.Namespace) -> Result:
    """Apply `--fail-on-fallback` and the accuracy requirements to `result`."""
    from ..lowering.verification import find_accuracy_failure

    failures, accuracy = [], report.accuracy
    if arguments.fail_on_fallback and report.fallbacks:
        names = ", ".join(dict.fromkeys(fallback.operator for fallback in report.cpu_operators))
        failures.append(f"{report.fallbacks} operators fall back to the CPU: {names}")
    if failure := find_accuracy_failure(report, arguments.min_sqnr, arguments.max_accuracy_drop):
        failures.append(failure)
    elif not accuracy and arguments.min_sqnr not in (None, -math.inf):
        failures.append(f"The SQNR was not measured, but --min-sqnr is {arguments.min_sqnr:g} dB.")
    warning = [f"warning: {' '.join(report.advice)}"] if accuracy and not accuracy.usable and not failure else []
    return dataclasses.replace(result, status=CHECK_FAILED if failures else 0, messages=[*warning, *failures])
