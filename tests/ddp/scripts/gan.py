"""A GAN with two wrappers, spectral norm, and a penalty on the critic's slope."""

import torch
import torch.nn.functional as F
from common import path_of, report, start
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

rank, _ = start()
generator = DDP(nn.Sequential(nn.Linear(4, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 6)))
critic = DDP(
    nn.Sequential(nn.utils.spectral_norm(nn.Linear(6, 12)), nn.Tanh(), nn.Linear(12, 2)), broadcast_buffers=False
)
optimizers, losses = [torch.optim.SGD(each.parameters(), 0.05, momentum=0.5) for each in (generator, critic)], []
for _ in range(3):
    real, fake = torch.randn(5, 6).requires_grad_(), generator(torch.randn(5, 4))
    critic.zero_grad()
    (slope,) = torch.autograd.grad((score := critic(real)).sum(), real, create_graph=True)
    (F.softplus(-score).mean() + slope.square().mean()).backward()
    F.softplus(critic(fake.detach())).mean().backward()
    optimizers[1].step()
    generator.zero_grad()
    (loss := F.softplus(-critic(fake)).mean()).backward()
    optimizers[0].step()
    losses.append(loss.item())
if rank == 0:
    torch.save([generator.state_dict(), critic.state_dict()], path_of("gan.pt"))
report("gan", generator, critic, losses=losses)
