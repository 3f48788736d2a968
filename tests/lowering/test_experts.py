"""Layers of experts that are split by expert give one device's answer, and send their rows no more than they must."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from expert_layers import TopK, grouped
from plans import program_of, with_a_random_plan
from torch import nn
from torch.testing import assert_close
from toys import regression_step, train_both

import shardwise as sw
from shardwise.backends.script import script_of
from shardwise.compiler.moe.ops import grouped_mm, grouped_outer
from shardwise.compiler.spmd.program import START_ROWS, WAIT_ROWS

# Arithmetic is slow on this hardware, and moving the weights costs more than moving the few rows here.
HARDWARE = sw.Hardware(flops=1e7, memory_bandwidth=1e10, link_bandwidth=1e8, link_latency=0, overlaps=False)
FORMS = ["einsum", "matmul", "sorting"]


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def layers(form, count=1, **sizes):
    torch.manual_seed(0)
    return nn.Sequential(*(TopK(form, **{"hidden": 64, **sizes}) for _ in range(count)))


def rows(count, seed=0):
    return torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))


def by_expert(function, mesh, layout="S0", data="S0", **options):
    options = {"backend": "simulator", "hardware": HARDWARE, **options}
    return sw.compile(function, mesh, pins={"*.up": layout, "*.down": layout, "x": data}, **options)


def row_exchanges(plan):
    return [collective for collective in plan.collectives if collective.reason.startswith("Rows ")]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("mesh", "count"), [(2, 14), (3, 12)])
def test_rows_go_to_their_experts_and_back_once_each_way(form, mesh, count):
    step = by_expert(regression_step, mesh)
    state = train_both(step, regression_step, layers(form, 2, experts=6), sgd, [rows(count, seed) for seed in range(3)])
    plan = step.plan(*state, rows(count))
    # The first layer's rows need no gradient.
    assert len(row_exchanges(plan)) == 7 and not any(".up" in c.reason or ".down" in c.reason for c in plan.collectives)
    assert sw.stats(step).traces == 1 and not plan.fallbacks


def test_a_layer_that_masks_all_experts_splits_by_expert_too():
    step = by_expert(regression_step, 2)
    state = train_both(step, regression_step, layers("masking", experts=6), sgd, [rows(13)])
    assert step.plan(*state, rows(13)).layouts["model.0.up"] == "S0"


@pytest.mark.parametrize("favourites", [(0, 1), (3, 4)])
def test_no_row_is_dropped_when_all_want_one_rank(favourites):
    model, step = layers("sorting", experts=8), by_expert(regression_step, 3)
    with torch.no_grad():
        model[0].router.bias[list(favourites)] += 8
    assert row_exchanges(step.plan(*train_both(step, regression_step, model, sgd, [rows(15)] * 2), rows(15)))
    assert (model[0].up == layers("sorting", experts=8)[0].up).flatten(1).all(1).sum() == 6


def test_experts_share_one_axis_with_the_batch():
    step = by_expert(regression_step, sw.Mesh(2, 2), "R,S0", "S0,S0")
    plan = step.plan(*train_both(step, regression_step, layers("sorting", experts=4), sgd, [rows(16)] * 2), rows(16))
    assert {collective.axes for collective in row_exchanges(plan)} == {(1,)}


@pytest.mark.full(but=["2-0", "3-1", "Mesh(2, 2)-5"])
@pytest.mark.parametrize(
    ("mesh", "seed"), [(2, 0), (3, 1), (3, 2), *((sw.Mesh(2, 2), seed) for seed in range(3, 9))], ids=str
)
def test_any_plan_that_sends_rows_to_their_experts_is_right(mesh, seed):
    model, hardware = layers(FORMS[seed % 3], 2, hidden=6), replace(HARDWARE, overlaps=seed % 2 == 0)
    compile = partial(sw.compile, regression_step, mesh, backend="simulator", hardware=hardware)
    step = with_a_random_plan(seed, row_exchanges, compile, model, sgd(model), rows(7))
    assert row_exchanges(step.plan(*train_both(step, regression_step, model, sgd, [rows(7), rows(7, 1)]), rows(7)))


def test_rows_travel_behind_products_both_ways():
    model = layers("sorting", 2, experts=4)
    step = by_expert(regression_step, 2, hardware=replace(HARDWARE, overlaps=True))
    state = train_both(step, regression_step, model, sgd, [rows(16)])
    in_flight, hidden = {}, set()
    for node in program_of(step, *state, rows(16)).graph.nodes:
        if node.op is START_ROWS:
            in_flight[node.values[0]] = "back" if node.args[3] else "out"
        elif node.op is WAIT_ROWS:
            del in_flight[node.args[0]]
        elif node.op in (grouped_mm, grouped_outer):
            hidden |= {(way, node.op) for way in in_flight.values()}
    assert {("out", grouped_mm), ("back", grouped_mm), ("back", grouped_outer)} <= hidden


def test_layers_share_their_code():
    def distinct(count):
        model, step = layers("sorting", count, experts=4), by_expert(lambda model, x: model(x), 2)
        return len({graph.fingerprint for graph in script_of(program_of(step, model, rows(16)).graph).graphs()})

    with torch.no_grad():
        assert distinct(8) == distinct(5) > 1


@pytest.mark.full
@pytest.mark.parametrize("form", ["einsum", "sorting"])
def test_one_program_serves_every_size(form):
    step = by_expert(regression_step, 2, dynamic=True)
    state = train_both(step, regression_step, layers(form, experts=4), sgd, [rows(count) for count in (12, 5, 2, 9)])
    assert row_exchanges(step.plan(*state, rows(12))) and sw.stats(step).programs == 1


def test_a_module_carries_the_rows_from_forward_to_backward():
    plain, x = layers("sorting", 2, experts=4), rows(12)
    module = sw.compile(
        copy.deepcopy(plain),
        2,
        backend="simulator",
        hardware=HARDWARE,
        pins={"*.up": "S0", "*.down": "S0", "input": "S0"},
    )
    for each in (module, plain):
        (each(x).square().mean() + each(x + 1).mean()).backward()
    assert row_exchanges(module.plan(x))
    assert_close(*([p.grad for p in each.parameters()] for each in (module, plain)))


def test_micro_batches_hold_the_journeys():
    model, x, hardware = layers("sorting", 2, experts=4, hidden=256), rows(128), replace(HARDWARE, link_bandwidth=1e7)
    free = by_expert(regression_step, 2, hardware=hardware).plan(model, sgd(model), x)
    step = by_expert(regression_step, 2, hardware=hardware, memory=int(free.peak_bytes * 0.4))
    plan = step.plan(*train_both(step, regression_step, model, sgd, [x]), x)
    assert plan.loops and len(row_exchanges(plan)) == plan.loops[0].passes * len(row_exchanges(free))


def test_offsets_that_are_not_the_ids_are_never_trusted():
    def shifted(weights, x, ids, counted):
        order = ids.argsort()
        ends = (counted[:, None] == torch.arange(3)).sum(0).cumsum(0).int()
        return torch.empty_like(x).index_copy(0, order, grouped(x[order], weights, ends))

    step, ids = sw.compile(shifted, 2, backend="simulator", hardware=HARDWARE), torch.tensor([2, 0, 1, 0])
    given = torch.randn(3, 8, 8), rows(4), ids
    assert_close(step(*given, ids.flip(0)), shifted(*given, ids.flip(0)))
    assert_close(step(*given, ids // 2), shifted(*given, ids // 2))


SIZES = {
    "vocab_size": 37,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
CONFIGS = {
    "mixtral": transformers.MixtralConfig(
        **SIZES, intermediate_size=64, num_local_experts=4, output_router_logits=True
    ),
    "qwen3": transformers.Qwen3MoeConfig(**SIZES, moe_intermediate_size=64, num_experts=6, num_experts_per_tok=3),
}


def language_step(model, optimizer, x):
    loss = model(input_ids=x, labels=x, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def language_model(name, implementation="grouped_mm"):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[name], experts_implementation=implementation)


@pytest.mark.full(but=["qwen3-grouped_mm"])
@pytest.mark.parametrize(
    ("name", "implementation"), [("mixtral", "grouped_mm"), ("qwen3", "grouped_mm"), ("qwen3", "batched_mm")]
)
def test_the_planner_splits_transformers_models_by_expert(name, implementation):
    step, tokens = sw.compile(language_step, 2, backend="simulator", hardware=HARDWARE), torch.randint(37, (4, 5))
    plan = step.plan(*train_both(step, language_step, language_model(name, implementation), sgd, [tokens] * 2), tokens)
    assert len(row_exchanges(plan)) == 8 and plan.layouts["model.model.layers.1.mlp.experts.down_proj"] == "S0"


def train_on_ranks(backend):
    model, hardware = layers("sorting", 2, experts=4), replace(HARDWARE, overlaps=True)
    step = by_expert(regression_step, 2, backend=backend, hardware=hardware)

    def skew(model, _):
        def lean():
            with torch.no_grad():
                model[0].router.bias[:2] += 5

        return lean

    step.check(model, sgd(model), rows(12))
    state = train_both(step, regression_step, model, sgd, [rows(12, seed) for seed in range(4)], skew)
    return bool(row_exchanges(step.plan(*state, rows(12)))), sw.stats(step).programs


@pytest.mark.full
@pytest.mark.parametrize(("backend", "transport"), [("eager", "c10d"), ("inductor", "auto")], indirect=["transport"])
def test_on_real_ranks(ranks, backend, transport):
    assert ranks(2, train_on_ranks, backend) == [(True, 1)] * 2


class Remembering(nn.Module):
    """A model whose cache is written before its rows go to their experts, and is read after they come back."""

    def __init__(self):
        super().__init__()
        self.layers = layers("sorting", experts=4)
        self.register_buffer("cache", torch.zeros(3, 12, 8))

    def forward(self, x, place):
        self.cache.index_copy_(0, place, x[None])
        return self.layers(x) + self.cache.sum(0)


def remember_on_ranks(backend):
    plain, step = Remembering(), by_expert(lambda model, x, place: model(x, place), 2, backend=backend)
    model = copy.deepcopy(plain)
    with torch.no_grad():
        for place in torch.tensor([[0], [2], [0]]):
            assert_close(step(model, x := rows(12, int(place)) + plain.cache.mean(), place), plain(x, place))
        program = program_of(step, model, x, place)
    return bool(program.patched) and not script_of(program.graph).is_one_graph


@pytest.mark.full
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_cache_is_written_in_place_across_a_journey(ranks, backend):
    assert ranks(2, remember_on_ranks, backend) == [True, True]
