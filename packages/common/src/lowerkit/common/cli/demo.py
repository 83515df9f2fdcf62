"""`lowerkit demo`: compares lowerkit with stock ExecuTorch on one causal attention block."""

import argparse
import math

import torch
from torch import nn

from ..diagnostics.comparison import compare_with_stock
from ..lowering.flow import Flow
from . import vendors
from .terminal import CHECK_FAILED, Result, Terminal

TOKEN_COUNT, HIDDEN_SIZE, HEAD_COUNT = 32, 32, 2


class CausalAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(HIDDEN_SIZE, 3 * HIDDEN_SIZE), nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (part.unflatten(-1, (HEAD_COUNT, -1)) for part in self.qkv(x).chunk(3, -1))
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[-1])
        is_masked = torch.ones(TOKEN_COUNT, TOKEN_COUNT).tril() == 0
        probabilities = scores.masked_fill(is_masked, -1e9).softmax(-1)
        return self.out(torch.einsum("bhqk,bkhd->bqhd", probabilities, v).flatten(2))


def run_demo(arguments: argparse.Namespace, terminal: Terminal) -> Result:
    torch.manual_seed(0)
    batches = [(torch.randn(1, TOKEN_COUNT, HIDDEN_SIZE),) for _ in range(8)]
    program = torch.export.export(CausalAttention().eval(), batches[0])
    comparisons = {}
    for name in vendors.list_installed_vendors(arguments.vendors):
        comparisons[name] = compare_with_stock(
            Flow(vendors.load_vendor(name)),
            program,
            calibration=batches,
            check="simulator",
            on_stage=lambda flow_name, name=name: terminal.show_stage(f"{name}, {flow_name}"),  # type: ignore[misc]
        )
    reports = [comparison.lowerkit.report for comparison in comparisons.values()]
    is_usable = all(report and report.accuracy and report.accuracy.usable for report in reports)
    text = "\n".join(["One block of causal attention, with einsum and a tril mask.\n", *map(str, comparisons.values())])
    return Result(
        text, {name: comparison.to_dict() for name, comparison in comparisons.items()}, 0 if is_usable else CHECK_FAILED
    )
