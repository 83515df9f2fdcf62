"""Running exported programs in PyTorch, exactly or with injected noise, and comparing their outputs."""

import torch

from lowerkit.common.program.runner import execute_in_half
from lowerkit.common.rewrite.interpreter import execute_node

CALL_COUNT = 2
"""Consecutive calls of each program, so that a lost buffer update is detected."""
MAX_MASK_LEAKAGE = 0.05
"""The documented share of a row's probability that masked positions can take on the HTP in 8a8w."""


def clone_tensors(tensors):
    return tuple(x.clone() for x in tensors)


def record_calls(function, inputs):
    """Return the outputs of consecutive calls. Each call's outputs are followed by its inputs, which it may mutate."""
    tensors = []
    # oneDNN's GELU returns NaN for infinity.
    with torch.no_grad(), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        for _ in range(CALL_COUNT):
            arguments = clone_tensors(inputs)
            tensors += clone_tensors([*function(*arguments), *arguments])
    return tensors


class HookedInterpreter(torch.fx.Interpreter):
    """Computes each node with `execute`. It is torch's interpreter, so that the oracle does not rely on lowerkit's."""

    def __init__(self, module, execute):
        super().__init__(module)
        self._execute = execute

    def run_node(self, node):
        if node.op != "call_function":
            return super().run_node(node)
        return self._execute(node, *self.fetch_args_kwargs_from_env(node))


def run_program(program, inputs, execute=execute_node):
    """Return `record_calls` of an exported program, on copies of its buffers."""
    tensors = program.state_dict | program.constants
    state = [tensors[spec.target].clone() for spec in program.graph_signature.input_specs if spec.target]
    return record_calls(lambda *args: HookedInterpreter(program.graph_module, execute).run(*state, *args), inputs)


def execute_with_random_rounding(node, args, kwargs):
    """Execute `node`, rounding each quantized activation up or down at random."""
    if node.target is torch.ops.quantized_decomposed.quantize_per_tensor.default:
        x, scale, *rest = args
        args = (x + (torch.rand_like(x) - 0.5) * scale, scale, *rest)
    return execute_node(node, args, kwargs)


def execute_in_half_with_random_rounding(node, args, kwargs):
    """Execute `node` in float16, with a random relative error of up to one ULP in each computed result."""
    value = execute_in_half(node, args, kwargs)
    if getattr(value, "dtype", None) is not torch.float32 or value._is_view() or node.is_impure():
        return value
    return value * (1 + (2 * torch.rand_like(value) - 1) * torch.finfo(torch.float16).eps)


def execute_with_mask_leakage(node, args, kwargs):
    """Execute `node`, removing `MAX_MASK_LEAKAGE` of the probability of random softmax rows."""
    value = execute_node(node, args, kwargs)
    if node.target not in (torch.ops.aten.softmax.int, torch.ops.aten.scaled_dot_product_attention.default):
        return value
    rows = value.sum(args[1] if node.target is torch.ops.aten.softmax.int else -1, keepdim=True)
    return value * (1 - MAX_MASK_LEAKAGE * torch.bernoulli(torch.full_like(rows, 0.5)))


def clamp_to_envelope(actual, runs):
    """Clamp each tensor of `actual` to its elementwise minimum and maximum over `runs`."""
    stacks = (torch.stack(samples).double() for samples in zip(*runs, strict=True))
    return [x.double().clamp(*stack.aminmax(dim=0)).to(x.dtype) for x, stack in zip(actual, stacks, strict=True)]


def find_mismatch(actual, expected, tolerance=2e-3):
    """Describe the first pair of tensors that differ, or return None. Integers must be equal.

    The absolute tolerance is `tolerance` times the largest expected magnitude, ignoring mask values.
    """
    for index, (actual_tensor, expected_tensor) in enumerate(zip(actual, expected, strict=True)):
        magnitudes = expected_tensor.double().abs()
        magnitudes = magnitudes[magnitudes < 1e4]
        scale = max(float(magnitudes.max()) if magnitudes.numel() else 0, 1)
        rtol = tolerance if expected_tensor.is_floating_point() else 0
        try:
            torch.testing.assert_close(actual_tensor, expected_tensor, rtol=rtol, atol=rtol * scale, equal_nan=True)
        except AssertionError as error:
            return f"output {index}: {' '.join(str(error).split())[:200]}"
    return None


def create_snapshot(program):
    """Return the operators, arguments and constant bytes of `program`, independent of node names."""
    tensors = program.state_dict | program.constants
    targets = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    identifiers, lines = {}, []
    for node in program.graph.nodes:
        if node.op == "placeholder" and targets[node.name]:
            tensor = tensors[targets[node.name]]
            identifiers[node] = tuple(tensor.shape), tensor.numpy().tobytes()
        else:
            identifiers[node] = len(lines)
            lines.append((str(node.target), repr(torch.fx.map_arg((node.args, node.kwargs), identifiers.__getitem__))))
    return lines
