"""Collectives sum gradients and gather weights in the right dtypes."""

import copy

import pytest
import torch
from plans import FREE_LINKS, is_split, program_of, random_plans
from torch import nn
from torch.testing import assert_close
from toys import eager_ranks

import shardwise as sw

SLOW_CHIPS = sw.Hardware(flops=1e6, memory_bandwidth=1e12, link_bandwidth=1e9, link_latency=0)
WEIGHT = 32 * 32


def backward(model, x, autocasts):
    with torch.autocast("cpu", torch.bfloat16, enabled=autocasts):
        loss = model(x).float().square().mean()
    loss.backward()
    return loss


def clipped_step(model, optimizer, x, autocasts):
    loss = backward(model, x, autocasts)
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
    return loss


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32, bias=False), nn.Tanh(), nn.Linear(32, 32, bias=False))


def travelling(program):
    """For weight-sized tensors and for lone numbers, the types of those that are summed and that are gathered."""
    found = {}
    for start, transfer in program.transfers.items():
        for value in start.operands:
            size = value.numel() * (2 if transfer.kind == "all_gather" else 1)
            found.setdefault(("sum" if "reduce" in transfer.kind else "gather", size), set()).add(value.dtype)
    return found


@pytest.mark.parametrize("form", ["step", "module"])
@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize("reduce_dtype", [None, torch.bfloat16])
def test_gradients_travel_wide_unless_asked_and_weights_as_narrow_as_they_are_used(form, autocasts, reduce_dtype):
    model, x = two_layers(), sw.from_local(torch.randn(256, 32))
    options = {"backend": "simulator", "hardware": SLOW_CHIPS, "pins": {"*weight": "S0"}, "reduce_dtype": reduce_dtype}
    if form == "step":
        arguments = model, torch.optim.Adam(model.parameters()), x, autocasts
        step = sw.compile(clipped_step, 2, **options)
        found = travelling(program_of(step, *arguments))
        assert found["sum", 1] == {torch.float32} and step.check(*arguments)
    else:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocasts):
            found = travelling(program_of(sw.compile(model, 2, **options)._compiled, x))
    assert found["sum", WEIGHT] == {reduce_dtype or torch.float32}
    assert found["gather", WEIGHT] == {torch.bfloat16 if autocasts else torch.float32}


@pytest.mark.parametrize("seed", range(6))
def test_no_plan_sums_a_float32_gradient_narrow(seed):
    with random_plans(seed):
        step = sw.compile(backward, sw.Mesh(2, 2), hardware=FREE_LINKS)
        program = program_of(step, two_layers(), sw.from_local(torch.randn(5, 32)), True)
    sums = [node for node in program.unscheduled.nodes if "reduce" in getattr(node.op, "kind", "")]
    assert is_split(step.plan(two_layers(), sw.from_local(torch.randn(5, 32)), True))
    assert {node.operands[0].dtype for node in sums if node.op.cause.value.shape == (32, 32)} <= {torch.float32}


def test_real_ranks_round_only_when_asked(ranks):
    def run():
        plain, x, errors = two_layers(), torch.randn(256, 32), []
        models = [copy.deepcopy(plain) for _ in range(2)]
        backward(plain, x, False)
        for model, dtype in zip(models, (None, torch.bfloat16), strict=True):
            step = sw.compile(backward, backend="eager", hardware=SLOW_CHIPS, pins={"*weight": "R"}, reduce_dtype=dtype)
            step(model, sw.from_local(x.chunk(2)[torch.distributed.get_rank()]), False)
            assert_close(model[0].weight.grad, plain[0].weight.grad, rtol=0.02, atol=1e-4)
            errors.append(float((model[0].weight.grad - plain[0].weight.grad).abs().max()))
        return errors

    for exact, rounded in ranks(2, run):
        assert exact < 1e-8 < 1e-6 < rounded
    with pytest.raises(ValueError, match="reduce_dtype must be a float type"):
        eager_ranks(backward, reduce_dtype="bfloat16")
