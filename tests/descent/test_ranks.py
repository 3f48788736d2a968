"""Ranks fall back together, and their state never drifts apart."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from descent.pairs import (
    WIDTH,
    Around,
    block,
    descending,
    eager_names,
    rank,
    rows,
    seed_everything,
    sgd,
    train_beside_eager,
    train_step,
    warnings_of_descent,
)
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from toys import assert_same_state

import shardwise as sw
from shardwise.tensor.gather import is_split

BATCHES = [rows(seed) for seed in range(3)]
PINS = {"*.0.weight": "S0"}


def by_numpy(model, y):
    return y * float(np.abs(y.detach().numpy()).max())


def own_part(x):
    """Of unequal lengths."""
    return sw.from_local(x.tensor_split([2])[rank()])


def test_a_line_that_only_one_rank_runs(ranks, tmp_path):
    def run():
        own = rank()

        def between(model, y):
            if own == 0:
                with open(tmp_path / "log", "a") as log:
                    log.write("x")
            return y

        step, texts = train_beside_eager(Around(between), BATCHES, pins=PINS)
        return eager_names(step), len(texts)

    assert ranks(2, run) == [(["train_step", "model"], 1)] * 2
    assert (tmp_path / "log").read_text() == "x" * 2 * len(BATCHES)


@pytest.mark.parametrize("whole_step", [True, False])
def test_each_ranks_own_rows_are_one_batch(ranks, whole_step):
    ranks(2, lambda: train_beside_eager(Around(by_numpy), BATCHES, whole_step, given=own_part, pins=PINS) and None)


def test_different_data_without_from_local_is_an_error(ranks):
    def run():
        model = Around(by_numpy)
        with pytest.raises(sw.RankError, match=r"holds different data on rank 1.*from_local"):
            descending(train_step)(model, sgd(model), rows(rank()))
        assert_same_state([model], [Around(None)])

    ranks(2, run)


class PerRow(Around):
    def forward(self, x):
        return self.second(by_numpy(self, self.first(x)) @ self.scale)


def test_losses_on_local_outputs_add_up(ranks):
    def run():
        model, plain, x = PerRow(None), PerRow(None), BATCHES[0].clone().requires_grad_()
        own = BATCHES[0].tensor_split([2])[rank()].clone().requires_grad_()
        (expected := plain(x)).square().sum().backward()
        with warnings_of_descent():
            found = descending(model, outputs="local", pins=PINS)(sw.from_local(own))
        found.square().sum().backward()
        assert_close((found, own.grad), [whole.tensor_split([2])[rank()] for whole in (expected, x.grad)])
        assert_close([sw.gather(p.grad) for p in model.parameters()], [p.grad for p in plain.parameters()])

    ranks(2, run)


def test_a_generator_of_the_models_own_is_rank_0s(ranks):
    def run():
        model = Around(lambda model, y: y * model.numpy.random() * torch.rand(WIDTH, generator=model.torch))
        model.numpy, model.torch = np.random.default_rng(rank()), torch.Generator().manual_seed(rank())
        module = descending(model, pins=PINS)
        with warnings_of_descent():
            return [module(BATCHES[0]).item() for _ in range(3)]

    first, second = ranks(2, run)
    assert first == second and len(set(first)) == 3


def test_a_ranks_own_random_numbers_stay_its_own_between_calls(ranks):
    def run():
        train_beside_eager(Around(lambda model, y: y * random.random()), BATCHES, pins=PINS)
        return random.random(), np.random.rand(), torch.rand([]).item()

    assert all(first != second for first, second in zip(*ranks(2, run), strict=True))


def test_ranks_that_made_different_weights_get_rank_0s(ranks):
    def run():
        model, plain = Around(by_numpy), Around(by_numpy)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += rank()
        with warnings_of_descent():
            assert_close(descending(model)(BATCHES[0]), plain(BATCHES[0]))

    ranks(2, run)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.actor, self.critic, self.spread = block(), block(), nn.Parameter(torch.zeros(WIDTH))

    def act(self, x):
        policy = torch.distributions.Normal(self.actor(x), self.spread.exp())
        return self.critic(x).square().mean() - policy.log_prob(policy.sample()).mean()

    def size(self):
        return sum(parameter.numel() for parameter in self.parameters())


def test_a_module_that_is_used_only_through_another_method(ranks):
    def step(agent, optimizer, x):
        return train_step(agent.act, optimizer, x)

    def run():
        agent, texts = train_beside_eager(model := Agent(), BATCHES, False, step, own_part, pins=PINS)
        assert is_split(model.actor[0].weight) and sw.stats(agent).programs == 1
        assert eager_names(agent) == ["Agent.act"] and len(texts) == 1
        assert rank() or agent.size() == Agent().size()  # One rank alone may ask.

    ranks(2, run)


def test_a_method_with_each_ranks_own_unmarked_data_is_an_error(ranks):
    def run():
        with pytest.raises(sw.RankError, match="from_local"):
            descending(Agent()).act(rows(rank()))

    ranks(2, run)


class Checkpointed(Around):
    def forward(self, x):
        y = checkpoint(lambda x: by_numpy(self, self.first(x)), x.clone().requires_grad_(), use_reentrant=self.between)
        return self.second(y @ self.scale).square().mean()


@pytest.mark.parametrize("whole_step", [True, False])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_block(ranks, reentrant, whole_step):
    ranks(2, lambda: train_beside_eager(Checkpointed(reentrant), BATCHES, whole_step, pins=PINS) and None)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.norm, self.head = nn.Embedding(11, WIDTH), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 11)
        self.head.weight = self.embed.weight

    def forward(self, x):
        y = self.norm(by_numpy(self, self.embed(x.argmax(1)) + self.embed.weight.mean(0)))
        return self.head(y).square().mean() + self.head.bias.sum()


def test_tied_weights_buffers_and_weights_that_python_uses_too(ranks):
    def run():
        train_beside_eager(model := Tied(), BATCHES, pins={"*embed.weight": "S0"})
        assert is_split(model.head.weight) and model.norm.num_batches_tracked == len(BATCHES)

    ranks(2, run)


def clipped_and_accumulated(model, optimizer, x):
    with torch.autocast("cpu", enabled=False):
        for part in x.chunk(2):
            model(part).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
    return norm.item()


def test_accumulation_and_clipping(ranks):
    ranks(2, lambda: train_beside_eager(Around(by_numpy), BATCHES, True, clipped_and_accumulated, pins=PINS) and None)


def test_hooks_run_once_for_each_call(ranks):
    def run():
        model, seen = Around(by_numpy), []
        for name in ("", "first", "first.0"):
            model.get_submodule(name).register_forward_hook(lambda *_, name=name: seen.append(name))
        module = descending(model, pins=PINS)
        with warnings_of_descent():
            for x in BATCHES:
                module(x)
        assert seen == ["first.0", "first", ""] * len(BATCHES)

    ranks(2, run)


def test_a_checkpoint_resumes_on_another_number_of_ranks(ranks, tmp_path):
    def run(batches, saves):
        model, step = Around(by_numpy), descending(train_step, pins=PINS)
        optimizer = sgd(model)
        if not saves:
            sw.load(tmp_path / "saved", model=model, optimizer=optimizer)
        with warnings_of_descent():
            losses = [step(model, optimizer, x) for x in batches]
        if saves:
            sw.save(tmp_path / "saved", model=model, optimizer=optimizer)
        return losses

    found = ranks(2, run, BATCHES[:2], True)[0] + ranks(3, run, BATCHES[2:], False)[0]
    optimizer = sgd(plain := Around(by_numpy))
    assert_close(found, [train_step(plain, optimizer, x) for x in BATCHES])


def test_a_model_on_the_meta_device(ranks):
    def run():
        with torch.device("meta"):
            model = nn.Sequential(block(), block())
        step = descending(lambda model, x: by_numpy(model, model(x)), pins={"*.0.weight": "S0"})
        with warnings_of_descent():
            found = step(model, BATCHES[0])
        plain = nn.Sequential(block(), block())
        plain.load_state_dict(sw.gather(model))
        assert_close(found, by_numpy(plain, plain(BATCHES[0])))
        assert is_split(model[0][0].weight)

    ranks(2, run)


def test_check_covers_the_compiled_modules_and_changes_nothing():
    model = Around(lambda model, y: y * random.random())
    plain, optimizer = copy.deepcopy(model), sgd(model)
    seed_everything(0)
    report = descending(train_step, 2, pins=PINS).check(model, optimizer, BATCHES[0])
    assert {name.split(".")[1] for name in report.errors} == {"first", "second"} and report.plan.collectives
    assert_same_state((model, optimizer), (plain, sgd(plain)))
    assert random.random() == random.Random(0).random() and not dist.is_initialized()


class Attending(nn.Module):
    """Its attention and its loss are large, and are called by Python."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(64, 64)

    def forward(self, tokens):
        x = by_numpy(self, self.embed(tokens)).view(8, 4, -1, 64) / 4
        x = nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        return nn.functional.cross_entropy(x.flatten(0, 2), tokens.flatten())


def test_a_large_loss_and_attention_are_compiled_too(ranks):
    def run():
        batches = [torch.arange(4096).remainder(size).view(8, -1) for size in (61, 63)]
        step, _ = train_beside_eager(Attending(), batches)
        return sw.stats(step).programs, eager_names(step)

    assert ranks(2, run) == [(3, ["train_step", "model"])] * 2
