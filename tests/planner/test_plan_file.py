import dataclasses
import json
import os
import pickle
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from plans import is_split
from toys import batch, mlp, regression_step, simulated, train_both

import shardwise as sw
from shardwise.compiler import planning
from shardwise.compiler.search.plan import FORMAT_VERSION

VERSION_1 = Path(__file__).with_name("plan_version_1.json")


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
        (lambda text: text.replace('"version": 3', '"version": 99'), "format version 99"),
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


EDITS = {
    "layouts": lambda data: data["layouts"].update(x="S1,S1"),
    "mesh": lambda data: data["sharding"].update(mesh=[2, 4]),
    "hardware": lambda data: data["hardware"].update(flops=7e9),
    "collectives": lambda data: data["collectives"].pop(),
    "peak_bytes": lambda data: data.update(peak_bytes=1),
    "pins": lambda data: data.update(pins={"x": "R,R"}),
}


@pytest.mark.parametrize("field", EDITS)
def test_an_edit_that_a_run_would_not_follow_is_refused(saved, field):
    data = json.loads(saved.read_text())
    EDITS[field](data)
    saved.write_text(json.dumps(data))
    with pytest.raises(sw.FormatError, match=f"edited or damaged in '{field}'.*pins="):
        sw.Plan.load(saved)


def test_an_edited_budget_is_obeyed_and_respelled_numbers_are_no_edit(saved):
    data = json.loads(saved.read_text(), parse_float=lambda text: int(x) if (x := float(text)).is_integer() else x)
    model = mlp()
    saved.write_text(json.dumps(data | {"memory": "1MiB"}, sort_keys=True))
    step = sw.compile(regression_step, backend="simulator", plan=saved)
    assert step.plan(model, adam(model), batch(0)).memory == 2**20
    saved.write_text(json.dumps(data | {"memory": 10}))
    with pytest.raises(sw.PlanError, match="the saved plan does not fit"):
        sw.compile(regression_step, backend="simulator", plan=saved)(model, adam(model), batch(0))


@pytest.mark.parametrize("way", ["a file without checksums", "in place", "replace", "an early pickle"])
def test_a_layout_edited_in_another_way_is_refused_and_runs_as_a_pin(tmp_path, way):
    plan = sw.Plan.load(VERSION_1)
    if way == "a file without checksums":
        (tmp_path / "plan.json").write_text(VERSION_1.read_text().replace('"w": "S0"', '"w": "S1"'))
        plan = sw.Plan.load(tmp_path / "plan.json")
    elif way == "replace":
        with pytest.raises(sw.PlanError, match=r"cannot run on Mesh\(4\)"):
            dataclasses.replace(plan, mesh=sw.Mesh(4))
        plan = dataclasses.replace(plan, layouts=plan.layouts | {"w": "S1"})
    else:
        plan = plan if way == "in place" else pickle.loads(VERSION_1.with_suffix(".pickle").read_bytes())
        assert plan == sw.Plan.load(VERSION_1)
        plan.layouts["w"] = "S1"
    x, w = torch.randn(4, 6), torch.randn(6, 2)
    with pytest.raises(sw.PlanError, match="shows w as S1, but its operators are planned for"):
        sw.compile(lambda x, w: x @ w, backend="simulator", plan=plan)(x, w)
    assert simulated(lambda x, w: x @ w, plan.mesh, pins=plan.layouts).plan(x, w).layouts["w"] == "S1"


@pytest.mark.parametrize("suffix", [".json", ".pickle"])
def test_format_version_1_opens(suffix):
    """The first release wrote both files. Never write them anew."""
    plan = sw.Plan.load(VERSION_1) if suffix == ".json" else pickle.loads(VERSION_1.with_suffix(suffix).read_bytes())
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


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_plan_of_any_version_is_saved_in_the_current_one(tmp_path, version):
    plan = sw.Plan.load(VERSION_1.with_name(f"plan_version_{version}.json"))
    plan.save(tmp_path / "plan.json")
    assert json.loads((tmp_path / "plan.json").read_text())["version"] == FORMAT_VERSION
    assert sw.Plan.load(tmp_path / "plan.json") == plan


def test_the_page_labels_its_figures(tmp_path):
    sw.Plan.load(VERSION_1).save(tmp_path / "plan.html")
    labels = re.findall("<dt>(.*?)</dt>", (tmp_path / "plan.html").read_text())
    assert labels == ["A step", "Waiting on collectives", "Peak memory", "Arithmetic", "Collectives"]
