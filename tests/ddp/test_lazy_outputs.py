"""Logits that a wrapped module returns beside its loss are made only if they are read."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ddp.twins import assert_split, beside_ddp, joint_plan, sgd, state_of
from torch import nn

import shardwise as sw
from shardwise.runtime.ddp.lazy import LazyTensor

WORDS, ROWS = 2048, 160
PINS = {"head.weight": "S0"}


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 8), nn.Linear(8, WORDS)

    def forward(self, x, labels):
        logits = 5 * torch.tanh(self.head(F.dropout(self.body(x), 0.1)) / 5)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def batch(rows):
    return torch.randn(rows, 4), torch.randint(WORDS, (rows,))


def written_to(logits):
    logits[:, 0] = 7
    return logits.mul_(2)


READS = [torch.Tensor.clone, lambda x: x.argmax(-1), written_to, lambda x: torch.tensor(x[:2].tolist()), copy.deepcopy]
READS += [lambda x: torch.from_numpy(x.numpy())]


@pytest.mark.parametrize("lengths_differ", [False, True])
def test_they_are_right_after_the_optimizer_has_stepped(ranks, lengths_differ):
    def script(wrap):
        model, seen = wrap(Classifier()), []
        optimizer = sgd(model)
        for read in READS:
            outputs = model(*batch(ROWS + lengths_differ * dist.get_rank()))
            assert (type(outputs["logits"]) is LazyTensor) == isinstance(model, sw.DistributedDataParallel)
            outputs["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            seen.append(read(outputs["logits"].detach()) if dist.get_rank() == 0 or read is written_to else None)
        with torch.no_grad():
            seen.append(model.module(*batch(ROWS))["logits"] + 1)
        return seen, state_of(model, optimizer)

    def check(model):
        assert_split(model)
        assert (joint_plan(model) is None) == lengths_differ

    beside_ddp(ranks, 2, script, check, pins=PINS)


def test_a_loss_on_them_is_right_and_then_gets_a_program_that_gives_them(ranks):
    def script(wrap):
        model = wrap(Classifier())
        optimizer = sgd(model)
        for step in range(4):
            outputs = model(*batch(ROWS))
            assert type(outputs["logits"]) is torch.Tensor or step < 2
            (outputs["loss"] + (outputs["logits"].square().mean() if step else 0)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return state_of(model, optimizer)

    beside_ddp(ranks, 2, script, pins=PINS)


@pytest.mark.full
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_budget_that_is_smaller_than_them_is_met(ranks, dynamic):
    def script(wrap):
        model = wrap(Classifier())
        model(*batch(16 * ROWS))["loss"].backward()
        return [parameter.grad for parameter in model.parameters()]

    beside_ddp(ranks, 2, script, pins=PINS, dynamic=dynamic, memory=16 * ROWS * WORDS * 4 // 2)
