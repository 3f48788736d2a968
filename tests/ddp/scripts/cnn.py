"""A CNN with batch norm and mixup, and an average of its weights on every rank."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from common import path_of, report, start
from torch import nn

rank, _ = start()
layers = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(24, 5)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
average, losses = copy.deepcopy(model.module).eval(), []
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-3, nesterov=True)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
for rows in (4, 4, 4, 3):
    images, labels = torch.randn(rows, 3, 8, 8), torch.randint(5, (rows,))
    share, order = np.random.beta(1, 1), torch.randperm(rows)
    logits = model(share * images + (1 - share) * images[order])
    loss = share * F.cross_entropy(logits, labels) + (1 - share) * F.cross_entropy(logits, labels[order])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    for mean, value in zip(average.state_dict().values(), model.module.state_dict().values(), strict=True):
        mean.copy_(0.5 * mean + 0.5 * value)
    losses.append(loss.item())
if rank == 0:
    torch.save(average, path_of("cnn.pt"))
with torch.no_grad():
    report("cnn", model, losses=losses, logits=average(images))
