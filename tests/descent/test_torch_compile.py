"""`torch.compile` around a compiled function, or inside one, changes nothing."""

import pytest
import torch
from descent.pairs import Around, descending, rows, sgd, train_beside_eager, train_step
from torch.testing import assert_close
from toys import assert_same_state

import shardwise as sw
from shardwise.tensor.gather import is_split

BATCHES = [rows(seed) for seed in range(2)]
PINS = {"*.0.weight": "S0"}


def traceable(model, y):
    return y.sin()


def untraceable(model, y):
    return y * float(y.detach().numpy().max())


def recording(graphs):
    return lambda graph, inputs: graphs.append(graph) or graph


@pytest.mark.full(but=["traceable-True", "untraceable-False"])
@pytest.mark.parametrize("whole_step", [True, False])
@pytest.mark.parametrize("between", [traceable, untraceable])
def test_inside(ranks, between, whole_step):
    def run():
        graphs = []
        inner = torch.compile(between, backend=recording(graphs))
        model = Around(lambda model, y: inner(model, y) if model is ours else between(model, y))
        ours = model
        model.first.compile(backend=recording(graphs))
        model.second = torch.compile(model.second, backend="eager")
        compiled, texts = train_beside_eager(model, BATCHES, whole_step, pins=PINS)
        assert is_split(model.first[0].weight) and len(texts) == (between is untraceable) and not graphs
        assert bool(sw.stats(compiled).eager) == (between is untraceable)

    ranks(2, run)


@pytest.mark.full(but=["traceable-False"])
@pytest.mark.parametrize("whole_step", [True, False])
@pytest.mark.parametrize("between", [traceable, untraceable])
def test_around(ranks, between, whole_step):
    def run():
        ours, theirs = ((model, sgd(model)) for model in (Around(between), Around(between)))
        compiled = descending(train_step if whole_step else ours[0], pins=PINS)
        outer = torch.compile(compiled, backend=recording(graphs := []))
        with pytest.warns(match="sw.compile runs") if between is untraceable else torch.enable_grad():
            for x in BATCHES:
                found = outer(*ours, x) if whole_step else train_step(outer, ours[1], x)
                assert_close(found, train_step(*theirs, x))
        assert_same_state(ours, theirs)
        assert is_split(ours[0].first[0].weight) and not graphs

    ranks(2, run)


def test_other_modules_are_compiled_and_traced_as_before_a_descent():
    with pytest.warns(match="sw.compile runs"):
        descending(Around(untraceable), backend="simulator", mesh=2)(BATCHES[0])
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    torch.compile(model, backend=recording(graphs := []), fullgraph=True)(torch.ones(2))
    compiled = sw.compile(model, 2, backend="simulator")
    for model[0].unread in range(3):
        compiled(torch.ones(2))
    assert len(graphs) == sw.stats(compiled).traces == 1
