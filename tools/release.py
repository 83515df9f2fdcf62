"""Releasing one package. Nothing here pushes or publishes."""

import nox

from .environments import build_wheel, create_scratch_directory, extract_tag, get_dependency_group, test_wheels
from .repository import PACKAGES, find_oldest_common_tag, format_tag, load_project, run_git

VERSION_PARTS = ("major", "minor", "patch")


def release_package(session: nox.Session) -> None:
    if len(session.posargs) != 2 or session.posargs[0] not in PACKAGES or session.posargs[1] not in VERSION_PARTS:
        session.error(f"Usage: ./nox -s release -- {{{','.join(PACKAGES)}}} {{{','.join(VERSION_PARTS)}}}")
    package, part = session.posargs
    if changes := run_git("status", "--porcelain"):
        session.error(f"The work tree has uncommitted changes. Commit or stash them first:\n{changes}")
    if package != "common":
        _require_released_common(session, package)
    session.install(*get_dependency_group("release"))
    directory, dist = f"packages/{package}", create_scratch_directory(session, "dist")
    base_commit = run_git("rev-parse", "HEAD")
    try:
        session.run("uv", "version", "--frozen", "--bump", part, "--project", directory, external=True)
        version = load_project(package)["version"]
        session.run("towncrier", "build", "--yes", "--config=pyproject.toml", "--dir", directory, "--version", version)
        session.run("uv", "build", "--quiet", "--no-sources", "-o", dist, directory, external=True)
        session.run("twine", "check", "--strict", *dist.glob("lowerkit*"))
        run_git("commit", "--all", "--message", f"Release lowerkit-{package} {version}")
        run_git("tag", "--annotate", format_tag(package, version), "--message", f"lowerkit-{package} {version}")
    except BaseException:
        run_git("reset", "--hard", base_commit)  # The tree was clean, so this undoes only the release.
        raise
    session.log(f"Built in {dist}. To publish: git push origin HEAD {format_tag(package, version)}")


def test_on_oldest_common(session: nox.Session, vendor: str, common_tag: str) -> None:
    common_wheel = build_wheel(session, "common", extract_tag(session, common_tag))
    test_wheels(session, vendor, [common_wheel, build_wheel(session, vendor)])


def _require_released_common(session: nox.Session, vendor: str) -> None:
    if not (common_tag := find_oldest_common_tag(vendor)):
        session.error(f"{vendor} needs a version of common that is not released. Release common first.")
    if run_git("diff", "--name-only", common_tag, "HEAD", "--", "packages/common/src"):
        try:
            test_on_oldest_common(session, vendor, common_tag)
        except nox.command.CommandFailed:
            session.error(
                f"{vendor} fails its tests on {common_tag}, so it needs a later change in common. "
                f"Release common, and raise the lower bound in packages/{vendor}/pyproject.toml."
            )
