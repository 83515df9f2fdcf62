"""The argument constraints of Cadence's C++ kernels.

A kernel registry states only that a name exists. Most kernels do not validate their arguments, so an unsupported call
returns wrong values without an error. Each check takes the target, the node's output, its positional arguments and
the keyword arguments that it declares. It returns the reason that the call is unsupported, or None.
"""

import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from lowerkit.common.errors import InputError
from lowerkit.common.rewrite import Editor
from lowerkit.common.rewrite.ops import get_canonical_op, get_edge_op, is_edge
from lowerkit.common.rewrite.provenance import get_source_line
from lowerkit.common.rewrite.shape_inference import is_static

from .ops import EIGHT_BIT_DTYPES
from .targets import Target

HIFI_MAX_CAT_OPERANDS = 10
FUSION_G3_MAX_RANK = 5
_OPS_WITHOUT_KERNEL_CALL = re.compile(r"aten\.(view_copy|_assert|sym_|_local_scalar_dense)")

type Check = Callable[..., str | None]
_CHECKS: list[tuple[re.Pattern[str], tuple[str, ...], Check]] = []


def _register_check(op_pattern: str, *targets: str) -> Callable[[Check], Check]:
    """Apply a check to the Edge operators whose names start with `op_pattern`, on `targets` (default: all)."""

    def register(check: Check) -> Check:
        _CHECKS.append((re.compile(op_pattern), targets, check))
        return check

    return register


@_register_check(r"cadence\.")
def check_static_shape(target: Target, output: Tensor, *_: Any) -> str | None:
    if not all(isinstance(size, int) for size in output.shape):
        return f"the output has the dynamic shape {tuple(output.shape)}, and `cadence::` kernels do not resize outputs"
    return None


@_register_check(r"cadence\.quantize_per_tensor")
def check_quantize_input(target: Target, output: Tensor, x: Tensor, *_: Any) -> str | None:
    return None if x.dtype == torch.float32 else f"the input is {x.dtype}, and the kernel reads float32"


@_register_check(r"cadence\.quantize_per_tensor")
def check_quantize_range(target: Target, output: Tensor, x: Tensor, *qparams: Any) -> str | None:
    limits = torch.iinfo(output.dtype)
    if tuple(qparams[2:4]) != (limits.min, limits.max):
        return f"the kernel ignores quant_min={qparams[2]} and quant_max={qparams[3]}"
    return None


@_register_check(r"cadence\.quantized_(add|mul|relu|layer_norm|max_pool2d|fully_connected)")
@_register_check(r"cadence\.quantized_matmul", "vision")
def check_eight_bit_output(target: Target, output: Tensor, *_: Any) -> str | None:
    return None if output.dtype in EIGHT_BIT_DTYPES else f"the output is {output.dtype}, and the kernel is 8-bit only"


@_register_check(r"cadence\.quantized_(linear|fully_connected|conv2d)")
def check_weight_dtype(target: Target, output: Tensor, x: Tensor, weight: Tensor, *_: Any) -> str | None:
    is_16a8w = (x.dtype, weight.dtype) == (torch.int16, torch.int8) and target.name != "vision"
    if is_16a8w or (x.dtype == weight.dtype and x.dtype in EIGHT_BIT_DTYPES):
        return None
    return f"the kernel does not multiply a {x.dtype} input by a {weight.dtype} weight"


@_register_check(r"cadence\.quantized_(linear|fully_connected)\.default", "hifi", "vision")
def check_per_tensor_multiplier(target: Target, output: Tensor, *arguments: Any) -> str | None:
    count = arguments[5].numel()
    return None if count == 1 else f"out_multiplier has {count} elements, and the kernel reads only the first"


@_register_check(r"cadence\.quantized_conv.*\.default")
def check_per_tensor_bias_scale(target: Target, output: Tensor, *arguments: Any) -> str | None:
    count = arguments[9].numel()
    return None if count == 1 else f"bias_scale has {count} elements, and the kernel reads only the first"


@_register_check(r"cadence\.quantized_(linear|fully_connected).*\.per_tensor|cadence\.quantized_matmul", "hifi")
def check_output_shift(target: Target, output: Tensor, *arguments: Any) -> str | None:
    shift = arguments[6]
    return None if abs(shift) <= 31 else f"out_shift is {shift}, and the kernel shifts by at most 31 bits"


@_register_check(r"cadence\.quantized_fully_connected")
def check_single_row(target: Target, output: Tensor, x: Tensor, *_: Any) -> str | None:
    row_count = math.prod(x.shape[:-1])
    return None if row_count == 1 else f"the input has {row_count} rows, and the kernel computes only one"


@_register_check(r"cadence\.quantized_conv2d_nhwc_asym", "hifi")
def check_typed_nhwc_convolution(target: Target, *_: Any) -> str | None:
    return "the kernel reads its NHWC input as NCHW"


@_register_check(r"cadence\.quantized_(depthwise_)?conv.*\.per_tensor", "hifi")
def check_convolution_scale(target: Target, output: Tensor, *arguments: Any) -> str | None:
    dilation, bias_scale, out_scale = arguments[5], arguments[9], arguments[10]
    if all(step == 1 for step in dilation) and (scale := bias_scale / out_scale) >= 1 - 1e-6:
        return f"bias_scale / out_scale is {scale:.3g}, and the kernel's int32 multiplier overflows from 1"
    return None


@_register_check(r"cadence\.quantized_conv1d_nlc", "hifi")
def check_conv1d_padding(target: Target, output: Tensor, *arguments: Any) -> str | None:
    padding = arguments[4]
    return f"padding is {list(padding)}, and the kernel pads the wrong axis" if any(padding) else None


@_register_check(r"cadence\.quantized_matmul")
def check_matmul_batches(target: Target, output: Tensor, x: Tensor, _: int, y: Tensor, *__: Any) -> str | None:
    if math.prod(x.shape[:-2]) != math.prod(y.shape[:-2]):
        return f"the kernel does not broadcast the batch shapes {tuple(x.shape[:-2])} and {tuple(y.shape[:-2])}"
    return None


@_register_check(r"cadence\.quantized_matmul", "hifi")
def check_matmul_transposed(target: Target, output: Tensor, *arguments: Any) -> str | None:
    is_transposed = len(arguments) > 8 and arguments[8]
    return None if is_transposed else "with transposed=False the kernel transposes Y using the shape of X"


@_register_check(r"cadence\.quantized_matmul", "hifi")
def check_matmul_column_count(target: Target, output: Tensor, x: Tensor, *_: Any) -> str | None:
    column_count, bias_size = output.shape[-1], x.shape[-2] * x.shape[-1]
    if column_count > bias_size:
        return f"the output has {column_count} columns, and the kernel sizes its zero bias by X, to {bias_size}"
    return None


@_register_check(r"cadence\.quantized_layer_norm")
def check_normalized_shape(target: Target, output: Tensor, *arguments: Any) -> str | None:
    shape = list(arguments[3])
    return None if len(shape) == 1 else f"normalized_shape is {shape}, and the kernel normalizes only the last axis"


@_register_check(r"cadence\.quantized_max_pool2d", "hifi")
def check_pool_dilation(target: Target, output: Tensor, *arguments: Any) -> str | None:
    dilation = list(arguments[4])
    return None if all(step == 1 for step in dilation) else f"the kernel ignores dilation={dilation}"


@_register_check(r"cadence\.quantized_max_pool2d_nhwc", "hifi")
def check_pool_window_size(target: Target, output: Tensor, x: Tensor, kernel_size: list[int], *_: Any) -> str | None:
    if any(window_size > size for window_size, size in zip(kernel_size, x.shape[1:3])):
        return f"kernel_size {list(kernel_size)} exceeds the image size {list(x.shape[1:3])}, and NNLib rejects that"
    return None


@_register_check(r"cadence\.quantized_relu", "hifi")
def check_relu_zero_point(target: Target, output: Tensor, x: Tensor, _: Any, zero_point: int, *__: Any) -> str | None:
    minimum = torch.iinfo(output.dtype).min
    return None if zero_point == minimum else f"out_zero_point is {zero_point}, and the kernel clamps at {minimum}"


@_register_check(r"aten\.bitwise_(and|or|xor)\.Tensor", "hifi")
def check_equal_ranks(target: Target, output: Tensor, x: Tensor, y: Tensor) -> str | None:
    if output.dtype == torch.bool and x.dim() != y.dim():
        return f"the operands have ranks {x.dim()} and {y.dim()}, and the kernel reads uninitialized shape entries"
    return None


@_register_check(r"aten\.sub\.Tensor", "hifi")
def check_sub_alpha(target: Target, output: Tensor, x: Tensor, y: Any, *, alpha: float = 1) -> str | None:
    if x.dim() == 0 and output.dtype == torch.float32 and alpha != 1:
        return f"the first operand has rank 0, for which the kernel ignores alpha={alpha}"
    return None


@_register_check(r"aten\.full\.", "hifi")
def check_full_dtype(target: Target, output: Tensor, _: list[int], fill_value: Any) -> str | None:
    if output.dtype == torch.int64 and not isinstance(fill_value, bool | float):
        return "the output is torch.int64, and the kernel writes 32-bit values"
    return None


@_register_check(r"aten\.((add|sub|mul|div|lt|clamp)\.Tensor|where\.|permute_copy|transpose_copy)", "fusion_g3")
@_register_check(r"cadence\.(de)?quantize_per_tensor", "fusion_g3")
def check_max_rank(target: Target, output: Tensor, *_: Any) -> str | None:
    if output.dim() > FUSION_G3_MAX_RANK:
        return f"the output has rank {output.dim()}, and the kernel's shape arrays have {FUSION_G3_MAX_RANK} entries"
    return None


@_register_check(r"aten\.(add\.Tensor|sub\.Tensor|mean\.dim|pow\.Tensor_Tensor|atan2\.|rsqrt\.)", "hifi")
def check_float_operands(target: Target, output: Tensor, *arguments: Any) -> str | None:
    dtypes = [x.dtype for x in arguments if isinstance(x, Tensor) and x.dtype != torch.float32]
    if output.dtype == torch.float32 and dtypes:
        return f"the kernel reads a {dtypes[0]} operand as float32"
    return None


@_register_check(r"aten\.(pow\.Tensor_Tensor|atan2\.)", "hifi")
def check_equal_shapes(target: Target, output: Tensor, x: Tensor, y: Tensor) -> str | None:
    if x.shape != y.shape:
        return f"the kernel does not reliably broadcast the shapes {tuple(x.shape)} and {tuple(y.shape)}"
    return None


@_register_check(r"aten\.fmod\.Tensor", "hifi")
def check_fmod_dtypes(target: Target, output: Tensor, x: Tensor, y: Tensor) -> str | None:
    if torch.float32 not in (x.dtype, y.dtype) and x.dim() and y.dim():
        return f"the kernel reads its {x.dtype} and {y.dtype} operands as float32"
    return None


@_register_check(r"aten\.mean\.dim", "hifi")
def check_mean_dims(target: Target, output: Tensor, x: Tensor, dims: Any = None, *_: Any) -> str | None:
    return None if dims else f"dim is {dims}, and the kernel requires explicit axes"


@_register_check(r"aten\.permute_copy", "hifi")
def check_permute_dims(target: Target, output: Tensor, x: Tensor, dims: list[int]) -> str | None:
    return f"dims is {list(dims)}, and the kernel takes no negative axis" if min(dims, default=0) < 0 else None


@_register_check(r"aten\.cat\.", "hifi")
def check_cat_operand_count(target: Target, output: Tensor, operands: list[Tensor], *_: Any) -> str | None:
    if output.dtype in (torch.float32, torch.int32) and len(operands) > HIFI_MAX_CAT_OPERANDS:
        return f"it has {len(operands)} operands, and the kernel takes at most {HIFI_MAX_CAT_OPERANDS}"
    return None


@_register_check(r"aten\.cat\.", "hifi", "fusion_g3")
def check_cat_dtypes(target: Target, output: Tensor, operands: list[Tensor], *_: Any) -> str | None:
    dtypes = [x.dtype for x in operands if x.dtype != output.dtype]
    return f"the kernel copies a {dtypes[0]} operand into a {output.dtype} output without a cast" if dtypes else None


@_register_check(r"aten\.bmm\.", "hifi")
def check_bmm_scratch_size(target: Target, output: Tensor, x: Tensor, y: Tensor) -> str | None:
    batch_size, row_count, inner_size = x.shape
    if output.dtype == torch.float32 and not statically_known_true(inner_size <= batch_size * row_count):
        return f"the kernel transposes mat2 {tuple(y.shape)} into a buffer of the output's size, and would overrun it"
    return None


@_register_check(r"aten\.constant_pad_nd\.")
def check_nonnegative_padding(target: Target, output: Tensor, x: Tensor, pad: list[Any], *_: Any) -> str | None:
    if any(isinstance(size, int) and size < 0 for size in pad):
        return f"pad is {list(pad)}, and the kernel takes no negative padding"
    return None


@_register_check(r"aten\.convolution\.")
def check_convolution_rank(target: Target, output: Tensor, *_: Any) -> str | None:
    return None if output.dim() <= 4 else f"it has {output.dim() - 2} spatial axes, and the kernel takes 1 or 2"


@_register_check(r"aten\.add\.Tensor", "vision")
def check_add_dtypes(target: Target, output: Tensor, x: Tensor, y: Any) -> str | None:
    dtypes = [dtype for dtype in (x.dtype, getattr(y, "dtype", x.dtype)) if dtype != torch.float32]
    return f"an operand is {dtypes[0]}, and the kernel adds only float32" if dtypes else None


@_register_check(r"aten\.embedding\.", "vision")
def check_index_dtype(target: Target, output: Tensor, _: Tensor, indices: Tensor, *__: Any) -> str | None:
    return None if indices.dtype == torch.int64 else f"the kernel reads its {indices.dtype} indices as int64"


def find_violation(target: Target, node: Node, only: Check | None = None) -> str | None:
    """Return why the kernel of `target` would reject or miscompute `node`, or None. `only` selects one check."""
    for check in _get_checks(target.name, node.target):
        if only in (None, check):
            arguments = map_arg(node.args, lambda operand: operand.meta["val"])
            keywords = {name: node.kwargs[name] for name in check.__kwdefaults__ or () if name in node.kwargs}
            if reason := check(target, node.meta["val"], *arguments, **keywords):
                return reason
    return None


def violates_check(edit: Editor, check: Check) -> bool:
    """Return whether `check` applies to the root of `edit` on its target, and fails."""
    return find_violation(edit.target, edit.root.node, check) is not None


def iterate_kernel_nodes(module: GraphModule) -> Iterator[Node]:
    """Yield the nodes that call a kernel, also in subgraphs. Views, assertions and size arithmetic do not."""
    for child in module.modules():
        for node in child.graph.nodes if isinstance(child, GraphModule) else ():
            if is_edge(node.target) and not _OPS_WITHOUT_KERNEL_CALL.search(node.target.__name__):
                yield node


def require_legal(target: Target, module: GraphModule) -> None:
    """Raise `InputError` for the nodes that `target` cannot run, with each one's source line in the model."""
    violations: dict[str, None] = {}
    for node in iterate_kernel_nodes(module):
        missing = "there is no kernel for it" + ("" if is_static(node.meta.get("val")) else " with a dynamic shape")
        if reason := find_violation(target, node) if target.has_kernel(node.target) else missing:
            location = f" ({line})" if (line := get_source_line(node)) else ""
            violations[f"{getattr(node.target, '__name__', '')}{location}: {reason}"] = None
    if violations:
        raise InputError(
            f"Cadence {target.name} cannot run {'; '.join(violations)}. "
            "Express it with other operators, or compute it outside the model."
        )


@functools.cache
def _get_checks(target_name: str, op: Any) -> list[Check]:
    name = getattr(get_edge_op(get_canonical_op(op)), "__name__", "")
    return [check for pattern, names, check in _CHECKS if (not names or target_name in names) and pattern.match(name)]
