"""Two towers whose features are gathered from all ranks inside the forward, with a learnt temperature."""

import torch
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from common import path_of, report, start
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text, self.log_scale = nn.Linear(10, 6), nn.Linear(7, 6), nn.Parameter(torch.zeros(()))

    def forward(self, images, texts):
        texts = torch.cat(differentiable.all_gather(F.normalize(self.text(texts))))
        return F.normalize(self.image(images)) @ texts.T * self.log_scale.exp()


rank, _ = start()
model, losses = DistributedDataParallel(Towers(), static_graph=True), []
optimizer = torch.optim.RMSprop(model.parameters(), 1e-2, eps=1e-3)
for _ in range(3):
    (loss := F.cross_entropy(model(torch.randn(4, 10), torch.randn(4, 7)), torch.arange(4) + 4 * rank)).backward()
    optimizer.step()
    optimizer.zero_grad()
    with torch.no_grad():
        model.module.log_scale.clamp_(0, 4.6)
    losses.append(loss.item())
if rank == 0:
    torch.save(model.state_dict(), path_of("contrastive.pt"))
report("contrastive", model, losses=losses)
