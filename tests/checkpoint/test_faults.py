"""A save that fails leaves the last checkpoint whole, and a load that fails changes nothing."""

import contextlib
import copy
import errno
import itertools
import os
import resource
import shutil
import signal
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from toys import batch, eager_ranks, mlp, regression_step

import shardwise as sw
from shardwise.io.checkpoint import saving, writing

PINS = {"model.0.weight": "S0", "model.2.weight": "S1"}


def trained(seed, step=regression_step, model=None, kind=torch.optim.Adam):
    model = model or mlp(seed)
    optimizer = kind(model.parameters(), 0.01)
    step(model, optimizer, batch(seed))
    return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, seed + 1)}


def snapshot(state):
    tensors = [sw.gather(state["model"]), sw.gather(state["optimizer"])["state"], torch.get_rng_state()]
    return tensors, copy.deepcopy(state["scheduler"].state_dict())


def assert_refused(path, state, match, error=sw.FormatError, **more):
    tensors, plain = snapshot(state)
    with pytest.raises(error, match=match):
        sw.load(path, **state | more)
    assert_close(snapshot(state)[0], tensors, rtol=0, atol=0)
    assert snapshot(state)[1] == plain


def saved_seed(path):
    """Which state the folder holds, all of it."""
    state = trained(9)
    seed = sw.load(path, **state)["seed"]
    assert_close(snapshot(state)[0][:2], snapshot(trained(seed))[0][:2])
    return seed


class Fussy:
    def __init__(self, key):
        self.key = key

    def state_dict(self):
        return {self.key: 0}

    def load_state_dict(self, state):
        self.value = state[self.key]


@pytest.fixture
def folder(tmp_path):
    sw.save(tmp_path / "ckpt", **trained(0), seed=0, extra=Fussy("a"))
    return tmp_path / "ckpt"


def data_file(folder):
    return max(folder.glob("*.distcp"))


def cut(file, size):
    os.truncate(file, size % file.stat().st_size)


def flip(file, found):
    data = bytearray(file.read_bytes())
    data[data.index(found) + 1] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "does not exist": shutil.rmtree,
    "its .metadata file is missing": lambda folder: (folder / ".metadata").unlink(),
    r"\.metadata is damaged or cut short": lambda folder: cut(folder / ".metadata", -40),
    r"\.metadata is damaged .*EOFError": lambda folder: cut(folder / ".metadata", 0),
    r"distcp is missing": lambda folder: data_file(folder).unlink(),
    r"distcp is cut short: it has \d+ of": lambda folder: cut(data_file(folder), -1),
    r"distcp is damaged or cut": lambda folder: data_file(folder).write_bytes(bytes(data_file(folder).stat().st_size)),
    "model.2.bias do not match": lambda folder: flip(
        data_file(folder), trained(0)["model"][2].bias.data.numpy().tobytes()
    ),
    "shardwise.random_state cannot be read": lambda folder: flip(data_file(folder), b"cpuq\x02c_codecs"),
    "no .metadata file and no safetensors": lambda folder: [file.unlink() for file in folder.iterdir()],
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_checkpoint_is_refused(folder, cause):
    DAMAGE[cause](folder)
    assert_refused(folder, trained(1), cause)


def test_a_checkpoint_for_other_objects_is_refused(folder):
    wider = nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 5))
    assert_refused(folder, trained(1, model=wider), r"model.2.weight was saved with shape \[4, 10\], but has \[5, 10\]")
    assert_refused(folder, trained(1, model=mlp().append(nn.Linear(4, 4))), "it lacks model.3.weight, model.3.bias")
    assert_refused(folder, trained(1, model=mlp()[:1]), "nothing here takes its model.2.weight")
    assert_refused(folder, trained(1, kind=torch.optim.SGD), "optimizer was saved from Adam, but this is SGD")
    state = trained(1)
    parameters = list(state["model"].parameters())
    assert_refused(folder, state, r"with \[4\] parameters .* has \[3\]", optimizer=torch.optim.Adam(parameters[1:]))
    assert_refused(folder, state, r"parameter 0 .* had shape \[10, 6\]", optimizer=torch.optim.Adam(parameters[::-1]))
    other = torch.optim.lr_scheduler.ExponentialLR(state["optimizer"], 0.9)
    assert_refused(folder, state, "from StepLR, but this is ExponentialLR", scheduler=other)
    assert_refused(folder, state, "nothing under the keyword 'ema', only model, optimizer", ema=mlp())
    assert_refused(folder, state, "extra refused its state", extra=Fussy("b"))
    assert_refused(folder, state, "seed was saved as .*int", seed=mlp())
    with pytest.raises(sw.Error, match="parameters are on the meta device"):
        sw.load(folder, optimizer=torch.optim.Adam(mlp().to("meta").parameters()))


def test_untied_weights_do_not_load_into_tied_ones_nor_floats_into_integers(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    sw.save(tmp_path, model=model, counts=torch.ones(2))
    model[1].weight = model[0].weight
    with pytest.raises(sw.FormatError, match=r"model\.0\.weight and model\.1\.weight differ"):
        sw.load(tmp_path, model=model)
    with pytest.raises(sw.FormatError, match=r"saved as torch\.float32, but is torch\.int64"):
        sw.load(tmp_path, counts=torch.ones(2, dtype=torch.int64))


def test_a_later_format_is_refused(tmp_path):
    with mock.patch.object(saving, "FORMAT_VERSION", 4):
        sw.save(tmp_path, **trained(0))
    assert_refused(tmp_path, trained(1), "format version 4.*Upgrade")


def test_what_cannot_be_saved_is_refused_before_anything_is_written(folder):
    files = sorted(os.listdir(folder))
    for objects, error, cause in [
        ({}, TypeError, "name what to save"),
        ({"model": mlp().to("meta")}, sw.Error, "model.0.weight holds no values"),
        ({"lock": threading.Lock()}, TypeError, "lock cannot be saved"),
        ({"state": {"model": mlp()}}, TypeError, "state.model is a Sequential within"),
        ({"a": {"b.c": 1, "b": {"c": 2}}}, ValueError, "'a.b.c'"),
    ]:
        with pytest.raises(error, match=cause):
            sw.save(folder, **objects)
    with pytest.raises(sw.Error, match="it is a file"):
        sw.save(folder / ".metadata", seed=1)
    assert sorted(os.listdir(folder)) == files and saved_seed(folder) == 0


def test_a_save_that_stops_at_any_point_leaves_one_whole_checkpoint(folder, tmp_path):
    """A copy of the folder before each write, sync or removal is what a kill there would leave."""
    (folder / "notes.txt").write_text("the user's own")
    copies, numbers = [], itertools.count()

    def copying_before(function):
        def wrapper(*args, **kwargs):
            copies.append(shutil.copytree(folder, tmp_path / str(next(numbers))))
            return function(*args, **kwargs)

        return wrapper

    names = ("_save_tensor", "_sync_names", "_remove_unpublished")
    with mock.patch.multiple(writing, **{name: copying_before(getattr(writing, name)) for name in names}):
        sw.save(folder, **trained(1), seed=1)
    seeds = [saved_seed(each) for each in [*copies, folder]]
    assert seeds == sorted(seeds) and seeds.count(0) > 10 and seeds.count(1) == 3
    sw.save(copies[5], **trained(2), seed=2)
    assert len(os.listdir(copies[5])) == len(os.listdir(folder)) == 3 and (folder / "notes.txt").exists()


@pytest.mark.parametrize("other_is_killed", [False, True])
def test_another_job_that_saves_at_any_point_leaves_one_whole_checkpoint(tmp_path, other_is_killed):
    """The other job runs just before each of this one's writes, syncs, listings, removals and renames in turn."""
    operations = [(writing, "_save_tensor"), (writing, "_sync_names"), (Path, "iterdir"), (Path, "read_bytes")]
    operations += [(Path, "unlink"), (Path, "replace"), (Path, "touch")]
    outcomes = []

    def other_job():
        if other_is_killed:
            writing.NewCheckpoint(folder, writing._begin(folder)[0], 0).write({"seed": b"unfinished"})
        else:
            sw.save(folder, seed=torch.tensor(2))

    def interrupted(function):
        def wrapper(*args, **kwargs):
            if next(counter) == moment:
                other_job()
            return function(*args, **kwargs)

        return wrapper

    for moment in range(100):
        folder, counter = tmp_path / str(moment), itertools.count()
        sw.save(folder, seed=torch.tensor(0))
        with contextlib.ExitStack() as patches:
            for owner, name in operations:
                patches.enter_context(mock.patch.object(owner, name, interrupted(getattr(owner, name))))
            try:
                sw.save(folder, seed=torch.tensor(1))
                outcomes.append("saved")
            except sw.Error as error:
                assert "another job has begun to save there" in str(error)
                outcomes.append("refused")
        expected = {"saved": [1] if other_is_killed else [1, 2], "refused": [0] if other_is_killed else [2]}
        assert sw.load(folder, seed=None)["seed"].item() in expected[outcomes[-1]]
        if next(counter) <= moment:
            break
    assert 8 < len(outcomes) < 100 and set(outcomes) == {"saved", "refused"}


def test_a_rank_is_killed_in_the_middle_of_a_save(forked, folder):
    def run():
        state = trained(1)
        if dist.get_rank() == 1:
            writing.os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        sw.save(folder, **state, seed=1)

    with pytest.raises(sw.RankError, match=r"rank 1 (died|was killed)"):
        sw.spawn(run, 2)
    assert saved_seed(folder) == 0


@pytest.mark.parametrize("full_rank", [0, 1])
def test_a_full_disk_reaches_every_rank_and_leaves_the_last_checkpoint(ranks, folder, full_rank):
    files = sorted(os.listdir(folder))

    def run():
        state, limits = trained(1, eager_ranks(regression_step, pins=PINS)), resource.getrlimit(resource.RLIMIT_FSIZE)
        large = torch.ones(100_000)
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]) if dist.get_rank() == full_rank else limits)
        try:
            for path in (folder, folder.with_name("new")):
                with pytest.raises(sw.Error, match="earlier checkpoint there is still whole") as raised:
                    sw.save(path, large=large, **state, seed=1)
                assert isinstance(raised.value, OSError) and raised.value.errno == errno.EFBIG
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    ranks(2, run)
    assert sorted(os.listdir(folder)) == files and saved_seed(folder) == 0 and not folder.with_name("new").exists()


def test_damage_to_one_ranks_share_is_refused_on_all(ranks, folder):
    def run():
        step = eager_ranks(regression_step, pins=PINS)
        state = trained(0, step)
        sw.save(folder, **state)
        if dist.get_rank() == 1:
            flip(data_file(folder), state["model"][0].weight.local.numpy().tobytes())
        assert_refused(folder, trained(1, step), r"__1_\w+\.distcp is damaged: the bytes of model\.0\.weight")

    ranks(2, run)


@pytest.mark.full
def test_ranks_that_share_no_folder_or_disagree_are_told(ranks, folder):
    def run():
        rank, state = dist.get_rank(), trained(1)
        own = folder.with_name(f"own{rank}")
        with (
            mock.patch("shardwise.io.checkpoint.visibility._SECONDS_UNDER_OTHER_PATHS", 0),
            pytest.raises(sw.Error, match="all of them share"),
        ):
            sw.save(own, **state)
        assert_refused(own if rank else folder, state, "missing on rank 1, but not on the others")
        sw.save(folder.with_name("second"), **state)
        assert_refused(folder.with_name("second") if rank else folder, state, "the checkpoint: the save", sw.RankError)
        with pytest.raises(sw.RankError, match=r"model\.weight: torch\.float32\[1, 2\] on rank 0"):
            sw.save(folder, model=nn.Linear(2 + rank, 1))
        with pytest.raises(TypeError, match="cannot be pickled"):
            sw.save(folder, value=threading.Lock() if rank else 0)

    ranks(2, run)
    assert saved_seed(folder) == 0 and not folder.with_name("own0").exists()
