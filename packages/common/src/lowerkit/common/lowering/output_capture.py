"""Capturing the stdout and stderr of Python and native code."""

import contextlib
import ctypes
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import IO

_LOCK = threading.RLock()
"""The descriptors belong to the process, so threads take turns. That also serializes torch.export, which is not
thread-safe."""


class Log:
    """The captured output. `text` can be read during and after the capture."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self._text = file, ""

    @property
    def text(self) -> str:
        if not self._file.closed:
            flush_output()
            self._file.seek(0)
            self._text = self._file.read()
        return self._text


@contextlib.contextmanager
def capture_output(forward: bool = True) -> Iterator[Log]:
    """Capture stdout and stderr. With `forward`, write the captured text to stderr on exit."""
    with _LOCK, tempfile.TemporaryFile("a+", errors="replace") as file:
        flush_output()
        log, saved_descriptors = Log(file), {fd: os.dup(fd) for fd in (1, 2)}
        for fd in saved_descriptors:
            os.dup2(file.fileno(), fd)
        try:
            # The original streams outlive the file, so a library that stores `sys.stdout` can still write to it.
            with contextlib.redirect_stdout(sys.__stdout__), contextlib.redirect_stderr(sys.__stderr__):
                yield log
        finally:
            text = log.text
            for fd, original in saved_descriptors.items():
                os.dup2(original, fd)
                os.close(original)
            if forward:
                sys.stderr.write(text)


def flush_output() -> None:
    """Flush the Python and C output streams."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if stream:
            stream.flush()
    ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)
