"""The `lowerkit` command. It imports torch only after the arguments are validated."""

import contextlib
import gc
import importlib
import os
import signal
import sys
import traceback
from collections.abc import Sequence

from ..errors import InputError, LowerkitError
from ..lowering.output_capture import capture_output
from .arguments import create_parser
from .terminal import Result, Terminal

INVALID_INPUT, FAILED, INTERRUPTED = 2, 3, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, and return its exit status."""
    arguments = create_parser().parse_args(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(100_000)  # Otherwise collections during torch's import take a sixth of a short command.
    try:
        with Terminal(arguments) as terminal, capture_output(forward=arguments.verbose) as log:
            try:
                module, function = arguments.handler.split(":")
                terminal.show_stage("starting")
                result = getattr(importlib.import_module(f"{__name__}.{module}"), function)(arguments, terminal)
            except Exception as error:
                sys.stderr.write("" if arguments.verbose else getattr(error, "log", ""))
                traceback.print_exc()
                result = _create_error_result(error)
        if not arguments.verbose and result.status != INVALID_INPUT:
            with contextlib.suppress(OSError):  # The command has already reported a full disk.
                terminal.save_log(log.text, show_path=result.status == FAILED or arguments.command == "lower")
    except KeyboardInterrupt:
        print("lowerkit: interrupted.", file=sys.stderr)
        return INTERRUPTED
    terminal.show_result(result)
    return result.status


def _create_error_result(error: Exception) -> Result:
    if isinstance(error, OSError) and error.errno:
        message = f"{os.strerror(error.errno)}{f': {error.filename}' if error.filename else ''}. No file was replaced."
    else:
        message = str(error) if isinstance(error, LowerkitError) else f"{type(error).__name__}: {error}"
    return Result(
        "", {"error": message}, INVALID_INPUT if isinstance(error, InputError) else FAILED, [f"error: {message}"]
    )
