"""Packages whose programs have loops, experts or attention by position."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from allocations import allocations_of
from expert_layers import TopK
from package.interpreted import interpreted
from torch import nn
from torch.testing import assert_close
from toys import regression_step

import shardwise as sw
from shardwise.io.package import explain_package
from shardwise.io.package.file import open_package

HARDWARE = sw.Hardware(flops=1e7, memory_bandwidth=1e10, link_bandwidth=1e8, link_latency=0, overlaps=False)


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts, self.head = TopK("einsum", hidden=64, experts=4), nn.Linear(8, 4096)

    def forward(self, x, labels):
        x = F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True)[0, 0]
        return F.cross_entropy(self.head(self.experts(x)), labels)


@pytest.mark.full
@pytest.mark.timeout(900)
def test_native_code_loops_and_sends_rows_at_every_size(ranks, tmp_path):
    def batch(rows):
        generator = torch.Generator().manual_seed(rows)
        return torch.randn(rows, 8, generator=generator), torch.randint(4096, (rows,), generator=generator)

    def run():
        program = sw.load_program(tmp_path / "all.swpkg")
        return [program(*batch(rows)) for rows in (64, 9, 33)]

    torch.manual_seed(0)
    model, pins = Everything(), {"experts.up": "S0", "experts.down": "S0"}
    module = sw.compile(model, 2, hardware=HARDWARE, pins=pins, memory="400KiB", dynamic={"[xl]*": {0: 64}})
    with torch.no_grad():
        plan = module.plan(*batch(64))
        module.export(tmp_path / "all.swpkg", *batch(64))
        assert_close(ranks(2, run), [[model(*batch(rows)) for rows in (64, 9, 33)]] * 2)
    assert plan.loops and {"permute", "all_to_all"} <= {collective.kind for collective in plan.collectives}
    with open_package(tmp_path / "all.swpkg") as package:
        assert "script" in package.manifest()["variants"][0]
    assert "passes" in explain_package(tmp_path / "all.swpkg")


class LargeHead(nn.Module):
    """Its logits need a loop. Backward reads the body's six activations after that loop."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(256, 256), nn.Tanh())))
        self.head = nn.Linear(256, 2048)

    def forward(self, x, labels):
        return F.cross_entropy(self.head(self.body(x)), labels)


@pytest.mark.full
@pytest.mark.timeout(900)
def test_native_code_keeps_to_the_plans_memory_after_a_loop(tmp_path):
    def train(model, optimizer, x, labels):
        (loss := model(x, labels)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    torch.manual_seed(0)
    model, batch = LargeHead(), (torch.randn(512, 256), torch.randint(2048, (512,)))
    state = model, torch.optim.SGD(model.parameters(), 0.1)
    sw.compile(train, hardware=HARDWARE, memory="14MiB").export(tmp_path / "train.swpkg", *state, *batch)
    program = sw.load_program(tmp_path / "train.swpkg")
    assert_close(program(*batch), train(*state, *batch))
    assert_close(program(*batch), train(*state, *batch))
    allocations = allocations_of(lambda: program(*batch))
    weights, activation = sum(parameter.nbytes for parameter in model.parameters()), batch[0].nbytes
    assert program.plan.loops and weights + activation + max(held for _, held in allocations) <= program.plan.peak_bytes
    # By the time that the last weight's gradient is made, most of the activations have been freed.
    at_last_gradient = [held for nbytes, held in allocations if nbytes == model.body[0].weight.nbytes][-1]
    assert weights - 2**15 < at_last_gradient < weights + 4 * activation


def test_a_package_trains_in_micro_batches(ranks):
    def run():
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 8)), torch.randn(128, 8)
        state, plain = ((m, torch.optim.SGD(m.parameters(), 0.1)) for m in (model, copy.deepcopy(model)))
        with interpreted() as path:
            sw.compile(regression_step, hardware=HARDWARE, memory="100KiB", pins={"x": "S0"}).export(path, *state, x)
            program = sw.load_program(path)
        for _ in range(3):
            assert_close(program(x), regression_step(*plain, x))
        return len(program.plan.loops)

    assert ranks(2, run) == [1, 1]


def test_the_weights_of_version_3_open():
    """Never write the file anew. It is a package with a loop, less its native code."""
    expected = {"weight": torch.arange(128.0).reshape(64, 2)}
    assert_close(sw.read_weights(Path(__file__).with_name("weights_version_3.swpkg")), expected, rtol=0, atol=0)


def test_format_version_3_of_plans_opens():
    """Never write the file anew."""
    plan, x, w = (
        sw.Plan.load(Path(__file__).parents[1] / "planner" / "plan_version_3.json"),
        torch.ones(256, 2),
        torch.ones(2, 64),
    )
    step = sw.compile(lambda x, w: (x @ w).sum(1), backend="simulator", plan=plan)
    assert_close(step(x, w), (x @ w).sum(1))
    assert plan.loops[-1].tensor == "float32[128, 64]" and step.plan(x, w).loops
