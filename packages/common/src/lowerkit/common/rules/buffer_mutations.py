"""Functionalization of the buffers that a model mutates."""

from typing import override

from ..rewrite import GraphModulePass, Journal
from ..rewrite.functionalization import functionalize_buffer_mutations
from ..rewrite.region import Region


class FunctionalizeBufferMutations(GraphModulePass):
    """Replaces the in-place updates of each buffer with functional operators and one final copy into the buffer.

    A quantizer inserts a copy after a view, so an update through the view would not reach the buffer.
    """

    @override
    def apply(self, region: Region, journal: Journal) -> bool:
        return functionalize_buffer_mutations(region)
