"""`lowerkit doctor`. It imports torch lazily, so that it can diagnose a broken torch installation."""

import argparse
import dataclasses
import shlex
import sys
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata, resources

from packaging.requirements import Requirement
from packaging.version import Version

from ..errors import TOOLCHAIN_PYTHON, format_error
from ..reporting.report import format_sqnr, format_table
from . import vendors
from .terminal import CHECK_FAILED, Result, Terminal

MATRIX: dict[str, str] = tomllib.loads(resources.files("lowerkit.common").joinpath("matrix.toml").read_text())
_TOOLCHAIN_PYTHON = ".".join(map(str, TOOLCHAIN_PYTHON))


@dataclass(frozen=True)
class Finding:
    """The result of one check, with the command that fixes a failure."""

    subject: str
    ok: bool
    detail: str
    fix: str = ""


def run_doctor(arguments: argparse.Namespace, terminal: Terminal) -> Result:
    findings = [check_versions(_get_installed_version("executorch"), _get_installed_version("torch"))]
    for name in vendors.list_installed_vendors(arguments.vendors):
        terminal.show_stage(f"compiling a test model for {name}")
        findings += _check_vendor(name)
    rows = [(finding.subject, "ok" if finding.ok else "FAILED", finding.detail) for finding in findings]
    fixes = [f"To fix {finding.subject}: {finding.fix}" for finding in findings if finding.fix]
    status = 0 if all(finding.ok for finding in findings) else CHECK_FAILED
    return Result(
        "\n".join([format_table("Checks", (), rows), *fixes]), list(map(dataclasses.asdict, findings)), status
    )


def check_versions(executorch: str | None, torch: str | None) -> Finding:
    """Check that the `executorch` and `torch` versions are a supported pair. None means not installed."""
    detail = f"ExecuTorch {executorch or 'is missing'}, torch {torch or 'is missing'}"
    pairs = list(MATRIX.items())
    matching_pairs = [pair for pair in pairs if _get_minor_version(pair[0]) == _get_minor_version(executorch)]
    if matching_pairs and _get_minor_version(matching_pairs[0][1]) == _get_minor_version(torch):
        return Finding("versions", True, detail)
    supported_pair = (
        matching_pairs or [pair for pair in pairs if _get_minor_version(pair[1]) == _get_minor_version(torch)] or pairs
    )[-1]
    fix = _format_pip_command([f"executorch=={supported_pair[0]}", f"torch=={supported_pair[1]}"])
    return Finding("versions", False, f"{detail}: not a supported pair", fix)


def _check_vendor(name: str) -> Iterator[Finding]:
    package = metadata.entry_points(group=vendors.ENTRY_POINT_GROUP)[name].dist
    requirements = list(package.requires or ()) if package else []
    try:
        requirements = vendors.load_vendor(name).requirements() or requirements
        yield Finding(name, True, f"{package and package.version}: {_compile_test_model(name)}")
    except Exception as error:
        yield Finding(name, False, format_error(error), _suggest_fix(name, requirements))


def _suggest_fix(vendor: str, requirements: list[str]) -> str:
    if not (unmet := _find_unmet_requirements(requirements)):
        return f"lowerkit doctor {vendor} -v shows the log"
    if sys.version_info[:2] > TOOLCHAIN_PYTHON:
        return f"install lowerkit-{vendor} on Python {_TOOLCHAIN_PYTHON}, which has wheels of {', '.join(unmet)}"
    return _format_pip_command(unmet)


def _compile_test_model(name: str) -> str:
    import torch

    from ..lowering.flow import Flow
    from ..lowering.isolation import isolated

    def lower_and_run() -> str:
        batches = [(torch.randn(2, 8),) for _ in range(4)]
        model = torch.nn.Linear(8, 8).eval()
        flow = Flow(vendors.load_vendor(name))
        report = flow.lower(model, batches[0], calibration=batches, check="simulator", min_sqnr=20, verbose=True).report
        if report.fallbacks or not report.accuracy:
            raise RuntimeError("a linear layer fell back to the CPU")
        return f"compiled and ran a test model for {report.target}, at {format_sqnr(report.accuracy.sqnr)}"

    return isolated("Compiling a test model", lower_and_run)


def _find_unmet_requirements(requirements: list[str]) -> list[str]:
    """Return the requirements that are not installed, including those that only this Python version excludes."""
    return [
        f"{requirement.name}{requirement.specifier}"
        for requirement in map(Requirement, requirements)
        if not _is_met(requirement)
        and (not requirement.marker or requirement.marker.evaluate({"python_version": _TOOLCHAIN_PYTHON, "extra": ""}))
    ]


def _is_met(requirement: Requirement) -> bool:
    version = _get_installed_version(requirement.name)
    return version is not None and requirement.specifier.contains(version, prereleases=True)


def _get_installed_version(package: str) -> str | None:
    return next((distribution.version for distribution in metadata.distributions(name=package)), None)


def _get_minor_version(version: str | None) -> tuple[int, ...]:
    return Version(version).release[:2] if version else ()


def _format_pip_command(requirements: list[str]) -> str:
    return shlex.join(["pip", "install", *requirements])
