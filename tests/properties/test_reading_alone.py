"""Ranks read alone at random moments, and dawdle at others, while a wrapped model trains beside DDP."""

import copy
import io
import random
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ddp.twins import PINS, WIDTH, beside_ddp, mlp, state_of
from torch import nn

import shardwise as sw
from shardwise.runtime.ddp import joint, own, traffic


def saved(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def evaluated(model):
    with torch.no_grad():
        return model(torch.ones(3, WIDTH))


READS = [
    lambda model, optimizer: saved(model.state_dict()),
    lambda model, optimizer: saved(optimizer.state_dict())["state"],
    lambda model, optimizer: nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]),
    lambda model, optimizer: [float(p.detach().mean()) for p in model.parameters()],
    lambda model, optimizer: torch.tensor(model.module[2].weight.detach().numpy()),
    lambda model, optimizer: sw.gather(optimizer.state.get(model.module[0].weight, {})),
    lambda model, optimizer: evaluated(model),
    lambda model, optimizer: evaluated(model.module),
    lambda model, optimizer: model(torch.ones(4, WIDTH)).detach(),
    # These are looked at only when the training is over.
    lambda model, optimizer: copy.deepcopy(model.module).state_dict(),
    lambda model, optimizer: model.module[0].weight.detach() * 2 + 1,
]


@pytest.mark.full(but=["0"])
@pytest.mark.parametrize("seed", range(12))
def test_each_read_is_ddps(ranks, seed):
    def script(wrap):
        model, chance, seen = wrap(mlp()), random.Random(f"{seed}.{dist.get_rank()}"), []
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, fused=bool(seed % 2))

        def pause():
            time.sleep(chance.choice([0, 0, 0, 0.04]))
            if chance.random() < 0.4:
                seen.append(
                    torch.utils._pytree.tree_map_only(float, torch.tensor, chance.choice(READS)(model, optimizer))
                )

        for _ in range(6):
            pause()
            loss = model(torch.randn(4 + (chance.random() < 0.2), WIDTH)).sin().mean()
            pause()
            loss.backward()
            pause()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            pause()
            optimizer.step()
            pause()
            optimizer.zero_grad(set_to_none=bool(seed % 3))
        return seen, state_of(model, optimizer)

    def impatiently(wrap):
        """Uses short waits, so that ranks often give up on each other."""
        with (
            mock.patch.object(joint, "FORWARD_SECONDS", 0.02),
            mock.patch.multiple(own, FORWARD_SECONDS=0.02, EVALUATION_SECONDS=0.01),
            mock.patch.object(traffic, "EVALUATION_SECONDS", 0.01),
        ):
            return script(wrap)

    beside_ddp(ranks, 2 + seed % 4 // 3, impatiently, pins=PINS)
