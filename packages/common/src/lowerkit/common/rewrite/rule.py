"""The `rule` decorator. A rule is a function that matches at an operator, and returns a replacement or declines."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .ops import get_canonical_op
from .value import Value

ANY = object()
"""Matches every operator: `@rule(ANY)`."""


class Declined(Exception):
    """A rule matched its pattern but cannot apply. A rule returns it, and a decomposition may raise it."""


Replacement = Value | Sequence[Value | None] | Declined | None
"""None means no match. An operator with several results takes one value for each, or None for an unused one."""


def decline(reason: str) -> Declined:
    """Return a match failure. The graph is unchanged, and `reason` appears in the report."""
    return Declined(reason)


@dataclass(frozen=True)
class Rule:
    """A rewrite function, with the operators at which it is tried."""

    function: Callable[..., Any]
    ops: tuple[Any, ...]
    arity: int | None
    dynamic: bool
    in_place: bool

    @functools.cached_property
    def name(self) -> str:
        return self.function.__name__

    @property
    def summary(self) -> str:
        """The first paragraph of the function's docstring."""
        return " ".join((inspect.getdoc(self.function) or "").split("\n\n")[0].split())

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


def rule(*ops: Any, dynamic: bool = False, in_place: bool = False) -> Callable[[Callable[..., Any]], Rule]:
    """Create a rule from `function(edit, *arguments)`, which is tried at each node of `ops` (packets or overloads).

    The function receives as many of the node's arguments as it declares, in schema order; `edit.root` has all of them.
    It is tried on dynamic shapes only with `dynamic`, and must then compare sizes with `is_same_size`. In-place
    operators are functionalized first; with `in_place`, so are those that mutate a model input or buffer.
    """

    def decorate(function: Callable[..., Any]) -> Rule:
        parameters = inspect.signature(function).parameters.values()
        is_variadic = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
        return Rule(
            function, tuple(map(get_canonical_op, ops)), None if is_variadic else len(parameters) - 1, dynamic, in_place
        )

    return decorate
