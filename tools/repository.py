"""The repository's packages, versions and tags, and the tests that a change can affect."""

import subprocess
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

ROOT = Path(__file__).parent.parent
PACKAGES = sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))
VENDORS = [name for name in PACKAGES if name != "common"]
MATRIX: dict[str, str] = tomllib.loads((ROOT / "packages/common/src/lowerkit/common/matrix.toml").read_text())
PYTHON = (ROOT / ".python-version").read_text().strip()
NEWEST_EXECUTORCH = list(MATRIX)[-1]
CROSS_PACKAGE_TESTS = "repository"
"""The directory under `tests` that requires every package. It tests the docs, the demo and the tools."""


def run_git(*arguments: str) -> str:
    return subprocess.run(["git", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def get_version_pins(executorch: str) -> list[str]:
    return [f"executorch=={executorch}", f"torch=={MATRIX[executorch]}"]


def load_project(package: str) -> dict[str, Any]:
    return tomllib.loads(Path("packages", package, "pyproject.toml").read_text())["project"]


def get_dependency_range(package: str, dependency: str) -> SpecifierSet:
    requirements = map(Requirement, load_project(package)["dependencies"])
    return next(requirement.specifier for requirement in requirements if requirement.name == dependency)


def format_tag(package: str, version: object) -> str:
    return f"{package}-v{version}"


def list_releases(package: str) -> list[Version]:
    """Return the tagged versions of `package`, oldest first."""
    prefix = format_tag(package, "")
    return sorted(Version(name.removeprefix(prefix)) for name in run_git("tag", "--list", f"{prefix}*").split())


def find_oldest_common_tag(vendor: str) -> str | None:
    """Return the tag of the oldest release of common in the dependency range of `vendor`."""
    versions = list(get_dependency_range(vendor, "lowerkit-common").filter(list_releases("common")))
    return format_tag("common", versions[0]) if versions else None


def list_changed_files(base: str) -> list[str]:
    """Return the files that differ from the merge base with `base`, including uncommitted and untracked files."""
    tracked = run_git("diff", "--name-only", "--no-renames", "--merge-base", base)
    return [*tracked.splitlines(), *run_git("ls-files", "--others", "--exclude-standard").splitlines()]


def find_affected_test_directories(files: Iterable[str]) -> list[str]:
    """Return the directories under `tests` whose results `files` can change."""
    all_directories, directories = {*PACKAGES, CROSS_PACKAGE_TESTS}, set()
    for file in files:
        top_level, name, *_ = [*Path(file).parts, ""]
        if file.endswith(".md") or top_level in ("docs", "benchmarks", "examples", ".github", "mkdocs.yml"):
            directories.add(CROSS_PACKAGE_TESTS)
        elif top_level == "tests" and name in all_directories:
            directories.add(name)
        elif top_level == "packages" and name in VENDORS:
            directories |= {name, CROSS_PACKAGE_TESTS}
        else:
            directories |= all_directories
    return sorted(directories)
