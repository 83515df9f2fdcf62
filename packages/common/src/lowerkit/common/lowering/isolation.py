"""Running native tools in a subprocess, so that a crash does not end the caller's process."""

import ctypes
import faulthandler
import gc
import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from typing import IO, Any

import torch

from ..errors import LowerkitError, ToolchainError, format_error
from .output_capture import capture_output, flush_output

_PR_SET_PDEATHSIG = 1


def isolated[T](step: str, function: Callable[[], T]) -> T:
    """Run `function` in a forked child and return its pickled result. A crash is a ToolchainError naming `step`."""
    if sys.platform == "win32":
        raise ToolchainError(f"{step} runs in a forked process, which Windows does not support. Use Linux or WSL.")
    with (
        capture_output() as log,
        tempfile.TemporaryFile() as result_file,
        tempfile.TemporaryDirectory() as temporary_directory,
    ):
        parent_pid = os.getpid()
        if (child_pid := os.fork()) == 0:
            _exit_with_parent(parent_pid)
            tempfile.tempdir = os.environ["TMPDIR"] = temporary_directory  # The parent deletes it if the child crashes.
            _run_in_child(function, result_file)
        try:
            status = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
        except BaseException:
            os.kill(child_pid, signal.SIGKILL)
            os.waitpid(child_pid, 0)
            raise
        if status or not os.fstat(result_file.fileno()).st_size:
            cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            log_tail = " | ".join(log.text.strip().splitlines()[-3:])
            raise ToolchainError(f"{step} crashed ({cause}). {log_tail}".strip())
        result_file.seek(0)
        error, result = pickle.load(result_file)
    if error:
        raise error if isinstance(error, LowerkitError) else ToolchainError(f"{step} failed: {error}")
    return result


def _exit_with_parent(parent_pid: int) -> None:
    """Have Linux kill this process when its parent ends. A signal handler could not interrupt a native compiler."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent_pid:
        os._exit(1)


def _run_in_child(function: Callable[[], Any], result_file: IO[bytes]) -> None:
    status = 1
    try:
        faulthandler.disable()  # The parent reports a crash.
        gc.freeze()  # A collection would trigger copy-on-write of the parent's pages.
        torch.set_num_threads(1)  # The parent's OpenMP threads do not survive the fork, so using them deadlocks.
        try:
            payload = pickle.dumps((None, function()))
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            payload = pickle.dumps((error if isinstance(error, LowerkitError) else format_error(error), None))
        result_file.write(payload)
        result_file.flush()
        flush_output()
        status = 0
    finally:
        os._exit(status)
