"""Adding, replacing and erasing nodes as one transaction."""

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from ..compat import HigherOrderOperator, OpOverload, is_marked_side_effectful, pytree
from ..errors import RewriteError
from .merge import merge_decomposed_graph
from .ops import aten, bind_arguments, get_canonical_op, get_default_overload, get_edge_op, is_view, unbind_arguments
from .provenance import copy_provenance
from .region import Region
from .rule import decline
from .shape_inference import TensorType, create_fake_like, infer_result, is_same_shape
from .value import Call, Value


class GraphTransaction:
    """The edits of one rule at one node, which are committed or rolled back together."""

    def __init__(self, region: Region, root: Node) -> None:
        self.region = region
        self.root = Call(root, region)
        """The node at which the rule matches."""
        self.created: list[Node] = []
        self._insertion_point = root
        self._origin: Node | None = None
        self._updates: dict[Node, dict[str, Any]] = {}
        self._replacements: list[tuple[Node, Node]] = []
        self._metadata: list[tuple[Node, str, Any]] = []

    def call(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Emit `op` in the graph's dialect, and return a Value, or a tuple of them for several results.

        A packet resolves to its `Tensor` overload, or else its default one. A tensor argument becomes a constant.
        """
        node = self._emit_node(
            get_default_overload(op),
            self._unwrap_argument(args),
            {k: self._unwrap_argument(v) for k, v in kwargs.items()},
        )
        if isinstance(results := node.meta["val"], list | tuple):
            return tuple(self._wrap_node(self._emit_node(operator.getitem, [node, i], {})) for i in range(len(results)))
        return self._wrap_node(node)

    def call_custom_op(self, op: Any, shape: Sequence[int], dtype: torch.dtype, /, *args: Any) -> Value:
        """Emit a custom operator whose result has `shape` and `dtype`, without running its meta kernel."""
        return self._wrap_node(
            self._emit_node(get_default_overload(op), self._unwrap_argument(args), {}, TensorType(tuple(shape), dtype))
        )

    def rebuild(self, call: Call, /, *leading: Any, **changed: Any) -> Any:
        """Emit a copy of `call` with its provenance. `leading` and `changed` override arguments by index and name."""
        args, kwargs = unbind_arguments(call.op, call.bound | dict(zip(call.bound, leading)) | changed)
        with self.inheriting_from(call):
            return self.call(call.op, *args, **kwargs)

    def update_arguments(self, call: Call, /, **changed: Any) -> None:
        """Change arguments of `call` in place on commit. Its values may change, but not its shape or dtype.

        This is for transforms that change several calls at once. It invalidates all calibration ranges and samples.
        """
        arguments = {name: self._unwrap_argument(argument) for name, argument in changed.items()}
        self._updates.setdefault(call.node, {}).update(arguments)

    def constant(self, data: Any, dtype: torch.dtype | None = None, *, shared: bool = True) -> Value:
        """Store `data` as a constant. With `shared`, equal matrices are stored once, and so share an observer."""
        tensor = torch.as_tensor(data, dtype=dtype).detach()
        node = self.region.add_constant(_make_storable(tensor), shared)
        self.created.append(node)
        return self._wrap_node(node)

    def splice(self, module: GraphModule, *operands: Any) -> list[Any]:
        """Inline the graph of `module` with `operands` as its inputs, and return its outputs."""
        placeholders = module.graph.find_nodes(op="placeholder")
        remap: dict[Any, Any] = {
            node.name: self._unwrap_argument(operand) for node, operand in zip(placeholders, operands)
        }
        for node in module.graph.find_nodes(op="get_attr"):
            if isinstance(attribute := operator.attrgetter(node.target)(module), torch.Tensor):
                remap[node] = self.constant(attribute).node
        mapped = set(remap)
        merge_decomposed_graph(
            remap, self._insertion_point, self.region.graph, module, lambda node: node not in mapped, lambda *_: None
        )
        for original in module.graph.nodes:
            if original.op == "call_function":
                # The stack trace of an inlined node is more specific than that of the block.
                self._register_node(remap[original], original if original.meta.get("stack_trace") else self.root.node)
        results = pytree.tree_leaves(module.graph.output_node().args[0])
        return [self._wrap_node(remap[result]) if isinstance(result, Node) else result for result in results]

    @contextmanager
    def inserting_before(self, anchor: Value | Call) -> Iterator[None]:
        """Emit nodes before `anchor` instead of before the root."""
        previous, self._insertion_point = self._insertion_point, anchor.node
        try:
            yield
        finally:
            self._insertion_point = previous

    @contextmanager
    def inheriting_from(self, call: Call) -> Iterator[None]:
        """Give emitted nodes the source line, module path and precision of `call` instead of the root's."""
        previous, self._origin = self._origin, call.node
        try:
            yield
        finally:
            self._origin = previous

    def replace(self, old: Value, new: Value) -> None:
        """Replace all uses of `old` with `new` on commit. The driver does this for a rule's return value."""
        if old.is_tensor and not (is_same_shape(old.shape, new.shape) and old.dtype == new.dtype):
            raise RewriteError(f"it replaces {old.dtype}{list(old.shape)} with {new.dtype}{list(new.shape)}")
        if old == new:
            return
        if self._would_alias(old, new):
            if get_canonical_op(old.node.target) in _CLONE_OPS and old.node.args[0] is new.node:
                return
            with self.inserting_before(Value(max(old.node, new.node).next, self.region)):
                new = self.call(aten.clone, new)
        self._replacements.append((old.node, new.node))

    def set_metadata(self, x: Value, key: str, value: Any) -> None:
        """Set `meta[key]` of an existing node, once the transaction commits."""
        self._metadata.append((x.node, key, value))

    @property
    def has_changes(self) -> bool:
        return bool(self._replacements or self._updates)

    def commit(self) -> list[Node]:
        """Apply the replacements and metadata, and return the nodes that the driver must revisit."""
        touched = list(self.created)
        for node, key, value in self._metadata:
            node.meta[key] = value
        previous_operands = [operand for node in self._updates for operand in node.all_input_nodes]
        for node, changed in self._updates.items():
            op = get_canonical_op(node.target)
            args, node.kwargs = unbind_arguments(op, bind_arguments(op, node.args, node.kwargs) | changed)
            node.args = tuple(args)
            touched.append(node)
        if self._updates:
            self.region.invalidate_profile()
        for old, new in self._replacements:
            users = [user for user in old.users if user not in self.created and user is not new]
            if any(user < new for user in users):
                raise RewriteError(f"'{new}' would be used before it is computed")
            for user in users:
                user.replace_input_with(old, new)
            self._propagate_analysis(old, new, users)
            touched += [new, *users]
        for node in [*(old for old, _ in self._replacements), *previous_operands, *reversed(self.created)]:
            touched += erase_if_dead(node, self.region)
        return touched

    def rollback(self) -> None:
        """Erase the emitted nodes, and discard the pending replacements and metadata."""
        for node in reversed(self.created):
            erase_if_dead(node, self.region, among=self.created)
        self.created, self._replacements, self._metadata, self._updates = [], [], [], {}

    def _propagate_analysis(self, old: Node, new: Node, users: Sequence[Node]) -> None:
        ranges = self.region.profile.ranges
        if old in ranges:
            ranges.setdefault(new, ranges[old])
        pending = list(users) if self.region.is_constant(new) else []
        while pending:
            if self.region.classify(user := pending.pop()):
                pending += user.users

    def _would_alias(self, old: Value, new: Value) -> bool:
        """Return whether the replacement would alias memory that is mutated later, or that the caller owns."""
        if not old.is_tensor or old.node in self.region.mutated_aliases:
            return False
        if any(isinstance(user.target, HigherOrderOperator) and user in new.node.users for user in old.node.users):
            return True  # Control flow cannot be retraced with one tensor as two operands.
        is_input = new.node.op == "placeholder" and not new.is_constant
        return new.node in self.region.mutated_aliases or (old.is_output and (is_input or new.is_output))

    def _emit_node(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: TensorType | None = None
    ) -> Node:
        graph = self.region.graph
        with graph.inserting_before(self._insertion_point):
            node = graph.call_function(op, tuple(args), kwargs)
        self._register_node(node, self._origin or self.root.node, result)
        return node

    def _register_node(self, node: Node, origin: Node, result: TensorType | None = None) -> None:
        region, op = self.region, get_canonical_op(node.target)
        self.created.append(node)
        if not isinstance(op, HigherOrderOperator):
            node.target = get_edge_op(op) if region.is_edge else op
            val = (
                create_fake_like(result, region.mode)
                if result
                else infer_result(op, node.args, node.kwargs, region.mode)
            )
            node.meta["val"] = val
        copy_provenance(node, origin)
        if (is_view(op) or op is operator.getitem) and node.args[0] in region.mutated_aliases:
            region.mutated_aliases.add(node)
        region.classify(node)

    def _wrap_node(self, node: Node) -> Value:
        return Value(node, self.region)

    def _unwrap_argument(self, arg: Any) -> Any:
        if isinstance(arg, Value):
            return arg.node
        if isinstance(arg, list | tuple):
            return [self._unwrap_argument(item) for item in arg]
        if isinstance(arg, torch.Tensor):
            return self.constant(arg).node
        return self._emit_size(arg.node.expr) if isinstance(arg, torch.SymInt) else arg

    def _emit_size(self, expr: sympy.Expr) -> Node | int:
        """Emit nodes that compute the symbolic size `expr` from tensors that have it as a dimension."""
        if expr.is_Integer:
            return int(expr)
        for node in [*self.root.node.all_input_nodes, *self.region.graph.find_nodes(op="placeholder")]:
            val = node.meta.get("val")
            if isinstance(val, torch.SymInt) and val.node.expr == expr:
                return node
            for axis, size in enumerate(val.shape if isinstance(val, torch.Tensor) else ()):
                if isinstance(size, torch.SymInt) and size.node.expr == expr:
                    return self._emit_node(aten.sym_size.int, [node, axis], {})
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
            combine, parts = operator.mul, [expr.base] * int(expr.exp)
        elif expr.is_Mul or expr.is_Add:
            combine, parts = (operator.mul if expr.is_Mul else operator.add), list(expr.args)
        else:
            raise decline(f"the dynamic size {expr} cannot be computed from the operands")
        return functools.reduce(lambda a, b: self._emit_node(combine, [a, b], {}), map(self._emit_size, parts))


_CLONE_OPS = (aten.clone.default, torch.ops.dim_order_ops._clone_dim_order.default)
_SHARED_VIEW_BYTES = 1 << 20


def _make_storable(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor` as contiguous. A large transposed weight stays a view, since a copy would double its memory."""
    covers_storage = tensor.nbytes == tensor.untyped_storage().nbytes() and 0 not in tensor.stride()
    if covers_storage and tensor.is_contiguous():
        return tensor.view(-1).view(tensor.shape)  # Normalize the strides of unit dims, which set the dim order.
    if covers_storage and tensor.ndim == 2 and tensor.nbytes >= _SHARED_VIEW_BYTES:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def erase_if_dead(node: Node, region: Region, among: Sequence[Node] | None = None) -> list[Node]:
    """Erase `node` if it has no users, then its dead operands. Return the nodes at which rules may now match."""
    pending, affected = [node], []
    while pending:
        node = pending.pop()
        if node._erased or node.op == "placeholder" or (among is not None and node not in among):
            continue
        if node.users:
            # Rules only test for a single user, so removing one of many users enables no match.
            affected += [node, *node.users] if len(node.users) <= 2 else []
        elif node in (among or ()) or not (node in region.writers or _has_side_effect(node)):
            pending += node.all_input_nodes
            region.graph.erase_node(node)
    return affected


def _has_side_effect(node: Node) -> bool:
    op = get_canonical_op(node.target)
    if isinstance(op, OpOverload):
        return not op._schema.returns or op._schema.is_mutable or is_marked_side_effectful(op)
    return node.op != "get_attr" and (node.op != "call_function" or node.is_impure())
