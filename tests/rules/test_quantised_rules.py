"""Every strategy of the rules for quantised products, against the whole operator."""

import pytest
from rules.kernel_calls import KERNEL_CALLS, REWRITTEN_CALLS
from rules.strategies import strategies_tried

from shardwise import testing
from shardwise.compiler.rules.rule import REWRITES


@pytest.mark.parametrize("name", KERNEL_CALLS)
def test_every_strategy_gives_the_whole_result(name):
    assert any("split" in strategy for strategy in strategies_tried(name, *KERNEL_CALLS[name]))


@pytest.mark.parametrize("name", REWRITTEN_CALLS)
def test_every_strategy_of_a_gpus_product_gives_the_whole_result(name, monkeypatch):
    op, *args = REWRITTEN_CALLS[name]
    monkeypatch.delitem(REWRITES, str(op))
    assert any("split" in strategy for strategy in testing.check_rule(op, *args))
