"""A step is all or nothing under Ctrl-C, and a checkpoint holds one whole step."""

import os
import random
import signal
import threading
import time
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from toys import assert_same_state, batch, eager_ranks, mlp, regression_step, unseen

import shardwise as sw
from shardwise.backends import eager
from shardwise.comm import interrupts
from shardwise.comm.job import leave_job

PINS = {"model.0.weight": "S0", "model.2.weight": "S1"}


def fresh_state():
    model = mlp().double()
    return model, torch.optim.Adam(model.parameters(), 0.01)


def interrupt_after(seconds):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGINT]).start()


@pytest.mark.full
@pytest.mark.parametrize("is_local", [False, True], ids=["whole batch", "from_local"])
def test_saving_on_ctrl_c_gives_one_whole_step(ranks, tmp_path, is_local):
    def run():
        ours, theirs, step, x = fresh_state(), fresh_state(), eager_ranks(regression_step, pins=PINS), batch(0).double()
        given, moments, done = (
            sw.from_local(x.chunk(2)[dist.get_rank()]) if is_local else x,
            random.Random(dist.get_rank()),
            0,
        )
        for _ in range(2):
            step(*ours, given)
        for _ in range(8):
            try:
                interrupt_after(moments.uniform(0.001, 0.02))
                while True:
                    step(*ours, given)
            except KeyboardInterrupt:
                sw.save(tmp_path, model=ours[0], optimizer=ours[1])
            loaded = fresh_state()
            sw.load(tmp_path, model=loaded[0], optimizer=loaded[1])
            (count,) = {int(state["step"]) for state in loaded[1].state.values()}
            for _ in range(done, done := count):
                regression_step(*theirs, x)
            assert_same_state(loaded, theirs)
        return signal.getsignal(signal.SIGINT)

    assert ranks(2, run) == [signal.default_int_handler] * 2


def test_a_handler_runs_after_the_updates_and_a_failure_among_them_is_not_saved(ranks, tmp_path):
    def run():
        ours, theirs, step, x = fresh_state(), fresh_state(), eager_ranks(regression_step, pins=PINS), batch(0).double()
        step(*ours, x)
        seen, finish = [], eager.finish
        before = signal.signal(signal.SIGUSR1, lambda *_: seen.append(sw.gather(ours[0])))
        with mock.patch.object(eager, "finish", lambda *args: signal.raise_signal(signal.SIGUSR1) or finish(*args)):
            step(*ours, x)
        signal.signal(signal.SIGUSR1, before)
        for _ in range(2):
            regression_step(*theirs, x)
        assert_close(seen, [theirs[0].state_dict()])
        sw.save(tmp_path, model=ours[0])

        def fail_in_an_update(graph, *rest):
            if graph.writes and dist.get_rank():
                raise MemoryError
            return finish(graph, *rest)

        with mock.patch.object(eager, "finish", fail_in_an_update), pytest.raises(MemoryError):
            step(*ours, x)
            raise MemoryError
        with pytest.raises(sw.RankError, match=r"not from one whole step.*rank 1 is in the middle of update"):
            sw.save(tmp_path, model=ours[0])
        sw.load(tmp_path, model=ours[0])
        assert_close(sw.gather(ours[0]), theirs[0].state_dict())
        sw.save(tmp_path, model=ours[0])

    ranks(2, run)


def test_an_eager_step_that_only_one_rank_made_is_not_saved(ranks, tmp_path):
    def run():
        model, optimizer = fresh_state()
        module = eager_ranks(model, pins={"*.weight": "R", "*.bias": "R"})  # Ranks step sharded weights only together.
        module(batch(0).double()).sum().backward()
        sw.save(tmp_path, model=model)
        if dist.get_rank():
            optimizer.step()
        with pytest.raises(sw.RankError, match="not from one whole step"):
            sw.save(tmp_path, model=model)
        sw.load(tmp_path, model=model)
        assert_close(sw.gather(model), fresh_state()[0].state_dict())

    ranks(2, run)


def test_a_rank_that_saves_alone_is_told_and_a_blocked_call_can_be_interrupted(ranks, tmp_path):
    def run():
        state, step, x = fresh_state(), eager_ranks(regression_step, pins=PINS), batch(0).double()
        step(*state, x)
        with mock.patch.object(interrupts, "PATIENCE_SECONDS", 0.1):
            with pytest.raises(sw.RankError, match=r"only rank 1 called sw\.save"):
                sw.save(tmp_path, model=state[0]) if dist.get_rank() else step(*state, x)
            if dist.get_rank() == 0:
                with pytest.raises(KeyboardInterrupt):
                    interrupt_after(0.1)
                    step(*state, x)
                    time.sleep(60)
            dist.barrier()
        leave_job(KeyboardInterrupt())

    ranks(2, run)


def test_ctrl_c_in_a_trace_waits_for_a_safe_point_unless_it_is_repeated(request):
    interrupt = unseen(lambda: signal.raise_signal(signal.SIGINT))

    def once(model, x):
        interrupt()
        return model(x)

    def twice(model, x):
        while True:
            interrupt()

    model = mlp()
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )
    for function in (once, twice):
        with pytest.raises(KeyboardInterrupt) as caught:
            eager_ranks(function)(model, batch(0))
        assert ("forward" in [entry.name for entry in caught.traceback]) == (function is once)
        assert_close(model(batch(0)), mlp()(batch(0)))
