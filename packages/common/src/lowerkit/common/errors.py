"""The exceptions that lowerkit raises. Each message names the cause and, if there is one, the fix."""

import difflib
import shlex
import sys
from collections.abc import Iterable, Sequence
from typing import Any

TOOLCHAIN_PYTHON = (3, 14)
"""The newest Python for which the toolchains of Qualcomm and Arm have wheels."""


class LowerkitError(RuntimeError):
    """The base class of lowerkit's exceptions."""

    log = ""
    """The output of the vendor's tools up to the error."""


class InputError(LowerkitError, ValueError):
    """A model, file or option is invalid."""


class RewriteError(LowerkitError):
    """A rule or a pipeline violated an invariant of the engine."""


class ToolchainError(LowerkitError):
    """A vendor's tool is missing, rejected the model, or crashed."""


class AccuracyError(LowerkitError):
    """The lowered model is below the accuracy floor, or loses more than `max_accuracy_drop`."""

    lowered: Any = None
    """The rejected model, for its `report` and `layers()`. It is not pickled with the error."""

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), self.args


class AccuracyWarning(UserWarning):
    """The lowered model is below the default accuracy floor, and only `min_sqnr` lets it pass."""


def resolve_name(kind: str, value: Any, names: Iterable[str]) -> str:
    """Return the entry of `names` that equals `value` ignoring case, or raise InputError."""
    names_by_key = {name.lower(): name for name in names}
    if (key := str(value).strip().lower()) in names_by_key:
        return names_by_key[key]
    if len(names_by_key) <= 6:
        raise InputError(
            f"Unknown {kind}: '{value}'. Choose from: {', '.join(names_by_key.values()) or 'there are none'}."
        )
    nearest = ", ".join(names_by_key[name] for name in difflib.get_close_matches(key, names_by_key, n=4, cutoff=0))
    raise InputError(f"Unknown {kind}: '{value}'. The nearest are: {nearest}.")


def describe_missing_wheels(requirements: Sequence[str]) -> str:
    """Return the sentence that tells the user how to install the toolchain wheels in `requirements`."""
    if sys.version_info[:2] <= TOOLCHAIN_PYTHON:
        return f"Run `{shlex.join(['pip', 'install', *requirements])}`."
    current, supported = (f"Python {major}.{minor}" for major, minor in (sys.version_info[:2], TOOLCHAIN_PYTHON))
    return f"There is no wheel of {', '.join(requirements)} for {current}. Run `lower` on {supported}, which has one."


def format_error(error: BaseException) -> str:
    """Return the root cause of `error` as one line."""
    while error.__cause__ and not isinstance(error, LowerkitError):
        error = error.__cause__
    text = " ".join(str(error).strip().split("\n\n")[0].split())[:500]
    return text if isinstance(error, LowerkitError) else f"{type(error).__name__}: {text}"
