"""The repository's nox sessions, listed by `./nox -l`. They inherit all environment variables, including `HF_*`."""

import argparse
import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))

from tools import install_checks
from tools.environments import build_wheel, extract_tag, install_checkout, test_wheels
from tools.release import release_package, test_on_oldest_common
from tools.repository import (
    MATRIX,
    PACKAGES,
    PYTHON,
    VENDORS,
    find_affected_test_directories,
    find_oldest_common_tag,
    format_tag,
    list_changed_files,
    list_releases,
)

nox.options.default_venv_backend = "uv"
nox.options.error_on_missing_interpreters = True
nox.options.sessions = ["lint", "tests"]

NEWEST_PYTHON = {"common": "3.15", "cadence": "3.15", "qnn": "3.14", "arm": "3.14"}
"""The newest Python for which ExecuTorch, its own dependencies and the toolchain all have wheels."""
XDIST_OPTIONS = ("--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal")
TEST_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "HF_HUB_ETAG_TIMEOUT": "300"}
"""The timeout bounds the download of the pretrained test model."""


def parametrize_with_ids(name: str, values: list[str]):
    return nox.parametrize(name, values, ids=values)


@nox.session(python=PYTHON, reuse_venv=True)
def demo(session: nox.Session) -> None:
    """Run a built-in model on every vendor, and compare it with stock ExecuTorch."""
    install_checkout(session)
    session.run("lowerkit", "demo", *session.posargs)


@nox.session(python=PYTHON, reuse_venv=True)
def tests(session: nox.Session) -> None:
    """Run the tests. With `-- --changed [BASE]`, only those that the change since BASE (main) can affect."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--changed", nargs="?", const="main")
    options, pytest_arguments = parser.parse_known_args(session.posargs)
    changed_files = list_changed_files(options.changed) if options.changed else []
    directories = [f"tests/{name}" for name in find_affected_test_directories(changed_files)]
    if options.changed and not directories:
        session.skip(f"Nothing has changed since {options.changed}.")
    install_checkout(session, "test", "repository")
    session.run("pytest", *XDIST_OPTIONS, *directories, *pytest_arguments, env=TEST_ENVIRONMENT)


@nox.session(python=PYTHON, reuse_venv=True)
def lint(session: nox.Session) -> None:
    """Check lint rules and formatting, the types of the packages, and the import contract."""
    install_checkout(session, "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


@nox.session(python=PYTHON)
@parametrize_with_ids("executorch", list(MATRIX))
@parametrize_with_ids("package", PACKAGES)
def matrix(session: nox.Session, package: str, executorch: str) -> None:
    """Test one package, installed alone from its wheel, on one version of ExecuTorch."""
    test_wheels(session, package, [build_wheel(session, name) for name in {"common", package}], executorch)


@nox.session
@nox.parametrize(
    "package,python", [nox.param(*pair, id=pair[0]) for pair in NEWEST_PYTHON.items() if pair[1] != PYTHON]
)
def newest_python(session: nox.Session, package: str) -> None:
    """Test one package on its newest Python, if that is newer than the default one."""
    test_wheels(session, package, [build_wheel(session, name) for name in {"common", package}])


@nox.session(python=PYTHON)
@parametrize_with_ids("vendor", VENDORS)
@parametrize_with_ids("method", ["pip", "uv", "git", "older"])
def install(session: nox.Session, method: str, vendor: str) -> None:
    """Install one vendor in an empty environment, and run its demo."""
    if method == "git":
        install_checks.check_git_install(session, vendor)
    elif method == "older":
        install_checks.check_install_with_oldest_executorch(session, vendor)
    else:
        installer = install_checks.UV_INSTALL if method == "uv" else ("pip", "install")
        install_checks.check_wheel_install(session, vendor, installer)


@nox.session(python=NEWEST_PYTHON["common"])
@parametrize_with_ids("vendor", [vendor for vendor in VENDORS if NEWEST_PYTHON[vendor] != NEWEST_PYTHON["common"]])
def install_without_toolchain(session: nox.Session, vendor: str) -> None:
    """Install one vendor on a Python for which its toolchain has no wheel, and check `prepare` and the errors."""
    install_checks.check_install_without_toolchain(session, vendor, NEWEST_PYTHON[vendor])


@nox.session(python=PYTHON)
def install_together(session: nox.Session) -> None:
    """Install all vendors, remove one, and run the demo before and after."""
    install_checks.check_combined_install(session)


@nox.session(python=PYTHON)
@parametrize_with_ids("vendor", VENDORS)
def on_oldest_common(session: nox.Session, vendor: str) -> None:
    """Test a vendor against the oldest release of common that it allows."""
    if not (common_tag := find_oldest_common_tag(vendor)):
        session.skip(f"No release of common is in the range of {vendor} yet.")
    test_on_oldest_common(session, vendor, common_tag)


@nox.session(python=PYTHON)
@parametrize_with_ids("vendor", VENDORS)
def released_vendor(session: nox.Session, vendor: str) -> None:
    """Test the checked-out common against a vendor's latest release, with that release's tests."""
    tree = extract_tag(session, get_latest_tag(session, vendor))
    test_wheels(session, vendor, [build_wheel(session, "common"), build_wheel(session, vendor, tree)], tree=tree)


@nox.session(python=PYTHON)
@parametrize_with_ids("package", PACKAGES)
def api(session: nox.Session, package: str) -> None:
    """Report breaking changes in a package's public API since its latest release."""
    latest_tag = get_latest_tag(session, package)
    session.install("griffe")
    session.run(
        "griffe", "check", f"lowerkit.{package}", "--search", f"packages/{package}/src", "--against", latest_tag
    )


@nox.session(python=PYTHON)
def release(session: nox.Session) -> None:
    """Bump, build, check and tag one package: `./nox -s release -- qnn minor`."""
    release_package(session)


@nox.session(venv_backend="none")
def build(session: nox.Session) -> None:
    """Build the package that a tag names into dist/: `./nox -s build -- qnn-v0.2.0`."""
    package, _, version = session.posargs[0].rpartition("-v")
    session.run("uv", "build", "--no-sources", "--clear", "-o", "dist", f"packages/{package}")
    if not list(Path("dist").glob(f"lowerkit_{package}-{version}-*.whl")):
        session.error(f"The tag has version {version}, but packages/{package} has another version.")


@nox.session(python=PYTHON, reuse_venv=True)
def docs(session: nox.Session) -> None:
    """Build the manual into site/, treating warnings as errors."""
    install_checkout(session, "docs")
    session.run("mkdocs", "build", "--strict")


@nox.session(python=PYTHON, reuse_venv=True)
def browser(session: nox.Session) -> None:
    """Test the HTML report in Chromium or Chrome, which must be on the PATH."""
    install_checkout(session, "test", "browser")
    session.run("pytest", "tests/browser")


@nox.session(venv_backend="none")
def workflows(session: nox.Session) -> None:
    """Check the GitHub workflows with actionlint, which must be on the PATH."""
    session.run("actionlint")


@nox.session(python=PYTHON, reuse_venv=True)
def fuzz(session: nox.Session) -> None:
    """Compare many generated programs with eager, in PyTorch and on the simulators."""
    install_checkout(session, "test")
    session.run("python", "-m", "tests.fuzz", *session.posargs)


@nox.session(python=PYTHON, reuse_venv=True)
def bench(session: nox.Session) -> None:
    """Benchmark against stock ExecuTorch, and rewrite the tables and the chart. Arguments select sections."""
    install_checkout(session, "bench")
    session.run("python", "-m", "benchmarks", *session.posargs)


def get_latest_tag(session: nox.Session, package: str) -> str:
    if not (versions := list_releases(package)):
        session.skip(f"{package} has no release yet.")
    return format_tag(package, versions[-1])
