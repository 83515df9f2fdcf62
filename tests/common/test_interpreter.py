"""Running programs with mutable state in the interpreter."""

import pytest
import torch

from lowerkit.common import aten
from lowerkit.common.program.runner import ProgramRunner
from lowerkit.common.rewrite.interpreter import execute_node
from tests.cases import Stateful
from tests.programs import export


@pytest.mark.parametrize("edge", [False, True])
def test_state_persists_between_calls_and_is_private_to_runner(edge):
    x = torch.tensor([2.0])
    program = export(Stateful(lambda x, total: total.add_(x).view(1), torch.ones(1)), x, edge=edge)
    runner = ProgramRunner(program)
    outputs = [runner([x]) for _ in range(3)]
    assert [output.item() for (output,) in outputs] == [3, 5, 7]
    assert ProgramRunner(program)([x])[0].item() == 3


def test_input_mutation_does_not_modify_batch():
    x = torch.tensor([2.0])
    (output,) = ProgramRunner(export(lambda x: x.mul_(3) + 1, x.clone()))([x])
    assert (output.item(), x.item()) == (7, 2)


def test_custom_executor_result_reaches_users():
    def round_after_mul(node, args, kwargs):
        value = execute_node(node, args, kwargs)
        return value.round() if node.target is aten.mul.Tensor else value

    x = torch.tensor([2.0])
    assert ProgramRunner(export(lambda x: x * 1.3 + 0.5, x), round_after_mul)([x])[0].item() == 3.5
