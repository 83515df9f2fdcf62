"""The output of a command: its progress, log file and result."""

import argparse
import json
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import platformdirs

CHECK_FAILED = 1


@dataclass
class Result:
    """The output of a command, as text and as JSON data, with its exit status."""

    text: str
    data: Any
    status: int = 0
    messages: list[str] = field(default_factory=list)
    """Lines for stderr."""


class Terminal:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._notes: list[str] = []

    def __enter__(self) -> Self:
        # Duplicate stderr, which is captured during a command. A spinner thread would not survive the forks.
        self._tty_descriptor = os.dup(2) if os.isatty(2) and not self._arguments.verbose else None
        return self

    def __exit__(self, *error: object) -> None:
        self._write_status("")
        if self._tty_descriptor is not None:
            os.close(self._tty_descriptor)

    def show_stage(self, name: str) -> None:
        self._write_status(f"lowerkit: {name} ...")

    def save_log(self, text: str, show_path: bool) -> None:
        default_path = platformdirs.user_log_path("lowerkit", ensure_exists=True) / f"{self._arguments.command}.log"
        path = Path(self._arguments.log or default_path)
        path.write_text(text, encoding="utf-8")
        if show_path:
            self._notes.append(f"log file: {path}")

    def show_result(self, result: Result) -> None:
        as_json = self._arguments.json
        if text := json.dumps(result.data, indent=2) if as_json else result.text:
            sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
            print(text, flush=True)
        for message in [*result.messages, *([] if as_json else self._notes)]:
            print(f"lowerkit: {message}", file=sys.stderr)

    def _write_status(self, text: str) -> None:
        if self._tty_descriptor is not None:
            os.write(self._tty_descriptor, f"\r\x1b[K{text}".encode())
