"""Decomposition of the operators that a backend does not support."""

from collections.abc import Callable

from ..decompositions.composite_ops import decompose_composite_op
from ..rewrite import ANY, Editor, Replacement, Rule, rule


def create_decomposition_rule(is_supported: Callable[[Editor], bool], name: str = "decompose_unsupported_op") -> Rule:
    """Return a rule called `name` that decomposes each root for which `is_supported(edit)` is false."""

    def decompose_op(edit: Editor) -> Replacement:
        """Replace an operator that the backend does not support with its PyTorch decomposition.

        Later rules and the quantizer then process the resulting nodes.
        """
        return None if is_supported(edit) else decompose_composite_op(edit)

    decompose_op.__name__ = name
    return rule(ANY)(decompose_op)
