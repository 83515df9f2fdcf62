"""Replacing elementwise functions of one 8-bit tensor with a 256-entry lookup table (LUT)."""

import torch

from lowerkit.common.compat import pytree
from lowerkit.common.patterns.views import is_pointwise
from lowerkit.common.quantization.qparams import QuantParams
from lowerkit.common.rewrite import Call, Editor, Replacement, Value, aten, rule
from lowerkit.common.rewrite.alias_analysis import is_deterministic
from lowerkit.common.rewrite.ops import unbind_arguments

from ..ops import DEQUANTIZE, EIGHT_BIT_DTYPES, QUANTIZE

UNTAGGED_POINTWISE_OPS = (aten.gelu, aten.hardtanh, aten.leaky_relu, aten.elu)
_MAX_CHAIN_LENGTH = 16
_LUT_SIZE = 256


@rule(DEQUANTIZE)
def look_up_activation(edit: Editor, quantized: Value) -> Replacement:
    """Replace a chain of elementwise operators on an 8-bit `dq(x)` with a LUT of their exact results.

    The chain must end in a quantize, which the LUT includes, or have at least two operators.
    """
    x = edit.root.output
    chain = _find_elementwise_chain(x) if _supports_lookup(edit, quantized) else []
    if not chain:
        return None
    y, lut = chain[-1].output, _compute_lut(QuantParams.from_call(edit.root), x, chain)
    if quantize := y.only_user(QUANTIZE):
        y, lut = quantize.output, QuantParams.from_call(quantize).quantize(lut.nan_to_num())
    elif len(chain) < 2:
        return None
    edit.replace(y, _emit_lookup(edit, quantized, lut, torch.zeros(1)))
    return x


@rule(DEQUANTIZE)
def look_up_gates(edit: Editor, quantized: Value) -> Replacement:
    """Replace the activations of the outputs of `split(dq(x))`, such as LSTM gates, with one lookup before the split.

    Every output must be used, and the activations must total at least two operators.
    """
    x = edit.root.output
    split = x.only_user(aten.split_with_sizes) if _supports_lookup(edit, quantized) else None
    gates = [gate for gate in split.outputs if gate] if split else []
    chains = list(map(_find_elementwise_chain, gates))
    if not split or len(gates) < len(split.split_sizes) or sum(map(len, chains)) < 2:
        return None
    lut = torch.cat([_compute_lut(QuantParams.from_call(edit.root), gate, chain) for gate, chain in zip(gates, chains)])
    offsets = (_LUT_SIZE * torch.arange(len(gates))).repeat_interleave(torch.tensor(split.split_sizes))
    activations = _emit_lookup(edit, quantized, lut, offsets.view(-1, *[1] * (x.rank - 1 - split.dim)))
    for gate, chain, y in zip(gates, chains, edit.rebuild(split, activations)):
        edit.replace(chain[-1].output if chain else gate, y)
    return x


def _supports_lookup(edit: Editor, x: Value) -> bool:
    return edit.target.has_quantized_kernels and x.dtype in EIGHT_BIT_DTYPES and x.rank > 0 and not x.is_constant


def _find_elementwise_chain(x: Value) -> list[Call]:
    """Return the longest elementwise subgraph that depends only on `x`, and whose last node is its only output."""
    derived, chain, worklist, length = {x}, list[Call](), set(x.users), 0
    while worklist and len(chain) < _MAX_CHAIN_LENGTH:
        call = min(worklist, key=lambda user: user.node)
        if not (is_pointwise(call) or call.is_a(*UNTAGGED_POINTWISE_OPS)) or not is_deterministic(call.node):
            break
        if call.output.shape != x.shape or not all(
            operand in derived or (operand.is_constant and operand.numel == 1) for operand in call.operands
        ):
            break
        chain.append(call)
        derived.add(call.output)
        worklist.remove(call)
        length = len(chain) if not worklist and call.output.dtype == x.dtype else length
        worklist.update(call.output.users)
    return chain[:length]


def _compute_lut(qparams: QuantParams, x: Value, chain: list[Call]) -> torch.Tensor:
    values = {x: qparams.dequantize(torch.arange(_LUT_SIZE) + qparams.limits[0])}

    def get_tensor(operand: Value) -> torch.Tensor:
        return values[operand] if operand in values else operand.constant.reshape(operand.shape[:1])

    for call in chain:
        args, kwargs = unbind_arguments(call.op, pytree.tree_map_only(Value, get_tensor, call.bound))
        values[call.output] = call.op(*args, **kwargs)
    return values[chain[-1].output if chain else x]


def _emit_lookup(edit: Editor, x: Value, lut: torch.Tensor, offsets: torch.Tensor) -> Value:
    # `offsets` is not 0-d, so `sub` promotes `x` to the index dtype without a separate cast.
    index_dtype = torch.int64 if edit.target.name == "vision" else torch.int32
    indices = edit.sub(x, (torch.iinfo(x.dtype).min - offsets).to(index_dtype))
    return edit.reshape(edit.call(aten.embedding, lut[:, None], indices), x.shape)
