"""Checks of each installation method, in an empty environment outside the checkout."""

import contextlib
import re
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path

import nox
from packaging.requirements import Requirement

from .environments import KEEP_BYTECODE, build_wheel
from .repository import MATRIX, ROOT, VENDORS, get_version_pins, load_project

UV_INSTALL = ("uv", "pip", "install", "--quiet")
_PREPARE_AND_LOWER = """
import torch
from lowerkit import {vendor} as vendor
from lowerkit.common import ToolchainError

model, batches = torch.nn.TransformerEncoderLayer(16, 2, 32).eval(), [(torch.randn(8, 1, 16),) for _ in range(4)]
vendor.prepare(torch.export.export(model, batches[0]), calibration=batches)
try:
    vendor.lower(model, batches[0], calibration=batches)
except ToolchainError as error:
    print(error)
"""


class VirtualEnvironment:
    """Runs the programs of a virtual environment."""

    def __init__(self, session: nox.Session, directory: Path) -> None:
        self._session, self._bin = session, directory / "bin"

    def run(self, program: str, *arguments: str, exit_codes: tuple[int, ...] = (0,)) -> str:
        path = program if program == "uv" else self._bin / program
        environment = dict.fromkeys(("VIRTUAL_ENV", "UV_PYTHON"), str(self._bin.parent)) | KEEP_BYTECODE
        options = {"external": True, "silent": True, "success_codes": exit_codes, "env": environment}
        return str(self._session.run(path, *arguments, **options))  # type: ignore[arg-type]

    def check_demo(self, *vendors: str) -> None:
        """Check that the demo succeeds, and reports exactly `vendors`."""
        print(output := self.run("lowerkit", "demo"))
        if (reported := sorted(set(re.findall(r"^(\w+):\S+ in ", output, re.MULTILINE)))) != sorted(vendors):
            self._session.error(f"Expected the vendors {vendors}, but the demo reported {reported}.")


@contextlib.contextmanager
def create_environment(session: nox.Session) -> Iterator[VirtualEnvironment]:
    with tempfile.TemporaryDirectory() as directory, session.chdir(directory):
        session.run("uv", "venv", "--quiet", "--seed", "env", external=True)
        yield VirtualEnvironment(session, Path(directory, "env"))


def check_wheel_install(session: nox.Session, vendor: str, installer: tuple[str, ...]) -> None:
    wheels = [build_wheel(session, "common"), build_wheel(session, vendor)]
    with create_environment(session) as environment:
        environment.run(*installer, *wheels)
        environment.check_demo(vendor)


def check_git_install(session: nox.Session, vendor: str) -> None:
    """Install `vendor` with the git URL command in docs/install.md."""
    (command,) = re.findall(
        r"^uv pip install .*#subdirectory=.*$", (ROOT / "docs/install.md").read_text(), re.MULTILINE
    )
    arguments = shlex.split(command.replace("qnn", vendor))
    with create_environment(session) as environment:
        environment.run(*(argument.replace("$REPOSITORY", ROOT.as_uri()) for argument in arguments))
        environment.check_demo(vendor)


def check_install_with_oldest_executorch(session: nox.Session, vendor: str) -> None:
    """Check that installing keeps the oldest ExecuTorch, and that the fixes which `doctor` suggests suffice."""
    wheels = [build_wheel(session, "common"), build_wheel(session, vendor)]
    oldest_pins = get_version_pins(next(iter(MATRIX)))
    with create_environment(session) as environment:
        environment.run(*UV_INSTALL, *oldest_pins)
        environment.run(*UV_INSTALL, *wheels)
        doctor_output = environment.run("lowerkit", "doctor", exit_codes=(0, 1))
        for requirements in re.findall(r"To fix .*: pip install (.*)", doctor_output):
            environment.run(*UV_INSTALL, *shlex.split(requirements))
        if missing := set(oldest_pins) - set(environment.run("uv", "pip", "freeze").split()):
            session.error(f"Installing lowerkit replaced {missing}.")
        environment.check_demo(vendor)


def check_install_without_toolchain(session: nox.Session, vendor: str, toolchain_python: str) -> None:
    """Check that `prepare` works, and that `lower` and `doctor` name the missing wheel and `toolchain_python`."""
    wheels = [build_wheel(session, "common"), build_wheel(session, vendor)]
    requirements = map(Requirement, load_project(vendor)["dependencies"])
    missing_wheels = [requirement.name for requirement in requirements if "python_version" in str(requirement.marker)]
    with create_environment(session) as environment:
        environment.run(*UV_INSTALL, *wheels)
        lower_output = environment.run("python", "-c", _PREPARE_AND_LOWER.format(vendor=vendor))
        for output in (lower_output, environment.run("lowerkit", "doctor", exit_codes=(1,))):
            print(output)
            if absent := [text for text in (*missing_wheels, f"Python {toolchain_python}") if text not in output]:
                session.error(f"The output does not name {absent}.")


def check_combined_install(session: nox.Session) -> None:
    wheels, (removed, *remaining) = [build_wheel(session, package) for package in ("common", *VENDORS)], VENDORS
    with create_environment(session) as environment:
        environment.run(*UV_INSTALL, *wheels)
        environment.check_demo(*VENDORS)
        environment.run("pip", "uninstall", "--yes", f"lowerkit-{removed}")
        environment.check_demo(*remaining)
