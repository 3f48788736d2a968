"""Ranks that disagree, fail or leave in a compiled step."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from toys import batch, eager_ranks, mlp, regression_step, unseen

import shardwise as sw

PINS = {"model.0.weight": "S0", "model.2.weight": "S1"}


def with_other_rate(model, optimizer, x):
    optimizer.param_groups[0]["lr"] = 0.5
    return x


@pytest.mark.parametrize("good_steps", [0, 2])
@pytest.mark.parametrize(
    ("differ", "message"),
    [
        (lambda *state: batch(0, rows=4), r"x: float32\[8, 6\] on rank 0; float32\[4, 6\] on rank 1"),
        (lambda *state: batch(1), r"x holds different data on rank 1.*sw\.from_local\(x\)"),
        (lambda *state: batch(0).flip(0), "DistributedSampler"),
        (with_other_rate, r"lr: 0.001 on rank 0; 0.5 on rank 1"),
    ],
    ids=["shape", "data", "order", "learning rate"],
)
def test_a_disagreement_fails_every_rank_and_changes_nothing(ranks, transport, differ, message, good_steps):
    def run():
        model = mlp()
        state, step = (model, torch.optim.Adam(model.parameters())), eager_ranks(regression_step, pins=PINS)
        for _ in range(good_steps):
            step(*state, batch(0))
        before = sw.gather(model), sw.gather(state[1])["state"]
        x = differ(*state, batch(0)) if dist.get_rank() else batch(0)
        with pytest.raises(sw.RankError, match=message) as caught:
            step(*state, x)
        assert f"{__file__}:" in str(caught.value)
        torch.testing.assert_close((sw.gather(model), sw.gather(state[1])["state"]), before, rtol=0, atol=0)
        state[1].param_groups[0]["lr"] = 1e-3
        return step(*state, batch(0)).item()

    assert len(set(ranks(2, run))) == 1


def test_different_dtypes_programs_and_data_in_flight_are_named(ranks):
    def run():
        rank = dist.get_rank()
        with pytest.raises(sw.RankError, match=r"x: float32\[2\] on rank 0; float64\[2\] on rank 1"):
            eager_ranks(lambda x: x + 1)(torch.ones(2, dtype=[torch.float32, torch.float64][rank]))
        with pytest.raises(sw.RankError, match="the program"):
            eager_ranks([lambda x: x.sin(), lambda x: x.cos()][rank])(torch.ones(2))
        with pytest.raises(sw.RankError, match="training: True on rank 0; False on rank 1"):
            eager_ranks(nn.Dropout().train(rank == 0))(torch.ones(2))
        with pytest.raises(sw.RankError, match="different data"):
            eager_ranks(lambda x: x + 1)(sw.comm.reduce_scatter(torch.arange(4.0)))

    ranks(2, run)


def test_a_bad_label_on_one_rank_fails_all_and_changes_nothing(ranks):
    def classify(model, optimizer, x, labels):
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    def run():
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        labels = sw.from_local(torch.tensor([0, 1, 2, 3 + dist.get_rank()]))
        with pytest.raises(IndexError, match=rf"out of bounds.*{__file__}"):
            eager_ranks(classify, pins=PINS)(model, optimizer, batch(0), labels)
        torch.testing.assert_close(sw.gather(model), mlp().state_dict(), rtol=0, atol=0)
        assert not optimizer.state

    ranks(2, run)


@pytest.mark.full
@pytest.mark.parametrize(
    ("fault", "message", "seconds"),
    [
        (lambda: None, "rank 1.*run out of batches", 10),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "rank 1", 10),
        (lambda: os.kill(os.getpid(), signal.SIGSTOP), "rank 1", 3),
    ],
    ids=["out of batches", "killed", "stopped"],
)
def test_a_rank_that_leaves_is_named_with_the_users_line(tmp_path, monkeypatch, fault, message, seconds):
    def run():
        model = mlp()
        state, step = (model, torch.optim.SGD(model.parameters())), eager_ranks(regression_step, pins=PINS)
        step(*state, batch(0))
        if dist.get_rank():
            return fault()
        with pytest.raises(sw.RankError, match=message) as caught:
            step(*state, batch(1))
        (tmp_path / "message").write_text(str(caught.value))

    monkeypatch.setenv("SHARDWISE_TIMEOUT", str(seconds))
    with contextlib.suppress(sw.RankError):
        sw.spawn(run, 2)
    assert f"regression_step at {__file__}:" in (tmp_path / "message").read_text()


@pytest.mark.full
def test_a_slow_trace_is_no_stall_and_only_rank_0_reports_it(monkeypatch, capfd):
    pause = unseen(lambda seconds: time.sleep(seconds))

    def slow(x, seconds):
        pause(seconds)
        return x.sum()

    def run():
        dist.barrier()
        return eager_ranks(slow, pins={"x": "S0"})(torch.ones(4), 3 + 4 * dist.get_rank()).item()

    monkeypatch.setenv("SHARDWISE_TIMEOUT", "3")
    assert sw.spawn(run, 2) == [4, 4]
    assert capfd.readouterr().err.count("shardwise: tracing slow ...") == 1


@pytest.mark.full
def test_ranks_with_different_hash_seeds_run_the_same_program(tmp_path):
    script = (
        "import torch, shardwise as sw; from plans import program_of; from toys import *\n"
        "from toys import TINY, simulated; m = Decoder(TINY)\n"
        "step = simulated(train_step, sw.Mesh(2, 2))\n"
        "print(program_of(step, m, torch.optim.Adam(m.parameters()), tokens_for(TINY)))"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    programs = {
        subprocess.check_output(
            [sys.executable, "-c", f"import shardwise as sw; {script}"],
            env=environment | {"PYTHONHASHSEED": seed, "SHARDWISE_CACHE": str(tmp_path / seed)},
            timeout=200,
        )
        for seed in "12"
    }
    assert len(programs) == 1 and b"shardwise.start" in programs.pop()
