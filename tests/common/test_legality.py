"""`CheckLegality` reports the nodes that a target's capabilities exclude."""

import pytest
import torch

from lowerkit.common.rewrite import Capabilities
from lowerkit.common.rules.legality import CheckLegality
from tests.programs import rewritten

X = torch.arange(6.0).view(2, 3)


@pytest.mark.parametrize(
    ("capability", "value", "function"),
    [
        ("max_rank", 2, lambda x: x[None].exp()),
        ("has_select", False, lambda x: torch.where(x > 1, x, -x)),
        ("has_bool", False, lambda x: x > 1),
        ("has_gather", False, lambda x: x.index_select(1, torch.tensor([2, 0]))),
    ],
)
def test_excluded_node_is_reported_only_if_target_lacks_capability(capability, value, function):
    _, journal = rewritten([CheckLegality], function, X, target=Capabilities(**{capability: value}))
    assert {event.reason.split()[-1] for event in journal.declined} == {f"{capability}={value}"}
    assert not rewritten([CheckLegality], function, X)[1].events


def test_report_names_operator_and_source_line():
    _, journal = rewritten([CheckLegality], lambda x: x > 1, X, target=Capabilities("npu", has_bool=False))
    [event] = journal.declined
    assert event.reason == "gt has a tensor of dtype torch.bool, and target npu declares has_bool=False"
    assert event.source


def test_constant_node_is_not_reported():
    target = Capabilities(has_bool=False)
    _, journal = rewritten([CheckLegality], lambda x: x * (torch.arange(3) > 0).float(), X, target=target)
    assert not journal.events
