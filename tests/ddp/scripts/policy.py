"""A policy that each rank rolls out for its own number of steps, and a target network that follows it."""

import copy
import random

import torch
from common import path_of, report, start
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.actor, self.critic = nn.Linear(5, 8), nn.Linear(8, 3), nn.Linear(8, 2)

    def forward(self, state):
        hidden = self.body(state).tanh()
        return torch.distributions.Categorical(logits=self.actor(hidden)), self.critic(hidden).mean(-1)

    def act(self, state):
        return self(state)[0].sample()


rank, _ = start()
policy, losses = DistributedDataParallel(Policy()), []
target, optimizer = copy.deepcopy(policy.module), torch.optim.Adam(policy.parameters(), 1e-2, eps=1e-3)
for _ in range(3):
    states = torch.randn(random.randint(3, 6), 5)
    with torch.no_grad():
        actions = torch.stack([policy.module.act(state) for state in states])
        returns = states[:, 0] * actions + 0.9 * target(states)[1]
    choice, values = policy(states)
    loss = (returns - values).square().mean() - (choice.log_prob(actions) * (returns - values.detach())).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    for slow, fast in zip(target.parameters(), policy.parameters(), strict=True):
        slow.data.copy_(0.1 * fast.data + 0.9 * slow.data)
    losses.append(loss.item())
if rank == 0:
    torch.save(target.state_dict(), path_of("policy.pt"))
report("policy", policy, losses=losses)
