"""One rank alone reads sharded state, whatever the others are doing."""

import copy
import io
import os
import signal
import socket
import threading
import time

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load, save
from torch import nn
from torch.testing import assert_close
from toys import batch, eager_ranks, mlp, regression_step

import shardwise as sw
from shardwise.comm.job import current_job, leave_job
from shardwise.tensor import ledger
from shardwise.tensor.gather import is_split

PINS = {"model.0.weight": "S0", "model.2.weight": "S1"}


def trained(steps=1):
    """A sharded model and a plain one, each with its optimizer and with gradients; and what takes a further step."""

    def function(model, optimizer, x):
        regression_step(model, optimizer, x)
        model(x).sum().backward()

    ours, theirs = ((model, torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)) for model in (mlp(), mlp()))
    compiled = eager_ranks(function, pins=PINS)

    def step():
        compiled(*ours, batch(0))
        function(*theirs, batch(0))

    for _ in range(steps):
        step()
    assert is_split(ours[0][0].weight)
    return ours, theirs, step


def through_a_file(thing):
    torch.save(thing, file := io.BytesIO())
    assert b"shardwise" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


READS = {
    "a state dict": lambda model, optimizer: through_a_file(model.state_dict()),
    "the optimizer": lambda model, optimizer: through_a_file(optimizer.state_dict())["state"],
    "the module": lambda model, optimizer: dict(through_a_file(model).named_parameters()),
    "safetensors": lambda model, optimizer: load(save(model.state_dict())),
    "numpy": lambda model, optimizer: model[0].weight.detach().numpy().copy(),
    "a norm": lambda model, optimizer: (model[0].weight.grad.norm(), nn.utils.get_total_norm(model.parameters())),
    "arithmetic": lambda model, optimizer: (model[2].weight.detach().abs() * 2 - model[2].weight.grad).max(),
    "a slice": lambda model, optimizer: model[0].weight[3:7, 1].tolist(),
    "a copy": lambda model, optimizer: copy.deepcopy(model)(batch(1)),
    "evaluation": lambda model, optimizer: model(batch(1)),
    "sw.gather": lambda model, optimizer: sw.gather(model),
}


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", READS)
def test_a_read_while_the_others_wait_or_go_on(ranks, name, count):
    def run():
        ours, theirs, step = trained()
        for reader, others_wait in ((0, True), (count - 1, False)):
            if dist.get_rank() == reader:
                with torch.no_grad():
                    assert_close(READS[name](*ours), READS[name](*theirs))
            if others_wait:
                dist.barrier()
            step()
        assert is_split(ours[0][0].weight)

    ranks(count, run)


def test_over_each_transport(ranks, transport):
    def run():
        ours, theirs, step = trained()
        if dist.get_rank() == 0:
            assert_close(through_a_file(ours[0].state_dict()), theirs[0].state_dict())
        step()
        assert_close(sw.gather(ours[0]), theirs[0].state_dict())

    ranks(2, run)


def test_tied_weights_share_their_memory_in_the_file(ranks):
    def run():
        (model, _), _, _ = trained()
        first, second = through_a_file([model[0].weight, model.state_dict()["0.weight"]])
        assert first.data_ptr() == second.data_ptr() and (type(first), type(second)) == (nn.Parameter, torch.Tensor)

    ranks(2, run)


def test_a_peer_that_is_behind_is_waited_for(ranks):
    def run():
        ours, theirs, _ = trained()
        if dist.get_rank() == 1:  # In the middle of its step.
            ours[1].register_step_pre_hook(lambda *_: time.sleep(0.3))
        for _, optimizer in (ours, theirs):
            optimizer.step()
        if dist.get_rank() == 0:
            assert_close(through_a_file(ours[0].state_dict()), theirs[0].state_dict())
        dist.barrier()

    ranks(2, run)


def test_a_peer_that_is_ahead_keeps_what_it_has_overwritten_or_dropped(ranks):
    def run():
        ours, theirs, step = trained()
        if dist.get_rank() == 0:
            time.sleep(0.3)
            found, expected = ([model[0].weight, model[0].weight.grad] for model, _ in (ours, theirs))
            assert_close(sw.gather(found), expected)
        for model, optimizer in (ours, theirs):
            model[0].weight.data.mul_(2)
            optimizer.zero_grad()
        step()
        assert_close(sw.gather(ours[0]), theirs[0].state_dict())
        assert is_split(ours[0][0].weight)

    ranks(2, run)


@pytest.mark.parametrize("made_by", ["rank 0", "all ranks"])
def test_an_average_that_only_rank_0_keeps_up(ranks, made_by):
    def run():
        ours, theirs, step = trained()
        if dist.get_rank() == 0 or made_by == "all ranks":
            averages = [torch.optim.swa_utils.AveragedModel(model) for model, _ in (ours, theirs)]
        for _ in range(3):
            step()
            if dist.get_rank() == 0:
                for average, (model, _) in zip(averages, (ours, theirs), strict=True):
                    average.update_parameters(model)
                assert_close(through_a_file(averages[0].state_dict()), averages[1].state_dict())
        assert is_split(ours[0][0].weight)

    ranks(2, run)


def test_an_average_that_all_ranks_keep_stays_sharded(ranks):
    def run():
        ours, theirs, step = trained()
        averages = [torch.optim.swa_utils.AveragedModel(model) for model, _ in (ours, theirs)]
        for _ in range(3):
            step()
            for average, (model, _) in zip(averages, (ours, theirs), strict=True):
                average.update_parameters(model)
            if dist.get_rank() == 0:
                assert_close(through_a_file(averages[0].state_dict()), averages[1].state_dict())
        assert is_split(averages[0].module[0].weight)

    ranks(2, run)


def test_alone_or_together_a_norm_has_the_same_bits(ranks):
    def run():
        (model, _), _, _ = trained()
        dist.barrier()
        together = nn.utils.get_total_norm(model.parameters())
        assert dist.get_rank() or torch.equal(together, nn.utils.get_total_norm(model.parameters()))
        dist.barrier()

    ranks(3, run)


def test_another_thread_never_sees_a_mix_of_two_steps(ranks):
    def run():
        model, seen, has_ended = nn.Linear(64, 64, bias=False), [], threading.Event()
        nn.init.zeros_(model.weight)
        step = eager_ranks(torch.no_grad()(lambda model: model.weight.add_(1) is None), pins={"model.weight": "S0"})
        step(model)

        def look():
            while not has_ended.is_set():
                seen.append(sw.gather(model.weight).unique().tolist())
                time.sleep(0.001)

        thread = threading.Thread(target=look if dist.get_rank() == 0 else None)
        thread.start()
        for _ in range(100):
            step(model)
            time.sleep(0.002)
        has_ended.set()
        thread.join()
        dist.barrier()
        assert dist.get_rank() or (len({*map(tuple, seen)}) > 2 and {*map(len, seen)} == {1})

    ranks(2, run)


def test_what_all_ranks_have_dropped_is_freed(ranks):
    def run():
        ours, _, step = trained(3)
        count = len(ledger.ledger._served)
        for _ in range(5):
            kept = ours[0][0].weight.grad if dist.get_rank() == 0 else None
            step()
        del kept
        step()
        step()
        assert len(ledger.ledger._served) <= count

    ranks(2, run)


def test_a_stranger_is_not_served(ranks):
    def run():
        ours, theirs, _ = trained()
        with socket.create_connection(tuple(current_job().server._endpoints[1 - dist.get_rank()]), 5) as link:
            link.sendall(bytes(32) + dist.get_rank().to_bytes(4, "big"))
            assert link.recv(1) == b""
        assert dist.get_rank() or assert_close(sw.gather(ours[0]), theirs[0].state_dict()) is None
        dist.barrier()

    ranks(2, run)


def _read_after_the_others_have_finished():
    ours, theirs, _ = trained()
    if dist.get_rank() == 0:
        time.sleep(0.5)
        assert_close(through_a_file(ours[0].state_dict()), theirs[0].state_dict())
    return ours[0][0].weight.shape


def test_ranks_that_have_finished_go_on_serving(forked):
    assert sw.spawn(_read_after_the_others_have_finished, 3) == [(10, 6)] * 3


def _read_from_the_dead(path):
    (model, _), _, _ = trained()
    processes = current_job().collect(os.getpid)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if dist.get_rank() == 1:
        time.sleep(60)
    sw.gather(model)
    os.kill(processes[1], signal.SIGKILL)
    began = time.monotonic()
    with pytest.raises(sw.RankError, match="rank 1 died"):
        while time.monotonic() < began + 5:
            sw.gather(model)
    path.write_text(str(time.monotonic() - began))
    leave_job(RuntimeError())


def test_a_dead_peer_is_an_error_within_a_second(forked, tmp_path):
    with pytest.raises(sw.RankError):
        sw.spawn(_read_from_the_dead, 2, tmp_path / "seconds")
    assert float((tmp_path / "seconds").read_text()) < 1
