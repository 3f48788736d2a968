"""`sw.rule` and `sw.testing.check_rule`, as a user meets them."""

import itertools

import pytest
import torch
from plans import is_split
from torch.testing import assert_close
from toys import batch, simulated

import shardwise as sw
from shardwise.testing import check_rule

X, WEIGHTS = batch(0, rows=5), batch(1)[0]
_names = itertools.count()


def scores_operator(rule=None):
    """A new operator each time, since a rule cannot be taken back."""

    @torch.library.custom_op(f"tests::scores_{next(_names)}", mutates_args=())
    def scores(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return (x.cos() * weights.exp()).sum(1)

    scores.register_fake(lambda x, weights: x.new_empty(len(x)))
    if rule is not None:
        sw.rule(scores)(rule if callable(rule) else lambda x, weights: rule)
    return scores


def test_an_operator_with_no_rule_runs_whole_and_is_listed():
    scores = scores_operator()
    step = simulated(lambda x: scores(x * 2, WEIGHTS), pins={"x": "S0"})
    assert_close(step(X), scores(X * 2, WEIGHTS))
    assert [name.rpartition("_")[0] for name in step.plan(X).fallbacks] == ["tests.scores"]
    with pytest.raises(sw.PlanError, match=r"no rule.*@sw\.rule"):
        check_rule(scores, X, WEIGHTS)


def test_an_operator_with_a_rule_is_split():
    scores = scores_operator(sw.Rule("n_,_->n"))
    assert len(check_rule(scores, X, WEIGHTS)) >= 4
    step = simulated(lambda x: scores(x, WEIGHTS), pins={"x": "S0"})
    assert_close(step(X), scores(X, WEIGHTS))
    assert is_split(step.plan(X)) and not step.plan(X).fallbacks


def test_a_local_function_can_leave_padding_out():
    def local(shard, x, weights):
        return scores(x, torch.where(shard.is_real("k"), weights, -torch.inf))

    scores = scores_operator(sw.Rule("nk,k->n", local=local))
    assert any("k split and padded" in strategy for strategy in check_rule(scores, X, WEIGHTS))
    step = simulated(lambda x: scores(x, WEIGHTS), 4, pins={"x": "S1"})
    assert_close(step(X), scores(X, WEIGHTS))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (sw.Rule("nk,k->n"), "k split and padded.*is wrong"),  # cos(0) * exp(0) is not 0.
        (sw.Rule("nk,k->n", reduce="max"), "k split.*is wrong"),
        (sw.Rule("n_,_->n", linear=True), "partial sums.*is wrong"),
        (sw.Rule("nk,_->n"), "k split.*raises RuntimeError"),
        (sw.Rule("n_,_->_"), r"gives float32\[3\] on each rank"),
    ],
)
def test_a_wrong_rule_is_found(rule, message):
    with pytest.raises(sw.MismatchError, match=message):
        check_rule(scores_operator(rule), X, WEIGHTS)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (sw.Rule("nk->n"), "needs 2 terms before '->' and 1 after"),
        (sw.Rule("nk,k"), "needs 2 terms"),
        (sw.Rule("nk,n->n"), "n is both 5 and 6"),
        (sw.Rule("n,k->n"), "does not describe the 2 dimensions"),
        (sw.Rule("n(ab),_->n"), "give the factors' sizes"),
        (lambda x: None, "raised TypeError.*operator's own arguments"),
        (lambda x, weights: "nk,k->n", r"Return sw\.Rule"),
    ],
)
def test_a_rule_that_does_not_fit_is_explained(rule, message):
    scores = scores_operator(rule)
    with pytest.raises(sw.PlanError, match=message):
        simulated(lambda x: scores(x, WEIGHTS))(X)


def test_only_operators_take_rules():
    with pytest.raises(TypeError, match="expected an operator"):
        sw.rule(torch.nn.functional.relu)
