"""What Python does to the world happens exactly when, and as often as, in eager code."""

import builtins
import functools
import logging
import os
import queue
import subprocess
import sys
import threading
import time
import warnings

import pytest
import torch
from descent.pairs import on_the_simulator, warnings_of_descent
from torch.testing import assert_close
from toys import batch, mlp, simulated

import shardwise as sw

LOW, HIGH = batch(0) - 100, batch(0) + 100
logger = logging.getLogger("effects")


def is_high(model, x):
    """Ordinary values make it true, and no cheap run can tell."""
    return model(x).sum() * 0 + x.mean() > 0


class World:
    def __init__(self, folder):
        self.folder, self.queue, self.event = folder, queue.Queue(), threading.Event()
        (folder / "victim").touch()
        self.file = (folder / "open").open("w")

    def state(self):
        self.file.flush()
        files = {path.name: path.is_file() and path.stat().st_size for path in self.folder.iterdir()}
        return files, self.queue.qsize(), self.event.is_set()


def append_to(path):
    with open(path, "a") as file:
        file.write("x")


EFFECTS = {
    "removing a file": lambda world: os.remove(world.folder / "victim"),
    "making a folder": lambda world: (world.folder / "new").mkdir(),
    "opening a file": lambda world: append_to(world.folder / "log"),
    "writing to an open file": lambda world: world.file.write("x"),
    "printing to a file": lambda world: print("x", file=world.file),
    "torch.save": lambda world: torch.save([1], world.folder / "saved"),
    "a queue": lambda world: world.queue.put(1),
    "an event": lambda world: world.event.set(),
    "a process": lambda world: subprocess.run(["touch", world.folder / "touched"], check=True),
}


@pytest.mark.parametrize("name", EFFECTS)
def test_an_effect_happens_only_on_the_path_that_is_taken(name, tmp_path):
    def step(model, world, x):
        if is_high(model, x):
            EFFECTS[name](world)
        return model(x)

    states = []
    for side, function in enumerate((on_the_simulator(step), step)):
        (folder := tmp_path / str(side)).mkdir()
        world, model = World(folder), mlp()
        with warnings_of_descent(), world.file:
            for x in (LOW, LOW, HIGH, LOW):
                assert_close(function(model, world, x), model(x))
                states.append(world.state())
    assert states[:4] == states[4:] and states[1] != states[2]


@pytest.mark.parametrize("name", EFFECTS)
def test_a_refusal_leaves_no_mark(name, tmp_path):
    world = World(tmp_path)
    before = world.state()
    with world.file:
        with pytest.raises(sw.CaptureError, match=r"sw\.callback"):
            simulated(lambda world, x: EFFECTS[name](world))(world, LOW)
        assert world.state() == before


def test_a_branch_that_three_calls_take_logs_three_times(caplog):
    def step(model, x):
        if is_high(model, x):
            logger.warning("bad batch")

    compiled = on_the_simulator(step)
    with pytest.warns(UserWarning, match="writes to a log"):
        for x in (LOW, HIGH, HIGH, LOW, HIGH):
            compiled(mlp(), x)
    assert caplog.messages == ["bad batch"] * 3


def test_a_log_that_is_off_costs_nothing_until_it_is_turned_on(caplog):
    step = on_the_simulator(lambda x: logger.debug("here") or x + 1)
    step(LOW)
    assert sw.stats(step).eager == []
    with caplog.at_level(logging.DEBUG, "effects"), pytest.warns(UserWarning, match="writes to a log"):
        step(LOW)
        step(LOW)
    assert caplog.messages == ["here"] * 2


def test_prints_and_warnings_happen_at_every_call_of_one_graph(capsys):
    def step(x):
        print("a step")
        warnings.warn("take care", stacklevel=1)
        return x + 1

    compiled = simulated(step)
    with pytest.warns(UserWarning, match="take care") as caught:
        for _ in range(3):
            compiled(LOW)
    assert capsys.readouterr().out == "a step\n" * 3 and len(caught) == 3 and sw.stats(compiled).traces == 1


def test_what_comes_before_a_failure_is_not_done_twice(capsys):
    seen, counts = [], {"calls": 0}

    def step(x):
        print("before")
        seen.append(1)
        counts["calls"] += 1
        sw.callback(seen.append, 2)
        return x.numpy().sum()

    with pytest.warns(UserWarning, match="numpy"):
        on_the_simulator(step)(LOW)
    assert (capsys.readouterr().out, seen, counts) == ("before\n", [1, 2], {"calls": 1})


REGISTRY = {}


@functools.cache
def register():
    REGISTRY["factor"] = REGISTRY.get("factor", 1) + 1


def test_what_a_memoised_function_assigns_outlasts_a_failed_trace():
    def step(x):
        register()
        return x.numpy() * REGISTRY["factor"]

    with pytest.warns(UserWarning, match="numpy"):
        assert_close(on_the_simulator(step)(LOW), LOW.numpy() * 2)


def test_an_exit_happens_only_when_its_branch_is_taken():
    step = on_the_simulator(lambda model, x: sys.exit(3) if is_high(model, x) else x)
    with warnings_of_descent():
        assert_close(step(mlp(), LOW), LOW)
        with pytest.raises(SystemExit, match="3"):
            step(mlp(), HIGH)


def test_the_clock_and_a_file_are_read_at_every_call(tmp_path):
    clock, reader = on_the_simulator(lambda x: time.perf_counter()), on_the_simulator(lambda path: path.read_text())
    with warnings_of_descent():
        assert clock(LOW) < time.perf_counter() < clock(LOW)
        for text in "ab":
            (tmp_path / "setting").write_text(text)
            assert reader(tmp_path / "setting") == text


def test_a_handler_gets_the_error_of_an_operator():
    def step(x, index):
        try:
            return x[index]
        except IndexError:
            return x[:1]

    compiled = on_the_simulator(step)
    assert_close(compiled(LOW, torch.tensor([2])), LOW[2:3])
    assert sw.stats(compiled).eager == []
    with pytest.warns(UserWarning, match="catches errors"):
        assert_close(compiled(LOW, torch.tensor([99])), LOW[:1])


def test_neither_builtins_nor_bytecode_is_changed():
    before, seen = dict(vars(builtins)), []

    def step(x):
        sw.callback(seen.append, (sys._getframe().f_code, builtins.float is float, isinstance(1.0, float)))
        return max(float(x.sum()), 0.0)

    code, names = step.__code__, set(globals())
    assert simulated(step)(torch.ones(4)) == step(torch.ones(4)) == 4
    assert seen == [(code, True, True)] * 2 and seen[0][0] is code
    assert vars(builtins) == before and set(globals()) == names
