"""The toolchain versions that each workaround is needed for."""

import dataclasses
from collections.abc import Callable
from typing import Any

from packaging.specifiers import SpecifierSet

from lowerkit.common.rewrite import Pass, Rule

from ..compat import EXECUTORCH_VERSION


@dataclasses.dataclass(frozen=True)
class AffectedVersions:
    """The versions that have a defect. An empty specifier matches every version."""

    executorch: SpecifierSet
    qnn_sdk: SpecifierSet


WORKAROUNDS: dict[str, AffectedVersions] = {}
"""The affected versions, by the name of the rule or pass."""


def affects[T: Rule | type[Pass]](*, executorch: str = "", qnn_sdk: str = "") -> Callable[[T], T]:
    """Register a workaround for a defect in the given versions of ExecuTorch's backend or of the QNN SDK.

    A rule matches no operator if the installed ExecuTorch is unaffected. `qnn_sdk` never deactivates a rule, because
    the SDK that will compile a prepared program is unknown.
    """
    versions = AffectedVersions(SpecifierSet(executorch), SpecifierSet(qnn_sdk))

    def register_workaround(workaround: Any) -> Any:
        is_rule = isinstance(workaround, Rule)
        WORKAROUNDS[workaround.name if is_rule else workaround.__name__] = versions
        if is_rule and EXECUTORCH_VERSION not in versions.executorch:
            return dataclasses.replace(workaround, ops=())
        return workaround

    return register_workaround
