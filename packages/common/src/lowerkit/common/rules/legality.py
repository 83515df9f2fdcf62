"""A check of the graph against the target's capabilities."""

from typing import override

import torch

from ..rewrite import Call, Capabilities, GraphModulePass, Journal, aten
from ..rewrite.ops import get_op_name
from ..rewrite.region import Region
from ..rewrite.statistics import Event

_WHERE_OPS = (aten.where, aten.masked_fill)
_GATHER_OPS = (aten.gather, aten.index_select, aten.index.Tensor, aten.embedding)


class CheckLegality(GraphModulePass):
    """Reports each non-constant node that the target's capabilities exclude. It does not change the graph."""

    @override
    def apply(self, region: Region, journal: Journal) -> bool:
        for node in region.graph.nodes:
            call = Call(node, region)
            if node.op == "call_function" and (reason := _describe_violation(call, region.context.target)):
                journal.events[Event(self.name, False, reason, call.source)] = 1
        for subregion in region.subregions():
            self.apply(subregion, journal)
        return False


def _describe_violation(call: Call, target: Capabilities) -> str | None:
    """Return why `target` does not support `call`, or None if it does or the call is constant."""
    tensors = [x for x in (call.output, *call.operands) if x.is_tensor]
    if all(x.is_constant for x in tensors):
        return None
    rank = max(x.rank for x in tensors)
    if target.max_rank is not None and rank > target.max_rank:
        violation = f"has a tensor of rank {rank}, and target {target.name} declares max_rank={target.max_rank}"
    elif not target.has_select and call.is_a(*_WHERE_OPS):
        violation = f"selects by a condition, and target {target.name} declares has_select=False"
    elif not target.has_gather and call.is_a(*_GATHER_OPS):
        violation = f"gathers by index, and target {target.name} declares has_gather=False"
    elif not target.has_bool and any(x.dtype == torch.bool for x in tensors):
        violation = f"has a tensor of dtype torch.bool, and target {target.name} declares has_bool=False"
    else:
        return None
    return f"{get_op_name(call.op)} {violation}"
