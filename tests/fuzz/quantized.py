"""Productions for already quantized programs, and for the limits of Cadence's kernels."""

import torch

from tests.fuzz.grammar import generate_batch_norm, generate_permute, generate_reshape

KERNELS, DECOMPOSED = "torch.ops.cadence", "torch.ops.quantized_decomposed"
Q31_HALF = 1 << 30
"""0.5 as a fixed-point multiplier."""


def q(x, scale=0.05, zero_point=3):
    return torch.ops.quantized_decomposed.quantize_per_tensor(x, scale, zero_point, -128, 127, torch.int8)


def dq(x, scale=0.05, zero_point=3):
    return torch.ops.quantized_decomposed.dequantize_per_tensor(x, scale, zero_point, -128, 127, torch.int8)


def format_int32_tensor(value):
    return f"torch.tensor([{value}], dtype=torch.int32)"


def generate_linear_kernel(g, x):
    weights = f"q({g.add_weight(4, g.shape[-1])}), q({g.add_weight(4)}).int()"
    return g.choice(
        f"{KERNELS}.quantized_linear.per_tensor({x}, {weights}, 3, 0, {Q31_HALF}, -4, 3, None)",
        f"{KERNELS}.quantized_linear({x}, {weights}, 3, {format_int32_tensor(0)}, "
        f"{format_int32_tensor(Q31_HALF)}, {format_int32_tensor(-4)}, 3, None)",
    )


def generate_quantized_linear(g):
    x = g.choose_operand(2, 3)
    y = generate_linear_kernel(g, f"q({g.choice(x, x, x, g.add_weight(*g.shape))})")
    relu = f"{KERNELS}.quantized_relu.per_tensor({y}{g.choice('', '.mT')}, 3, -128, {Q31_HALF}, 2)"
    # The relu's output range has the same maximum as its input range, as after calibration, so fusion is exact.
    return g.choice(f"dq({y})", f"dq({relu}, 0.025, -128)")


def generate_quantized_matmul(g):
    x, transposed = g.choose_operand(2, 3), g.choice(False, True)
    y = g.choose_tensor(*g.shape[:-2], *[g.shape[-1], 4][:: -1 if transposed else 1])
    return f"dq({KERNELS}.quantized_matmul(q({x}), 3, q({y}), 3, None, {Q31_HALF}, -4, 3, {transposed}))"


def generate_quantized_conv(g):
    x, kernel_size = g.choose_operand(4), g.choice(1, 2)
    weights = f"q({g.add_weight(3, g.shape[1], kernel_size, kernel_size)}), q({g.add_weight(3)}).int()"
    geometry = f"{[g.choice(1, 2)] * 2}, {[g.choice(0, 1)] * 2}, [1, 1], 1"
    return f"dq({KERNELS}.quantized_conv2d_nchw.per_tensor(q({x}), {weights}, {geometry}, 3, 0, 0.0025, 0.1, 3, 0, 0))"


def generate_quantized_elementwise(g):
    x, qparams = g.choose_operand(), g.choice("0.05, 3", "0.07, -5")
    return g.choice(
        f"dq({KERNELS}.quantized_add.per_tensor(q({x}), 0.05, 3, "
        f"q({g.choose_tensor(*g.shape)}), 0.05, 3, {qparams}), {qparams})",
        f"dq({KERNELS}.requantize.per_tensor(q({x}), 0.05, 3, {qparams}, torch.int8), {qparams})",
        f"dq(q(dq(q({x})), {qparams}), {qparams})",
        f"dq(q({x})) * 0 + {x}",
        f"torch.mul(*(dq(q(part)) for part in torch.cat([{x}, {x}.sin()]).sin().chunk(2)))",
    )


def generate_quantized_weight(g):
    x = g.choose_operand(2, 3)
    weight, scales = f"q({g.add_weight(4, g.shape[-1])})", f"{g.add_weight(4, kind='positive')} / 20"
    return g.choice(
        f"{x} @ {DECOMPOSED}.dequantize_per_channel({weight}, {scales}, None, 0, -128, 127, torch.int8).T",
        f"{DECOMPOSED}.embedding_byte({weight}, {scales}, None, -128, 127, {g.add_input(3, kind='index')}.long())",
    )


def generate_float_op_between_qdq(g):
    x = f"dq(q({g.choose_operand(4)}))"
    norm = f"F.layer_norm({x}, {g.shape[-1:]})"
    return f"dq(q({g.choice(norm, f'F.avg_pool2d({x}, 2)', f'{x}.mean((2, 3))', f'{x}.relu()', f'{x}.clamp(-1, 1)')}))"


def generate_kernel_limit_case(g):
    """Generate a node that exceeds the limits of one target's kernel, which the main grammar rarely does."""
    x, sequence = g.choose_operand(2, 3), g.add_input(2, 3, 4)
    feature_map = f"F.conv2d({g.add_input(1, 2, 3, 4)}, {g.add_weight(32, 2, 2, 2)})"
    return g.choice(
        f"torch.cat([{x} + n for n in range(18)])",
        f"torch.cat([{x}, {x} > 0])",
        f"torch.constant_pad_nd({x}, {g.choice((0, 0), (-1, 1))})",
        f"{g.add_input(5, kind='int')}.fmod({g.add_input(5, kind='index')} + 1)",
        f"F.embedding({g.add_input(3, kind='index')}.int(), {g.add_weight(4, 5)})",
        f"torch._safe_softmax({x} @ {x}.mT / 2, -1)",
        f"{x} + {g.add_weight(*g.shape, kind='transposed')}",
        generate_batch_norm(g, f"F.relu6({sequence})", 3),
        f"F.silu(F.adaptive_avg_pool1d({sequence}, 2)).logsumexp(-1)",
        f"torch.mul(*{sequence}.sin().chunk(2))",
        f"torch.addcmul(*{g.add_input(4, 3)}.sin().T.unbind())",
        f"torch.cat([{sequence}.sin(), {sequence}])[:2][..., 1:][..., 1:]",
        f"F.linear({feature_map}.mean((2, 3)), {g.add_weight(3, 32)})",
        f"F.linear(F.adaptive_avg_pool2d({feature_map}, 1).flatten(1), {g.add_weight(3, 32)})",
        f"F.linear({feature_map}.flatten(1), {g.add_weight(3, 192)})",
        f"F.conv2d(F.pad(F.interpolate({feature_map}, 4), [1] * 4), {g.add_weight(2, 32, 2, 2)})",
        f"torch.addcmul(*{sequence}.sin().transpose(0, 1).unbind())",
        f"torch.mul(*{g.add_input(3, 2, 4)}.transpose(0, 1).flatten(1).unbind())",
        f"F.conv_transpose1d({sequence}, {g.add_weight(3, 2, 3)}, stride=2)",
    )


QUANTIZED_PRODUCTIONS = [
    generate_quantized_linear,
    generate_quantized_matmul,
    generate_quantized_conv,
    *[generate_quantized_elementwise] * 2,
    generate_quantized_weight,
    generate_float_op_between_qdq,
    generate_permute,
    generate_reshape,
]
