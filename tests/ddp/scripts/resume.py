"""Rank 0 saves, and a new model on every rank loads that file and goes on exactly as the first does."""

import torch
import torch.distributed as dist
from common import path_of, report, start
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def new():
    model = DistributedDataParallel(nn.Sequential(nn.Linear(6, 10), nn.GELU(), nn.Linear(10, 6)))
    return model, torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3)


def train(model, optimizer, batches):
    for x in batches:
        (loss := (model(x) - x).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


rank, _ = start()
first, batches = new(), torch.randn(4, 5, 6)
losses = list(train(*first, batches[:2]))
if rank == 0:
    torch.save([each.state_dict() for each in first], path_of("resume.pt"))
dist.barrier()
for each, state in zip(second := new(), torch.load(path_of("resume.pt")), strict=True):
    each.load_state_dict(state)
losses += list(train(*first, batches[2:]))
assert list(train(*second, batches[2:])) == losses[2:]
report("resume", second[0], losses=losses)
