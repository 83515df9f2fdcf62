"""The installed vendor packages, found through their entry points."""

import re
from collections.abc import Sequence
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from ..errors import InputError, ToolchainError, format_error

if TYPE_CHECKING:
    from ..lowering.vendor import Vendor

ENTRY_POINT_GROUP = "lowerkit.vendors"


def list_installed_vendors(requested: Sequence[str] = ()) -> list[str]:
    """Return the `requested` vendor names in lowercase, or all installed ones if it is empty."""
    names = sorted(entry_points(group=ENTRY_POINT_GROUP).names)
    for name in requested:
        if name.lower() not in names:
            package = f"lowerkit-{name.lower()}" if re.fullmatch(r"\w+", name) else "a vendor package"
            installed_text = f"Installed: {', '.join(names)}." if names else "None is installed."
            raise InputError(
                f"No vendor '{name}' is installed. {installed_text} Pass VENDOR:TARGET, or install {package}."
            )
    if not names:
        raise InputError("No vendor is installed. Install a vendor package; lowerkit-common has no backend.")
    return [name.lower() for name in requested] or names


def load_vendor(name: str) -> Vendor:
    (name,) = list_installed_vendors([name])
    try:
        return entry_points(group=ENTRY_POINT_GROUP)[name].load()
    except Exception as error:
        raise ToolchainError(
            f"The {name} package cannot be imported ({format_error(error)}). Run: lowerkit doctor"
        ) from error
