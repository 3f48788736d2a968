"""Saving in the background, stopping on a signal, and the file systems of clusters."""

import os
import signal
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from toys import batch, eager_ranks, mlp, regression_step, simulated

import shardwise as sw
from shardwise.comm.job import current_job
from shardwise.io.checkpoint import visibility, writing

PINS = {"model.0.weight": "S0", "model.2.weight": "S1"}


def fresh():
    model = nn.Sequential(*mlp(), nn.Dropout(0.2))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.01)}


def train(folder, signal_at=None):
    state, step = fresh(), eager_ranks(regression_step, pins=PINS)
    done = sw.load(folder, **state)["done"] if folder.exists() else 0
    for index in range(done, 6):
        if sw.should_stop():
            sw.save_async(folder, **state, done=index)  # The end of the rank waits for it.
            return index
        if (index, dist.get_rank()) == (signal_at, 1):
            os.kill(os.getpid(), signal.SIGTERM)
        step(*state.values(), batch(index))
    assert len(state["model"][0].weight.local) == 5
    return sw.gather(state["model"])


@pytest.mark.full
def test_sigterm_on_one_rank_saves_a_whole_step_and_the_job_resumes_exactly(forked, tmp_path):
    assert sw.spawn(train, 2, tmp_path / "run", 2) == [3, 3]
    resumed, unbroken = sw.spawn(lambda: (train(tmp_path / "run"), train(tmp_path / "other")), 2)[0]
    assert_close(resumed, unbroken, rtol=0, atol=0)
    with pytest.raises(sw.CaptureError, match="between steps"):
        simulated(lambda x: x * sw.should_stop())(batch(0))


@pytest.mark.full
def test_training_goes_on_while_a_save_writes_the_state_as_it_was(ranks, transport, tmp_path):
    def run():
        state, loaded, step, may_write = fresh(), fresh(), eager_ranks(regression_step, pins=PINS), threading.Event()
        step(*state.values(), batch(0))
        expected, history, write = sw.gather(state), [1], writing.NewCheckpoint.write
        with mock.patch.object(writing.NewCheckpoint, "write", lambda *args: may_write.wait(60) and write(*args)):
            saving = sw.save_async(tmp_path, **state, history=history)
            for index in range(3):
                step(*state.values(), batch(index))
                history.append(index)
            assert not saving.done()
            may_write.set()
            assert sw.load(tmp_path, **loaded) == {"history": [1]} and saving.result(0) is None
        assert_close(sw.gather(loaded["model"]), expected["model"], rtol=0, atol=0)
        assert_close(sw.gather(loaded["optimizer"])["state"], expected["optimizer"]["state"], rtol=0, atol=0)

    ranks(2, run)


def test_a_failed_save_is_told_on_every_rank_and_leaves_the_earlier_one(ranks, tmp_path):
    def run():
        sw.save_async(tmp_path, count=1, weight=torch.ones(2)).result()
        full = mock.patch.object(os, "fsync", side_effect=OSError(28, "No space left") if dist.get_rank() else None)
        with full, pytest.warns(UserWarning, match="has not written"), pytest.raises(OSError, match="No space"):
            sw.save_async(tmp_path, count=2, weight=torch.ones(2)).result()
        return sw.load(tmp_path)["count"]

    assert ranks(2, run) == [1, 1]


def test_a_folder_that_appears_late_on_one_rank_is_waited_for(ranks, tmp_path):
    def run():
        def late(look):
            appears = time.monotonic() + 0.3 * dist.get_rank()
            return lambda path, *args, **kwargs: time.monotonic() >= appears and look(path, *args, **kwargs)

        current_job().collect(bool)
        with mock.patch.object(visibility, "_SECONDS_UNDER_OTHER_PATHS", 0):
            with mock.patch.object(Path, "exists", late(Path.exists)):
                sw.save(tmp_path / "new", count=1)
            read = late(Path.read_bytes)
            with (
                mock.patch.object(os.path, "exists", late(os.path.exists)),
                mock.patch.object(Path, "read_bytes", lambda path: read(path) or b""),
            ):
                return sw.load(tmp_path / "new")["count"]

    assert ranks(2, run) == [1, 1]


@pytest.mark.parametrize("url", ["s3://bucket/run", Path("gs://bucket/run")])
def test_urls_are_refused_and_leave_nothing(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    step = simulated(lambda x: x * 2)
    for write in (
        lambda: sw.save(url, count=1),
        lambda: sw.save_async(url, count=1),
        lambda: sw.load(url),
        lambda: step.export(url, batch(0)),
        lambda: step.plan(batch(0)).save(f"{url}.json"),
    ):
        with pytest.raises(sw.Error, match="is a URL"):
            write()
    assert os.listdir() == []
    sw.save(f"./{url}", count=1)  # Where the first release put it.
    assert sw.load(url) == {"count": 1}
