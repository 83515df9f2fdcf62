"""The HTP emulator, in a subprocess that persists between runs."""

import faulthandler
import multiprocessing
import pickle
import signal
import weakref
from collections.abc import Sequence
from multiprocessing.connection import Connection

import torch

from lowerkit.common.errors import ToolchainError, format_error
from lowerkit.common.lowering.runtime import RuntimeSimulator

_TOOL_NAME = "Qualcomm's HTP emulator"


class Emulator:
    """Runs the methods of a `.pte`, and keeps their mutable buffers between calls."""

    def __init__(self, pte: bytes) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, child_pipe = context.Pipe()
        self._process = context.Process(target=_serve_requests, args=(pte, child_pipe, self._pipe), daemon=True)
        self._process.start()
        child_pipe.close()
        self._finalizer = weakref.finalize(self, _terminate_process, self._process)

    def __call__(self, method: str, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if not self._finalizer.alive:
            raise ToolchainError(f"{_TOOL_NAME} terminated during an earlier run and lost its state. Call reset().")
        try:
            # The standard pickler, since multiprocessing's would move the caller's tensors into shared memory.
            self._pipe.send_bytes(pickle.dumps((method, [x.detach().clone() for x in inputs])))
            error, outputs = pickle.loads(self._pipe.recv_bytes())
        except EOFError, ConnectionError:
            self._finalizer()
            exit_code = self._process.exitcode or 0
            cause = signal.Signals(-exit_code).name if exit_code < 0 else f"exit code {exit_code}"
            raise ToolchainError(f"{_TOOL_NAME} crashed while it ran '{method}' ({cause}).") from None
        except BaseException:
            self._finalizer()  # Otherwise the next call would receive the response to this one.
            raise
        if error:
            raise ToolchainError(f"{_TOOL_NAME} failed to run '{method}': {error}")
        return outputs


def _serve_requests(pte: bytes, pipe: Connection, parent_pipe: Connection) -> None:
    parent_pipe.close()
    faulthandler.disable()  # The parent reports a crash.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)
    simulator = RuntimeSimulator(pte)
    while True:
        try:
            request = pickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        try:
            pipe.send_bytes(pickle.dumps((None, simulator(*request))))
        except Exception as error:
            pipe.send_bytes(pickle.dumps((format_error(error), None)))


def _terminate_process(process: multiprocessing.process.BaseProcess) -> None:
    # A later fork inherits this finalizer, but not the process.
    if process in multiprocessing.active_children():
        process.kill()
        process.join()
