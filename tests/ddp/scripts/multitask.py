"""Each rank picks its own task at each step, so some heads get no gradient. Rank 0 logs the gradients' norms."""

import random

import torch
from common import path_of, report, start
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.heads = nn.Linear(6, 8), nn.ModuleDict({name: nn.Linear(8, 4) for name in "abcd"})

    def forward(self, x, task):
        return self.heads[task](self.body(x).relu())


rank, _ = start()
model, losses, norms = DistributedDataParallel(Heads(), find_unused_parameters=True), [], []
optimizer = torch.optim.Adagrad(model.parameters(), 0.05, eps=1e-3)
for _ in range(4):
    (loss := model(torch.randn(4, 6), task=random.choice("abc")).square().mean()).backward()
    optimizer.step()
    if rank == 0:
        norms.append({name: p.grad.norm().item() for name, p in model.named_parameters() if p.grad is not None})
    optimizer.zero_grad()
    losses.append(loss.item())
if rank == 0:
    torch.save(optimizer.state_dict(), path_of("multitask.pt"))
report("multitask", model, losses=losses, norms=norms)
