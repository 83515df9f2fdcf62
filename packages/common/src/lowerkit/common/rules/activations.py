"""Recognizing activations that a model computes from arithmetic, and decomposing those that a target lacks."""

import torch
import torch.nn.functional as F

from ..compat import pytree
from ..rewrite import Call, Editor, GraphModulePass, Replacement, Value, aten, rule
from ..rewrite.ops import unbind_arguments

_SIGMOIDAL_OPS = (aten.tanh, aten.erf, aten.sigmoid)
_ARITHMETIC_OPS = (aten.add, aten.sub, aten.rsub, aten.mul, aten.div, aten.neg, aten.pow, aten.square)
_MAX_EXPRESSION_SIZE = 12
_SERIES_TERM_COUNT = 6
_TEST_POINTS = torch.cat([torch.linspace(-8, 8, 257), torch.tensor([-1e3, -50, -12, 12, 50, 1e3])]).double()


@rule(aten.mul, aten.div, aten.add)
def recognize_gelu(edit: Editor) -> Replacement:
    """Replace an elementwise expression of one tensor with `gelu` if it equals either GELU form numerically.

    A quantized `gelu` is one lookup table, and has no cubic term that can overflow.
    """
    result = edit.root.output
    if not (result.is_tensor and result.dtype.is_floating_point) or not (expression := _match_unary_expression(result)):
        return None
    x, calls = expression
    # The expression is analytic, so agreement with GELU on this many points identifies the function.
    values = {x: _TEST_POINTS}
    for call in calls:
        bound = pytree.tree_map_only(
            Value, lambda operand: values[operand] if operand in values else operand.constant.reshape(()), call.bound
        )
        args, kwargs = unbind_arguments(call.op, bound)
        values[call.output] = call.op(*args, **kwargs)
    for approximation in ("none", "tanh"):
        if torch.allclose(values[result], F.gelu(_TEST_POINTS, approximate=approximation), rtol=2e-6, atol=2e-6):
            return edit.call(aten.gelu, edit.cast(x, result.dtype), approximate=approximation)
    return None


@rule(aten.clamp.Tensor, aten.clamp_min.Tensor, aten.clamp_max.Tensor)
def decompose_tensor_clamp(edit: Editor, x: Value) -> Replacement:
    """Replace a `clamp` with tensor bounds by `maximum` and `minimum`."""
    for name, op in ("min", aten.maximum), ("max", aten.minimum):
        if (bound := edit.root.bound.get(name)) is not None:
            x = edit.call(op, x, bound)
    return x


@rule(aten.hardtanh.default)
def convert_hardtanh_to_clamp(edit: Editor, x: Value, low: float, high: float) -> Replacement:
    """Replace a float `hardtanh(x, low, 1)` with `clamp`, unless `low` is -1.

    Export omits an upper bound that equals the default, and backends then ignore it.
    """
    omits_upper_bound = high == 1 and low != -1 and x.dtype.is_floating_point
    return edit.call(aten.clamp.default, x, low, high) if omits_upper_bound else None


@rule(aten.mish)
def decompose_mish(edit: Editor, x: Value) -> Replacement:
    """Replace `mish(x)` with `x * tanh(softplus(x))`. PyTorch's decomposition would also introduce a `where`."""
    return edit.mul(x, edit.call(aten.tanh, edit.call(aten.softplus, x)))


@rule(aten.softplus)
def decompose_softplus(edit: Editor, x: Value, beta: float, threshold: float) -> Replacement:
    """Replace `softplus(x)` with `relu(x) + log(1 + exp(-|x|))`, which cannot overflow, if `threshold >= 15`."""
    if threshold < 15:  # With a lower threshold, PyTorch's switch to the identity changes the result.
        return None
    x = edit.mul(x, beta)
    exponential = edit.call(aten.exp, edit.call(aten.neg, edit.call(aten.abs, x)))
    return edit.div(edit.add(edit.call(aten.relu, x), _emit_log1p(edit, exponential)), beta)


class RecognizeActivations(GraphModulePass):
    """Replaces a hand-written GELU with `gelu`, in the `tanh` or the `erf` form and in any order of operations."""

    rules = (recognize_gelu,)


def _match_unary_expression(result: Value) -> tuple[Value, list[Call]] | None:
    """Return the nearest tensor from which arithmetic and a sigmoidal operator compute `result`, and those calls."""
    frontier, calls = {result}, list[Call]()
    while frontier and len(calls) < _MAX_EXPRESSION_SIZE:
        latest = max(frontier, key=lambda value: value.node)
        call = latest.producer
        if not call or not call.is_a(*_SIGMOIDAL_OPS, *_ARITHMETIC_OPS) or call.bound.get("rounding_mode"):
            return None
        if latest.dtype != result.dtype:  # Integer arithmetic, which may overflow.
            return None
        variables = {x for x in call.operands if not (x.is_constant and x.numel == 1)}
        if any(x.shape != result.shape or (x.dtype != result.dtype and x.dtype.is_floating_point) for x in variables):
            return None
        frontier = frontier - {latest} | variables
        calls.insert(0, call)
        if len(frontier) == 1 and any(member.is_a(*_SIGMOIDAL_OPS) for member in calls):
            return frontier.pop(), calls
    return None


def _emit_log1p(edit: Editor, u: Value) -> Value:
    """Emit `log(1 + u)` for `u` between 0 and 1."""
    if not edit.precision.is_half:
        return edit.call(aten.log, edit.add(u, 1.0))
    # In fp16, `1 + u` rounds a small `u` away. This is the series of 2 * atanh(z), for z of at most 1/3.
    z = edit.div(u, edit.add(u, 2.0))
    square = edit.mul(z, z)
    series = edit.mul(square, 2 / (2 * _SERIES_TERM_COUNT - 1))
    for denominator in range(2 * _SERIES_TERM_COUNT - 3, 1, -2):
        series = edit.mul(edit.add(series, 2 / denominator), square)
    return edit.mul(edit.add(series, 2.0), z)
