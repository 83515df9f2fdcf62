"""Assigning precisions to nodes by module path."""

from ..rewrite import GraphModulePass, Journal
from ..rewrite.precision import set_node_precision
from ..rewrite.provenance import get_module_path
from ..rewrite.region import Region


class AssignPrecisions(GraphModulePass):
    """Assigns each node the precision of the innermost module that `precision_overrides` names."""

    def apply(self, region: Region, journal: Journal) -> bool:
        context = region.context
        if not context.precision_overrides:
            return False
        for node in region.graph.nodes:
            if node.op == "call_function":
                set_node_precision(node, context.get_module_precision(get_module_path(node)))
        for subregion in region.subregions():
            self.apply(subregion, journal)
        return True
