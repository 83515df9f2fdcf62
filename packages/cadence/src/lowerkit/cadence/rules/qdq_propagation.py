"""Propagating Q/DQ nodes across data-movement operators, so that those run on quantized values."""

from typing import Any

from lowerkit.common.quantization.qparams import QuantParams
from lowerkit.common.rewrite import Call, Editor, Replacement, Value, aten, rule

from ..ops import DEQUANTIZE, QUANTIZE, QUANTIZED_DTYPES, emit_dequantize, emit_quantize, match_dequantize

REORDERING_OPS = (aten.reshape, aten.permute, aten.flip, aten.pixel_shuffle, aten.pixel_unshuffle)
"""Each input element appears exactly once in the output."""
EXPANDING_OPS = (aten.constant_pad_nd, aten.expand, aten.repeat, aten.cat)
"""Each input element appears in the output, which is larger."""
_SELECTING_OPS = (
    aten.slice,
    aten.select,
    aten.split_with_sizes,
    aten.index_select,
    aten.max_pool2d,
    aten.max_pool2d_with_indices,
)
DATA_MOVEMENT_OPS = (*REORDERING_OPS, *EXPANDING_OPS, *_SELECTING_OPS)


@rule(*DATA_MOVEMENT_OPS)
def sink_dequantize(edit: Editor) -> Replacement:
    """Replace `op(dq(x))` with `dq(op(x))` for a data-movement `op`.

    The rewrite must add no dequantize node, and at most quadruple the number of dequantized elements.
    """
    root, operands = edit.root, get_data_operands(edit.root)
    sources = [source for x in operands if (source := match_dequantize(x))]
    if root.output.is_constant or len(sources) < len(operands) or len({source.qparams for source in sources}) != 1:
        return None
    qparams, outputs = sources[0].qparams, get_outputs(root)
    if (root.is_a(aten.max_pool2d_with_indices) and outputs[1]) or qparams.dtype not in QUANTIZED_DTYPES:
        return None
    added = [y for y in outputs if y and not _reaches_only_quantize(y)]
    removed = [x for x in set(operands) if x.has_one_user]
    if len(added) > len(removed) or sum(y.numel for y in added) > 4 * sum(x.numel for x in removed):
        return None
    if root.is_a(aten.constant_pad_nd) and root.value != 0 and not _is_only_quantized_with(root.output, qparams):
        return None
    rebuilt = _rebuild_on_quantized(edit, root, [source.value for source in sources], qparams)
    if isinstance(rebuilt, Value):
        return emit_dequantize(edit, rebuilt, qparams)
    return [y and emit_dequantize(edit, quantized, qparams) for y, quantized in zip(outputs, rebuilt)]


@rule(QUANTIZE)
def hoist_quantize(edit: Editor, y: Value) -> Replacement:
    """Replace `q(op(x))` with `op(q(x))` for a reordering or expanding `op`, if that adds no quantize node."""
    call, qparams = y.produced_by(*REORDERING_OPS, *EXPANDING_OPS), QuantParams.from_call(edit.root)
    if not call or not _is_only_quantized_with(y, qparams) or qparams.dtype not in QUANTIZED_DTYPES:
        return None
    operands = get_data_operands(call)
    if any(x.dtype != y.dtype for x in operands) or y.numel < sum(x.numel for x in set(operands)):
        return None
    if sum(not _is_free_to_quantize(edit, x, qparams) for x in set(operands)) > 1:
        return None
    with edit.inserting_before(y):
        quantized = {x: _quantize_operand(edit, x, qparams) for x in dict.fromkeys(operands)}
        rebuilt = _rebuild_on_quantized(edit, call, [quantized[x] for x in operands], qparams)
    for user in y.users:
        edit.replace(user.output, rebuilt)
    return edit.root.output


@rule(QUANTIZE)
def merge_duplicate_quantize(edit: Editor, x: Value) -> Replacement:
    """Replace a quantize with an earlier quantize that has the same input and parameters."""
    root = edit.root
    duplicates = (user for user in x.users if user.op is QUANTIZE and user.node < root.node and user.args == root.args)
    return next((duplicate.output for duplicate in duplicates), None)


@rule(aten.split_with_sizes)
def hoist_quantize_above_split(edit: Editor, x: Value) -> Replacement:
    """Replace equal quantizes of a split's outputs with one quantize of its input, if at least half of it is used."""
    outputs = [y for y in edit.root.outputs if y]
    first_user = outputs[0].users[0] if outputs and outputs[0].users else None
    if not first_user or first_user.op is not QUANTIZE or 2 * sum(y.numel for y in outputs) < x.numel:
        return None
    qparams = QuantParams.from_call(first_user)
    if not all(_is_only_quantized_with(y, qparams) for y in outputs):
        return None
    for y, quantized in zip(edit.root.outputs, edit.rebuild(edit.root, emit_quantize(edit, x, qparams))):
        for user in y.users if y else ():
            edit.replace(user.output, quantized)
    return edit.root.output


@rule(aten.permute, aten.reshape)
def fold_view_into_quantized_weight(edit: Editor, x: Value) -> Replacement:
    """Replace a permute or reshape of `dq(weight)` with a dequantize of the folded view, if `weight` is constant."""
    source = match_dequantize(x)
    if not source or not x.is_constant:
        return None
    return emit_dequantize(edit, edit.fold(edit.rebuild(edit.root, source.value)), source.qparams)


@rule(aten.permute)
def fold_permute_into_per_channel_weight(edit: Editor, x: Value) -> Replacement:
    """Replace `permute(dq(weight) * scales)` with the product of the permuted constants, if their ranks are equal."""
    product = x.produced_by(aten.mul.Tensor) if x.is_constant else None
    if not product or not (source := match_dequantize(product.input)) or not isinstance(product.other, Value):
        return None
    if not (product.other.is_stored and product.other.rank == source.value.rank):
        return None
    weight, scales = (edit.fold(edit.rebuild(edit.root, operand)) for operand in (source.value, product.other))
    return edit.mul(emit_dequantize(edit, weight, source.qparams), scales)


QDQ_PROPAGATION_RULES = (
    merge_duplicate_quantize,
    fold_view_into_quantized_weight,
    sink_dequantize,
    hoist_quantize,
    hoist_quantize_above_split,
)


def get_data_operands(call: Call) -> list[Value]:
    """Return the operands whose elements a data-movement operator copies to its output."""
    return call.input if call.is_a(aten.cat) else [call.input]


def get_outputs(call: Call) -> list[Value | None]:
    """Return the outputs of `call`, with None for each unused one."""
    return [call.output] if call.output.is_tensor else call.outputs


def _rebuild_on_quantized(edit: Editor, call: Call, operands: list[Value], qparams: QuantParams) -> Any:
    overrides = {"value": qparams.quantize_scalar(call.value)} if call.is_a(aten.constant_pad_nd) else {}
    return edit.rebuild(call, operands if call.is_a(aten.cat) else operands[0], **overrides)


def _is_quantize_with(call: Call, qparams: QuantParams) -> bool:
    return call.op is QUANTIZE and QuantParams.from_call(call) == qparams


def _is_only_quantized_with(y: Value, qparams: QuantParams) -> bool:
    return all(_is_quantize_with(user, qparams) for user in y.users)


def _reaches_only_quantize(y: Value, max_depth: int = 8) -> bool:
    """Return whether every use of `y` ends in a quantize, after at most `max_depth` data-movement operators."""

    def forwards_to_quantize(user: Call) -> bool:
        is_forwarded = max_depth > 0 and user.is_a(*DATA_MOVEMENT_OPS) and not user.is_a(aten.cat)
        return is_forwarded and all(_reaches_only_quantize(z, max_depth - 1) for z in get_outputs(user) if z)

    return all(user.op is QUANTIZE or forwards_to_quantize(user) for user in y.users)


def _is_free_to_quantize(edit: Editor, x: Value, qparams: QuantParams) -> bool:
    """Return whether quantizing `x` adds no call: it folds, duplicates a quantize or fuses with a dequantize."""
    if x.is_constant or any(_is_quantize_with(user, qparams) for user in x.users):
        return True
    call = x.producer
    if call and call.op is DEQUANTIZE:
        can_requantize = x.has_one_user and edit.target.has_quantized_kernels and qparams.dtype == call.dtype
        return QuantParams.from_call(call) == qparams or can_requantize
    if call and call.is_a(*REORDERING_OPS) and x.has_one_user:
        return _is_free_to_quantize(edit, call.input, qparams)
    return False


def _quantize_operand(edit: Editor, x: Value, qparams: QuantParams) -> Value:
    return edit.constant(qparams.quantize(x.constant)) if x.is_constant else emit_quantize(edit, x, qparams)
