"""Layers at realistic sizes, for comparing cost on the accelerator with stock."""

from math import inf

import torch
from torch import einsum, nn

from tests.cases import Case, case


def einsum_attention(q, k, v):
    return einsum("bhqk,bkhd->bqhd", einsum("bqhd,bkhd->bhqk", q, k).softmax(-1), v)


def causal_attention(q, k, v):
    scores = q @ k.transpose(-1, -2) * q.size(-1) ** -0.5
    mask = torch.ones(scores.shape[-2:]).tril()
    return scores.masked_fill(mask == 0, -inf).softmax(-1) @ v


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        b, t, width = x.shape
        q, k, v = (z.view(b, t, self.heads, -1).transpose(1, 2) for z in self.qkv(x).split(width, 2))
        x = x + self.out(causal_attention(q, k, v).transpose(1, 2).reshape(b, t, width))
        return x + self.mlp(x)


def create_small_gpt_case():
    model = nn.Sequential(Block(64, 4), Block(64, 4), nn.LayerNorm(64), nn.Linear(64, 128))
    return Case(model, lambda: (torch.randn(1, 64, 64),))


# name: (builder, the compiler's cost metric)
QNN = {
    "codebook": (case(lambda x, w: torch.cdist(x, w).argmin(-1), (256, 64), weights=[(512, 64)]), "cycles"),
    "neighbours": (case(torch.cdist, (1, 1024, 3), (1, 1024, 3)), "cycles"),
    "einsum_attention": (case(einsum_attention, *[(1, 512, 8, 64)] * 3), "ddr_bytes"),
    "einsum_weight": (
        case(lambda x, w: einsum("bsd,dhk->bshk", x, w), (1, 512, 512), weights=[(512, 8, 64)]),
        "ddr_bytes",
    ),
    "einsum_chain": (case(lambda *xs: einsum("qd,kd,ke->qe", *xs), *[(1024, 64)] * 3), "ddr_bytes"),
}

ARM = {
    "tril": (case(lambda x: x.tril(), (4, 64, 64)), "cycles"),
    "einsum_weight": (case(lambda x, w: einsum("btd,de->bte", x, w), (1, 32, 64), weights=[(64, 64)]), "cycles"),
    "cumsum": (case(lambda x: x.cumsum(-1), (2, 16, 32)), "cycles"),
    "causal_attention": (case(causal_attention, *[(1, 4, 64, 16)] * 3), "cycles"),
    "small_gpt": (create_small_gpt_case, "cycles"),
}
