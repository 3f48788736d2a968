"""Trains beside one device, and saves every step. At the first attempt, the last rank is killed on the way."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing import assert_close
from toys import assert_same_state, batch, eager_ranks, mlp, regression_step

import shardwise as sw

folder = Path(sys.argv[1])
ours, theirs = ({"model": model, "optimizer": torch.optim.Adam(model.parameters())} for model in (mlp(), mlp()))
done = sw.load(folder, **ours)["done"] if folder.exists() else 0
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
step = eager_ranks(regression_step, sw.Mesh(4, 4), pins={"model.0.weight": "R,S0", "model.2.weight": "S1,R"})
for index in range(4):
    expected = regression_step(*theirs.values(), x := batch(index, 2 * size))
    if index >= done:
        if (index, done, rank) == (2, 0, size - 1):
            os.kill(os.getpid(), signal.SIGKILL)
        assert_close(step(*ours.values(), sw.from_local(x.chunk(size)[rank])), expected)
        assert not sw.should_stop()
        sw.save_async(folder, **ours, done=index + 1).result()
assert_same_state(ours.values(), theirs.values())
if dist.get_rank() == 0:
    print(f"resumed at {done} with {len(ours['model'][0].weight.local)} rows")
