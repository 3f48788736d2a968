"""A denoiser that draws its noise inside the forward. Only rank 0 keeps an average, and swaps it in to sample."""

import torch
from common import path_of, report, start
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.time, self.net = nn.Embedding(10, 6), nn.Sequential(nn.Linear(6, 14), nn.SiLU(), nn.Linear(14, 6))

    def forward(self, x):
        time, noise = torch.randint(10, (len(x),)), torch.randn_like(x)
        return (self.net(x + noise * time[:, None] / 10 + self.time(time)) - noise).square().mean()


rank, _ = start()
model, losses, samples = DistributedDataParallel(Denoiser()), [], []
optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3, fused=True)
average = [parameter.detach().clone() for parameter in model.parameters()] if rank == 0 else []
for step in range(4):
    (loss := model(torch.randn(4, 6))).backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
    if rank == 0:
        with torch.no_grad():
            torch._foreach_lerp_(average, list(model.parameters()), 0.3)
            if step % 2:
                stored = [parameter.detach().cpu().clone() for parameter in model.parameters()]
                for parameter, mean in zip(model.parameters(), average, strict=True):
                    parameter.data.copy_(mean)
                samples.append(model.module.net(torch.randn(2, 6)))
                for parameter, value in zip(model.parameters(), stored, strict=True):
                    parameter.data.copy_(value)
if rank == 0:
    torch.save(average, path_of("diffusion.pt"))
report("diffusion", model, losses=losses, samples=samples)
