"""The scheduler hides collectives behind work, merges the small ones, and runs the updates last."""

from contextlib import nullcontext

import pytest
import torch
from plans import is_split, program_of, random_plans
from torch import nn
from toys import TINY, WORKLOADS, Decoder, simulated, tokens_for, train_both, train_step

import shardwise as sw
from shardwise.compiler.spmd.arrival import arrive
from shardwise.compiler.spmd.program import START, WAIT

LINK = sw.Hardware(85e9, 16e9, 120e6, 300e-6)
FAST_LINK = sw.Hardware(85e9, 16e9, 2e9, 20e-6)


def scheduled(function, *args, **options):
    return program_of(sw.compile(function, 2, **options), *args)


def training_program(name, hardware, function=train_step):
    with torch.device("meta"):
        model = Decoder(WORKLOADS[name])
    arguments = model, torch.optim.AdamW(model.parameters()), tokens_for(WORKLOADS[name])
    return scheduled(function, *arguments, hardware=hardware)


def products_during(program):
    """For each collective: its kind, its size, and how many products or attentions run while it is in flight."""
    started, products, found = {}, 0, []
    for node in program.graph.nodes:
        products += node.op is torch.ops.aten.mm.default or "attention" in str(node.op)
        if node.op is START:
            started[node] = products
        elif node.op is WAIT:
            start = node.operands[0].node
            size = sum(value.nbytes for value in start.operands)
            found.append((program.transfers[start].kind, size, products - started.pop(start)))
    assert not started, "every start has one wait"
    return found


def test_data_parallel_collectives_run_behind_compute():
    large = [entry for entry in products_during(training_program("long", FAST_LINK)) if entry[1] > 2**17]
    for kind in ("all_gather", "reduce_scatter"):
        hidden = [products > 0 for each, _, products in large if each == kind]
        assert len(hidden) > 8 and sum(hidden) >= len(hidden) - 2


def test_weight_gradients_hide_tensor_parallel_collectives():
    large = [products for _, size, products in products_during(training_program("wide", LINK)) if size >= 2**17]
    assert sum(products > 0 for products in large) >= 8  # Two for each of four layers, in backward.


def test_small_collectives_share_buckets():
    def clipped_step(model, optimizer, tokens):
        model(tokens[:, 1:]).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    program = training_program("wide", FAST_LINK, clipped_step)
    scalars = [sum(value.ndim == 0 for value in start.operands) for start in program.transfers]
    small = [start for start in program.transfers if all(v.ndim < 2 for v in start.operands)]
    assert sum(scalars) >= 28 and len(small) <= 2


def test_one_kernel_updates_every_parameter():
    program = training_program("wide", FAST_LINK)
    assert len(program.updates) == 39 and not program.graph.writes
    assert len({update.kernel.fingerprint for update in program.updates}) == 1


@pytest.mark.full(but=["2-0", "3-1"])
@pytest.mark.parametrize(("mesh", "seed"), [(2, None), (2, 0), (3, 1), (sw.Mesh(2, 2), 2), (sw.Mesh(3, 2), 3)], ids=str)
def test_a_transformer_trains_under_any_valid_plan(mesh, seed):
    torch.manual_seed(0)
    with nullcontext() if seed is None else random_plans(seed):
        step = simulated(train_step, mesh)
        train_both(
            step, train_step, Decoder(TINY), lambda m: torch.optim.SGD(m.parameters(), 0.1, 0.9), [tokens_for(TINY)] * 2
        )


def test_updates_read_the_old_values():
    def swap(model):
        first = model[0].clone()
        model[0].copy_(model[1].t())
        model[1].copy_(first * model[2])
        model[2].add_(1)
        return model[2], first

    a, b = torch.randn(2, 4, 4)
    model = nn.ParameterList([a.clone(), b.clone(), torch.tensor(3.0)]).requires_grad_(False)
    step = simulated(swap, pins={"model.[01]": "S0"})
    torch.testing.assert_close(step(model), (torch.tensor(4.0), a))
    torch.testing.assert_close(list(model), [b.t(), a * 3, torch.tensor(4.0)])
    assert is_split(step.plan(model))


@pytest.mark.parametrize("pins", [{}, {"late": "S0"}], ids=["whole", "cut"])
def test_an_argument_in_flight_is_waited_for_after_the_work_that_does_not_need_it(pins):
    early, late, w = torch.ones(3, 64, 64)
    arguments = early, sw.comm.adopt(late), w
    program = scheduled(lambda early, late, w: (early @ w).relu() @ w + late @ w, *arguments, hardware=LINK, pins=pins)
    order = [node.op for node in program.graph.nodes if node.op in (arrive, torch.ops.aten.mm.default)]
    assert order.index(arrive) == 2
