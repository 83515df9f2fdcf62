"""Converting in-place updates to functional operators, so that rules can match them."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.fx import Node

from ..compat import HigherOrderOperator, OpOverload
from .alias_analysis import AliasSet
from .constant_stores import get_subgraphs
from .editor import Editor
from .ops import aten, get_canonical_op, get_op_name, get_schema_arguments, unbind_arguments
from .region import Region
from .rule import Declined
from .shape_inference import is_same_shape
from .transaction import erase_if_dead
from .value import Call, Value

_ORDER_PRESERVING_VIEWS = (
    *(aten.reshape, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze, aten.view_as, aten.reshape_as),
    *(aten.alias, aten.detach, aten.contiguous, aten.to, aten.type_as, aten.dropout),
)
_SELF_INVERSE_VIEWS = (aten.transpose, aten.t, aten.mT, aten.swapaxes)
_SCATTER_BY_VIEW = {"slice": aten.slice_scatter, "select": aten.select_scatter, "diagonal": aten.diagonal_scatter}


@cache
def get_functional_variant(op: Any) -> OpOverload | None:
    """Return the out-of-place overload of `op`: `add` for `add_`, and `__and__` for `__iand__`."""
    if not isinstance(op, OpOverload) or {torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded} & {*op.tags}:
        return None
    name = op._opname
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    candidates = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    functional = (candidate for candidate in candidates if not candidate._schema.is_mutable)
    return next((variant for variant in functional if _get_argument_types(variant) == _get_argument_types(op)), None)


def inline_blocks(region: Region) -> int:
    """Inline the `no_grad` blocks and the disabled `autocast` blocks, and return their count."""
    count = 0
    while blocks := [node for node in region.graph.nodes if _is_inlinable_block(node)]:
        for node in blocks:
            edit = Editor(region, node, {})
            start = next(i for i, arg in enumerate(node.args) if isinstance(arg, Node) and arg.op == "get_attr")
            results = edit.splice(get_subgraphs(node, region.store)[0], *node.args[start + 1 :])
            for item in list(node.users):
                item.replace_all_uses_with(results[item.args[1]].node)
                region.graph.erase_node(item)
            module = node.args[start]
            region.graph.erase_node(node)
            erase_if_dead(module, region)
        count += len(blocks)
        region.analyze()
    return count


def functionalize(region: Region, has_rule: Callable[[Any], bool], has_in_place_rule: Callable[[Any], bool]) -> int:
    """Functionalize each alias set that involves an operator with a rule, and return the count of such sets.

    `has_rule` applies to intermediate tensors, and `has_in_place_rule` to model inputs and buffers.
    """
    count = 0
    for alias_set in region.alias_sets:
        if alias_set.base.op == "call_function" and has_rule(get_canonical_op(alias_set.base.target)):
            for writer in alias_set.writers:
                _canonicalize_fill_diagonal(Call(writer, region))
        variants = {writer: get_functional_variant(writer.target) for writer in alias_set.writers}
        if alias_set.base.op != "call_function":
            matched_writers = [writer for writer, variant in variants.items() if variant and has_in_place_rule(variant)]
            for writer in matched_writers:
                _convert_to_copy(region, writer)
            count += bool(matched_writers)
        elif all(variants.values()) and region.stride_sensitive.isdisjoint(alias_set.members):
            involved = [*variants.values(), *(get_canonical_op(member.target) for member in alias_set.members)]
            count += any(map(has_rule, involved)) and _Functionalizer(region, alias_set).run()
    if count:
        region.analyze()
    return count


def functionalize_buffer_mutations(region: Region) -> bool:
    """Reduce the in-place updates of each input and buffer to one trailing `copy_`. Return whether any changed."""
    changed = bool(inline_blocks(region))
    for alias_set in region.alias_sets:
        can_functionalize = (
            all(get_functional_variant(writer.target) for writer in alias_set.writers)
            and alias_set.base.op == "placeholder"
        )
        if (
            can_functionalize
            and region.stride_sensitive.isdisjoint(alias_set.members)
            and not has_single_trailing_copy(region, alias_set)
        ):
            functionalizer, edit = _Functionalizer(region, alias_set), Editor(region, region.graph.output_node(), {})
            if functionalizer.run():
                edit.call(aten.copy_.default, Value(alias_set.base, region), functionalizer.current[alias_set.base])
                changed = True
    if changed:
        region.analyze()
    return changed


class _Functionalizer:
    """Gives each writer of an alias set a new version of the base, and each user the views of the latest version."""

    def __init__(self, region: Region, alias_set: AliasSet) -> None:
        self.region, self.alias_set, self.members = region, alias_set, set(alias_set.members)
        self.current = {member: Value(member, region) for member in alias_set.members}

    def run(self) -> bool:
        alias_set = self.alias_set
        edit = Editor(self.region, alias_set.base, {})
        users = {user for member in self.members for user in member.users} - self.members
        rewired = []
        try:
            for node in sorted(users | {*alias_set.writers}):
                edit.root = Call(node, self.region)
                with edit.inserting_before(edit.root):
                    if node in alias_set.writers:
                        self._emit_new_version(edit)
                    else:
                        stale = [operand for operand in node.all_input_nodes if operand in self.members]
                        rewired += [(node, operand, self._get_current_value(edit, operand).node) for operand in stale]
        except Declined:
            edit.rollback()
            return False
        for user, old, new in rewired:
            user.replace_input_with(old, new)
        for alias in sorted(alias_set.parents, reverse=True):
            if not alias.users:
                self.region.graph.erase_node(alias)
        return True

    def _get_current_value(self, edit: Editor, member: Node) -> Value:
        if member not in self.current:
            parent = self.alias_set.parents[member]
            if member in self.alias_set.writers:
                return self._get_current_value(edit, parent)
            if isinstance(parent.meta["val"], list | tuple):
                self.current[member] = self._get_current_value(edit, parent)[member.args[1]]  # type: ignore[index]
            else:
                self.current[member] = self._reemit_node(edit, member, get_canonical_op(member.target))
        return self.current[member]

    def _reemit_node(self, edit: Editor, node: Node, op: Any) -> Any:
        def get_operand(operand: Node) -> Any:
            return self._get_current_value(edit, operand) if operand in self.members else operand

        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), get_operand)
        return edit.call(op, *args, **kwargs)

    def _emit_new_version(self, edit: Editor) -> None:
        writer = edit.root.node
        member = self.alias_set.parents[writer]
        written = self._reemit_node(edit, writer, get_functional_variant(writer.target))
        new = edit.cast(written, Value(member, self.region).dtype)
        versions = {member: new}
        while member is not self.alias_set.base:
            parent = self.alias_set.parents[member]
            if member not in self.alias_set.writers:
                get_parent = partial(self._get_current_value, edit, parent)
                new = _scatter_into_parent(edit, Call(member, self.region), get_parent, new)
            member = parent
            versions[member] = new
        self.current = versions


def _scatter_into_parent(edit: Editor, view: Call, get_parent: Callable[[], Value], new: Value) -> Value:
    """Return the value of the parent of `view` after `view` is assigned `new`."""
    if scatter := _SCATTER_BY_VIEW.get(get_op_name(view.op)):
        return edit.call(scatter, get_parent(), new, *view.args[1:])
    if view.is_a(*_ORDER_PRESERVING_VIEWS):
        return edit.reshape(new, view.input.shape)
    if view.is_a(*_SELF_INVERSE_VIEWS):
        return edit.rebuild(view, new)
    if view.is_a(aten.permute):
        return edit.permute(new, [view.dims.index(axis) for axis in range(new.rank)])
    raise Declined


def has_single_trailing_copy(region: Region, alias_set: AliasSet) -> bool:
    """Return whether the only update of `alias_set` is a full `copy_` to its base, after all other users."""
    first = Call(alias_set.writers[0], region)
    if not (first.op is aten.copy_.default and first.input.node is alias_set.base and isinstance(first.src, Value)):
        return False
    is_used_later = any(user > first.node for member in alias_set.members for user in member.users)
    return (
        not is_used_later and first.src.dtype == first.input.dtype and is_same_shape(first.src.shape, first.input.shape)
    )


def _convert_to_copy(region: Region, writer: Node) -> None:
    """Replace `x.f_()` with `x.copy_(x.f())`."""
    edit = Editor(region, writer, {})
    variant: Any = get_functional_variant(writer.target)
    args, kwargs = unbind_arguments(
        variant, dict(zip((name for name, _, _ in get_schema_arguments(variant)), edit.root.args))
    )
    writer.args, writer.kwargs = (writer.args[0], edit.call(variant, *args, **kwargs).node), {}
    writer.target = aten.copy_.default


def _canonicalize_fill_diagonal(call: Call) -> None:
    """Replace `fill_diagonal_` of a matrix, which has no functional variant, with `masked_fill_`."""
    if call.is_a(aten.fill_diagonal_) and call.input.rank == 2 and not call.wrap and call.has_static_shapes:
        diagonal = Editor(call.region, call.node, {}).constant(torch.eye(*call.input.shape, dtype=torch.bool))
        call.node.args, call.node.kwargs = (call.input.node, diagonal.node, call.fill_value), {}
        call.node.target = aten.masked_fill_.Scalar


def _is_inlinable_block(node: Node) -> bool:
    name = node.target.name() if isinstance(node.target, HigherOrderOperator) else ""
    return name == "wrap_with_set_grad_enabled" or (name == "wrap_with_autocast" and not node.args[2])


def _get_argument_types(op: OpOverload) -> list[str]:
    return [str(argument.type) for argument in op._schema.arguments]
