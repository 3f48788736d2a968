import pytest
import torch
from plans import FREE_LINKS, is_split
from torch import nn
from toys import TINY, Decoder, batch, mlp, regression_step, simulated, tokens_for, train_step

import shardwise as sw
from shardwise._torch.tracing import is_traced
from shardwise.backends import aliasing, inductor


@torch.library.custom_op("tests::running_total", mutates_args=())
def running_total(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(0)


running_total.register_fake(torch.empty_like)
sw.rule(running_total)(lambda x: sw.Rule("ab->ab"))  # Wrong: the first dimension must stay whole.


def test_a_check_compares_all_state_and_changes_none():
    model = nn.Sequential(mlp(), nn.Dropout(), nn.BatchNorm1d(4))
    optimizer = torch.optim.AdamW(model.parameters())
    regression_step(model, optimizer, batch(0))
    model(batch(1)).sum().backward()

    def state():
        return sw.gather([model, optimizer.state_dict()["state"], model[2].bias.grad, torch.get_rng_state()])

    before = state()
    report = simulated(regression_step, 3, pins={"x": "S0"}).check(model, optimizer, batch(2))
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert is_split(report.plan) and "agree with eager on Mesh(3)" in str(report)
    compared = {"the result", "model.2.running_var", "model.0.0.weight", "optimizer.state.model.2.bias.exp_avg"}
    assert compared <= report.errors.keys()


def test_a_wrong_rule_is_found_with_its_line():
    def function(x):
        doubled = x * 2
        return running_total(doubled).sum()

    assert is_split(simulated(function, pins={"x": "S1"}).check(batch(0)).plan)
    with pytest.raises(sw.MismatchError, match=r"(?s)first operator.*running_total.*test_check.py:\d+: return running"):
        simulated(function, pins={"x": "S0"}).check(batch(0))


def test_a_small_error_in_a_gradient_is_found():
    def function(model, optimizer, tokens):
        hook = model.blocks[0].q.weight.register_hook(lambda g: g * (1.002 if is_traced(g) else 1))
        loss = train_step(model, optimizer, tokens)
        hook.remove()
        return loss

    torch.manual_seed(0)
    model = Decoder(TINY)
    with pytest.raises(sw.MismatchError, match=r"q\.weight\.exp_avg.*traced graph itself"):
        simulated(function).check(model, torch.optim.Adam(model.parameters()), tokens_for(TINY))


def test_eagers_own_error_in_a_long_norm_is_no_mismatch():
    def clip(model):
        model[0].square().sum().backward()
        return nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    torch.manual_seed(0)
    assert is_split(simulated(clip, pins={"model.0": "S0"}).check(nn.ParameterList([torch.randn(3_000_000)])).plan)


@pytest.mark.full
def test_inductors_code_is_checked_too(monkeypatch):
    def function(model, x):
        loss = ((model["a"] + model["b"] * torch.ones_like(x)) * x).square().sum()
        loss.backward()  # Inductor makes the two gradients one tensor.
        return loss, x.t() @ x

    model, x = nn.ParameterDict({"a": torch.ones(5, 2), "b": torch.ones(5, 2)}), torch.arange(10.0).view(5, 2)
    step = sw.compile(function, 3, pins={"*": "S0"}, hardware=FREE_LINKS)
    seed = torch.get_rng_state()
    report = step.check(model, x)
    assert is_split(report.plan) and report.plan.collectives and "model.b.grad" in report.errors
    assert model["a"].grad is None and torch.equal(torch.get_rng_state(), seed)

    with monkeypatch.context() as patch, pytest.raises(sw.MismatchError, match=r"shares memory.*Inductor's code"):
        patch.setattr(aliasing, "separating", lambda run, constants: run)
        step.check(model, x)

    def miscompiled(*args, real=inductor.compiler, **kwargs):
        run = real(*args, **kwargs)
        return lambda *given: [result * 1.001 for result in run(*given)]

    monkeypatch.setattr(inductor, "compiler", miscompiled)
    with pytest.raises(sw.MismatchError, match=r"differs from eager.*Inductor's code"):
        step.check(model, x)


def test_a_value_that_rounding_takes_across_a_kink_is_no_mismatch():
    def gradient(model, x, level):
        return torch.autograd.grad((model(x).sum(0) - level).relu().sum(), model.bias)[0]

    torch.manual_seed(0)
    model, step = nn.Linear(4, 32), simulated(gradient, 2, pins={"x": "S0"})
    crossings = 0
    for column in range(32):
        x, level = torch.randn(1000, 4), torch.full((32,), 1e6)
        level[column] = model(x).sum(0)[column].item()
        crossings += step.check(model, x, level).errors["the result"] == len(x)
    assert crossings
