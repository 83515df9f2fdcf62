"""The productions of the grammar.

A production takes a `ProgramBuilder` `g` and returns one Python expression. The expression may be invalid: the builder
evaluates it in eager, and drops it if torch raises.
"""

import math

PRODUCTIONS = []
EDGE_CASE_PRODUCTIONS = []
"""Productions that cannot be quantized: mutation, non-finite values, type promotion and control flow."""


def register_production(production):
    PRODUCTIONS.append(production)
    return production


def register_edge_case(production):
    EDGE_CASE_PRODUCTIONS.append(production)
    return production


@register_production
def generate_permute(g):
    x = g.choose_operand()
    return x + g.choice(
        f".permute({g.choose_order()})",
        f".permute({g.choose_order()})",
        f".transpose({g.choose_dim()}, dim1={g.choose_dim()})",
        f".movedim({g.choose_dim()}, {g.choose_dim()})",
        ".mT.contiguous()",
        f".mT.{g.choice('relu()', 'sigmoid()', 'softmax(-2)', 'mul(2)')}.mT",
    )


@register_production
def generate_reshape(g):
    x, order = g.choose_operand(), g.choose_order()
    shape = [g.shape[dim] for dim in order]
    return x + g.choice(
        f".reshape({shape})",
        f".permute({order}).reshape({shape[0] if shape else 1}, -1).T",
        f".flatten({g.choose_dim()})",
        f".unsqueeze({g.choose_dim(1)})",
        f".squeeze({g.choose_dim()})",
        f".unflatten({g.choose_dim()}, (2, -1))",
        f"[None].expand({[g.choose_size(), *g.shape]})",
        f"[None].expand({[2, *g.shape]}) * {g.choose_tensor(2, *g.shape)}",
        f".repeat({[g.choice(1, 2) for _ in g.shape]})",
        f".repeat_interleave(2, dim={g.choose_dim()})",
        f".view({g.shape}).clone().detach()",
        f"[..., :1].expand_as({x})",
        f".mean() + {g.add_input(2, 32, 2, 32)}.transpose(1, 2).sigmoid()",
    )


@register_production
def generate_indexing(g):
    x, dim = g.choose_operand(), g.choose_dim()
    slices = [
        f"[{':, ' * (dim % max(len(g.shape), 1))}{g.choice('', 1, -3, -9)}:"
        f"{g.choice('', 3, 9, -1)}:{g.choice(1, 1, 2)}]"
        for _ in "ab"
    ]
    return g.choice(
        x + slices[0],
        x + "".join(slices),
        f"torch.cat([{x}, {g.choose_tensor(*g.shape)}], {dim}){slices[0]}",
        f"torch.concat([{x}, {x}.narrow({dim}, 0, 0), {x}.sin()], dim={dim})",
        f"torch.stack([{x}, {g.choose_tensor(*g.shape)} * 3], {g.choose_dim(1)})",
        f"{x}.select({dim}, {g.choice(0, -1, 1)})",
        f"{x}.narrow({dim}, {g.choice(0, -2, 1)}, 1)",
        f"{x}.{g.choice('chunk(2', 'split(2', 'tensor_split(3', 'tensor_split([1, 9]')}, {dim})[{g.choice(0, 1)}]",
        f"{x}.unbind({dim})[-1]",
        f"{x}.index_select({dim}, torch.tensor({g.choice([0, 1], [1, 0, 0], [1])}))",
        f"{x}[..., torch.tensor({g.choice([0, 1], [-1, 0], [[0], [1]])})]",
        f"{x}[torch.tensor([0, 1]), torch.tensor([1, -1])]",
        f"{x}.{g.choice('flip(', 'roll(1, ')}{dim})",
        f"{x}.unfold({dim}, 2, {g.choice(1, 2)})",
        f"{x}.diagonal({g.randint(-1, 1)}, -2, -1)",
        f"F.pad({x}, {g.choice((1, 2), (0, 0), (-1, 1), (1, 0, 0, 1))}, value={g.choice(0.0, 0.0, 1.5)})",
        f"torch.constant_pad_nd({x}, {g.choice((1, 2), (-1, 1))}, 0.5)",
        f"F.pad({x}.relu(){slices[0]}, {g.choice((1, 0), (0, 0, 2, 0))})",
        f"torch.cat([{x} + n for n in range(18)], {dim})",
        f"{x}.narrow({dim}, 0, 1).sin() + {x}.narrow({dim}, 1, {x}.shape[{dim}] - 1)",
        f"{x}.gather(-1, torch.arange(3).outer(torch.arange(2))[:{x}.shape[-2]].expand({[*g.shape[:-1], 2]}) % 2)",
        f"F.embedding({g.add_input(2, 3, kind='index')}, {g.add_weight(4, 5)})",
        f"F.pad({x}, {g.choice((1, 1), (1, 0, 0, 1))}, mode='{g.choice('replicate', 'circular', 'reflect')}')",
    )


@register_production
def generate_arithmetic(g):
    x, y = (
        g.choose_operand(),
        g.choice(g.choose_broadcastable(), g.choose_broadcastable(), g.choice(0, 1, 2, 0.5, -1.5, 1.0)),
    )
    return g.choice(
        f"{x} {g.choice('+', '-', '*')} {y}",
        f"{y} {g.choice('+', '-', '*')} {x}",
        f"torch.{g.choice('add', 'sub')}({x}, {y}, alpha={g.choice(2, -1)})",
        f"({x} + {y}).relu()",
        f"{x} / {g.choice(2, 1, g.add_weight(*g.shape[-1:], kind='positive'))}",
        f"torch.{g.choice('zeros', 'ones')}_like({x}) {g.choice('+', '*')} {x}",
        f"torch.{g.choice('minimum', 'maximum')}({x}, {g.choose_broadcastable()})",
        f"{x}.clamp("
        f"{g.choice('-0.5, 1', 'min=0', 'max=0.5', '0, 6', '0.1, inf', '0.5, 2', f'min={g.choose_broadcastable()}')})",
        f"{x} ** {g.choice(1, 2, 3)}",
        f"torch.maximum({x}, {g.add_weight(*g.shape[-1:], kind='lowest')})",
    )


@register_production
def generate_activation(g):
    x = g.choose_operand()
    return g.choice(
        f"F.{g.choice('relu', 'relu6', 'silu', 'gelu', 'softplus')}({x})",
        f"F.{g.choice('selu', 'celu', 'elu', 'hardswish', 'leaky_relu')}({x})",
        f"{x}.{g.choice('sigmoid', 'tanh', 'abs', 'neg')}()",
        f"({x}.abs() + 1).{g.choice('log', 'sqrt', 'rsqrt', 'reciprocal')}()",
        f"0.5 * {x} * (1 + torch.tanh({g.choice(0.7978845608, 0.9)} * ({x} + 0.044715 * {x} ** 3)))",
        f"{x} * 0.5 * (1 + torch.erf({x} / 2 ** 0.5))",
        f"{x}.{g.choice('softmax', 'log_softmax')}({g.choose_dim()})",
        f"({x} / 200).softmax({g.choose_dim()})",
        f"F.glu({x}, {g.choose_dim()})",
        f"F.dropout({x}, 0.5, training=False)",
        f"{x}.double().sin().float()",
        f"{x}.{g.choice('double', 'half')}(){g.choice('.float()', '.float()', ' * 2')}",
    )


@register_production
def generate_reduction(g):
    x, dim, keepdim = g.choose_operand(), g.choose_dim(), g.choice("", ", keepdim=True")
    return x + g.choice(
        f".{g.choice('sum', 'mean', 'amax', 'amin')}({dim}{keepdim})",
        f".{g.choice('sum', 'mean', 'max')}()",
        f".permute({g.choose_order()}).mean({dim}{keepdim})",
        f".{g.choice('max', 'min')}(dim={dim}{keepdim})[{g.choice(0, 0, 1)}]",
        f".{g.choice('var', 'std')}({dim}, correction=0{keepdim})",
        f".topk(1, {dim}, largest={g.choice(True, False)})[{g.choice(0, int(not g.has_ties))}]",
        f".cumsum({dim})",
        f".{g.choice('argmax', 'argmin')}({dim}{keepdim})",
        f".sort({dim})[0]",
        f".norm({g.choice(1, 2, 3, 'inf')}, {dim})",
    )


@register_production
def generate_normalization(g):
    x = g.choose_operand(2, 3, 4)
    normalized_shape, channels = g.shape[-g.choice(1, 1, 2) :], g.shape[1]
    affine = g.choice("", f", {g.add_weight(*normalized_shape)}, {g.add_weight(*normalized_shape)}")
    return g.choice(
        f"F.layer_norm({x}, {normalized_shape}{affine})",
        f"F.linear(F.layer_norm({x}, {normalized_shape}{affine}), {g.add_weight(4, normalized_shape[-1])})",
        f"F.layer_norm({x} + {g.choose_tensor(*g.shape[-2:])}, {normalized_shape})",
        f"F.rms_norm({x}, {normalized_shape}, eps=1e-5)",
        f"torch.rms_norm({x}, {normalized_shape}, {g.add_weight(*normalized_shape)})",
        f"{x} * torch.rsqrt({x}.pow(2).mean({g.choice(-1, -1, 0)}, "
        f"keepdim=True) + 1e-6) * {g.add_weight(normalized_shape[-1])}",
        f"F.group_norm({x}, {g.choice(1, channels)})",
        generate_batch_norm(g, x, channels),
    )


def generate_batch_norm(g, x, channels):
    affine = g.choice("", f", {g.add_weight(channels)}, {g.add_weight(channels)}")
    return f"F.batch_norm({x}, {g.add_weight(channels)}, {g.add_weight(channels, kind='positive')}{affine})"


@register_production
def generate_linear(g):
    x, out_size = g.choose_operand(2, 3, 4, 1), g.choice(4, 6, 3, 1)
    width = g.shape[-1]
    linear = f"F.linear({x}, {g.add_weight(out_size, width)}{g.choice('', ', ' + g.add_weight(out_size))})"
    scale_arguments = g.choice("", ", beta=0.5, alpha=2", ", beta=0")
    return g.choice(
        linear
        + g.choice("", ".relu()", " * 0.5", f" + {g.add_weight(out_size)}", f" * {g.add_weight(out_size)}", ".mT / 4"),
        f"torch.mul(*{linear}.chunk(2, -1))",
        f"torch.sub(*{linear}.unflatten(-1, (2, -1)).unbind(-2))",
        f"F.linear({x} * {g.add_weight(width)} + {g.choose_broadcastable()}, {g.add_weight(out_size, width)})",
        f"F.linear({x}.reshape(-1, {width}), {g.add_weight(out_size, width)}).reshape({[*g.shape[:-1], out_size]})",
        f"F.linear({x}, {g.choose_tensor(out_size, width)}, {g.choose_tensor(out_size)})",
        f"{x} * 0.5 * 3",
        f"({g.add_input(8, 8)} + torch.tensor({[[1.0, 2.0] * 4] * 8})).sin() * torch.tensor({[[1.0, 2.0] * 4] * 8})",
        f"F.linear({g.add_input(1, 1)}, {g.add_weight(out_size, 1)})",
        f"F.linear({g.add_input(3, 2)}, torch.tensor([[1.0, 1], [1, -1]]))",
        f"F.linear({g.add_input(1, 128, 4)}, {g.add_weight(out_size, 4)}).mT",
        f"F.linear({g.add_input(2, 3, 2, 8)}.view(4, 3, 2, 4), {g.add_weight(out_size, 4)})",
        f"{x} @ {x}" if g.shape[-2:] == [width] * 2 else f"{g.add_input(2, 1, 9)} @ {g.add_input(2, 9, 3)}",
        generate_batch_norm(g, linear, out_size),
        f"{x} @ {g.choose_tensor(*g.choice([width, out_size], [width], [*g.shape[:-2], width, out_size]))}",
        f"{g.choose_tensor(out_size, width)} @ {x}.mT * 0.25",
        f"torch.add({x} @ {g.choose_tensor(width, out_size)}, {g.choose_tensor(out_size)}, alpha={g.choice(1, 2)})",
        f"torch.addmm({g.choose_tensor(out_size)}, {x}, {g.choose_tensor(width, out_size)}{scale_arguments})",
        f"torch.baddbmm({g.choose_tensor(1, out_size)}, {x}, "
        f"{g.choose_tensor(g.shape[0], width, out_size)}{scale_arguments})",
    )


@register_production
def generate_convolution(g):
    x = g.choose_operand(3, 4)
    n, channels = len(g.shape) - 2, g.shape[1]
    groups = g.choice(1, 1, channels)
    out_size, kernel = groups * g.choice(1, 2), [g.choice(1, 2, 3, size) for size in g.shape[2:]]
    options = g.choice(
        "",
        ", padding=1",
        ", stride=2, padding=1",
        f", stride={g.randint(2, 4)}",
        ", padding='same'",
        ", dilation=2, padding=2",
    )
    arguments = f"{g.choice('', ', ' + g.add_weight(out_size))}, groups={groups}{options})"
    padded = g.choice(x, x, f"F.pad({x}, (1, {g.choice(0, 1)}))")
    conv = f"F.conv{n}d({padded}, {g.add_weight(out_size, channels // max(groups, 1), *kernel)}{arguments}"
    return g.choice(
        conv,
        f"F.conv{n}d({conv}.relu(), {g.add_weight(2, out_size, *[1] * n)})",
        generate_batch_norm(g, conv, out_size) + g.choice("", ".relu()"),
        f"F.conv_transpose{n}d({x}, {g.add_weight(channels, out_size // max(groups, 1), *kernel)}{arguments}",
        f"F.{g.choice('max', 'avg')}_pool{n}d({g.choice(x, conv)}, 2{g.choice('', ', 1, 1', ', ceil_mode=True')})",
        f"F.avg_pool{n}d({x}, {g.choice(2, 3, 4)}, 2, 1, {g.choice(False, True)}, {g.choice(False, True)})",
        f"F.max_pool{n}d({x}, {g.choice(2, 3)}, 2, 1, ceil_mode=True)",
        f"F.adaptive_avg_pool{n}d({x}, {g.choice(1, 2)})",
        f"F.pixel_shuffle({g.add_input(*g.choice([], [1], [2, 1]), 8, 2, 3)}, 2)",
        f"F.interpolate({conv}, scale_factor=2)",
        f"F.conv_transpose1d({g.add_input(1, 2, 5)}, {g.add_weight(2, 3, 3)}, dilation=2)",
        f"F.conv2d({g.add_input(1, 2, 9, 8)}, {g.add_weight(3, 2, 4, 4)}, stride=4)",
        f"F.pixel_unshuffle({x}, 2)",
        f"F.conv2d({g.add_input(1, 2, 9, 8)}, {g.add_weight(2, 1, 2, 2)}, stride=4, groups=2)",
    )


@register_production
def generate_classifier(g):
    x, weight = g.add_input(1, 3, 6, 6), g.add_weight(4, 3, *[g.choice(3, 3, 6)] * 2)
    features = f"F.conv2d(F.conv2d({x}, {weight}).relu(), {g.add_weight(4, 4, 1, 1)})"
    pooled = g.choice(features, f"F.max_pool2d({features}, 2)", f"F.avg_pool2d({features}, 2)")
    scores = f"F.linear({pooled}.flatten(1), {g.add_weight(5, g.choice(16, 16, 64, 4))})"
    return g.choice(scores, f"F.linear(F.layer_norm({scores}, [5]).clamp(-1, 1), {g.add_weight(2, 5)})")


@register_production
def generate_multi_head_attention(g):
    x, rows = (g.add_input(1, 128, 4), 128) if g.randint(0, 5) == 0 else (g.add_input(1, 5, 4), 5)
    projected = f"F.linear({x}, {g.add_weight(192, 4)}) / 8"
    parts = f"(part.reshape(1, {rows}, 2, 32).transpose(1, 2) for part in ({projected}).chunk(3, -1))"
    return f"F.scaled_dot_product_attention(*{parts}, is_causal={g.choice(False, True)}).transpose(1, 2).flatten(2)"


@register_production
def generate_windowed_attention(g):
    q, k = g.add_input(4, 4, 16, 2), g.add_input(4, 2, 16, 2)
    shared = f"{k}[:, :, None].expand(4, 2, 2, 16, 2).reshape(4, 4, 16, 2)"
    mask = f"({g.add_weight(4, 1, 16, 16)} > 1) * -100.0"
    return g.choice(
        f"({q} @ {shared}.mT + ({g.add_weight(4, 16, 16)} + {mask})).softmax(-1) @ {shared}",
        f"{g.add_input(64, 64)} * torch.ones(64, 64).{g.choice('tril', 'triu')}()",
    )


@register_production
def generate_unrolled_loop(g):
    parts = f"{g.add_input(g.choose_size(), 2, 3)}.transpose(0, {g.choice(1, 2)}).{g.choice('unbind()', 'split(1)')}"
    return f"sum(step.sin() for step in {parts})"


@register_production
def generate_recurrent_cell(g):
    x = g.choose_operand(2)
    kind, gate_count = g.choice(("lstm", 4), ("gru", 3), ("rnn_relu", 1))
    state = g.choose_tensor(g.shape[0], 3)
    weights = f"{g.add_weight(3 * gate_count, g.shape[1])}, {g.add_weight(3 * gate_count, 3)}"
    if kind == "lstm":
        return f"torch.lstm_cell({x}, [{state}, {state}], {weights})[{g.choice(0, 1)}]"
    return f"torch.{kind}_cell({x}, {state}, {weights})"


@register_production
def generate_recurrent_layer(g):
    x = g.choose_operand(3)
    x += "[:, :8]" * (g.shape[1] > 8)  # Steps are unrolled, and Arm's passes take about a second for each.
    kind, gate_count = g.choice(("lstm", 4), ("gru", 3), ("rnn_tanh", 1))
    weights = ", ".join(g.add_weight(3 * gate_count, *rest) for rest in ([g.shape[2]], [3], [], []))
    state = g.choice(f"torch.zeros(1, {g.shape[0]}, 3)", g.add_input(1, g.shape[0], 3))
    initial_state = f"[{state}, {state}]" if kind == "lstm" else state
    return f"torch.{kind}({x}, {initial_state}, [{weights}], True, 1, 0.0, False, False, True)[{g.choice(0, 0, 1)}]"


@register_production
def generate_einsum(g):
    x = g.choose_operand(2, 3, 4, 1)
    sizes = dict(zip("abcd", g.shape)) | {label: g.choose_size() for label in "EF"}
    terms, operands = ["abcd"[: len(g.shape)]], [x]
    for _ in range(g.choice(1, 1, 2, 0)):
        terms.append(term := "".join(g.choice(*sizes) for _ in range(g.randint(0, 3))))
        operands.append(g.choose_tensor(*(g.choice(*[sizes[label]] * 7, 1) for label in term)))
    labels = sorted(set("".join(terms)))
    result = g.choice("->" + "".join(g.random.sample(labels, g.randint(0, len(labels)))), "")
    equation = ",".join(terms) + result
    return f"torch.einsum('{equation.replace('a', g.choice('a', 'a', '...'))}', {', '.join(operands)})"


@register_production
def generate_contraction(g):
    x = g.choose_operand(2, 3, 1)
    width = g.shape[-1]
    return g.choice(
        f"torch.tensordot({x}, {g.choose_tensor(width, 3)}, {g.choice(1, 0, ([-1], [0]))})",
        f"torch.inner({x}, {g.choose_tensor(3, width)})",
        f"torch.outer({x}.flatten(), {g.choose_tensor(3)})",
        f"torch.kron({x}, {g.choose_tensor(2, 2)})",
        f"F.bilinear({x}, {g.choose_tensor(*g.shape)}, {g.add_weight(3, width, width)}, {g.add_weight(3)})",
        f"torch.trace({x})",
        f"torch.linalg.multi_dot([{x}, {g.choose_tensor(width, 5)}, {g.choose_tensor(5, 2)}])",
        f"torch.linalg.vecdot({x}, {g.choose_broadcastable()}, dim={g.choose_dim()})",
        f"({x}[..., None] * {g.choose_tensor(width, 4)}).sum({g.choice(-2, -2, -1, (-1, -2))})",
    )


@register_production
def generate_distance(g):
    x = g.choose_operand(2, 3)
    y, p = g.choose_tensor(g.choice(3, 7, 40), g.shape[-1]), g.choice(2.0, 2.0, 1.0, 3.0, "inf")
    mode = g.choice("", "", ", 'use_mm_for_euclid_dist'", ", 'donot_use_mm_for_euclid_dist'")
    if g.include_edge_cases:  # By default eager uses a matmul above 25 rows, which turns infinity into NaN.
        mode = ", 'donot_use_mm_for_euclid_dist'"
    difference = f"({x}[..., None, :] - {y})"
    return g.choice(
        f"torch.cdist({x}, {y}, {p}{mode})"
        + g.choice("", "", ".argmin(-1)", ".amin(-1)", " ** 2", ".topk(2, largest=False)[1]"),
        f"F.pdist({x}, {p})",
        f"F.pairwise_distance({x}, {g.choose_broadcastable()}, {p}, keepdim={g.choice(False, True)})",
        f"F.cosine_similarity({g.choice(f'{x}, {g.choose_broadcastable()}', f'{x}[..., None, :], {y}')}, dim=-1)",
        f"torch.dist({x}, {g.choose_broadcastable()}, {p})",
        f"{difference}.norm({p}, -1)",
        f"{difference}.{g.choice('pow(2)', 'abs()', 'square()')}.sum(-1)",
    )


@register_production
def generate_triangular(g):
    x, function = g.choose_operand(2, 3, 4, 5), g.choice("tril", "triu")
    return g.choice(
        f"{x}.{function}({g.randint(-3, 3)})",
        f"torch.{function}({x}, diagonal={g.choice(-9, 9, 1)})",
        f"({x} * 2).{function}_()",
    )


def generate_mask(g, rows, columns):
    return g.choice(
        f"torch.ones({rows}, {columns}).tril({g.choice(0, 0, 1, -1 if g.include_edge_cases else 0)}).bool()",
        f"(torch.arange({rows})[:, None] >= torch.arange({columns}))",
        f"({g.add_input(1, columns, kind='bool')} | (torch.arange({columns}) == 0))",
    )


def generate_masked_scores(g, scores, rows, columns):
    mask, mask_value = generate_mask(g, rows, columns), g.choice("-inf", "LOWEST", "-1e9", "-1e4")
    return g.choice(
        f"({scores}).masked_fill(~{mask}, {mask_value})",
        f"torch.where({mask}, {scores}, {mask_value})",
        f"({scores} + torch.zeros({rows}, {columns}).masked_fill({mask} == 0, {mask_value}))",
        f"({scores} + (1 - {mask}.float()) * -1e4)",
    )


@register_production
def generate_attention(g):
    q = g.choose_operand(4, 3) if g.randint(0, 7) else g.add_input(1, 2, 64, 8)
    *batch, rows, width = g.scope[q].shape
    columns = g.choice(rows, rows, 5)
    k, v = g.choose_tensor(*batch, columns, width), g.choose_tensor(*batch, columns, width)
    scores = f"{q} @ {k}.mT * {1 / math.sqrt(width):.3f}"
    option = g.choice("", ", is_causal=True", f", {generate_mask(g, rows, columns)}", ", scale=0.3")
    return g.choice(
        f"{generate_masked_scores(g, scores, rows, columns)}.softmax(-1) @ {v}",
        f"({scores}).softmax(-1) @ {v}",
        f"F.scaled_dot_product_attention({q}, {k}, {v}{option})",
    )


@register_production
def generate_masking(g):
    x = g.choose_operand(2, 3, 4)
    rows, columns = g.shape[-2:]
    return g.choice(
        generate_masked_scores(g, x, rows, columns) + g.choice(".softmax(-1)", ".exp()", ".softmax(-1)", ".amax(-1)"),
        f"torch.where(torch.logical_and({x} > 0, {g.add_input(columns, kind='bool')}), {x}, 0)",
        f"torch.where({g.choice('', '~')}{generate_mask(g, rows, columns)}, "
        f"{x}, {g.choice(g.choose_broadcastable(), 0.0, 2)})",
        f"{x} * {generate_mask(g, rows, columns)}",
        f"torch.where({x} > 0.5, {x}, {g.choose_broadcastable()})",
        f"torch.where(torch.ones({columns}).bool(), {x}, 0)",
        f"{x}.nan_to_num().masked_fill({x}.isnan(), 0)",
    )


@register_production
def generate_assignment(g):
    x, name = g.choose_operand(), f"v{len(g.lines)}"
    index = g.choice("0", "1:", "..., -1", "..., ::2", ":")
    return f"{x} * 2; {name}[{index}] {g.choice('=', '+=', '*=')} {g.choice(0.5, f'{x}[{index}]')}"


@register_production
def generate_integer_op(g):
    x = g.choose_operand()
    integers = g.choice(
        g.add_input(*g.shape, kind="int"), f"{x}.argmax({g.choose_dim()})", f"({x} > 0).sum({g.choose_dim()})"
    )
    return g.choice(
        f"{integers}{g.choice('.float()', '')}.sin()",
        f"{g.add_input(*g.shape[-1:], kind='int')} * {x}",
        f"({integers} + 5001) {g.choice('//', '%')} {g.choice(7, -3)}",
        f"{integers}.{g.choice('relu()', 'abs()', 'any(-1)', 'argmax(-1)')}",
        f"torch.div({integers}, 2, rounding_mode='{g.choice('trunc', 'floor')}')",
        f"({x} * 3).{g.choice('int', 'long')}()",
        f"{integers} {g.choice('+', '*', '==', '>')} {g.choice(2, g.add_input(1, kind='int'))}",
        f"{g.add_input(*g.shape, kind='bool')}.{g.choice('gt(0.5)', 'sort()[0]', 'float()', 'any(-1)')}",
        f"F.embedding({g.add_input(3, kind='index')}, {g.add_input(4, 2)})",
        f"torch.arange({g.randint(1, 3)})",
    )


@register_production
def generate_high_rank_op(g):
    x, other = g.add_input(2, 4, 4, 2), g.choose_tensor(2, 1, 2, 1, 2, 2)
    tiles = f"{x}.view(2, 2, 2, 2, 2, 2).permute({g.random.sample(range(6), 6)})"
    step = g.choice("", f".mul({other})", ".sum((1, 4))", ".softmax(3)", "[:, :, 1:]", ".cumsum(2)", ".tril()")
    expression = g.choice(
        *[tiles + step] * 4,
        f"({tiles} @ {other})",
        f"torch.stack([{tiles}, {tiles}.sin()], 2)",
        f"F.scaled_dot_product_attention(*[{tiles}] * 3)",
        f"{tiles}.repeat_interleave(2, 1)",
        f"{g.add_input(2, 2, 3, 2, 2)}.where("
        f"{g.add_input(*(g.choice(1, n) for n in (2, 2, 3, 2, 2)), kind='bool')}, 0.5)",
    )
    return f"{expression}.reshape(4, -1)"


@register_production
def generate_rare_pattern(g):
    """Generate a pattern for a rule that the other productions rarely trigger."""
    x = g.choose_operand(2, 3, 4)
    return g.choice(
        f"({x} > 1).any()",
        f"({g.add_input(g.choose_size())} > 0).any(0)",
        f"F.pad({x}.sigmoid(), (1, {g.randint(0, 2)}), value={g.choice(-3.0, 7.0)})",
        f"{g.add_input(2, 1, 2, 2, 1, 2)}.repeat(1, 2, 1, 1, 3, 1).reshape(4, -1)",
        f"F.linear({g.add_input(8, 3)}, {g.add_weight(4, 3)}).view(2, 2, 2, 1, 4).sin()",
        f"({g.add_input(g.choose_size(), 2)} / 9).log_softmax(-1)",
        f"{g.add_buffer(3, *g.shape)}.index_copy_(0, {g.add_input(1, kind='index')}.long() % 3, {x}[None]) * {x}",
        f"{g.add_buffer(*g.shape)}.mul_(0.5).add_({x}) * 2",
        f"{g.add_input(3, 4, 2)}.index_copy(1, torch.tensor({g.choice([1, 2], [3, 0])}), {g.choose_tensor(3, 2, 2)})",
        f"{g.add_input(2, 3, 2, 2, 2)}.index_copy(1, {g.add_input(1, kind='index')}.long() "
        f"% 3, {g.choose_tensor(2, 1, 2, 2, 2)})",
        f"({x} > 0) {g.choice('+', '*')} {g.add_input(*g.shape[-1:], kind='bool')}",
        f"torch.where({g.add_input(*g.shape, kind='bool')}, "
        f"{x}.{g.choice('tanh', 'sigmoid')}(), {g.choose_broadcastable()})",
        g.choice(f"2 ** {x}.tanh()", f"{x}.abs().log1p()", f"F.mish({x})"),
        f"({x} > 0).{g.choice('max', 'min')}(-1)[{g.choice(0, 1)}]",
        f"F.embedding({g.add_input(3, kind='index')}.long() % 2, {g.add_input(2, 4)} * 2)",
        f"F.layer_norm({g.add_input(4, 3, 2, 3)}[:, :, 0] + {g.add_weight(3, 3)}, [3]).flatten()",
        f"F.prelu({x}, {g.add_weight(g.shape[1])})",
        f"torch.cat([F.linear({x}, {g.add_weight(3, g.shape[-1])}).relu(), {x}], -1)",
    )


@register_production
def generate_large_window_pool(g):
    x = g.add_input(g.choice(1, 2), 3, g.choice(4, 8), 12)
    return g.choice(
        f"F.adaptive_avg_pool2d({x}, {g.choice(2, (1, 3), (4, 2), 3)})",
        f"F.avg_pool2d({x}, "
        f"{g.choice('4', '(4, 12)', '5, 4, 2', '9, 1, 4, count_include_pad=False', '3, 4, 1, True')})",
        f"F.max_pool2d({x}, {g.choice('4', '5, 4, 2', '3, (1, 5), 1')})",
    )


@register_production
def generate_unbatched_op(g):
    x, layer = g.add_input(3, 4, 6), g.choice("conv", "conv_transpose")
    return g.choice(
        f"F.{g.choice('max', 'avg', 'adaptive_avg')}_pool2d({x}, 2)",
        f"F.{g.choice('max', 'avg', 'adaptive_avg')}_pool1d({x}[0], 2)",
        f"F.{layer}2d({x}, {g.add_weight(3, 3, 3, 2)}, {g.add_weight(3)}, {g.choice(1, 2, 4)})",
        f"F.{layer}1d({x}[0], {g.add_weight(4, 4, 3)}, {g.add_weight(4)}, {g.choice(1, 2, 4)})",
    )


@register_production
def generate_conv_pool_3d(g):
    x, groups = g.add_input(g.choice(1, 2), 2, 4, 5, 4), g.choice(1, 2)
    options = g.choice("", ", padding=1", ", stride=2", ", padding='same'", ", dilation=(2, 1, 1)")
    return g.choice(
        f"F.conv3d({x}, {g.add_weight(4, 2 // groups, 2, 3, 1)}, {g.add_weight(4)}, groups={groups}{options})",
        f"F.{g.choice('max', 'avg')}_pool3d({x}, {g.choice('2', '(3, 1, 2)', '3, 2, 1', '2, ceil_mode=True')})",
        f"F.adaptive_max_pool2d({x}[0], {g.choice(1, (5, 2))})",
        f"F.instance_norm({x}[:, :, 0])",
        f"F.hardtanh({x}[0], 0.1)",
    )


@register_production
def generate_shared_weight(g):
    x = g.choose_operand(3, 4)
    n, channels = len(g.shape) - 2, g.shape[1]
    layer, weight = g.choice((f"conv{n}d", [3, channels, *[1] * n]), ("linear", [3, g.shape[-1]]))
    weights = f"{(tied := g.add_weight(*weight))}, {g.add_weight(3)}"
    reused = f"F.{layer}({x}, {weights}) * F.{layer}({g.choose_tensor(*g.shape)}.sigmoid(), {weights})"
    transposed = f"F.conv_transpose{n}d(F.{layer}({x}, {weights}), {tied})"
    return g.choice(reused, reused if layer == "linear" else transposed)


@register_edge_case
def generate_in_place_update(g):
    x = g.choose_operand()
    view = x + g.choice("", "", "[0]", "[..., 1:]", ".mT", ".flatten()", ".chunk(2)[0]", ".contiguous()")
    return view + g.choice(
        ".add_(1)", ".mul_(2)", ".relu_()", ".zero_()", ".tril_()", f".copy_({g.choose_broadcastable()})"
    )


@register_edge_case
def generate_buffer_mutation(g):
    x = g.choose_operand()
    state = g.add_buffer(*g.shape)
    return g.choice(
        f"{state}.sin() + {state}.add_({x}) + {state}.sin()",
        f"{state}.clone() * {state}.copy_({x}).tril()",
        f"{state}.index_copy_(0, torch.tensor([0]), {x}[-1:]) * {x}",
        f"{state}[..., :1].copy_({state}[..., -1:] + {x}[..., :1]) + {state}",
    )


@register_edge_case
def generate_type_promotion(g):
    x = g.choose_operand()
    cast = g.choice("int()", "long()", "bool()", "double()", "float()", f"type_as({g.choose_broadcastable()})")
    return g.choice(
        f"{x}.nan_to_num(0, 9, -9).{cast}",
        f"{x} * torch.tensor(2.0).double()",
        f"({x} > 0) + {x}",
        f"{x}.sum() * 2.0",
        f"torch.cat([{x}, {x} > 0])",
        f"{g.add_input(5, kind='int')}.fmod({g.add_input(5, kind='index')} + 1)",
        f"({x} > 0).int() * 0",
    )


@register_edge_case
def generate_nonfinite_values(g):
    x = g.choose_operand()
    return g.choice(
        f"{x}.masked_fill({x} > 0, -inf)", f"{x} * {g.choice(0, 'inf')}", f"{x}.log()", f"{x} * torch.zeros_like({x})"
    )


@register_edge_case
def generate_cond(g):
    x = g.choose_operand(2, 3)
    branches = [
        g.choice("a.triu(1)", "a.mT.mT + 1", "a * torch.ones_like(a).tril()", "torch.einsum('...i,...i->...i', a, a)")
        for _ in "ab"
    ]
    true_fn, false_fn = (f"lambda a: ({branch}).contiguous()" for branch in branches)
    return f"torch.cond({x}.sum() > 0, {true_fn}, {false_fn}, ({x}.contiguous(),))"
