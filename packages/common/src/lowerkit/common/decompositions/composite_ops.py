"""Inlining PyTorch's decomposition of a composite operator, so that rules and quantizers see its nodes."""

from functools import cache, lru_cache
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from ..compat import (
    DispatchKey,
    FakeTensorMode,
    OpOverload,
    enable_python_dispatcher,
    get_post_autograd_decompositions,
    pytree,
)
from ..rewrite import Editor, Replacement, Value
from ..rewrite.ops import get_canonical_op, unbind_arguments
from ..rewrite.shape_inference import TensorType


def decompose_composite_op(edit: Editor) -> Replacement:
    """Emit the Core ATen decomposition of the root, or return None if it has none that a target can run."""
    root = edit.root
    op = root.op
    if not isinstance(op, OpOverload) or op.namespace != "aten" or op._schema.is_mutable:
        return None
    is_composite = op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)
    if not (is_composite or op in _get_decomposition_table()):
        return None
    leaves, structure = pytree.tree_flatten(unbind_arguments(op, root.bound))
    operands = [leaf for leaf in leaves if isinstance(leaf, Value)]
    if not operands or not all(x.is_tensor for x in operands) or root.output.is_constant:
        return None
    # The cache key includes types, because 1, 1.0 and True are equal but promote differently.
    signature: Any = tuple((type(x), TensorType(x.shape, x.dtype) if isinstance(x, Value) else x) for x in leaves)
    decomposition = _trace_decomposition(op, signature, structure)
    if decomposition is None:
        return None
    results = edit.splice(decomposition, *operands)
    return results[0] if root.output.is_tensor else results


@cache
def _get_decomposition_table() -> dict[Any, Any]:
    return dict(get_post_autograd_decompositions())


@lru_cache(maxsize=512)
def _trace_decomposition(
    op: Any, signature: tuple[tuple[type, Any], ...], structure: pytree.TreeSpec
) -> GraphModule | None:
    def run_op(*operands: torch.Tensor) -> Any:
        remaining = iter(operands)
        args, kwargs = pytree.tree_unflatten(
            [next(remaining) if leaf_type is Value else x for leaf_type, x in signature], structure
        )
        return op(*args, **kwargs)

    with FakeTensorMode(allow_non_fake_inputs=True), enable_python_dispatcher(), torch.no_grad():
        fake_operands = [torch.empty(x.shape, dtype=x.dtype) for leaf_type, x in signature if leaf_type is Value]
        try:
            # Trace twice, because functionalization does not see the in-place operators inside a composite.
            traced = make_fx(run_op, _get_decomposition_table())(*fake_operands)
            module = make_fx(torch.func.functionalize(traced), _get_decomposition_table())(*fake_operands)
        except RuntimeError:  # The decomposition is data-dependent. Export handles it, since it can add guards.
            return None
    module.graph.eliminate_dead_code()
    emitted_ops = [get_canonical_op(node.target) for node in module.graph.nodes if node.op == "call_function"]
    return None if op in emitted_ops or not all(map(_is_portable, emitted_ops)) else module


def _is_portable(op: Any) -> bool:
    """Return False for host-specific kernels, which no target has and which ignore strides."""
    return getattr(op, "namespace", "aten") == "aten" and "mkldnn" not in str(op) and "_for_cpu" not in str(op)
