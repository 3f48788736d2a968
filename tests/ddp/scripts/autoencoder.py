"""A VAE with a sampler, a short last batch, a penalty on its weights, and metrics that the ranks add up."""

import torch
import torch.distributed as dist
from common import path_of, report, start
from safetensors.torch import save_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(6, 8), nn.Linear(4, 6)

    def forward(self, x):
        mean, spread = self.encoder(x).chunk(2, 1)
        code = torch.distributions.Normal(mean, spread.exp(), validate_args=False).rsample()
        return {"output": self.decoder(code), "divergence": (mean.square() + spread.exp() - spread).mean()}


rank, _ = start()
data = torch.randn(21, 6, generator=torch.Generator().manual_seed(0))
loader = DataLoader(data, 4, sampler=(sampler := DistributedSampler(data)))
model, totals = DistributedDataParallel(Autoencoder(), gradient_as_bucket_view=True), []
optimizer = torch.optim.SGD(model.parameters(), 0.02)
for epoch in range(2):
    sampler.set_epoch(epoch)
    totals.append(torch.zeros(()))
    for x in loader:
        result, penalty = model(x), sum(parameter.abs().sum() for parameter in model.parameters())
        loss = (result["output"] - x).square().mean() + result["divergence"] + 1e-2 * penalty
        optimizer.zero_grad(set_to_none=False)
        loss.backward()
        optimizer.step()
        totals[-1] += loss.detach()
    dist.all_reduce(totals[-1])
if rank == 0:
    save_file(model.module.state_dict(), path_of("autoencoder.safetensors"))
report("autoencoder", model, totals=totals, weight=torch.from_numpy(model.module.encoder.weight.detach().numpy()))
