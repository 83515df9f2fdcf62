"""The preconditions of lowering. Each function raises InputError if its condition does not hold."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from ..errors import InputError
from ..rewrite import Context
from ..rewrite.ops import bind_arguments
from ..rewrite.provenance import get_source_line
from ..rewrite.qdq import is_quantized
from ..rewrite.shape_inference import is_static
from .state import get_mutable_buffers


def require_inference_mode(program: ExportedProgram) -> None:
    """Reject dropout and normalization in training mode."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            if node.op == "call_function" and _is_training_op(node):
                location = f" ({line})" if (line := get_source_line(node)) else ""
                raise InputError(
                    f"The model is in training mode: {node.name}{location} would run as in training. "
                    "Call model.eval(), and export it again."
                )


def require_float32(program: ExportedProgram) -> None:
    """Reject other float weights: quantizers and compilers take float32, whatever their target precision."""
    for name, weight in program.named_parameters():
        if weight.is_floating_point() and weight.dtype is not torch.float32:
            raise InputError(
                f"The weight '{name}' has dtype {weight.dtype}, expected torch.float32. Call model.float()."
            )


def require_static_shapes(program: ExportedProgram, vendor: str) -> None:
    """Reject dynamic and data-dependent shapes."""
    for node in program.graph.nodes:
        if not is_static(node.meta.get("val")):
            if node.op == "placeholder":
                cause, fix = f"input '{node.name}' has a dynamic shape", "Export without dynamic_shapes"
            else:
                cause = f"the size or value of '{node.name}' depends on the data ({get_source_line(node)})"
                fix = "Use a mask or a fixed count instead"
            raise InputError(f"{vendor} requires static shapes, but {cause}. {fix}; use one method for each size.")


def require_calibration(program: ExportedProgram, calibrated: bool, context: Context) -> None:
    """Reject a quantized precision without calibration data, and a float precision for a quantized program."""
    if is_quantized(program) and not context.quantized:
        raise InputError(
            f"The model is already quantized, but precision is {context.precision}. Pass a quantized precision."
        )
    if context.quantized and not calibrated and not is_quantized(program):
        raise InputError(
            f"Precision {context.precision} needs calibration: a few batches of real inputs. "
            "Ranges from one random example would give inaccurate results."
        )


def require_separate_state(programs: Mapping[str, ExportedProgram]) -> None:
    """Reject a mutable buffer that two methods share: each method of a `.pte` has its own copy."""
    if len(programs) == 1:
        return
    for writer, program in programs.items():
        for buffer, tensor in get_mutable_buffers(program).items():
            for reader in programs.keys() - {writer}:
                if any(other.data_ptr() == tensor.data_ptr() for other in _get_used_tensors(programs[reader])):
                    raise InputError(
                        f"Method '{writer}' updates the buffer '{buffer}' that '{reader}' uses, but in a .pte each "
                        "method has its own copy. Pass that state as an input and an output, or use one method."
                    )


def _get_used_tensors(program: ExportedProgram) -> list[torch.Tensor]:
    tensors: dict[Any, Any] = {**program.state_dict, **program.constants}
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
    return [
        tensors[spec.target]
        for node, spec in pairs
        if node.users and isinstance(tensors.get(spec.target), torch.Tensor)
    ]


def _is_training_op(node: torch.fx.Node) -> bool:
    arguments = bind_arguments(node.target, node.args, node.kwargs)
    if arguments.get("running_mean") is not None:
        return bool(
            arguments.get("training") or arguments.get("use_input_stats") or "legit_functional" in str(node.target)
        )
    return bool(
        arguments.get("dropout_p") or (arguments.get("train") and (arguments.get("p") or arguments.get("dropout")))
    )
