"""Every strategy of every rule, against the whole operator."""

import pytest
import torch
from rules.calls import CALLS, X
from rules.kernel_calls import NOT_IN_CALLS

from shardwise import testing
from shardwise.compiler.rules.rule import NODE_RULES, RULES


@pytest.mark.parametrize("name", CALLS)
def test_every_strategy_gives_the_whole_result(name):
    tried = testing.check_rule(*CALLS[name])
    assert any("split and padded" in strategy for strategy in tried)


def test_the_calls_reach_every_rule():
    reached = {str(node.op) for op, *args in CALLS.values() for node in testing._normal_graph(op, args, {}).nodes}
    ours = {op: rule for op, rule in (RULES | NODE_RULES).items() if rule.__module__.startswith("shardwise.")}
    missed = {rule.__qualname__ for rule in ours.values()} - {ours[op].__qualname__ for op in reached & ours.keys()}
    assert len(ours) > 100 and missed == NOT_IN_CALLS


@pytest.mark.parametrize(
    ("function", "is_linear"),
    [
        (lambda x: x * 2, True),
        (lambda x: x + x, True),
        (lambda x: x.sum(0), True),
        (lambda x: x + 10, False),
        (lambda x: x * x, False),
        (lambda x: x.long(), False),
        (lambda x: x.amax(0), False),
        (lambda x: torch.constant_pad_nd(x, (1, 1), 1), False),
    ],
)
def test_a_pending_sum_passes_only_through_what_is_linear(function, is_linear):
    assert any("partial sums" in strategy for strategy in testing.check_rule(function, X, mesh=2)) == is_linear
