import json
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from plans import is_split
from toys import batch, mlp, regression_step, simulated, train_both

import shardwise as sw
from shardwise.runtime import planning


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


@pytest.fixture
def saved(tmp_path):
    model = mlp()
    plan = simulated(regression_step, sw.Mesh(data=2, model=2)).plan(model, adam(model), batch(0))
    plan.save(tmp_path / "plan.json")
    assert sw.Plan.load(tmp_path / "plan.json") == plan
    return tmp_path / "plan.json"


def test_a_saved_plan_runs_without_a_search(saved):
    with mock.patch.object(planning, "Search", side_effect=AssertionError):
        step = sw.compile(regression_step, backend="simulator", plan=sw.Plan.load(saved))
        train_both(step, regression_step, mlp(), adam, [batch(0), batch(1)])


def test_a_plan_for_another_graph_is_refused(saved):
    model = mlp()
    with pytest.raises(sw.PlanError, match="another graph"):
        sw.compile(regression_step, backend="simulator", plan=saved)(model, adam(model), batch(0, rows=4))
    with pytest.raises(sw.PlanError, match="the plan is for"):
        sw.compile(regression_step, 2, plan=saved)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_that_an_editor_saved_again_still_opens(saved, encoding):
    plan = sw.Plan.load(saved)
    saved.write_bytes(json.dumps(json.loads(saved.read_text()), indent=2).replace("\n", "\r\n").encode(encoding))
    assert sw.Plan.load(saved) == plan


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: "[1]", "not a shardwise plan"),
        (lambda text: text.replace('"version": 1', '"version": 99'), "format version 99"),
        (lambda text: text.replace('"sharding"', '"other"'), "damaged"),
    ],
)
def test_a_damaged_file_is_explained(saved, damage, message):
    saved.write_text(damage(saved.read_text()))
    with pytest.raises(sw.FormatError, match=message):
        sw.Plan.load(saved)


def test_a_plan_with_impossible_layouts_is_refused_before_it_runs(saved):
    data = json.loads(saved.read_text())
    for splits, _ in data["sharding"]["table"]:
        for split in splits:
            split[2] = 1
    saved.write_text(json.dumps(data))
    model = mlp()
    with pytest.raises(sw.PlanError, match="damaged"):
        sw.compile(regression_step, backend="simulator", plan=saved)(model, adam(model), batch(0))


def test_format_version_1_opens():
    plan = sw.Plan.load(Path(__file__).with_name("plan_version_1.json"))
    assert (plan.mesh, plan.layouts) == (sw.Mesh(2), {"x": "S1", "w": "S0"})
    x, w = torch.randn(4, 6), torch.randn(6, 2)
    torch.testing.assert_close(sw.compile(lambda x, w: x @ w, backend="simulator", plan=plan)(x, w), x @ w)


def test_plans_are_cached_on_disk_and_a_damaged_entry_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path))

    def plan(scale):
        return simulated(lambda x: x @ x.t() * scale).plan(batch(0))

    with mock.patch.object(planning, "Search", wraps=planning.Search) as search:
        assert is_split(plan(2)) and plan(2) == plan(2)
        assert search.call_count == 1
        (entry,) = (tmp_path / "plans").iterdir()
        os.truncate(entry, 40)
        plan(2), plan(3)
        assert search.call_count == 3


def test_an_unwritable_cache_only_warns(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="SHARDWISE_CACHE"):
        assert simulated(lambda x: x.sum())(torch.ones(4)) == 4
