"""Seeded random models: a few layers, activations and data movements, with values that have several users."""

import random

import torch
import torch.nn.functional as F
from torch import nn

ACTIVATIONS = (F.relu, F.relu6, F.silu, F.gelu, torch.tanh, F.hardswish, F.leaky_relu, lambda x: x.clamp(-1, 0.7))


class RandomGraph(nn.Module):
    """Each step is generated for the shapes of the earlier values, and usually takes the last value as its input."""

    def __init__(self, seed, length=8):
        super().__init__()
        torch.manual_seed(seed)
        self.random, self.layers, self.steps = random.Random(seed), nn.ModuleList(), []
        spatial_shape = [self.random.randint(4, 9) for _ in range(self.random.choice([1, 2, 2]))]
        self.shape = (self.random.choice([1, 1, 2]), self.random.choice([1, 3, 4]), *spatial_shape)
        values = [torch.randn(self.shape)]
        while len(self.steps) < length:
            source = len(values) - 1 if self.random.random() < 0.8 else self.random.randrange(len(values))
            generate_step = self.random.choice(GENERATORS)
            try:
                step = generate_step(self, values[source], values)
                with torch.no_grad():
                    y = step(values[source], values)
            except RuntimeError, IndexError, TypeError, ValueError:  # The step is invalid for this shape.
                continue
            if 4 <= y.numel() < 5000 and y.std() > 0.02:
                self.steps.append((generate_step.__name__, source, step))
                values.append(y)
        self.outputs = sorted({len(values) - 1, self.random.randrange(len(values) // 2, len(values))})

    def add_layer(self, layer):
        self.layers.append(layer.eval())
        index = len(self.layers) - 1
        return lambda x, values: self.layers[index](x)

    def forward(self, x):
        values = [x]
        for _, source, step in self.steps:
            values.append(step(values[source], values))
        return tuple(values[index] for index in self.outputs)


def generate_convolution(graph, x, values):
    choose, channels = graph.random.choice, x.shape[1]
    groups = choose([1, 1, channels, 2])
    settings = choose([1, 2, 3]), choose([1, 1, 2]), choose([0, 1]), choose([1, 1, 2]), groups, choose([True, False])
    return graph.add_layer([nn.Conv1d, nn.Conv2d][x.ndim - 3](channels, choose([channels, 2 * groups]), *settings))


def generate_transposed_convolution(graph, x, values):
    choose, layer_class = graph.random.choice, [nn.ConvTranspose1d, nn.ConvTranspose2d][x.ndim - 3]
    settings = choose([2, 3, 4]), choose([1, 2, 3]), choose([0, 1]), choose([0, 0, 1]), choose([1, 2])
    return graph.add_layer(layer_class(x.shape[1], 4, *settings, dilation=choose([1, 1, 2])))


def generate_linear(graph, x, values):
    return graph.add_layer(nn.Linear(x.shape[-1], graph.random.choice([x.shape[-1], 6]), graph.random.random() < 0.7))


def generate_flat_linear(graph, x, values):
    return graph.add_layer(nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), 24), nn.Unflatten(1, (4, 6))))


def generate_normalization(graph, x, values):
    if graph.random.random() < 0.4:
        return graph.add_layer(nn.LayerNorm(x.shape[-1], eps=0.1, elementwise_affine=graph.random.random() < 0.5))
    norm = (nn.BatchNorm2d if x.ndim == 4 else nn.BatchNorm1d)(x.shape[1])
    norm.running_var.uniform_(0.5, 2)
    norm.running_mean.normal_(0, 0.2)
    return graph.add_layer(norm)


def generate_activation(graph, x, values):
    function = graph.random.choice(ACTIVATIONS)
    return lambda x, values: function(x)


def generate_relu(graph, x, values):
    return lambda x, values: x.relu()


def generate_scale(graph, x, values):
    scalar = graph.random.choice([0.5, 3, -2.0, 1])
    return graph.random.choice([lambda x, _: x * scalar, lambda x, _: x / scalar, lambda x, _: scalar - x])


def generate_binary_op(graph, x, values):
    other = graph.random.choice([i for i, y in enumerate(values) if y.ndim == x.ndim])
    axis, choose = graph.random.randrange(-x.ndim, x.ndim), graph.random.choice
    function = choose([torch.add, torch.add, torch.mul, lambda a, b: a.add(b, alpha=-2), lambda *p: torch.cat(p, axis)])
    return lambda x, values: function(x, values[other])


def generate_matmul(graph, x, values):
    is_attention = graph.random.random() < 0.5
    return lambda x, values: (x @ x.mT * 0.25).softmax(-1) @ x if is_attention else x[..., :1, :] @ x.mT


def generate_permute(graph, x, values):
    order = [axis - graph.random.choice([0, x.ndim]) for axis in graph.random.sample(range(x.ndim), x.ndim)]
    return lambda x, values: x.permute(order)


def generate_reshape(graph, x, values):
    return lambda x, values: x.flatten(2) if x.ndim == 4 else x.unsqueeze(2)


def generate_slice_or_gate(graph, x, values):
    axis, choose = graph.random.randrange(x.ndim), graph.random.choice
    window = (slice(None),) * axis + (slice(choose([None, 1, -3]), choose([None, -1, 99]), choose([1, 1, 2])),)
    gate = lambda a, b: a.sigmoid() * b.tanh()  # noqa: E731
    return choose([lambda x, _: x[window], lambda x, _: gate(*x.chunk(2, axis)), lambda x, _: F.glu(x, axis)])


def generate_pad(graph, x, values):
    choose = graph.random.choice
    pads, value = choose([(1, 1), (2, 0), (1, 1, 1, 1), (-1, 2), (0, 0)]), choose([0, 0, 0.5])
    return lambda x, values: F.pad(x, pads, value=value)


def generate_pool(graph, x, values):
    choose, is_2d = graph.random.choice, x.ndim == 4
    geometry = {
        "kernel_size": choose([2, 3]),
        "stride": choose([1, 2]),
        "padding": choose([0, 1]),
        "ceil_mode": choose([0, 0, 1]) > 0,
    }
    count_include_pad, axes = choose([True, False]), choose([(-1,), (1,), tuple(range(2, x.ndim))])
    return choose(
        [
            lambda x, _: (F.max_pool2d if is_2d else F.max_pool1d)(x, **geometry),
            lambda x, _: (F.avg_pool2d if is_2d else F.avg_pool1d)(x, **geometry, count_include_pad=count_include_pad),
            lambda x, _: x.mean(axes, keepdim=True),
            lambda x, _: F.interpolate(x, scale_factor=1.5),
        ]
    )


GENERATORS = (
    *[generate_convolution] * 5,
    *[generate_binary_op] * 5,
    *[generate_relu, generate_activation, generate_permute, generate_pool, generate_slice_or_gate, generate_linear] * 2,
    *[
        generate_transposed_convolution,
        generate_flat_linear,
        generate_normalization,
        generate_scale,
        generate_matmul,
        generate_reshape,
        generate_pad,
    ],
)
