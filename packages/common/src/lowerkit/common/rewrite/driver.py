"""The worklist driver, which applies rules until none matches."""

import collections
import heapq
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from ..errors import InputError, RewriteError
from .editor import Editor
from .functionalization import functionalize, inline_blocks
from .ops import aten, get_canonical_op, get_packet
from .precision import Precision
from .provenance import get_source_line
from .region import Region
from .rule import ANY, Declined, Rule
from .statistics import Event, Journal
from .transaction import erase_if_dead
from .value import Call, Value

_CONTIGUOUS = torch.contiguous_format
_DYNAMIC_SHAPE_REASON = "the rule requires fixed sizes, but an operand or result has a dynamic dimension"


class RuleIndex:
    """The rules for each operator, in priority order."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._rules = list(rules)
        self._rules_by_op: dict[Any, list[Rule]] = {}

    def __getitem__(self, op: Any) -> list[Rule]:
        if op not in self._rules_by_op:
            keys = {op, get_packet(op), ANY}
            self._rules_by_op[op] = [rule for rule in self._rules if not keys.isdisjoint(rule.ops)]
        return self._rules_by_op[op]


def apply_rules(region: Region, rules: Sequence[Rule], journal: Journal, precision: Precision | None = None) -> bool:
    """Rewrite `region` and its subregions, and return whether anything changed.

    With `precision`, the rules see that as the precision of every root, instead of the assigned one.
    """
    index = RuleIndex(rule for rule in rules if rule.name not in region.context.disabled)
    functionalized_count = inline_blocks(region) + functionalize(
        region, lambda op: bool(index[op]), lambda op: any(rule.in_place for rule in index[op])
    )
    changed = _Driver(region, index, journal, precision).run() or bool(functionalized_count)
    if changed:
        _convert_views_to_reshapes(region)
    subregions = list(region.subregions())
    if sum(apply_rules(subregion, rules, journal, precision) for subregion in subregions):
        # Include the unchanged ones, since the branches of one node must return the same strides.
        for subregion in subregions:
            _clone_subgraph_outputs(subregion)
        return True
    return changed


class _Driver:
    """Visits nodes in topological order, so that the operands of a node are rewritten before it."""

    def __init__(self, region: Region, index: RuleIndex, journal: Journal, precision: Precision | None) -> None:
        self.region, self.index, self.journal, self.precision = region, index, journal, precision
        self.queue = [node for node in region.graph.nodes if node.op == "call_function"]
        self.queued = set(self.queue)
        self.max_rewrite_count = 40 * len(self.queue) + 1000
        self.history: list[str] = []
        self.declined: dict[tuple[Node, str], str] = {}
        self.memos: dict[str, dict[Any, Any]] = collections.defaultdict(dict)

    def run(self) -> bool:
        while self.queue and self.journal.count != self.journal.limit:
            node = heapq.heappop(self.queue)
            self.queued.remove(node)
            if node._erased or node in self.region.mutated_aliases or node in self.region.stride_sensitive:
                continue
            if rules := self.index[get_canonical_op(node.target)]:
                edit = Editor(self.region, node, {})
                edit.precision = self.precision or edit.precision
                for rule in rules:
                    if self._try_rule(rule, edit):
                        break
        for (node, rule_name), reason in self.declined.items():
            if not node._erased:
                # Later passes may try the rule again, so count each match failure once.
                self.journal.events[Event(rule_name, False, reason, get_source_line(node))] = 1
        return bool(self.history)

    def _try_rule(self, rule: Rule, edit: Editor) -> bool:
        node, edit.memo, edit.notes = edit.root.node, self.memos[rule.name], []
        if self.region.is_dynamic and not rule.dynamic and not edit.root.has_static_shapes:
            if ANY not in rule.ops:
                self.declined[node, rule.name] = _DYNAMIC_SHAPE_REASON
            return False
        self.region.excludes_dynamic = self.region.is_dynamic and not rule.dynamic
        try:
            touched = self._apply_rule(rule, edit)
        except Declined as failure:
            self.declined[node, rule.name], touched = str(failure), None
        except InputError:
            edit.rollback()
            raise
        except Exception as error:
            location = f" at {line}" if (line := get_source_line(node)) else ""
            raise RewriteError(
                f"Rule '{rule.name}' failed on {node.name}{location}: {error}. Pass its name to `disable` to skip it."
            ) from error
        if touched is None:
            edit.rollback()
            return False
        self._record_rewrite(rule, edit)
        for candidate in touched:
            if candidate.op == "call_function" and not candidate._erased and candidate not in self.queued:
                self.queued.add(candidate)
                heapq.heappush(self.queue, candidate)
        return True

    def _apply_rule(self, rule: Rule, edit: Editor) -> list[Node] | None:
        root = edit.root
        result = rule.function(edit, *(root.args[: rule.arity] if rule.arity != 0 else ()))
        if isinstance(result, Declined):
            raise result
        if result is None:
            return None
        if isinstance(result, Value):
            edit.replace(root.output, result)
        elif not result and not root.node.users:
            operands = root.node.all_input_nodes
            self.region.graph.erase_node(root.node)
            return [affected for operand in operands for affected in erase_if_dead(operand, self.region)]
        else:
            for item in root.node.users:
                edit.replace(Value(item, self.region), result[item.args[1]])
        return edit.commit() if edit.has_changes else None

    def _record_rewrite(self, rule: Rule, edit: Editor) -> None:
        self.journal.record(Event(rule.name, True, "; ".join(edit.notes), edit.root.source))
        self.history.append(rule.name)
        if len(self.history) > self.max_rewrite_count:
            rule_names = ", ".join(sorted(set(self.history[-100:])))
            raise RewriteError(f"The rewrite does not converge. These rules keep firing: {rule_names}.")


def _convert_views_to_reshapes(region: Region) -> None:
    """Replace `view` with `reshape`, since a replacement may have strides on which `view` fails."""
    for node in region.graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default) and node not in region.mutated_aliases:
            node.target = aten.reshape.default
        elif node.target is aten.view_as.default and node not in region.mutated_aliases:
            node.target = aten.reshape_as.default


def _clone_subgraph_outputs(region: Region) -> None:
    """Clone the outputs of `region`: control flow requires contiguous outputs that alias no operand or other output."""
    output = region.graph.output_node()
    edit = Editor(region, output, {})

    def clone_output(node: Node) -> Node:
        value = Value(node, region)
        is_cloned = node.op == "call_function" and (region.is_edge or node.kwargs.get("memory_format") is _CONTIGUOUS)
        if not value.is_tensor or is_cloned:
            return node
        edit.root = Call(node, region)
        return edit.call(aten.clone, value, memory_format=_CONTIGUOUS).node

    output.args = torch.fx.map_arg(output.args, clone_output)
    region.store.module.recompile()  # type: ignore[operator]
