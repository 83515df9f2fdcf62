"""A workaround for Cadence's PT2E quantizers, on ExecuTorch 1.5.1 to 1.7."""

from lowerkit.common.rewrite import GraphModulePass, Journal
from lowerkit.common.rewrite.region import Region


class AddSourceFnStack(GraphModulePass):
    """Adds `source_fn_stack`, which only a strict export records. Cadence's quantizers skip nodes that lack it."""

    def apply(self, region: Region, journal: Journal) -> bool:
        for node in region.graph.nodes:
            if node.op == "call_function":
                node.meta.setdefault("source_fn_stack", [(node.name, node.target)])
        return False
