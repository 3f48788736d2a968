"""Saved plans, packages and checkpoints of steps whose sizes vary."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from package.interpreted import interpreted, program_for
from plans import FREE_LINKS, is_split
from sizes.test_uneven_ranks import PAD, PARTS, fine_tune, part, two_states, whole
from torch.testing import assert_close
from toys import assert_same_state, batch, eager_ranks, mlp, regression_step, simulated, train_both

import shardwise as sw
from shardwise.compiler import planning
from shardwise.io.package import explain_package

PLAN_VERSION_2 = Path(__file__).parents[1] / "planner" / "plan_version_2.json"
PACKAGE_VERSION_2 = Path(__file__).parents[1] / "package" / "weights_version_2.swpkg"


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


@pytest.fixture
def saved(tmp_path):
    step, model = simulated(regression_step, 3, pins={"x": "S0"}, dynamic={"x": {0: 16}}), mlp()
    plan = step.plan(model, adam(model), batch(0))
    plan.save(tmp_path / "plan.json")
    assert sw.Plan.load(tmp_path / "plan.json") == plan and plan.sizes == {"s0": 16}
    return tmp_path / "plan.json"


def test_a_saved_plan_serves_every_size_without_a_search(saved):
    with mock.patch.object(planning, "Search", side_effect=AssertionError):
        step = sw.compile(regression_step, backend="simulator", plan=saved)
        train_both(step, regression_step, mlp(), adam, [batch(0, rows) for rows in (5, 2, 16, 17)])
    assert sw.stats(step).programs == 1


@pytest.mark.parametrize("size", ["s0+", "s9", "__import__('os')"])
def test_an_edited_size_is_refused(saved, size):
    data = json.loads(text := saved.read_text())
    assert data["version"] == 3 and "s0" in json.dumps(data["sharding"]["table"])
    data["sharding"]["table"] = json.loads(json.dumps(data["sharding"]["table"]).replace("s0", size))
    saved.write_text(json.dumps(data))
    assert saved.read_text() != text
    with pytest.raises((sw.FormatError, sw.PlanError), match="damaged"):
        sw.compile(regression_step, backend="simulator", plan=saved)(model := mlp(), adam(model), batch(0))


def test_format_version_2_of_plans_opens():
    """Never write the file anew."""
    plan = sw.Plan.load(PLAN_VERSION_2)
    assert (plan.mesh, plan.layouts, plan.sizes) == (sw.Mesh(2), {"x": "S0", "w": "R"}, {"s0": 64})
    step, w = sw.compile(lambda x, w: x @ w, backend="simulator", plan=plan), torch.randn(6, 2)
    for x in (torch.randn(5, 6), torch.randn(64, 6)):
        assert_close(step(x, w), x @ w)


def test_the_weights_of_version_2_open():
    """Never write the file anew. It is a package for two ranks and any number of rows, less its native code."""
    expected = {"weight": torch.arange(6.0).reshape(3, 2), "bias": torch.tensor([0.5, -1, 2])}
    assert_close(sw.read_weights(PACKAGE_VERSION_2), expected, rtol=0, atol=0)


def scores(model, x, y, top):
    hidden = model(x) - y
    return (hidden @ hidden.t()).softmax(1) / top, x.shape[0] * top


def test_a_package_takes_every_size_within_its_bounds(ranks):
    def run():
        model, dynamic = mlp(), {"[xy]": {0: 40}}
        program = program_for(scores, (model, batch(0), model(batch(1)).detach(), 3), pins={"x": "S0"}, dynamic=dynamic)
        assert is_split(program.plan)
        for rows in (8, 1, 2, 3, 33, 40):
            arguments = batch(rows, rows), model(batch(0, rows)).detach(), rows + 1
            assert_close(program(*arguments), scores(model, *arguments))
        with pytest.raises(ValueError, match=r"no code for the shapes .*41.* Raise the bound"):
            program(batch(0, 41), model(batch(0, 41)).detach(), 2)
        with pytest.raises(ValueError, match="no code for the shapes"):
            program(batch(0, 5), model(batch(0, 6)).detach(), 2)
        with pytest.raises(ValueError, match="not exported for"):
            program(torch.ones(5, 7), model(batch(0, 5)).detach(), 2)

    ranks(2, run)


def test_a_package_holds_each_side_of_a_branch_on_a_size():
    def windowed(x):
        return x[:, -6:].cumsum(1) if x.shape[1] > 6 else -x

    with interpreted() as path:
        sw.compile(windowed, dynamic={"x": {1: None}}).export(path, torch.ones(2, 9))
        program, text = sw.load_program(path), explain_package(path)
    for length in (1, 2, 6, 7, 500):
        assert_close(program(x := torch.randn(2, length)), windowed(x))
    assert "x: float32[2, any]" in text


@pytest.mark.full
def test_a_package_trains_on_padded_parts(ranks):
    def run():
        ours, theirs = two_states()
        program = program_for(fine_tune, (*ours, sw.from_local(part(2, 0), pad=PAD)), dynamic=True)
        for index in range(len(PARTS)):
            own = sw.from_local(part(index, dist.get_rank()), pad=PAD)
            assert_close(program(own), fine_tune(*theirs, whole(index)))
        assert_close(sw.gather(program.model), theirs[0].state_dict())

    ranks(2, run, timeout=200)


@pytest.mark.full
@pytest.mark.timeout(600)
def test_native_code_serves_every_size(ranks, tmp_path):
    def summed(x, w, count):
        return (x @ w).tanh().flatten(0, 1).sum(0) / count, x[:, 1:] * 2

    path, w = tmp_path / "summed.swpkg", torch.randn(6, 4)
    options = {"hardware": FREE_LINKS, "pins": {"x": "S1"}, "dynamic": {"x": {1: 64}}}
    with mock.patch("shardwise.io.package.export.for_other_sizes", return_value=[]):  # Each would compile for long.
        sw.compile(summed, 2, **options).export(path, torch.ones(3, 9, 6), w, 5)

    def run():
        program = sw.load_program(path)
        for length in (9, 4, 5, 64):
            x = torch.randn(3, length, 6, generator=torch.Generator().manual_seed(length))
            assert_close(program(x, w, length), summed(x, w, length))
        assert is_split(program.plan)

    ranks(2, run)


@pytest.mark.full
def test_a_run_resumes_from_a_checkpoint_at_other_sizes(ranks, tmp_path):
    def run():
        (ours, theirs), resumed = two_states(), two_states()[0]
        for state, indices in ((ours, (0, 1)), (resumed, (3, 4))):
            step = eager_ranks(fine_tune, pins={"model.blocks.0.q.weight": "S0"}, dynamic=True)
            if state is resumed:
                sw.save(tmp_path / "saved", model=ours[0], optimizer=ours[1])
                sw.load(tmp_path / "saved", model=resumed[0], optimizer=resumed[1])
            for index in indices:
                own = sw.from_local(part(index, dist.get_rank()), pad=PAD)
                assert_close(step(*state, own), fine_tune(*theirs, whole(index)))
        assert_same_state(resumed, theirs)

    ranks(2, run)
