"""Graphs whose values, shape or dtype an incorrect rewrite would change. Outputs must equal eager's."""

from math import inf

import torch
import torch.nn.functional as F

from tests.cases import case


def generate_integers():
    return torch.randint(6, (6,), dtype=torch.int32)


def create_mask_with_fully_masked_row():
    return torch.tensor([[True] * 3, [False] * 3, [True] * 3])


SUITE = {
    "permute_negative": case(lambda x: x.permute(-2, -1).relu(), (4, 4)),
    "permute_then_mean": case(lambda x: x.permute(-2, -1, -3).mean(-3), (1, 48, 2)),
    "permute_around_bias": case(lambda x, b: (x.permute(1, 0) + b).permute(1, 0), (2, 4), weights=[(2,)]),
    "add_alpha_after_mm": case(lambda a, b, c: torch.add(a @ b, c, alpha=2), (2, 3), (3, 4), (4,)),
    "add_alpha_to_zeros": case(lambda x: torch.add(torch.zeros(2, 3), x, alpha=2).relu(), (2, 3)),
    "int_times_float": case(lambda x: x * 0.5, generate_integers),
    "scalar_times_0d": case(lambda x: x.sum() * 2.0, (2, 3)),
    "where_int_scalar": case(lambda x: torch.where(x > 2, x, 0), generate_integers),
    "int_mm": case(lambda x: x.view(2, 3) @ x.view(3, 2), generate_integers),
    "infinite_mask_value": case(lambda x: x.masked_fill(x > 0, -inf), (2, 3)),
    "fully_masked_row": case(
        lambda q, m: F.scaled_dot_product_attention(q, q, q, m), (1, 1, 3, 4), create_mask_with_fully_masked_row
    ),
    "negative_pad": case(lambda x: F.pad(x, (-1, -1)).relu(), (2, 5)),
    "slice_of_slice": case(lambda x: x.relu()[2:6][-6:3], (8,)),
    "unbatched_pool": case(lambda x: F.avg_pool2d(x, 2), (3, 4, 4)),
    "float_conv": case(lambda x, w: F.conv2d(x, w, stride=(2, 1)), (1, 2, 7, 9), weights=[(3, 2, 3, 2)]),
}
