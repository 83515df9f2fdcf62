"""The canonicalization and simplification passes that every pipeline runs."""

from collections.abc import Sequence
from typing import override

from ..rewrite import GraphModulePass, Journal, Rule
from ..rewrite.region import Region
from .canonical import CANONICALIZATION_RULES
from .constants import FoldConstants, MergeCommonSubexpressions, RemoveDeadCode
from .views import VIEW_RULES


class Canonicalize(GraphModulePass):
    """Removes dead code and in-place updates, canonicalizes operators, and merges views and duplicate nodes.

    It folds no constants, so later rules still see how a constant was built. `Value.constant` computes one on demand.
    """

    is_simplifying = True
    rules: Sequence[Rule] = (*CANONICALIZATION_RULES, *VIEW_RULES, *MergeCommonSubexpressions.rules)

    @override
    def apply(self, region: Region, journal: Journal) -> bool:
        return super().apply(region, journal) | RemoveDeadCode().apply(region, journal)


class Simplify(Canonicalize, FoldConstants):
    """Canonicalizes, and folds constants."""

    rules = (*Canonicalize.rules, *FoldConstants.rules)
