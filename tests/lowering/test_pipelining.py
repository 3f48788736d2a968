"""A matrix product is cut into pieces, so that its own reduction or gather is hidden behind it."""

import copy
from dataclasses import replace

import pytest
import torch
from plans import program_of
from torch import nn
from torch.testing import assert_close
from toys import assert_same_state, regression_step

import shardwise as sw
from shardwise.compiler.memory import fit
from shardwise.compiler.spmd.program import STARTS, WAITS

HARDWARE = sw.Hardware(flops=2e10, memory_bandwidth=1e12, link_bandwidth=2e7, link_latency=1e-6)
PINS = {"model.0.weight": "S0", "model.2.weight": "S1"}
ROWS = 1024


def model_and_optimizer():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(96, 4096, bias=False), nn.Tanh(), nn.Linear(4096, 96, bias=False), nn.Tanh())
    return model, torch.optim.SGD(model.parameters(), 0.1)


def forward(model, x):
    return model(x)


def order_of(program):
    """The order of the program's starts, waits and matrix products."""
    marks = dict.fromkeys(STARTS, "(") | dict.fromkeys(WAITS, ")") | {torch.ops.aten.mm.default: "x"}
    return "".join(marks.get(node.op, "") for node in program.graph.nodes)


@pytest.mark.parametrize("is_split", [False, True], ids=["sum", "gather and scatter"])
@torch.no_grad()
def test_pieces_travel_behind_products_and_give_the_whole(is_split, monkeypatch):
    def compiled(hardware=HARDWARE, **options):
        return sw.compile(forward, 2, hardware=hardware, pins=PINS, backend="simulator", **options)

    model, x = model_and_optimizer()[0], torch.randn(4, ROWS // 4, 96)
    given = sw.from_local(x[:2]) if is_split else x
    plan, order = compiled().plan(model, given), order_of(program_of(compiled(), model, given))
    assert order.count("x") >= (4 if is_split else 3) and "x(x(" in order and (not is_split or ")x)x" in order)
    assert order_of(program_of(compiled(replace(HARDWARE, overlaps=False)), model, given)).count("x") == 2
    if not is_split:
        assert_close(compiled()(model, x), model(x))
    monkeypatch.setattr(fit, "_WORTH_PIECES", 1)
    assert plan.seconds < 0.9 * compiled(search_seconds=11).plan(model, given).seconds


@pytest.mark.full
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_real_ranks_train_with_them(ranks, backend):
    def run():
        step = sw.compile(regression_step, hardware=HARDWARE, pins=PINS, backend=backend, dynamic={"x": {0: ROWS}})
        ours, theirs = model_and_optimizer(), model_and_optimizer()
        for rows in (ROWS, 333):
            x = torch.randn(rows, 96)
            own = sw.from_local(x.chunk(2)[torch.distributed.get_rank()])
            assert_close(step(*ours, own), regression_step(*theirs, x))
        assert_same_state(ours, theirs)
        return order_of(program_of(step, *ours, own)).count("x") > 5

    assert ranks(2, run) == [True] * 2


def test_a_compiled_module_has_them_too(ranks):
    def run():
        plain, x = model_and_optimizer()[0], torch.randn(ROWS, 96)
        model, pins = copy.deepcopy(plain), {name.removeprefix("model."): pin for name, pin in PINS.items()}
        module = sw.compile(model, hardware=HARDWARE, pins=pins, backend="eager")
        for each in (module, plain):
            each(x).square().sum().backward()
        assert_close(sw.gather(model[0].weight.grad), plain[0].weight.grad)
        return sum(collective.kind == "all_reduce" for collective in module.plan(x).collectives) > 1

    assert ranks(2, run) == [True] * 2
