"""The workaround for a `relu` that Arm's backend removes although its quantized range includes negative values."""

import torch

from lowerkit.common.patterns.views import is_pointwise
from lowerkit.common.rewrite import Call, Editor, Replacement, Value, aten, rule
from lowerkit.common.rules.comparisons import COMPARISON_OPS

_LAYER_OPS = (aten.linear, aten.conv1d, aten.conv2d, aten.conv3d, aten.conv_transpose2d, aten.batch_norm)
_OWN_QPARAMS_OPS = (*_LAYER_OPS, aten.sum, aten.bmm, aten.matmul, aten.cumsum, aten.silu, aten.gelu, aten.hardswish)
_RELU_OPS = (aten.relu, aten.hardtanh)
_SHARED_QPARAMS_POINTWISE_OPS = (*_RELU_OPS, *COMPARISON_OPS, aten.clamp, aten.clone, aten.where, aten.masked_fill)


@rule(*_RELU_OPS)
def replace_fused_relu_with_clamp(edit: Editor, x: Value) -> Replacement:
    """Replace the `relu` or `relu6` after an 8-bit layer with `clamp`, if its range is shared with negative values.

    The backend removes such a `relu` and relies on the saturation of the layer's output. That is correct only if the
    quantized range starts at zero, which it does not after a `cat` with a signed tensor, for example.
    """
    root = edit.root
    if not edit.get_precision(x).has_integer_activations(8) or not _is_fused_relu(root) or root.output.is_constant:
        return None
    if root.output not in edit.memo:
        group = _find_shared_qparams_group(root.output)
        edit.memo.update(dict.fromkeys(group, any(map(_extends_range_below_zero, group))))
    return edit.call(aten.clamp.default, x, 0.0, root.bound.get("max_val")) if edit.memo[root.output] else None


def _is_fused_relu(call: Call) -> bool:
    is_relu = call.is_a(*_RELU_OPS) and not call.bound.get("min_val")
    return is_relu and call.input.has_one_user and bool(call.input.produced_by(*_LAYER_OPS))


def _shares_qparams(call: Call) -> bool:
    """Return whether the quantizer may give the operands and outputs of `call` the same quantization parameters."""
    if call.node.op == "output" or call.is_a(*_OWN_QPARAMS_OPS) or _is_fused_relu(call):
        return False
    return call.is_a(*_SHARED_QPARAMS_POINTWISE_OPS) or not is_pointwise(call)


def _find_shared_qparams_group(x: Value) -> set[Value]:
    group, pending = {x}, [x]
    while pending:
        x = pending.pop()
        for call in filter(_shares_qparams, filter(None, [x.producer, *x.users])):
            neighbors = {y for y in (call.output, *call.operands) if not y.is_tensor or y.dtype == torch.float32}
            pending += neighbors - group
            group |= neighbors
    return group


def _extends_range_below_zero(x: Value) -> bool:
    """Return whether `x`, or a scalar that it is compared with, may add a negative value to its group's range."""
    if any(user.is_a(*COMPARISON_OPS) and not isinstance(user.other, Value) and user.other < 0 for user in x.users):
        return True
    call = x.producer
    return not (call and (_shares_qparams(call) or _is_fused_relu(call))) and not (x.range and x.range[0] >= 0)
