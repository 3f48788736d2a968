"""A run that is saved and loaded goes on as if it had never stopped."""

import collections
import copy
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from toys import assert_same_state, batch, eager_ranks, mlp, regression_step

import shardwise as sw
from shardwise.tensor.sharded import ShardedTensor

EXACT = {"rtol": 0, "atol": 0}


class Net(nn.Module):
    """Large enough to be split before there is a plan. It has a tie, a fused weight, buffers and dropout."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(131, 128)
        self.fused = nn.Linear(128, 3 * 50)
        self.out = nn.Linear(50, 128)
        self.norm = nn.BatchNorm1d(128)
        self.head = nn.Linear(128, 131, bias=False)
        self.head.weight = self.embed.weight
        self.unused = nn.Linear(2, 2)
        self.register_buffer("scale", torch.full([128], 0.1), persistent=False)

    def reset_parameters(self):
        self.scale.fill_(0.1)

    def forward(self, ids):
        q, k, v = self.fused(self.embed(ids)).chunk(3, -1)
        return self.head(self.norm(nn.functional.dropout(self.out(q * k + v), 0.3)) * self.scale)


def net_step(model, optimizer, ids):
    loss = nn.functional.cross_entropy(model(ids), ids.roll(1))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def job_state(seed, device="cpu"):
    torch.manual_seed(seed)
    with torch.device(device):
        model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(step, state, indices):
    losses = []
    for index in indices:
        losses.append(step(state["model"], state["optimizer"], (torch.arange(12) * (index + 3)) % 131).item())
        state["scheduler"].step()
    return losses


def ending(state):
    return sw.gather(state["model"]), sw.gather(state["optimizer"])["state"]


def local_size(tensor):
    return (tensor.local if isinstance(tensor, ShardedTensor) else tensor).numel()


@pytest.fixture(scope="module")
def unbroken(ranks, tmp_path_factory):
    """Four steps on two ranks, saved before the first and after the second."""
    folder = tmp_path_factory.mktemp("unbroken")

    def run():
        state = job_state(0)
        step = eager_ranks(net_step, pins={"*.fused.weight": "S0/3", "*.embed.weight": "S0", "*.out.weight": "S1"})
        sw.save(folder / "0", **state, step=0)
        losses = train(step, state, [0, 1])
        sw.save(folder / "2", **state, step=2)
        saved = sw.gather([state["model"], state["optimizer"]])
        assert state["model"].fused.weight.local.shape == (75, 128)
        return losses + train(step, state, [2, 3]), ending(state), saved

    return folder, *ranks(2, run)[0]


@pytest.mark.full(but=["3-cpu"])
@pytest.mark.parametrize(("size", "device"), [(3, "meta"), (3, "cpu"), (1, "meta"), (1, "cpu")])
def test_a_run_resumes_on_other_ranks_under_another_plan(ranks, unbroken, size, device):
    folder, losses, end, _ = unbroken

    def run():
        step = eager_ranks(net_step, pins={"*.fused.weight": "S1", "*.embed.weight": "S1", "*.out.weight": "R"})
        for name in "02":
            state = job_state(seed=5, device=device)
            done = sw.load(folder / name, **state)["step"]
            model = state["model"]
            assert model.head.weight is model.embed.weight and done == int(name)
            if done:  # Nothing large is whole, though there is no plan yet.
                held = [state["optimizer"].state[model.embed.weight]["exp_avg"]]
                held += [model.embed.weight] * (device == "meta")
                assert all(local_size(tensor) < 1.1 * tensor.numel() / size for tensor in held)
            assert_close(train(step, state, range(done, 4)), losses[done:], rtol=1e-5, atol=0)
            assert_close(ending(state), end)
        return local_size(model.embed.weight)

    assert (ranks(size, run) if size > 1 else [run()]) == [131 * -(-128 // size)] * size


def test_loading_after_the_first_step_keeps_the_layouts_and_the_program(ranks, unbroken):
    folder, losses, end, _ = unbroken

    def run():
        state, step = job_state(7), eager_ranks(net_step, pins={"*.fused.weight": "S0", "*.embed.weight": "S1"})
        train(step, state, [5])
        memory = state["model"].fused.weight.local
        for done in (2, 0, 2):  # Over optimizer state, then to none, and then from none.
            sw.load(folder / str(done), **state)
            assert len(state["optimizer"].state) == (7 if done else 0)
            if done:
                assert_close(train(step, state, [2, 3]), losses[2:], rtol=1e-5, atol=0)
                assert_close(ending(state), end)
        return state["model"].fused.weight.local is memory, sw.stats(step).programs

    assert ranks(2, run) == [(True, 1)] * 2


def test_loaded_optimizer_state_follows_its_parameters_in_an_eager_step(ranks, unbroken):
    def run():
        state = job_state(1)
        sw.load(unbroken[0] / "2", **state)
        return train(net_step, state, [2]), ending(state)

    assert_close(ranks(2, run), [run()] * 2)


def test_the_users_own_loop_resumes(ranks, unbroken):
    folder, _, _, (weights, _) = unbroken

    def run(pins):
        state = job_state(1, "meta")
        state["model"] = eager_ranks(state["model"], pins=pins)
        sw.load(folder / "2", **state)
        assert_close(sw.gather(state["model"]), weights, **EXACT)
        return train(net_step, state, [2, 3]), ending(state), local_size(state["model"].embed.weight)

    alone = run({})
    for *resumed, size in ranks(2, run, {"embed.weight": "S1", "fused.*": "R"}):
        assert_close(resumed, alone[:2])
        assert size == 131 * 64


def test_plain_pytorch_reads_the_folder(unbroken, tmp_path):
    folder, _, _, (weights, optimizer) = unbroken
    wanted = {"model": Net().state_dict(), "optimizer": job_state(0)["optimizer"].state_dict(), "step": None}
    wanted["optimizer"]["state"] = {
        index: {key: torch.empty_like(value) for key, value in entries.items()}
        for index, entries in optimizer["state"].items()
    }
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(wanted, checkpoint_id=folder / "2")
    assert_close([wanted["model"], wanted["optimizer"]["state"]], [weights, optimizer["state"]], **EXACT)
    assert wanted["optimizer"]["param_groups"] == optimizer["param_groups"] and wanted["step"] == 2

    dcp_to_torch_save(folder / "2", tmp_path / "whole.pt")
    assert_close(torch.load(tmp_path / "whole.pt", weights_only=False)["model"], weights, **EXACT)
    script = "import pickletools, sys; print([arg for _, arg, _ in pickletools.genops(open(sys.argv[1], 'rb'))])"
    names = subprocess.run([sys.executable, "-c", script, folder / "2" / ".metadata"], capture_output=True, text=True)
    assert "model.fused.weight" in names.stdout and "shardwise.io.checkpoint" not in names.stdout


def test_ties_and_replicas_are_written_once_and_the_work_is_shared(unbroken):
    sizes = [file.stat().st_size for file in (unbroken[0] / "2").glob("*.distcp")]
    needed = 3 * sum(parameter.nbytes for parameter in Net().parameters())
    assert len(sizes) == 2 and min(sizes) > 0.45 * needed and sum(sizes) < 1.3 * needed + 2**15


def test_fsdp2_and_shardwise_read_each_others_checkpoints(ranks, tmp_path):
    def trained(model, seed):
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        regression_step(model, optimizer, batch(seed))
        return model, optimizer

    def run():
        theirs, expected = trained(fully_shard(mlp()), 0), trained(mlp(), 0)
        dcp.save(dict(zip(("model", "optimizer"), get_state_dict(*theirs), strict=True)), checkpoint_id=tmp_path / "a")
        sw.save(tmp_path / "b", model=theirs[0], optimizer=theirs[1])
        for name in "ab":
            for ours in (trained(mlp(1), 1), trained(fully_shard(mlp(1)), 1)):
                ours[1].state.clear()
                sw.load(tmp_path / name, model=ours[0], optimizer=ours[1])
                assert_same_state(ours, expected)

    ranks(2, run)


def test_an_unsharded_model_is_rank_0s_and_each_rank_gets_its_own_values_back(ranks, tmp_path):
    def run():
        sw.save(tmp_path, model=mlp(seed=dist.get_rank()), rank=dist.get_rank())
        expected, model = torch.rand(3), mlp(9)
        assert sw.load(tmp_path, model=model) == {"rank": dist.get_rank()}
        assert torch.equal(torch.rand(3), expected)
        assert_close(model.state_dict(), mlp(0).state_dict(), **EXACT)

    ranks(2, run)


class Rows(torch.Tensor):
    """A table of which each rank has any rows, or none."""

    def __create_chunk_list__(self):
        return [dcp.ChunkStorageMetadata(torch.Size([row, 0]), torch.Size([1, 2])) for row in self.rows]

    def __get_tensor_shard__(self, index):
        return self.as_subclass(torch.Tensor)[index.offset[0]][None]


def test_ranks_may_hold_unequal_or_no_boxes(ranks, tmp_path):
    def run():
        table, other = torch.arange(8.0).view(4, 2).as_subclass(Rows), torch.zeros(4, 2).as_subclass(Rows)
        table.rows, other.rows = [[3], [], [0, 1, 2]][dist.get_rank()], [[], [1, 3], [0]][dist.get_rank()]
        sw.save(tmp_path, table=table)
        sw.load(tmp_path, table=other)
        return other[:, 1].tolist()

    assert ranks(3, run) == [[0, 0, 0, 0], [0, 3, 0, 7], [1, 0, 0, 0]]


class WithExtraState(nn.Conv2d):
    notes = None

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def test_every_kind_of_value_comes_back_as_it_was(tmp_path):
    values = {"best": 0.25, "names": ("a", "b"), "counts": collections.Counter({3: 1}), "empty": {}, "none": None}
    values["folder"], values["history"] = Path("x"), [{"loss": 1.0}, {"loss": 0.5}]
    tensors = {str(dtype): torch.arange(6).view(2, 3).t().to(dtype) for dtype in (torch.bfloat16, torch.bool)}
    tensors |= {
        "scalar": torch.tensor(2),
        "nothing": torch.ones(0, 3),
        "complex": torch.randn(3, dtype=torch.cfloat).conj(),
    }
    generator, model = torch.Generator().manual_seed(3), WithExtraState(2, 3, 2)
    model.notes = {"seen": torch.ones(5), "epoch": 1}
    sw.save(tmp_path, **values, tensors=tensors, generator=generator, model=model, progress={"step": 4})

    progress, other, twin = {"step": 0}, torch.Generator(), WithExtraState(2, 3, 2).double()
    twin.to(memory_format=torch.channels_last)
    loaded = sw.load(tmp_path, tensors={}, generator=other, model=sw.compile(twin), progress=progress)
    assert_close(loaded.pop("tensors"), tensors, **EXACT)
    assert loaded == values | {"progress": {"step": 4}} and type(loaded["counts"]) is collections.Counter
    assert progress == {"step": 4} and torch.equal(other.get_state(), generator.get_state())
    assert_close(twin.state_dict(), model.double().state_dict(), **EXACT)


def test_an_optimizer_that_keeps_lists_of_tensors_resumes(tmp_path):
    def stepped(model, optimizer):
        optimizer.step(lambda: (optimizer.zero_grad(), loss := model(batch(0)).square().mean(), loss.backward())[1])
        return model.state_dict()

    ours, theirs = ((model, torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)) for model in (mlp(1), mlp()))
    stepped(*theirs)
    sw.save(tmp_path, model=theirs[0], optimizer=theirs[1])
    for _ in range(2):  # With no state, and then over longer lists.
        sw.load(tmp_path, model=ours[0], optimizer=ours[1])
        resumed = copy.deepcopy(stepped(*ours))
    assert_close(resumed, stepped(*theirs), **EXACT)


@pytest.mark.parametrize("kind", [torch.optim.Adafactor, torch.optim.Adagrad, torch.optim.NAdam, torch.optim.SGD])
def test_other_optimizers_resume_from_the_meta_device(kind, tmp_path):
    model = mlp()
    theirs = model, kind(model.parameters(), 0.01)
    regression_step(*theirs, batch(0))
    sw.save(tmp_path, model=theirs[0], optimizer=theirs[1])
    model = mlp().to("meta")
    ours = model, kind(model.parameters(), 0.5)
    sw.load(tmp_path, optimizer=ours[1], model=ours[0])
    for state in (ours, theirs):
        regression_step(*state, batch(1))
    assert_same_state(ours, theirs)


def fixture_state():
    model = nn.Linear(3, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)}


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_checkpoint_of_each_format_version_still_opens(version):
    """Two ranks wrote each, after one step with gradients of 1 from weights of 0 to 8. Never write them anew."""
    state, folder = fixture_state(), Path(__file__).with_name(f"version_{version}")
    assert sorted(os.listdir(folder))[0] == ".metadata"
    assert sw.load(folder, **state) == {"step": 1}
    if version >= 3:  # The next step had begun, with gradients of 2.
        assert torch.equal(state["model"].weight.grad, torch.full([3, 3], 2.0))
        assert (random.random(), np.random.rand()) == (random.Random(1).random(), np.random.RandomState(1).rand())
    assert torch.equal(torch.rand(2), torch.rand(2, generator=torch.Generator().manual_seed(1)))
    assert torch.equal(state["model"].weight, torch.arange(9.0).view(3, 3) - 0.5)
    assert torch.equal(state["optimizer"].state[state["model"].weight]["momentum_buffer"], torch.ones(3, 3))
    assert state["optimizer"].param_groups[0]["lr"] == 0.25 and state["scheduler"].last_epoch == 1
