"""The argument parser of the `lowerkit` command."""

import argparse
import contextlib
import math
from typing import Any

_EXIT_STATUS_HELP = "Exit status: 0 success, 1 a requested check failed, 2 invalid input, 3 a tool or a write failed."


def create_parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="lowerkit", description="Lower an unmodified PyTorch model to an accelerator.", epilog=_EXIT_STATUS_HELP
    )
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, module: str, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary, epilog=_EXIT_STATUS_HELP)
        subparser.set_defaults(handler=f"{module}:run_{name}")
        subparser.add_argument("--json", action="store_true", help="print only JSON")
        subparser.add_argument("-v", "--verbose", action="store_true", help="print the output of the vendor's tools")
        subparser.add_argument(
            "--log", metavar="FILE", help="file for that output (default: in the user log directory)"
        )
        return subparser

    lower = add_command("lower", "lowering_commands", "Lower a model, and write the .pte.")
    compare = add_command("compare", "lowering_commands", "Lower a model with lowerkit and with stock ExecuTorch.")
    bisect = add_command("bisect", "lowering_commands", "Find the first rule that changes the model's outputs.")
    for subparser in (lower, compare, bisect):
        _add_model_options(subparser)
    for subparser in (lower, compare):
        subparser.add_argument(
            "--metric", metavar="MODULE:CALLABLE", help="scores (expected_outputs, actual_outputs) for --validation"
        )
        subparser.add_argument(
            "--max-accuracy-drop", type=float, metavar="DROP", help="how far --metric may fall below the float score"
        )
        subparser.add_argument("--html", metavar="FILE", help="also write the report as an HTML page")
        subparser.add_argument(
            "--fail-on-fallback", action="store_true", help="fail if an operator falls back to the CPU"
        )
    lower.add_argument(
        "-o", "--output", metavar="FILE", help="the .pte (default: the model's name, in the current directory)"
    )

    for name, module, summary in (
        ("demo", "demo", "Compare lowerkit with stock ExecuTorch on a built-in model."),
        ("doctor", "doctor", "Check versions and toolchains, and suggest fixes."),
        ("targets", "listing", "List the targets and their precisions."),
        ("rules", "listing", "List the passes and rules, by the names that --disable takes."),
    ):
        add_command(name, module, summary).add_argument("vendors", nargs="*", metavar="VENDOR", help="default: all")
    return root


def _add_model_options(subparser: argparse.ArgumentParser) -> None:
    subparser.add_argument("model", help="a .pt2, or module:callable that returns (model, example inputs)")
    subparser.add_argument("-t", "--target", required=True, metavar="VENDOR:TARGET", help="such as qnn:SM8650")
    subparser.add_argument("-p", "--precision", help="such as auto (the default with calibration), 8a8w, 16a8w or fp16")
    subparser.add_argument(
        "--precision-override",
        type=_parse_override,
        action="append",
        default=[],
        metavar="MODULE=PRECISION",
        help="the precision of a module and its submodules",
    )
    subparser.add_argument(
        "--precisions-from", metavar="FILE", help="reuse the precisions of a --json report, and skip the search"
    )
    subparser.add_argument("--validation", metavar="PATH", help="data for the accuracy check, like --calibration")
    subparser.add_argument(
        "-c", "--calibration", metavar="PATH", help=".npz, .npy, .pt, .safetensors, or a directory of them"
    )
    subparser.add_argument(
        "--min-sqnr", type=_parse_decibels, metavar="DB", help="replaces the accuracy floor; --min-sqnr=-inf removes it"
    )
    subparser.add_argument("--disable", action="append", default=[], metavar="NAME", help="skip a pass or a rule")
    subparser.add_argument(
        "--check", choices=["auto", "simulator", "eager", "off"], default="auto", help="where accuracy is measured"
    )
    subparser.add_argument(
        "--option",
        type=_parse_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a vendor-specific option",
    )


def _parse_decibels(text: str) -> float:
    with contextlib.suppress(ValueError):
        if not math.isnan(value := float(text)):
            return value
    raise argparse.ArgumentTypeError(f"'{text}' is not a number. Pass an SQNR in dB, such as 30.")


def _parse_override(text: str) -> tuple[str, str]:
    path, separator, precision = text.rpartition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"'{text}' has no precision. Pass MODULE=PRECISION, such as lm_head=16a8w.")
    return path, precision


def _parse_option(text: str) -> tuple[str, Any]:
    name, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"'{text}' has no value. Pass NAME=VALUE.")
    return name.replace("-", "_"), int(value) if value.removeprefix("-").isdecimal() else value
