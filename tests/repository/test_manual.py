"""Checks of the code blocks, nox sessions and links in the READMEs and the manual."""

import re
import shlex
import subprocess
import sys

import pytest

from tools.repository import ROOT

PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md")])
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def get_relative_path(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if CODE_BLOCK.search(page.read_text())], ids=get_relative_path)
def test_code_blocks_run(page, tmp_path):
    """Each page runs in its own process, because it may register passes globally."""
    script = ["import sys; from lowerkit.common.cli import main as _lowerkit"]
    for language, code in CODE_BLOCK.findall(page.read_text()):
        assert language in ("python", "sh"), f"code block language '{language}' is not python or sh"
        if language == "python":
            script.append(code)
            continue
        for program, *arguments in (shlex.split(line, comments=True) for line in code.splitlines() if line.strip()):
            if program == "lowerkit":
                script.append(f"assert _lowerkit({arguments!r}) == 0")
            else:
                # `./nox -s install` runs the installations, and the test below checks the sessions.
                assert program == "./nox" or (page.name == "install.md" and "install" in arguments), program
    (tmp_path / "page.py").write_text("\n".join(script))
    process = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-4000:]


def test_documented_nox_sessions_exist():
    text = " ".join(page.read_text() for page in PAGES)
    sessions = {name for names in re.findall(r"\./nox -s((?: \w+)+)", text) for name in names.split()}
    assert {"demo", "tests"} < sessions
    subprocess.run([sys.executable, "-m", "nox", "--list", "-s", *sessions], cwd=ROOT, check=True, capture_output=True)


@pytest.mark.parametrize("page", PAGES, ids=get_relative_path)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
