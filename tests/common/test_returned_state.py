"""Converting buffer mutations to outputs without retracing."""

import copy

import pytest
import torch

from lowerkit.common.program.flatten import flatten_signature
from lowerkit.common.program.state import convert_mutations_to_outputs
from tests.cases import Stateful
from tests.programs import export


def create_stateful_model(step):
    return Stateful(step, torch.randn(3, 2), torch.randn(3, 2))


STEPS = {
    "read_before_and_after": lambda x, a, b: a.sin() + a.add_(x) * b,
    "slice": lambda x, a, b: a[1:].copy_(a[:2] + x[1:]).sum() + a,
    "interdependent": lambda x, a, b: a.mul_(b) + b.sub_(a).T.T + x,
    "write_only": lambda x, a, b: (a.copy_(x * 2), x.sin())[1],
}


@pytest.mark.parametrize("name", STEPS)
def test_outputs_begin_with_new_buffer_values(name):
    model, x = create_stateful_model(STEPS[name]), torch.randn(3, 2)
    program, eager = convert_mutations_to_outputs(flatten_signature(export(model, x))), copy.deepcopy(model)
    stored = [program.state_dict[spec.target] for spec in program.graph_signature.input_specs if spec.target]
    *state, y = program.graph_module(*stored, x)
    torch.testing.assert_close(y, eager(x))
    returned = dict(zip((spec.target for spec in program.graph_signature.output_specs), state))
    torch.testing.assert_close(model.state_dict() | returned, eager.state_dict())


def test_input_mutation_is_not_converted():
    model = create_stateful_model(lambda x, a, b: x.add_(a) * 2)
    assert convert_mutations_to_outputs(flatten_signature(export(model, torch.randn(3, 2)))) is None
