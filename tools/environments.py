"""Building wheels, and installing packages into a nox session's environment."""

import shutil
from collections.abc import Iterable
from pathlib import Path

import nox

from .repository import NEWEST_EXECUTORCH, PACKAGES, ROOT, get_version_pins, run_git

KEEP_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}
"""uv compiles no bytecode, and importing torch without a bytecode cache takes several times longer."""


def get_dependency_group(name: str) -> list[str]:
    """Return the requirements of a dependency group in the top-level pyproject.toml."""
    return list(nox.project.dependency_groups(nox.project.load_toml(ROOT / "pyproject.toml"), name))


def install_requirements(session: nox.Session, *requirements: str) -> None:
    session.env.update(KEEP_BYTECODE)
    session.install("--no-sources", *requirements)


def install_checkout(session: nox.Session, *groups: str) -> None:
    """Install every package in editable mode, with the newest supported ExecuTorch and the dependency `groups`."""
    editable = [f"--editable=packages/{package}" for package in PACKAGES]
    install_requirements(
        session,
        *get_version_pins(NEWEST_EXECUTORCH),
        *editable,
        *(requirement for name in groups for requirement in get_dependency_group(name)),
    )


def create_scratch_directory(session: nox.Session, name: str) -> Path:
    """Return an empty directory in the session's temporary directory."""
    directory = Path(session.create_tmp(), name).resolve()
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    return directory


def build_wheel(session: nox.Session, package: str, tree: Path = Path()) -> str:
    directory = create_scratch_directory(session, f"wheel-{package}")
    session.run("uv", "build", "--quiet", "--wheel", "-o", directory, tree / "packages" / package, external=True)
    return str(next(directory.glob("*.whl")))


def extract_tag(session: nox.Session, tag: str) -> Path:
    """Extract the repository at `tag`, and return its directory."""
    directory = create_scratch_directory(session, tag)
    run_git("archive", "--output", f"{directory}.tar", tag)
    shutil.unpack_archive(f"{directory}.tar", directory)
    return directory


def test_wheels(
    session: nox.Session, package: str, wheels: Iterable[str], executorch: str = NEWEST_EXECUTORCH, tree: Path = Path()
) -> None:
    """Install `wheels` and no other lowerkit package, and run the tests of `package` in `tree`."""
    install_requirements(
        session,
        *get_version_pins(executorch),
        *get_dependency_group("test"),
        "--reinstall-package=lowerkit-common",
        *set(wheels),
    )
    if package != "common":
        script = f"from lowerkit.{package}.vendor import VENDOR; print(*VENDOR.requirements())"
        if toolchain := str(session.run("python", "-c", script, silent=True, stderr=None)).split():
            install_requirements(session, *toolchain)
    with session.chdir(tree):
        session.run("pytest", f"tests/{package}", *(session.posargs if session.name.startswith("matrix") else ()))
