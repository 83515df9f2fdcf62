"""Small modules built on triangular masks, contractions and distances."""

from math import inf

import torch
import torch.nn.functional as F
from torch import einsum

from tests.cases import case

T = 32
LOWEST = torch.finfo(torch.float32).min


def attention(apply_mask):
    def attend(q, k, v):
        return apply_mask(q @ k.transpose(-1, -2) * 0.25).softmax(-1) @ v

    return case(attend, *[(1, 2, T, 16)] * 3)


def create_einsum_case(equation, *shapes, weights=()):
    return case(lambda *xs: einsum(equation, *xs), *shapes, weights=weights)


def create_cdist_case(*args, **kwargs):
    return case(lambda a, b: torch.cdist(a, b, *args, **kwargs), (12, 8), (10, 8))


def compute_segment_decay(x):
    n = x.size(-1)
    square = torch.ones(n, n, dtype=torch.bool)
    sums = x[..., None].expand(*x.shape, n).masked_fill(~square.tril(-1), 0).cumsum(-2)
    return sums.masked_fill(~square.tril(), -inf).exp()


def windows(x):
    b, h, w, c = x.shape
    tiles = x.view(b, h // 4, 4, w // 4, 4, c).permute(0, 1, 3, 2, 4, 5).reshape(-1, 16, c)
    tiles = tiles.softmax(-1).view(b, h // 4, w // 4, 4, 4, c)
    return tiles.permute(0, 1, 3, 2, 4, 5).reshape(b, h, w, c)


TRIANGLES = {
    "triu": case(lambda x: x.triu(), (2, 16, 16)),
    "triu_below_wide": case(lambda x: x.triu(-2), (2, 6, 10)),
    "triu_in_place": case(lambda x: (x * 2).triu_(1), (2, 16, 16)),
    "tril": case(lambda x: x.tril(), (2, 16, 16)),
    "tril_keyword": case(lambda x: torch.tril(x, diagonal=-1), (2, 16, 16)),
    "tril_300": case(lambda x: x.tril(), (300, 300)),
    "tril_rank5": case(lambda x: x.tril(1), (2, 2, 3, 6, 4)),
    "tril_weight": case(lambda x, w: F.linear(x, w.tril()), (2, 16), weights=[(16, 16)]),
    "triu_bool": case(lambda x: x.triu(1), lambda: torch.randn(2, 8, 8) > 0, cpu_allowed=True),
    "triu_int64": case(lambda x: x.triu(1), lambda: torch.randint(9, (8, 8)), cpu_allowed=True),
    "cumsum": case(lambda x: x.cumsum(-1), (2, 16, 32)),
    "decay": case(compute_segment_decay, lambda: -torch.rand(1, 2, 2, 16) * 0.3),
}

MASKS = {
    "mask_none": attention(lambda s: s),
    "mask_fill_eq0": attention(lambda s: s.masked_fill(torch.ones(T, T).tril() == 0, -inf)),
    "mask_fill_not": attention(lambda s: s.masked_fill(~torch.ones(T, T).bool().tril(), -inf)),
    "mask_fill_1e9": attention(lambda s: s.masked_fill(torch.ones(T, T).tril() == 0, -1e9)),
    "mask_add_inf": attention(lambda s: s + torch.full((T, T), -inf).triu(1)),
    "mask_add_lowest": attention(lambda s: s + torch.full((T, T), LOWEST).triu(1)),
    "mask_add_1e4": attention(lambda s: s + (1 - torch.ones(T, T).tril()) * -1e4),
    "mask_in_place": attention(lambda s: s + torch.empty(T, T).fill_(-inf).triu_(1)),
    "mask_sdpa": case(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), *[(1, 2, T, 16)] * 3),
}

CONTRACTIONS = {
    "einsum_implicit": create_einsum_case("ij,jk", (4, 8), (8, 5)),
    "einsum_heads": create_einsum_case("bqhd,bkhd->bhqk", (2, 6, 3, 8), (2, 5, 3, 8)),
    "einsum_broadcast": create_einsum_case("...ij,...jk->...ik", (2, 1, 4, 8), (1, 3, 8, 5)),
    "einsum_trace": create_einsum_case("bii->b", (6, 8, 8)),
    "einsum_diagonal": create_einsum_case("iij,jk->ik", (4, 4, 8), (8, 5)),
    "einsum_weight": create_einsum_case("bsd,dhk->bshk", (2, 6, 8), weights=[(8, 3, 4)]),
    "einsum_chain": create_einsum_case("ij,jk,kl,lm->im", (8, 8), (8, 8), (8, 8), (8, 2)),
    "einsum_biaffine": create_einsum_case("bxi,byj,oij->boxy", (2, 4, 8), (2, 3, 6), weights=[(5, 8, 6)]),
    "einsum_grouped": create_einsum_case("bqhgd,bkhd->bhgqk", (2, 6, 2, 3, 8), (2, 5, 2, 8)),
    "einsum_state_space": create_einsum_case(
        "bclhn,bcshn,bhcls,bcshp->bclhp",
        (1, 2, 4, 3, 8),
        (1, 2, 4, 3, 8),
        (1, 3, 2, 4, 4),
        (1, 2, 4, 3, 5),
    ),
    "einsum_spectral": create_einsum_case("bixyz,ioxyz->boxyz", (2, 3, 4, 4, 2), weights=[(3, 5, 4, 4, 2)]),
    "tensordot": case(lambda a, b: torch.tensordot(a, b, 2), (3, 4, 5), (4, 5, 6)),
    "bilinear": case(F.bilinear, (4, 8), (4, 6), weights=[(5, 8, 6), (5,)]),
    "windows_rank6": case(windows, (2, 8, 8, 4)),
}

DISTANCES = {
    "cdist": create_cdist_case(),
    "cdist_p1": create_cdist_case(p=1.0),
    "cdist_p3": create_cdist_case(3.0),
    "cdist_inf": create_cdist_case(inf),
    "cdist_self": case(lambda a: torch.cdist(a, a), (2, 32, 8)),
    "cdist_rank5": case(torch.cdist, (2, 2, 2, 6, 8), (2, 1, 2, 5, 8)),
    "cdist_large": case(torch.cdist, *[lambda: torch.randn(32, 8) * 100] * 2),
    "cdist_offset": case(torch.cdist, *[lambda: torch.randn(32, 64) + 10] * 2),
    "pdist": case(F.pdist, (6, 8)),
    "pairwise_distance": case(F.pairwise_distance, (6, 8), (6, 8)),
    "cosine_similarity": case(lambda a, b: F.cosine_similarity(a, b, -1), (16, 8), (16, 8)),
}

SUITE = TRIANGLES | MASKS | CONTRACTIONS | DISTANCES


def generate_close_pairs():
    points = torch.randn(32, 64)
    return torch.stack([points, points + 0.05 * torch.randn(32, 64)])


def generate_lower_triangle_of_infinities():
    return torch.randn(8, 8) + torch.full((8, 8), -inf).tril(-1)


# 8-bit quantization cannot represent the values of these cases.
FLOAT_ONLY = {
    "cdist_near": case(lambda x: torch.cdist(x[0], x[1]).amin(-1), generate_close_pairs),
    "cdist_half": create_cdist_case(0.5),
    "cdist_p0": create_cdist_case(0.0),
    "triu_masks_inf": case(lambda x: x.triu(), generate_lower_triangle_of_infinities),
}
