"""The registry of Edge passes, each with its phase and its minimum opt level."""

from collections.abc import Callable
from dataclasses import dataclass

from lowerkit.common.errors import InputError, resolve_name

OPT_LEVELS = range(5)
PHASES = ("initialize", "remove", "reorder", "fuse", "replace", "simplify", "finalize", "type dispatch")


@dataclass(frozen=True)
class CadencePassAttribute:
    """The conditions and the position at which a pass runs."""

    opt_level: int | None = None
    """The lowest opt level that runs the pass. With None, it runs only if `enable` names it."""
    debug_pass: bool = False
    """Whether only a filter with `debug=True` selects the pass."""
    phase: str = "fuse"
    """One of `PHASES`. Within a phase, passes run in registration order."""

    def __post_init__(self) -> None:
        if self.opt_level is not None:
            _require_opt_level(self.opt_level)
        object.__setattr__(self, "phase", resolve_name("phase", self.phase, PHASES))


ALL_CADENCE_PASSES: dict[type, CadencePassAttribute] = {}


def register_cadence_pass[PassType: type](attribute: CadencePassAttribute) -> Callable[[PassType], PassType]:
    """Return a class decorator that adds a `CadencePass`, or any ExecuTorch pass, to the Edge pipeline."""
    if not isinstance(attribute, CadencePassAttribute):
        raise InputError("Register a pass with @register_cadence_pass(CadencePassAttribute(opt_level=...)).")

    def register(cls: PassType) -> PassType:
        ALL_CADENCE_PASSES[cls] = attribute
        return cls

    return register


def get_passes_in_default_order() -> list[type]:
    """Return the registered passes of every opt level, in execution order."""
    return sorted(ALL_CADENCE_PASSES, key=lambda cls: PHASES.index(ALL_CADENCE_PASSES[cls].phase))


def create_cadence_pass_filter(opt_level: int, debug: bool = False) -> Callable[[type], bool]:
    """Return a predicate that is true for the passes that run at `opt_level`."""
    _require_opt_level(opt_level)

    def is_selected(cls: type) -> bool:
        attribute = ALL_CADENCE_PASSES.get(cls, CadencePassAttribute())
        is_in_level = attribute.opt_level is not None and attribute.opt_level <= opt_level
        return is_in_level and (debug or not attribute.debug_pass)

    return is_selected


def _require_opt_level(opt_level: object) -> None:
    if type(opt_level) is not int or opt_level not in OPT_LEVELS:
        raise InputError(
            f"Unknown opt level: {opt_level!r}. Choose from {OPT_LEVELS[0]} (legalization only) to {OPT_LEVELS[-1]}."
        )
