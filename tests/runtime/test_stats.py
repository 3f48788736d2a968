"""`sw.stats`, `SHARDWISE_DUMP`, and objects that the first release pickled."""

import pickle
import re
import textwrap
from pathlib import Path

import pytest
import torch
from plans import FREE_LINKS, is_split
from torch.testing import assert_close
from toys import batch, eager_ranks, mlp, regression_step, simulated

import shardwise as sw
from shardwise.compiler.pipeline import LOWER, NORMALISE, SCHEDULE

ROOT = Path(__file__).parents[2]


def counts(compiled):
    stats = sw.stats(compiled)
    return stats.calls, stats.traces, stats.plans, stats.programs


def test_stats_count_each_stage_and_say_why():
    step = simulated(lambda x, k: x.sum() * k, pins={"x": "S0"}, dynamic=False)
    before = sw.stats(step)
    assert is_split(step.plan(batch(0), 2)) and counts(step) == (0, 1, 1, 0)
    for rows, k in [(8, 2), (8, 2), (4, 2), (4, 3), (8, 2)]:
        assert_close(step(batch(0, rows), k), batch(0, rows).sum() * k)
    assert counts(step) == (5, 4, 4, 4) and before.calls == 0
    assert sw.stats(step).reasons == [
        "a change in x (from float32[8, 6] to float32[4, 6])",
        "a change in k (from 2 to an int)",
        "a change in x (from float32[4, 6] to float32[8, 6])",
    ]
    with pytest.raises(TypeError, match=r"what sw\.compile returned"):
        sw.stats(mlp())


def test_stats_of_methods_and_modules_are_the_same_on_every_rank(ranks):
    def run():
        class Trainer:
            step = eager_ranks(lambda self, x: x * 2)

        Trainer().step(batch(0))
        module = eager_ranks(mlp(), pins={"0.weight": "S0"}, outputs="local")
        for _ in range(3):
            module(sw.from_local(batch(0))).sum().backward()
            module.zero_grad()
        return counts(Trainer().step), counts(module)

    assert ranks(2, run) == [((1, 1, 1, 1), (3, 1, 1, 1))] * 2


def test_a_given_plan_is_no_search():
    plan = simulated(torch.nn.functional.softsign, pins={"input": "S0"}).plan(batch(0))
    step = sw.compile(torch.nn.functional.softsign, plan=plan, backend="simulator")
    step(batch(0))
    assert counts(step) == (1, 1, 0, 1)


def stages_in(folder):
    return {path.stem.partition("-")[2]: path.read_text() for path in sorted(folder.glob("*.txt"))}


def test_rank_0_dumps_each_stage_of_each_compilation(ranks, tmp_path):
    def run():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SHARDWISE_DUMP", str(tmp_path / "new" / "dump"))
            model = mlp()
            eager_ranks(regression_step, pins={"x": "S0"})(model, torch.optim.SGD(model.parameters()), batch(0))
            eager_ranks(mlp(), pins={"0.weight": "S0"})(batch(0)).sum().backward()

    ranks(2, run)
    folders = sorted((tmp_path / "new" / "dump").iterdir())
    assert [folder.name for folder in folders] == ["001-regression_step", "002-Sequential"]
    step, module = map(stages_in, folders)
    assert list(step) == ["guards", "captured", "normalised", "plan", "lowered", "scheduled"]
    assert list(module) == [*step, "forward", "backward"]
    assert "x: float32[8, 6]\n" in step["guards"] and "# model.0.weight\n" in step["captured"]
    assert "shardwise.start" in step["scheduled"] and "shardwise.start" not in step["lowered"]
    passes = stages_in(folders[0] / "passes")
    before, lower, schedule = ([each.name for each in listed] for listed in (NORMALISE, LOWER, SCHEDULE))
    assert list(passes) == [*before, "partition", *lower, "fit", *schedule]
    assert "shardwise.start" in passes["overlap"] and "shardwise.start" not in passes["moe-dispatch"]
    assert "update, with" in passes["split-off-updates"] and "update, with" not in passes["find-patches"]


def test_generated_code_is_dumped_and_a_bad_folder_stops_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("SHARDWISE_DUMP", str(tmp_path))
    assert_close(sw.compile(lambda x: x + 1, hardware=FREE_LINKS)(batch(0)), batch(0) + 1)
    assert 'extern "C"' in stages_in(tmp_path / "001-lambda")["code"]
    monkeypatch.setenv("SHARDWISE_DUMP", str(tmp_path / "001-lambda" / "01-guards.txt"))
    with pytest.warns(UserWarning, match="Set SHARDWISE_DUMP to a writable folder"):
        assert_close(simulated(lambda x: x + 1)(batch(0)), batch(0) + 1)


def test_the_architecture_page_shows_the_real_dump(monkeypatch, tmp_path):
    page = (ROOT / "docs" / "architecture.md").read_text()
    monkeypatch.setenv("SHARDWISE_DUMP", str(tmp_path / "dump"))
    (script := tmp_path / "tiny.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    exec(compile(script.read_text(), script, "exec"), {"__name__": "tiny"})
    shown = re.findall(r"`(\d\d-\w+\.txt)`.*?```text\n(.*?)```", page, re.S)
    assert len(shown) >= 5
    for name, excerpt in shown:
        text = (tmp_path / "dump" / "001-step" / name).read_text()
        assert [part for part in textwrap.dedent(excerpt).split("...") if part.strip() not in text] == []


def test_objects_that_the_first_release_pickled_still_work():
    saved = pickle.loads(Path(__file__).with_name("objects_version_1.pickle").read_bytes())
    x, module = torch.arange(8.0).reshape(4, 2), saved["module"]
    assert_close(module(x), x @ module.weight.T + module.bias)
    assert module.plan(x).layouts["weight"] == "S0"
    assert_close(saved["function"](saved["part"]), torch.nn.functional.softsign(torch.cat([x, x])))
    assert (saved["mesh"], saved["hardware"].device) == (sw.Mesh(data=2, model=4), "cuda")
    assert isinstance(saved["report"], sw.CheckReport) and "agree with eager" in str(saved["report"])
