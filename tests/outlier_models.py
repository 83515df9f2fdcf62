"""Small models with the outlier channels of pretrained ones, and a check of preconditioning on a vendor."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from lowerkit.common.quantization.metrics import compute_sqnr

WIDTH = 24
CHANNEL_GAINS = torch.tensor([60.0, *[1.0] * (WIDTH - 1)])


class Between(nn.Module):
    """`consumer(function(producer(x)))`, where one channel is far larger and the consumer compensates for that."""

    def __init__(self, producer, function, consumer):
        super().__init__()
        self.producer, self.function, self.consumer = producer, function, consumer
        producer.weight.data *= CHANNEL_GAINS.view(-1, *[1] * (producer.weight.ndim - 1))
        input_axis = 0 if getattr(consumer, "groups", 1) > 1 else 1
        consumer.weight.data /= CHANNEL_GAINS.view(-1, *[1] * (consumer.weight.ndim - 1 - input_axis))

    def forward(self, x):
        return self.consumer(self.function(self.producer(x)))


class Transformer(nn.Module):
    """A pre-norm network with an outlier channel in its residual stream, a layer scale and a tied head."""

    def __init__(self, create_norm=nn.LayerNorm, has_head=True, returns_stream=False, outlier=80.0):
        super().__init__()
        self.has_head, self.returns_stream = has_head, returns_stream
        self.embedding = nn.Embedding(50, WIDTH)
        self.positions = nn.Parameter(torch.randn(16, WIDTH))
        self.positions.data[0, 3] += outlier
        self.layer_scale = nn.Parameter(torch.rand(WIDTH))
        self.norms = nn.ModuleList(create_norm(WIDTH) for _ in range(3))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 96), nn.GELU(), nn.Linear(96, WIDTH)) for _ in range(2)
        )
        for parameter in self.norms.parameters():
            parameter.data += torch.randn(WIDTH) / 8

    def forward(self, tokens):
        x = self.embedding(tokens) + self.positions
        for norm, block in zip(self.norms, self.blocks):
            x = x + block(norm(x)) * self.layer_scale
        y = self.norms[-1](x)
        y = F.linear(y, self.embedding.weight) if self.has_head else y
        return (y, x) if self.returns_stream else y


def create_tokens():
    return torch.randint(50, (2, 16))


def create_images():
    return torch.randn(1, WIDTH, 8, 8)


def create_saturating_model():
    """Return a model in which one channel is far below the interval where `silu` differs from zero."""
    model = nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 1), nn.SiLU(), nn.Conv2d(WIDTH, WIDTH, 1))
    model[0].bias.data[0] = -100
    return model


def create_unequal_model():
    return Between(nn.Conv2d(WIDTH, WIDTH, 1), F.relu, nn.Conv2d(WIDTH, WIDTH, 1))


MODELS_BY_PASS = {
    "ClampSaturatingInputs": (create_saturating_model, create_images),
    "EqualizeChannels": (create_unequal_model, create_images),
    "RotateResidualStream": (Transformer, create_tokens),
}


def measure_sqnr_gain(vendor, pass_name):
    """Return the dB that the pass gains in 8a8w on the simulator. Assert that it raises no cost."""
    create_model, create_input = MODELS_BY_PASS[pass_name]
    model, x = create_model().eval(), create_input()
    options = {"precision": "8a8w", "calibration": [(create_input(),) for _ in range(16)], "min_sqnr": -math.inf}
    enabled = vendor.lower(model, (x,), check="eager", **options)
    disabled = vendor.lower(model, (x,), check="eager", disable=[pass_name], **options)
    cost_figure = vendor.VENDOR.cost_figure
    assert enabled.report.figures[cost_figure] <= disabled.report.figures[cost_figure]
    assert len(enabled.report.delegates) == len(disabled.report.delegates)
    assert len(enabled.report.cpu_operators) == len(disabled.report.cpu_operators)
    return compute_sqnr(model(x), enabled.run(x)) - compute_sqnr(model(x), disabled.run(x))
