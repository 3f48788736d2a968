"""`shardwise run`: its flags, its ways to start a script, and what it says."""

import json
import os
import sys
import textwrap
import time

import pytest
from ddp.launching import launch, succeeds

from shardwise.cli.main import main

TRAINING = """
    import json, os, sys, time
    import torch, torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel

    dist.init_process_group("gloo")
    rank, model = dist.get_rank(), DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(8, 8)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
"""
QUICK = "--backend", "eager", "--hardware", "h100"


def script(folder, *parts):
    (path := folder / "train.py").write_text("".join(map(textwrap.dedent, parts)))
    return path


SHOWS_ITSELF = """
    import json, sys, torch
    print(json.dumps([__name__, sys.argv[1:], sys.path[0], torch.nn.parallel.DistributedDataParallel.__module__]))
"""


@pytest.mark.full
@pytest.mark.parametrize("how", [["train.py"], ["-m", "train"], ["--no-python", sys.executable, "train.py"]], ids=str)
def test_a_script_gets_its_own_flags_and_says_once_that_it_wraps_nothing(tmp_path, how):
    script(tmp_path, SHOWS_ITSELF)
    process = succeeds("shardwise", "--memory", "1GiB", *how, "--memory", "its own", "-m", folder=tmp_path)
    shown = ["__main__", ["--memory", "its own", "-m"], str(tmp_path), "shardwise.runtime.ddp.wrapper"]
    assert process.stdout.count(json.dumps(shown)) == 2 and process.stderr.count("has not wrapped a module") == 1


@pytest.mark.full
def test_a_process_that_is_a_rank_already_runs_the_script_itself(tmp_path):
    path = script(tmp_path, "import os\nprint(os.getppid(), os.environ['RANK'], os.environ['WORLD_SIZE'])")
    slurm = {"SLURM_NTASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}
    assert succeeds("shardwise", path, ranks=None, **slurm).stdout.split() == [str(os.getpid()), "3", "4"]


@pytest.mark.full
def test_rank_0_saves_after_the_others_have_finished(tmp_path):
    late = """
        dist.destroy_process_group()
        if rank == 0:
            time.sleep(3)
            with torch.no_grad():
                print(type(model.module[0].weight).__name__, model(torch.ones(1, 8)).shape)
            torch.save(model.state_dict(), "weights.pt")
    """
    process = succeeds("shardwise", *QUICK, "--pin", "*.weight=S0", script(tmp_path, TRAINING, late), folder=tmp_path)
    assert "ShardedTensor torch.Size([1, 8])" in process.stdout and (tmp_path / "weights.pt").exists()
    assert "has not wrapped" not in process.stderr


@pytest.mark.full
@pytest.mark.parametrize("ending", ["sys.exit(3)", "sys.exit(0)"])
def test_a_rank_that_ends_early_leaves_none_hanging(tmp_path, ending):
    path, began = script(tmp_path, TRAINING, f"if rank: {ending}\ndist.barrier()"), time.monotonic()
    assert launch("shardwise", *QUICK, "--pin", "*.weight=S0", path).returncode and time.monotonic() - began < 120


@pytest.mark.full
@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (
            "from torch.distributed.fsdp import fully_shard\nfully_shard(None)",
            (),
            "calls torch.distributed.fsdp.fully_shard",
        ),
        ("import torch.distributed.fsdp as f\nf.FullyShardedDataParallel(None)", (), "FullyShardedDataParallel, but"),
        ("import deepspeed\ndeepspeed.initialize()", (), "calls deepspeed.initialize"),
        (TRAINING, ("--pin", "*.wieght=S0"), "matches no parameter. The nearest names are 0.weight"),
    ],
    ids=["FSDP2", "FSDP", "DeepSpeed", "a pin"],
)
def test_what_is_refused_before_the_first_step(tmp_path, text, flags, message):
    (tmp_path / "deepspeed.py").write_text("def initialize(): pass")
    process = launch("shardwise", *QUICK, *flags, script(tmp_path, text), ranks=1)
    assert process.returncode and message in process.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--memory", "lots", __file__], "--memory"),
        (["--pin", "weight", __file__], "GLOB=LAYOUT"),
        (["--hardware", "abacus", __file__], "h100"),
        (["--reduce-dtype", "int8", __file__], "bfloat16"),
        (["no-such-script.py"], "there is no script"),
    ],
)
def test_bad_flags_are_named_before_anything_starts(flags, message, capsys):
    with pytest.raises(SystemExit):
        main(["run", *flags])
    assert message in capsys.readouterr().err.splitlines()[-1]
