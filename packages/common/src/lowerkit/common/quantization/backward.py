"""A backward pass that calls the nodes of an autograd graph directly.

Once a model has been exported, `Tensor.backward` starts threads. It then fails in every process that is forked
afterwards, and can abort one that was forked before, and both lowerkit and data loaders fork.
"""

import collections
from collections.abc import Callable
from typing import Any

import torch

from ..compat import get_gradient_metadata


class BackwardPass:
    """Passes the gradient of each watched tensor to its callback. It accumulates no `grad`."""

    def __init__(self) -> None:
        self._callbacks: dict[Any, list[tuple[int, Callable[[torch.Tensor], None]]]] = collections.defaultdict(list)

    def watch(self, x: torch.Tensor, callback: Callable[[torch.Tensor], None]) -> None:
        """Register `callback` for `x`, which must be the result of a differentiable operator."""
        self._callbacks[x.grad_fn].append((x.output_nr, callback))

    @torch.no_grad()
    def run(self, loss: torch.Tensor) -> None:
        """Differentiate the scalar `loss`, and then forget the watched tensors."""
        ready: list[Any] = [loss.grad_fn] if loss.grad_fn else []
        user_counts = _count_users(ready)
        gradients: dict[Any, dict[int, torch.Tensor]] = {loss.grad_fn: {0: torch.ones_like(loss)}}
        while ready:
            node = ready.pop()
            incoming = gradients.pop(node, {})
            for index, callback in self._callbacks.pop(node, ()):
                if index in incoming:
                    callback(incoming[index])
            results: Any = [None] * len(node.next_functions)
            if incoming and node.next_functions:
                results = node(*map(incoming.get, range(len(get_gradient_metadata(node)))))
            for (operand, index), gradient in zip(node.next_functions, _as_sequence(results)):
                if operand is None:
                    continue
                if gradient is not None:
                    # The engine would undo broadcasting and type promotion here.
                    metadata, totals = get_gradient_metadata(operand)[index], gradients.setdefault(operand, {})
                    gradient = gradient.sum_to_size(metadata.shape).to(metadata.dtype)
                    totals[index] = totals[index] + gradient if index in totals else gradient
                user_counts[operand] -= 1
                if not user_counts[operand]:
                    ready.append(operand)
        self._callbacks.clear()


def _count_users(roots: list[Any]) -> collections.Counter[Any]:
    counts: collections.Counter[Any] = collections.Counter()
    pending = list(roots)
    while pending:
        for operand, _ in pending.pop().next_functions:
            if operand is not None:
                counts[operand] += 1
                pending += [operand] if counts[operand] == 1 else []
    return counts


def _as_sequence(results: Any) -> Any:
    return results if isinstance(results, list | tuple) else [results]
