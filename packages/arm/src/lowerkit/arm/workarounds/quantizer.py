"""Workarounds for graphs that Arm's quantizer fails on, and for the output types that it changes."""

import operator
from typing import Any, override

import torch
from torch.export import ExportedProgram

from lowerkit.common.rewrite import ANY, Call, Editor, Journal, Pass, Replacement, Value, aten, rule
from lowerkit.common.rewrite.region import Region
from lowerkit.common.rules.constants import RemoveDeadCode
from lowerkit.common.rules.dtypes import emit_cpu_cast


@rule(aten.rsub, aten.sub.Tensor)
def convert_rsub_to_sub(edit: Editor, lhs: Any, rhs: Any) -> Replacement:
    """Replace `scalar - x` with a `sub` whose first operand is a constant tensor.

    The quantizer's passes fail on a `sub` whose first operand is a Python scalar.
    """
    root = edit.root
    scalar, x = (rhs, lhs) if root.is_a(aten.rsub) else (lhs, rhs)
    if isinstance(scalar, Value) or x.dtype != root.output.dtype or x.is_constant:
        return None
    minuend = edit.constant(torch.full([1] * x.rank, scalar, dtype=x.dtype))
    return edit.sub(minuend, x if root.alpha == 1 else edit.mul(x, root.alpha))


@rule(ANY)
def cast_output_to_int64(edit: Editor) -> Replacement:
    """Append a cast to int64 to each non-constant int64 output of a quantized graph.

    The quantizer narrows int64 tensors to int32, and does not cast the outputs back.
    """
    root, output = edit.root, edit.root.output
    if not (edit.quantized and output.is_tensor and output.dtype == torch.int64 and output.is_output):
        return None
    if root.is_a(aten._to_copy, aten.prod, aten.clone) or root.op is operator.getitem or output.is_constant:
        return None
    return edit.call(aten._to_copy, edit.rebuild(root), dtype=torch.int64)


class RemoveFloat64OutputCasts(Pass):
    """Removes the cast of an output to float64, which the quantizer fails on. `RestoreOutputTypes` adds it again."""

    @override
    def apply(self, region: Region, journal: Journal) -> bool:
        output = Call(region.graph.output_node(), region)
        casts = [call for x in output.operands if x.dtype == torch.float64 and (call := x.produced_by(aten._to_copy))]
        for cast in casts:
            output.node.replace_input_with(cast.node, cast.input.node)
        return RemoveDeadCode().apply(region, journal) if casts else False


class PreserveScalarBuffers(Pass):
    """Reshapes the source of a `copy_` into a 0-d buffer to 0-d, since the quantizer may convert it to rank 1."""

    @override
    def apply(self, region: Region, journal: Journal) -> bool:
        copies = [Call(node, region) for node in region.writers if node.target is aten.copy_.default]
        scalar_copies = [copy for copy in copies if not copy.input.rank]
        for copy in scalar_copies:
            copy.node.update_arg(1, Editor(region, copy.node, {}).call(aten.reshape, copy.src, []).node)
        return bool(scalar_copies)


class RestoreOutputTypes(Pass):
    """Restores the dtypes and shapes that the outputs had in `original`, the program before quantization.

    The quantizer narrows int64 constants to int32, and converts some 0-d tensors to rank 1.
    """

    def __init__(self, original: ExportedProgram | None = None) -> None:
        super().__init__()
        self._original_outputs: Any = original.graph.output_node().args[0] if original else ()

    @override
    def apply(self, region: Region, journal: Journal) -> bool:
        output_node: Any = region.graph.output_node()
        edit, outputs = Editor(region, output_node, {}), list(output_node.args[0])
        # User outputs come last, after any buffer mutations.
        for index in range(-min(len(outputs), len(self._original_outputs)), 0):
            expected = self._original_outputs[index].meta["val"]
            x = edit.reshape(Value(outputs[index], region), expected.shape)
            outputs[index] = (x if x.dtype == expected.dtype else emit_cpu_cast(edit, x, expected.dtype)).node
        output_node.args = (tuple(outputs),)
        return bool(edit.created)
