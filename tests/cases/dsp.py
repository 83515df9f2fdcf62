"""DSP-sized models: the four MLPerf Tiny architectures, and audio models."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

from tests.cases import Case

SUITE = {}


def register_model(*shapes):
    def register(create_model):
        def build():
            model = create_model()
            norms = [norm for norm in model.modules() if isinstance(norm, nn.modules.batchnorm._BatchNorm)]
            with torch.no_grad():
                for norm in norms:
                    norm.weight.uniform_(0.6, 1.4)
                    norm.bias.normal_(0.0, 0.2)
                    norm.momentum = 1.0
                if norms:  # Running statistics that match the activations keep deep layers normalized.
                    model.train()(*(torch.randn(16, *shape[1:]) for shape in shapes))
            return Case(model, lambda: tuple(torch.randn(shape) for shape in shapes))

        SUITE[create_model.__name__.removeprefix("create_")] = build
        return create_model

    return register


def create_conv_block(in_channels, out_channels, kernel_size, stride=1, padding=0, groups=1, relu=True):
    layers = [
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, groups=groups),
        nn.BatchNorm2d(out_channels),
    ]
    return nn.Sequential(*layers, *([nn.ReLU()] if relu else []))


def create_separable_conv(in_channels, out_channels, stride=1):
    return nn.Sequential(
        create_conv_block(in_channels, in_channels, 3, stride, 1, groups=in_channels),
        create_conv_block(in_channels, out_channels, 1),
    )


@register_model((1, 1, 49, 10))
def create_dscnn():
    return nn.Sequential(
        create_conv_block(1, 64, (10, 4), 2, (5, 1)),
        *(create_separable_conv(64, 64) for _ in range(4)),
        nn.AvgPool2d((25, 5)),
        nn.Flatten(),
        nn.Linear(64, 12),
    )


class Residual(nn.Module):
    def __init__(self, in_channels, out_channels, stride):
        super().__init__()
        self.body = nn.Sequential(
            create_conv_block(in_channels, out_channels, 3, stride, 1),
            create_conv_block(out_channels, out_channels, 3, 1, 1, relu=False),
        )
        self.skip = nn.Identity() if stride == 1 else nn.Conv2d(in_channels, out_channels, 1, stride)

    def forward(self, x):
        return F.relu(self.body(x) + self.skip(x))


@register_model((1, 3, 32, 32))
def create_resnet8():
    return nn.Sequential(
        create_conv_block(3, 16, 3, 1, 1),
        Residual(16, 16, 1),
        Residual(16, 32, 2),
        Residual(32, 64, 2),
        nn.AvgPool2d(8),
        nn.Flatten(),
        nn.Linear(64, 10),
    )


@register_model((1, 3, 96, 96))
def create_mobilenetv1():
    widths = [8, 16, 32, 32, 64, 64, 128, 128, 128, 128, 128, 128, 256, 256]
    strides = [1, 2, 1, 2, 1, 2, 1, 1, 1, 1, 1, 2, 1]
    return nn.Sequential(
        create_conv_block(3, 8, 3, 2, 1),
        *(create_separable_conv(*a) for a in zip(widths, widths[1:], strides)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(256, 2),
    )


@register_model((1, 640))
def create_autoencoder():
    widths = [640, 128, 128, 128, 128, 8, 128, 128, 128, 128]
    hidden = [
        nn.Sequential(nn.Linear(in_channels, out_channels), nn.BatchNorm1d(out_channels), nn.ReLU())
        for in_channels, out_channels in itertools.pairwise(widths)
    ]
    return nn.Sequential(*hidden, nn.Linear(128, 640))


class Denoiser(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.enc, self.rnn, self.dec = nn.Linear(64, 48), rnn(48, 48, batch_first=True), nn.Linear(48, 64)

    def forward(self, x):
        return x * torch.sigmoid(self.dec(self.rnn(F.relu(self.enc(x)))[0]))


@register_model((1, 4, 64))
def create_lstm():
    return Denoiser(nn.LSTM)


@register_model((1, 4, 64))
def create_gru():
    return Denoiser(nn.GRU)


class CausalConvBlock(nn.Module):
    def __init__(self, c, d):
        super().__init__()
        self.left_padding = 2 * d
        self.a, self.bn, self.b = nn.Conv1d(c, c, 3, dilation=d), nn.BatchNorm1d(c), nn.Conv1d(c, c, 1)

    def forward(self, x):
        return F.relu(x + self.b(F.relu(self.bn(self.a(F.pad(x, (self.left_padding, 0)))))))


@register_model((1, 16, 100))
def create_tcn():
    return nn.Sequential(nn.Conv1d(16, 32, 1), *(CausalConvBlock(32, d) for d in (1, 2, 4, 8)), nn.Conv1d(32, 8, 1))


class Attention(nn.Module):
    def __init__(self, d, h):
        super().__init__()
        self.h, self.qkv, self.out = h, nn.Linear(d, 3 * d), nn.Linear(d, d)

    def forward(self, x):
        b, t, d = x.shape
        q, k, v = (z.reshape(b, t, self.h, -1).transpose(1, 2) for z in self.qkv(x).chunk(3, -1))
        probabilities = torch.softmax(q @ k.transpose(-1, -2) * (d // self.h) ** -0.5, -1)
        return self.out((probabilities @ v).transpose(1, 2).reshape(b, t, d))


class ConformerBlock(nn.Module):
    def __init__(self, d):
        super().__init__()
        self.ff1, self.ff2 = (
            nn.Sequential(nn.LayerNorm(d), nn.Linear(d, 2 * d), nn.SiLU(), nn.Linear(2 * d, d)) for _ in range(2)
        )
        self.att = nn.Sequential(nn.LayerNorm(d), Attention(d, 4))
        self.pre, self.post = nn.LayerNorm(d), nn.LayerNorm(d)
        self.conv = nn.Sequential(
            nn.Conv1d(d, 2 * d, 1),
            nn.GLU(1),
            nn.Conv1d(d, d, 7, padding=3, groups=d),
            nn.BatchNorm1d(d),
            nn.SiLU(),
            nn.Conv1d(d, d, 1),
        )

    def forward(self, x):
        x = x + 0.5 * self.ff1(x)
        x = x + self.att(x)
        x = x + self.conv(self.pre(x).transpose(1, 2)).transpose(1, 2)
        return self.post(x + 0.5 * self.ff2(x))


@register_model((1, 32, 64))
def create_conformer():
    return nn.Sequential(ConformerBlock(64), ConformerBlock(64))


@register_model((1, 32, 64))
def create_transformer():
    return nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True) for _ in range(2)))
