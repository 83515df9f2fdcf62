import json
import re
import runpy
import shutil
import subprocess
import sys

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tools.repository import (
    MATRIX,
    PACKAGES,
    ROOT,
    VENDORS,
    find_affected_test_directories,
    get_dependency_range,
    load_project,
)


@pytest.fixture(autouse=True)
def change_to_root_directory(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.mark.parametrize(("name", "versions"), [("executorch", list(MATRIX)), ("torch", list(MATRIX.values()))])
def test_dependency_ranges_match_version_matrix(name, versions):
    (major, oldest), (_, newest) = (Version(versions[index]).release[:2] for index in (0, -1))
    assert all(version in get_dependency_range("common", name) for version in versions)
    assert not list(get_dependency_range("common", name).filter([f"{major}.{oldest - 1}.9", f"{major}.{newest + 1}.0"]))


def test_install_page_matches_version_matrix():
    text = (ROOT / "docs/install.md").read_text()
    assert dict(re.findall(r"^\| ([\d.]+) \| ([\d.]+) \|$", text, re.MULTILINE)) == MATRIX
    python_versions = dict(re.findall(r"^\| `lowerkit-(\w+)` .* \| ([\d.]+) \|$", text, re.MULTILINE))
    assert python_versions == {vendor: runpy.run_path("noxfile.py")["NEWEST_PYTHON"][vendor] for vendor in VENDORS}


@pytest.mark.parametrize("vendor", VENDORS)
def test_vendor_depends_on_common_and_no_other_vendor(vendor):
    names = {Requirement(dependency).name for dependency in load_project(vendor)["dependencies"]}
    assert {name for name in names if name.startswith("lowerkit")} == {"lowerkit-common"}
    assert load_project("common")["version"] in get_dependency_range(vendor, "lowerkit-common")
    assert f"/packages/{vendor}/ " in (ROOT / ".github/CODEOWNERS").read_text()


@pytest.mark.parametrize(
    ("files", "directories"),
    [
        (["packages/qnn/src/lowerkit/qnn/vendor.py"], ["qnn", "repository"]),
        (["tests/arm/test_new.py", "docs/arm.md"], ["arm", "repository"]),
        (["packages/common/README.md"], ["repository"]),
        (["packages/common/pyproject.toml"], sorted([*PACKAGES, "repository"])),
        (["tests/cases/dsp.py"], sorted([*PACKAGES, "repository"])),
        ([], []),
    ],
)
def test_changed_files_select_affected_test_directories(files, directories):
    assert find_affected_test_directories(files) == directories


def test_demo_is_fully_delegated_and_accurate_on_every_vendor():
    process = subprocess.run(
        [sys.executable, "-m", "lowerkit.common", "demo", "--json"], capture_output=True, check=True
    )
    results = json.loads(process.stdout)
    assert sorted(results) == VENDORS
    for result in results.values():
        assert result["lowerkit"]["cpu_operators"] == []
        assert result["lowerkit"]["accuracy"]["sqnr"] > 25


def test_release_bumps_and_tags_one_package(tmp_path, monkeypatch):
    for name in ("packages", "tools"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("noxfile.py", "pyproject.toml", ".gitignore", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    monkeypatch.chdir(tmp_path)

    def run_git(command):
        return subprocess.run(["git", *command.split()], check=True, capture_output=True, text=True).stdout

    def run_release(package, part):
        command = [sys.executable, "-m", "nox", "-s", "release", "--", package, part]
        return subprocess.run(command, capture_output=True, text=True).stderr

    for command in ("init", "config user.name Test", "config user.email test@example.com", "add ."):
        run_git(command)
    (tmp_path / "packages/qnn/changes/+fast.feature.md").write_text("Lowering is faster.")
    assert "uncommitted changes" in run_release("common", "patch")
    run_git("add .")
    run_git("commit -m Start")
    assert "Release common first" in run_release("qnn", "minor")
    assert "was successful" in run_release("common", "patch")
    old_version = Version(load_project("qnn")["version"])
    assert "was successful" in run_release("qnn", "minor")
    assert run_git("tag --points-at HEAD").split() == [f"qnn-v{old_version.major}.{old_version.minor + 1}.0"]
    assert all(file.startswith("packages/qnn/") for file in run_git("diff --name-only HEAD~").split())
    assert "Lowering is faster." in (tmp_path / "packages/qnn/CHANGELOG.md").read_text()
    assert run_git("status --porcelain") == ""
