"""Running the stages of `lower`: timing, progress, captured output and error wrapping."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from ..errors import LowerkitError, ToolchainError, format_error
from .output_capture import capture_output


class StageRunner:
    """Times each stage, captures its output, and wraps toolchain exceptions in a ToolchainError that names it."""

    def __init__(self, vendor: str, on_stage: Callable[[str], None] | None = None, verbose: bool = False) -> None:
        """Without `on_stage`, the current stage is shown on stderr if that is a terminal."""
        self._vendor, self._on_stage, self._verbose = vendor, on_stage, verbose
        self.seconds: dict[str, float] = {}
        self.log = ""

    @contextlib.contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        with self._show_progress(stage), capture_output(forward=self._verbose) as log:
            try:
                yield
            except Exception as error:
                if stage == "export":
                    raise
                if isinstance(error, LowerkitError):
                    error.log = self.log + log.text
                    raise
                failure = ToolchainError(f"{self._vendor} {stage} failed. {format_error(error)}")
                failure.log = self.log + log.text
                raise failure from error
        self.log += log.text
        self.seconds[stage] = round(self.seconds.get(stage, 0) + time.perf_counter() - start, 3)

    @contextlib.contextmanager
    def _show_progress(self, stage: str) -> Iterator[None]:
        if self._on_stage:
            self._on_stage(stage)
        with contextlib.ExitStack() as stack:
            if not (self._on_stage or self._verbose) and sys.stderr.isatty():
                print(f"lowerkit: {stage} ...", end="", file=sys.stderr, flush=True)
                stack.callback(print, "\r\x1b[K", end="", file=sys.stderr, flush=True)
            yield
