import pytest
import torch
from pinned import pins_for
from toys import Decoder, Workload, tokens_for, train_step

import shardwise as sw
from shardwise.compiler.search import solver
from shardwise.compiler.search.costs import Costs

CLUSTER = Workload(dim=4096, layers=4, batch=32, seq=2048, vocab=32000, head_dim=128)


def arguments_for(workload):
    with torch.device("meta"):
        model = Decoder(workload).bfloat16()
    return model, torch.optim.AdamW(model.parameters()), tokens_for(workload)


def plan_for(arguments, mesh, **options):
    return sw.compile(train_step, mesh, hardware="h100", **options).plan(*arguments)


@pytest.mark.full
def test_the_chosen_plan_is_predicted_no_slower_than_pinned_ones():
    arguments = arguments_for(CLUSTER)
    names = [*(name for name, _ in arguments[0].named_parameters("model")), "tokens"]
    chosen = plan_for(arguments, 32)
    assert chosen.flops == pytest.approx(plan_for(arguments, 1).flops / 32) and chosen.gap < 0.01
    assert chosen.seconds <= plan_for(arguments, sw.Mesh(32), pins=pins_for(names, "S0")).seconds
    assert chosen.seconds <= plan_for(arguments, sw.Mesh(4, 8), pins=pins_for(names, "S0", True)).seconds


@pytest.mark.full
def test_more_layers_do_not_make_the_solvers_problem_larger(monkeypatch):
    sizes, relax = [], solver.relax
    monkeypatch.setattr(solver, "relax", lambda problem, *limits: sizes.append(problem.size) or relax(problem, *limits))
    for layers in (6, 18):
        plan_for(arguments_for(Workload(**vars(CLUSTER) | {"layers": layers})), sw.Mesh(4, 8))
    assert sizes[-1] <= sizes[0]


@pytest.mark.full
def test_a_mesh_of_three_axes_trains_as_one_device():
    def step(weights, x):
        (x @ weights[0] @ weights[1]).square().mean().backward()

    weights = torch.nn.ParameterList([torch.randn(6, 6), torch.randn(6, 5)])
    compiled = sw.compile(step, sw.Mesh(2, 2, 2), hardware=sw.Hardware(1e6, 1e9, 1e12, 0))
    plan = compiled.check(weights, torch.randn(4, 6)).plan
    assert {axis for collective in plan.collectives if collective.source for axis in collective.axes} == {0, 1, 2}


@pytest.mark.full
def test_a_search_with_no_time_gives_a_valid_plan_and_says_how_far_off_it_may_be():
    workload = Workload(dim=16, layers=2, batch=4, seq=8, vocab=16, head_dim=4)
    model = Decoder(workload)
    arguments = model, torch.optim.SGD(model.parameters()), tokens_for(workload)
    options = {"hardware": sw.Hardware(1e8, 1e9, 1e8, 1e-6, overlaps=False)}
    hasty = sw.compile(train_step, sw.Mesh(2, 2), search_seconds=0, **options).check(*arguments).plan
    assert hasty.timed_out and f"up to {hasty.gap:.0%} less" in str(hasty) and hasty.gap > 0
    assert not sw.compile(train_step, sw.Mesh(2, 2), **options).plan(*arguments).timed_out


def test_ranks_of_one_node_pool_their_network_ports():
    costs = Costs(sw.Hardware(1, 1, 400, 0, ranks_per_node=4, network_bandwidth=10), sw.Mesh(2, 4))
    seconds = {axes: costs.transfer("reduce_scatter", axes, 800) for axes in [(0,), (1,), (0, 1)]}
    assert seconds == {(0,): 400 / 10, (1,): 600 / 400, (0, 1): 700 / 40}
    assert costs.transfer("all_to_all", (0, 1), 800) == 700 / 10
