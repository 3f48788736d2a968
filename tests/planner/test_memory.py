import re
from unittest import mock

import pytest
import torch
from plans import FREE_LINKS, random_plans
from torch import nn
from toys import Decoder, Workload, tokens_for, train_both, train_step

import shardwise as sw
from shardwise.compiler import planning
from shardwise.compiler.memory import loop_search

LINK = sw.Hardware(85e9, 16e9, 1e9, 15e-6)
DEEP = Workload(dim=256, layers=6, batch=16, seq=128, vocab=256)


def plan_for(workload, mesh=2, hardware=LINK, **options):
    with torch.device("meta"):
        model = Decoder(workload)
    step = sw.compile(train_step, mesh, hardware=hardware, **options)
    return step.plan(model, torch.optim.AdamW(model.parameters()), tokens_for(workload))


def repeats(plan):
    return [collective for collective in plan.collectives if "second time" in collective.reason]


@pytest.fixture
def without_loops(monkeypatch):
    monkeypatch.setattr(loop_search, "MOST_PASSES", 1)
    monkeypatch.setattr(planning, "cache", mock.Mock(**{"read.return_value": None}))


@pytest.mark.full
def test_a_falling_budget_gathers_again_and_then_recomputes(without_loops):
    free = plan_for(DEEP, 8, hardware=sw.Hardware(85e9, 16e9, 8e9, 1e-6))
    plans = [plan_for(DEEP, 8, free.hardware, memory=int(free.peak_bytes * share)) for share in (0.9, 0.6, 0.4)]
    assert [plan.peak_bytes <= plan.memory for plan in plans] == [True] * 3
    assert not repeats(free) and not free.recomputed_flops and not plans[0].recomputed_flops
    assert any(".weight" in collective.reason for collective in repeats(plans[1]))
    assert 0 < plans[2].recomputed_flops < free.flops / 2
    assert free.seconds <= plans[0].seconds <= plans[1].seconds <= plans[2].seconds
    assert all(sum(plan.peak_parts.values()) == plan.peak_bytes for plan in plans)


@pytest.mark.full
def test_a_refusal_says_what_takes_the_room_and_its_remedy_works():
    workload = Workload(dim=128, layers=1, batch=8, seq=128, vocab=256)
    with pytest.raises(sw.PlanError, match=r"(?s)no plan fits in 3.0 MiB.*smallest needs.*more ranks") as caught:
        plan_for(workload, memory="3 MiB")
    assert "is optimizer state" in str(caught.value) and "activations from workloads.py:" in str(caught.value)
    plan = plan_for(workload, memory=re.search(r'memory="(.*?)"', str(caught.value))[1])
    assert plan.peak_bytes <= plan.memory < plan_for(workload).peak_bytes


@pytest.mark.full
def test_a_saved_plan_keeps_its_budget(tmp_path, without_loops):
    workload = Workload(dim=128, layers=3, batch=8, seq=128, vocab=256)
    plan = plan_for(workload, memory=int(plan_for(workload).peak_bytes * 0.55))
    plan.save(tmp_path / "plan.json")
    assert plan.recomputed_flops and plan_for(workload, plan=tmp_path / "plan.json") == plan
    with pytest.raises(sw.PlanError, match="saved plan does not fit"):
        plan_for(workload, plan=plan, memory="1MiB")


def dropped_out_step(model, optimizer, x):
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def test_recomputation_draws_the_same_random_numbers(without_loops):
    def trained(share):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.3), nn.Tanh()) for _ in range(12)))
        arguments = model, torch.optim.SGD(model.parameters(), 0.5), torch.randn(255, 16)
        options = {"backend": "simulator", "hardware": FREE_LINKS, "pins": {"x": "S0"}}
        memory = int(sw.compile(dropped_out_step, 2, **options).plan(*arguments).peak_bytes * share)
        step = sw.compile(dropped_out_step, 2, memory=memory, **options)
        step(*arguments)
        return step.plan(*arguments), model.state_dict()

    (free, expected), (tight, actual) = trained(1), trained(0.65)
    assert tight.recomputed_flops and not free.recomputed_flops and tight.layouts["x"] == "S0"
    torch.testing.assert_close(actual, expected)


@pytest.mark.full(but=["3-1"])
@pytest.mark.parametrize(("mesh", "seed"), [(2, 0), (3, 1), (sw.Mesh(2, 2), 2)], ids=str)
def test_any_plan_is_still_right_when_squeezed(mesh, seed, without_loops):
    workload = Workload(dim=16, layers=3, batch=5, seq=9, vocab=11, head_dim=4)
    torch.manual_seed(0)
    with random_plans(seed):
        free = plan_for(workload, mesh, FREE_LINKS, backend="simulator")
    step = sw.compile(train_step, backend="simulator", plan=free, memory=int(free.peak_bytes * 0.8))
    state = train_both(step, train_step, Decoder(workload), adamw, [tokens_for(workload)] * 2)
    assert repeats(step.plan(*state, tokens_for(workload)))


def adamw(model):
    return torch.optim.AdamW(model.parameters())


@pytest.mark.full
def test_a_module_leaves_room_for_its_optimizer():
    workload = Workload(dim=128, layers=2, batch=4, seq=8, vocab=256)

    def plan(**options):
        with torch.device("meta"):
            model = Decoder(workload)
        return sw.compile(model, 4, hardware=sw.Hardware(85e9, 16e9, 1e6, 1e-3), **options).plan(tokens_for(workload))

    free = plan()
    alone, told = (plan(memory=free.peak_bytes, optimizer=kind) for kind in (None, torch.optim.AdamW))
    assert "optimizer state" not in alone.peak_parts and set(alone.layouts.values()) == {"R"}
    assert told.peak_parts["optimizer state"] == 2 * told.peak_parts["parameters"] and told.peak_bytes <= told.memory
    with_momentum = torch.optim.SGD([nn.Parameter(torch.ones(1))], momentum=0.9)
    assert plan(optimizer=with_momentum).peak_parts["optimizer state"] == free.peak_parts["parameters"]
    with pytest.raises(TypeError, match="number of copies"):
        plan(optimizer="adam")
