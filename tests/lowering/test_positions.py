"""Causal attention that is split by position is right, and gives every rank the same work."""

from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from plans import FREE_LINKS, with_a_random_plan
from toys import Decoder, Workload, tokens_for, train_both, train_step

import shardwise as sw
from shardwise.ir.kernels import attention

HARDWARE = sw.Hardware(flops=1e6, memory_bandwidth=1e10, link_bandwidth=1e9, link_latency=0)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def one_head(length):
    torch.manual_seed(0)
    workload = Workload(dim=8, layers=1, batch=1, seq=length, vocab=11, head_dim=8)
    return Decoder(workload), tokens_for(workload)


def swaps_queries(plan):
    return any(collective.kind == "permute" for collective in plan.collectives)


def is_by_position(plan):
    return not plan.repeated and swaps_queries(plan)


@pytest.mark.parametrize(("mesh", "length"), [(2, 32), (3, 47), (4, 9), (sw.Mesh(2, 2), 40)], ids=str)
def test_one_row_with_one_head_is_shared(mesh, length):
    (model, tokens), step = one_head(length), sw.compile(train_step, mesh, backend="simulator", hardware=HARDWARE)
    plan = step.plan(*train_both(step, train_step, model, sgd, [tokens] * 2), tokens)
    assert swaps_queries(plan)


def test_every_rank_sees_as_many_keys():
    (model, tokens), step = one_head(48), sw.compile(train_step, 4, backend="simulator", hardware=HARDWARE)
    with mock.patch.object(attention, "_calls", wraps=attention._calls) as calls:
        step(model, sgd(model), tokens)
    assert [int(call.args[0].sum()) for call in calls.call_args_list] == [48 * 49 // 2 // 4] * 8


@pytest.mark.full
def test_one_program_serves_every_length():
    (model, tokens), step = (
        one_head(48),
        sw.compile(train_step, 3, backend="simulator", hardware=HARDWARE, dynamic=True),
    )
    state = train_both(step, train_step, model, sgd, [tokens[:, :length] for length in (49, 20, 8, 4, 3)])
    assert is_by_position(step.plan(*state, tokens)) and sw.stats(step).programs == 1


@pytest.mark.parametrize("seed", range(4))
def test_any_plan_that_splits_positions_is_right(seed):
    model, tokens = one_head(12)
    compile = partial(sw.compile, train_step, sw.Mesh(2, 2), backend="simulator", hardware=FREE_LINKS)
    step = with_a_random_plan(seed, swaps_queries, compile, model, sgd(model), tokens)
    assert swaps_queries(step.plan(*train_both(step, train_step, model, sgd, [tokens]), tokens))


def language_step(model, optimizer, batch):
    loss = model(**batch, labels=batch["input_ids"], use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


PLACES = torch.arange(45)[None]
MASKS = {
    "padding": ({"attention_mask": (PLACES < 38).long()}, None),
    "packed samples": ({"position_ids": PLACES % 17}, None),
    "a sliding window": ({}, 7),
}


@pytest.mark.full
@pytest.mark.parametrize("name", MASKS)
def test_masks_split_by_position_too(name):
    torch.manual_seed(0)
    more, window = MASKS[name]
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.MistralConfig(**sizes, vocab_size=12, num_hidden_layers=1, sliding_window=window)
    step, batch = (
        sw.compile(language_step, 3, backend="simulator", hardware=HARDWARE),
        {"input_ids": PLACES % 11, **more},
    )
    plan = step.plan(*train_both(step, language_step, transformers.MistralForCausalLM(config), sgd, [batch] * 2), batch)
    assert not plan.repeated


def test_the_plan_names_what_ranks_repeat():
    (model, tokens), slow = one_head(32), sw.Hardware(1e9, 1e10, link_bandwidth=1, link_latency=1)
    plan = sw.compile(train_step, 2, hardware=slow).plan(model, sgd(model), tokens)
    assert any("attention" in each.operator and each.ranks == 2 for each in plan.repeated)
    assert "% of the arithmetic: " in str(plan) and "workloads.py:" in str(plan).partition("Ranks repeat")[2]


def train_on_ranks():
    (model, tokens), step = one_head(47), sw.compile(train_step, hardware=HARDWARE)
    return is_by_position(step.plan(*train_both(step, train_step, model, sgd, [tokens, tokens.flip(1)]), tokens))


@pytest.mark.full
def test_on_three_real_ranks(ranks):
    assert ranks(3, train_on_ranks) == [True] * 3
