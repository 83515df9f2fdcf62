"""Converting a model whose weights alone are quantized back to float, so that its activations can be quantized."""

from torch.export import ExportedProgram
from torchao.utils import TorchAOBaseTensor

from ..rewrite import ANY, Editor, GraphModulePass, Pipeline, Replacement, rule
from ..rewrite.ops import get_op_name
from ..rewrite.qdq import is_dequantize_node, is_qdq_node


@rule(ANY, dynamic=True)
def fold_dequantized_weight(edit: Editor) -> Replacement:
    """Replace a dequantized constant, or a weight that is a quantized tensor subclass, with a float tensor."""
    root = edit.root
    is_unpacking = is_dequantize_node(root.node) or get_op_name(root.op) == "access_subclass_inner_tensor"
    if is_unpacking and root.output.is_constant:
        return edit.constant(root.output.constant, shared=False)
    for x in root.operands:
        if x.is_stored and _is_quantized_subclass(x.constant):
            edit.replace(x, edit.constant(x.constant.dequantize(), shared=False))
    return root.output if edit.has_changes else None


class DequantizeWeights(GraphModulePass):
    """Stores quantized weights as the float values that they represent."""

    rules = (fold_dequantized_weight,)


def dequantize_weights(program: ExportedProgram) -> ExportedProgram:
    """Return `program` with float weights if only its weights are quantized, and otherwise `program` itself."""
    nodes = program.graph.nodes
    if any(is_qdq_node(node) and not is_dequantize_node(node) for node in nodes):
        return program
    if not (any(map(is_dequantize_node, nodes)) or any(map(_is_quantized_subclass, program.state_dict.values()))):
        return program
    return Pipeline([DequantizeWeights])(program)


def _is_quantized_subclass(tensor: object) -> bool:
    return isinstance(tensor, TorchAOBaseTensor)
