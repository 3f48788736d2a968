"""The gradient of a `Pending` argument travels back while the rest of backward runs."""

import copy
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from plans import FREE_LINKS, is_split, random_plans
from torch import nn
from torch.testing import assert_close
from toys import assert_same_state, batch, eager_ranks

import shardwise as sw
from shardwise.comm.deliveries import CollectiveDelivery
from shardwise.compiler.spmd.arrival import ticket_for

EVENTS = []
SLOW_LINKS = sw.Hardware(flops=1e9, memory_bandwidth=1e9, link_bandwidth=1e3, link_latency=0)


@torch.library.custom_op("tests::noted_product", mutates_args=())
def noted_product(a: torch.Tensor, b: torch.Tensor, note: str) -> torch.Tensor:
    EVENTS.append(note)
    return a @ b


noted_product.register_fake(lambda a, b, note: a @ b)
noted_product.register_autograd(
    lambda ctx, grad: (None, noted_product(ctx.saved_tensors[0].t(), grad, "bottom backward"), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)
sw.rule(noted_product)(lambda a, b, note: sw.Rule("mk,kn->mn", flops=1e9))


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.bottom = nn.Parameter(torch.randn(6, 6))
        self.top = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(12, 12), nn.Tanh())))

    def forward(self, dense, arriving):
        return self.top(torch.cat([noted_product(dense, self.bottom, "bottom").tanh(), arriving], 1)).square().sum()


def train(model, optimizer, dense, arriving):
    loss = model(dense, arriving)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def noting(name, method):
    def noted(*args):
        EVENTS.append(name)
        return method(*args)

    return mock.patch.object(CollectiveDelivery, method.__name__, noted)


def train_beside_one_device(compiles, backend, looks_early=False):
    """Gives the events of the last step."""
    models = TwoTowers(), TwoTowers()
    ours, theirs = ((model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)) for model in models)
    compiled = sw.compile(train if compiles == "step" else ours[0], backend=backend, hardware=FREE_LINKS)
    for seed in range(2):
        dense, whole = batch(seed), batch(seed + 5).requires_grad_()
        expected = train(*theirs, dense, whole)
        own = (whole.detach() / 2).requires_grad_()
        arguments = sw.from_local(dense.chunk(2)[dist.get_rank()]), sw.from_local(sw.comm.reduce_scatter(own))
        if looks_early and dist.get_rank() == 0:
            arguments[1].tensor.wait()
        EVENTS.clear()
        with noting("start", CollectiveDelivery.__init__), noting("wait", CollectiveDelivery.finish):
            loss = compiled(*ours, *arguments) if compiles == "step" else train(compiled, ours[1], *arguments)
        assert_close((loss, own.grad), (expected, whole.grad))
        assert_same_state(ours, theirs)
    return copy.copy(EVENTS), is_split(compiled.plan(*(ours if compiles == "step" else ()), *arguments))


@pytest.mark.full(but=["step-eager"])
@pytest.mark.parametrize(("compiles", "backend"), [("step", "eager"), ("module", "eager"), ("step", "inductor")])
def test_the_reverse_transfer_hides_behind_the_rest_of_backward(ranks, compiles, backend):
    expected = ["bottom", "wait", "start", "bottom backward", "wait"], True
    assert ranks(2, train_beside_one_device, compiles, backend) == [expected] * 2


@pytest.mark.full(but=["module"])
@pytest.mark.parametrize("compiles", ["step", "module"])
def test_any_plan_can_be_paused(ranks, compiles):
    def run():
        for seed in range(4):
            with random_plans(seed):
                assert train_beside_one_device(compiles, "eager")[1]

    ranks(2, run)


@pytest.mark.parametrize("compiles", ["step", "module"])
def test_one_rank_may_wait_before_the_call(ranks, compiles):
    for events, _ in ranks(2, train_beside_one_device, compiles, "eager", True):
        assert events.index("start") < events.index("bottom backward")


def test_other_uses_of_the_pending_add_up_and_the_graph_can_be_retained(ranks):
    def run():
        model, plain, dense, whole = TwoTowers(), TwoTowers(), batch(0), batch(1).requires_grad_()
        own = (whole.detach() / 2).requires_grad_()
        pending = sw.comm.reduce_scatter(own)
        part = sw.from_local(dense.chunk(2)[dist.get_rank()])
        loss = eager_ranks(model)(part, sw.from_local(pending)) + pending.wait().sin().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        (2 * (plain(dense, whole) + whole.sin().sum())).backward()
        assert_close((own.grad, sw.gather(model.bottom.grad)), (whole.grad, plain.bottom.grad))

    ranks(2, run)


def test_a_failed_check_sends_no_gradient(ranks):
    def function(x, index):
        x[:, index].sum().backward()

    def run():
        own, step = batch(0).requires_grad_(), eager_ranks(function)
        for index in (6, 5):
            with pytest.raises(IndexError) if index == 6 else nullcontext():
                step(sw.from_local(sw.comm.reduce_scatter(own)), torch.tensor([index]))
        assert_close(own.grad, torch.eye(6)[5].expand(8, 6))

    ranks(2, run)


@pytest.mark.full
def test_a_pending_that_only_products_read_is_not_copied_and_keeps_its_values(ranks):
    def function(w, x, y):
        """The gradient of x, and every result here, would fit the memory of x."""
        ((x @ w).relu() @ w).sum().backward()
        return y.index_put((torch.tensor([0]),), w[0]) @ w

    def run():
        w, own = torch.eye(6) - 3, batch(0).requires_grad_()
        x, y = sw.comm.reduce_scatter(own), sw.comm.reduce_scatter(batch(1))
        step = sw.compile(function, pins={"w": "R"}, hardware=SLOW_LINKS)
        with mock.patch("shardwise.runtime.arguments.real.ticket_for", wraps=ticket_for) as tickets:
            step(w, sw.from_local(x), sw.from_local(y))
        assert_close((x.wait(), y.wait()), [2 * batch(seed).chunk(2)[dist.get_rank()] for seed in range(2)])
        return [call.args[1] for call in tickets.call_args_list]

    assert ranks(2, run) == [[True, False]] * 2
