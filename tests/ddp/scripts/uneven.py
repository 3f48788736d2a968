"""Ranks have different numbers of batches, under join."""

import torch
from common import path_of, report, start
from torch import nn
from torch.nn.parallel import DistributedDataParallel

rank, _ = start()
model, losses = DistributedDataParallel(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))), []
optimizer, kinds = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), nn.ParameterList(model.parameters())
report("uneven-before", kinds)
with model.join():
    for _ in range(2 + rank):
        optimizer.zero_grad()
        (loss := model(torch.randn(4, 6)).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
torch.save({"losses": losses, "weights": model.state_dict()}, path_of(f"uneven{rank}.pt"))
