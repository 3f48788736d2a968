"""A compiled module is still the user's module."""

import copy
import functools
import gc
import inspect
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from toys import assert_same_state, batch, eager_ranks, mlp, regression_step, simulated

import shardwise as sw
from shardwise.tensor.sharded import ShardedTensor

PINS = {"0.weight": "S0", "2.weight": "S1"}


class Renaming(nn.Sequential):
    def __init__(self):
        super().__init__(*mlp())
        self.seen = 0

    def forward(self, features, labels=None):
        return super().forward(features)

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]

    def state_dict(self, *args, **kwargs):
        state = super().state_dict(*args, **kwargs)
        state[f"{kwargs.get('prefix', '')}note"] = torch.ones(())
        return state

    def load_state_dict(self, state, **options):
        return super().load_state_dict({key: value for key, value in state.items() if key != "note"}, **options)


def test_its_own_state_dict_and_signature_survive(ranks):
    def run():
        model, plain = Renaming(), Renaming()
        module = eager_ranks(model, pins=PINS)
        module(batch(0))
        module.seen = plain.seen = 3
        assert_close(sw.gather(module), plain.state_dict())
        assert list(nn.Sequential(module).state_dict()) == list(nn.Sequential(plain).state_dict())
        plain.seen = 5
        module.load_state_dict(plain.state_dict())
        assert model.seen == 5 and type(model[0].weight) is ShardedTensor
        plain.seen = 7
        nn.Sequential(module).load_state_dict(nn.Sequential(plain).state_dict(), strict=False)
        assert model.seen == 7 and module[0] is model[0] and module.eval() is module and not model.training
        return list(inspect.signature(module.forward).parameters)

    assert ranks(2, run) == [["features", "labels"]] * 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_is_compiled_and_separate(duplicate):
    module = simulated(mlp(), pins=PINS)
    twin = duplicate(module)
    nn.init.zeros_(module[2].weight)
    assert_close(twin(batch(0)), mlp()(batch(0)))
    assert twin.plan(batch(0)).layouts["0.weight"] == "S0"


def convolutions():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 2)).to(memory_format=torch.channels_last)


def backward_step(model, optimizer, x):
    output = model(x)
    output.square().sum().backward()
    return output.detach()


@pytest.mark.parametrize("form", ["step", "module", "whole step"])
def test_memory_format_survives(ranks, form):
    def train(model, step, x):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
        for count in range(3):
            if form == "whole step" and count == 0:
                step(regression_step)(model, optimizer, x)
                continue
            output = step(backward_step)(model, optimizer, x)
            state = [(p, p.grad, optimizer.step() or optimizer.state[p]["exp_avg"]) for p in model.parameters()]
            optimizer.zero_grad()
        return sw.gather(model), [x.stride() for x in (output, *(x for each in state for x in each))]

    def run():
        model, plain = convolutions(), convolutions()
        x = torch.randn(4, 3, 6, 6).to(memory_format=torch.channels_last)
        module = eager_ranks(model, pins={"0.weight": "S1", "1.weight": "R"})

        def step(function):
            if form == "module":
                return lambda _, optimizer, x: function(module, optimizer, x)
            return eager_ranks(function, pins={"model.0.weight": "S1", "model.1.weight": "R"})

        assert_close(train(model, step, x), train(plain, lambda function: function, x))
        weight = model[0].weight
        assert type(weight) is ShardedTensor and sw.gather(weight).stride() == plain[0].weight.stride()
        assert model.to(memory_format=torch.contiguous_format)[0].weight.is_contiguous()
        assert_close(sw.gather(weight), plain[0].weight)

    ranks(2, run)


@pytest.mark.parametrize("form", ["step", "module"])
def test_grad_dtype_survives(ranks, form):
    def run():
        model = mlp().bfloat16()
        for parameter in model.parameters():
            parameter.grad_dtype = torch.float32
        module, step = eager_ranks(model, pins=PINS), eager_ranks(backward_step, pins={"model.0.weight": "S0"})
        for _ in range(2):
            backward_step(module, None, batch(0).bfloat16()) if form == "module" else step(
                model, None, batch(0).bfloat16()
            )
            with sw.gathered(model):
                pass
        assert type(model[0].weight.grad) is ShardedTensor
        return {(p.dtype, p.grad_dtype, p.grad.dtype) for p in model.parameters()}

    assert ranks(2, run) == [{(torch.bfloat16, torch.float32, torch.float32)}] * 2


def test_forward_mode_and_torch_func_are_right(ranks):
    def derivatives(module):
        x, tangent = batch(0), batch(1)
        module(x)
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(module(forward_ad.make_dual(x, tangent)))
        gradient = torch.func.grad(lambda x: module(x).square().sum())(x)
        return tuple(dual), torch.func.jvp(module, (x,), (tangent,)), gradient, torch.vmap(module)(x)

    def run():
        model = mlp()
        assert_close(derivatives(eager_ranks(model, pins=PINS)), derivatives(mlp()))
        with pytest.raises(sw.Error, match="must be whole"):
            derivatives(eager_ranks(model, outputs="local"))
        return type(model[0].weight)

    assert ranks(2, run) == [ShardedTensor] * 2


class Hidden(nn.Sequential):
    def forward(self, x):
        hidden = self[1](self[0](x))
        return hidden, self[2](hidden), x * self[0].weight[0]


ASKING = [
    lambda hidden, loss, weight: (hidden.retain_grad(), loss.backward()),
    lambda hidden, loss, weight: (hidden.register_hook(lambda grad: grad * 2), loss.backward()),
    lambda hidden, loss, weight: torch.autograd.grad(loss, hidden),
    lambda hidden, loss, weight: torch.autograd.grad(loss, [hidden, weight], allow_unused=True),
    lambda hidden, loss, weight: loss.backward(inputs=[hidden]),
]


@pytest.mark.parametrize("backend", ["eager", "simulator"])
def test_the_gradient_of_an_output_that_feeds_another_is_right_or_refused(ranks, backend):
    def gradients(module):
        hidden, logits, other = module(batch(0))
        logits.retain_grad(), other.retain_grad()
        with torch.autograd.set_detect_anomaly(True):
            (hidden.sin().sum() + logits.square().sum() + other.cos().sum()).backward()
        hidden, _, _ = module(batch(0))
        return (
            logits.grad,
            other.grad,
            torch.autograd.grad(hidden.sin().sum(), hidden),
            sw.gather(module[0].weight.grad),
        )

    def run():
        module = (eager_ranks if backend == "eager" else simulated)(Hidden(*mlp()), pins=PINS)
        assert_close(gradients(module), gradients(Hidden(*mlp())))
        for ask in ASKING:
            for share in (0, 1):
                hidden, logits, _ = module(batch(0))
                with pytest.raises(sw.Error, match="feeds another output"):
                    ask(hidden, logits.sum() + hidden.sum() if share else logits.sum(), module[0].weight)
        return module.plan(batch(0)).layouts["0.weight"]

    assert ranks(2, run) == ["S0"] * 2


@pytest.mark.full
def test_ranks_that_call_different_experts_are_told(ranks):
    def run():
        gc.collect()  # Earlier tests' modules would count, on the ranks that still have them.
        rank, plain = dist.get_rank(), [mlp(seed) for seed in range(3)]
        experts = [eager_ranks(copy.deepcopy(model), pins=PINS) for model in plain]
        with pytest.raises(sw.RankError, match=r"which of \d+ compiled Sequential modules"):
            experts[rank](batch(0))
        outputs = [expert(batch(0)) for expert in experts]
        assert_close(outputs, [model(batch(0)) for model in plain])
        with pytest.raises(sw.RankError, match="the backward of Sequential"):
            outputs[rank].sum().backward()
        step = eager_ranks(lambda model, x: model(x).sum())
        for call in (lambda expert: expert(batch(0)), lambda expert: step(expert, batch(0))):
            with pytest.raises(sw.RankError, match=r"0\.weight is: parameter \d+ on rank 0; parameter \d+ on rank 1"):
                call(experts[rank])

    ranks(2, run)


@pytest.mark.parametrize("as_module", [False, True])
def test_ranks_whose_equal_graphs_give_gradients_to_different_experts_are_told(ranks, as_module):
    class Experts(nn.ModuleList):
        def forward(self, x, pick):
            return self[pick](x)

    def step(experts, x, pick):  # The gradients do not depend on the weights, so the graph never reads those.
        experts(x, pick).sum().backward()

    def run():
        experts, pins = Experts(nn.Linear(6, 4) for _ in range(2)), {"*.weight": "S0"}
        if as_module:
            call = functools.partial(step, eager_ranks(experts, pins=pins))
        else:
            call = functools.partial(eager_ranks(step, pins=pins), experts)
        for _ in range(2):  # At the first call, and when both programs are there.
            with pytest.raises(sw.RankError, match=r"what the step gives .*[01]\.weight"):
                call(batch(0), dist.get_rank())
            assert [p.grad for p in experts.parameters()] == [None] * 4
            call(batch(0), 0), call(batch(1), 1)
            assert experts[1].weight.grad.local.shape == (2, 6)
            assert_close(sw.gather(experts[1].weight.grad), batch(1).sum(0).expand(4, 6))
            experts.zero_grad()

    ranks(2, run)


def test_a_write_by_one_rank_alone_is_named(ranks):
    def run():
        module = eager_ranks(mlp(), pins=PINS)
        module(batch(0))
        if dist.get_rank() == 0:
            module.load_state_dict(mlp(1).state_dict())
        with pytest.raises(sw.RankError, match=r"change to 0\.weight: a write on rank 0; nothing on rank 1"):
            module(batch(0))
        module.load_state_dict(mlp(1).state_dict())
        assert_close(module(batch(0)), mlp(1)(batch(0)))

    ranks(2, run)


def test_calls_from_several_threads(ranks):
    def from_threads(module, shapes):
        start = threading.Barrier(4)

        def work(rows):
            start.wait(20)
            return [module(batch(rows, rows)) for _ in range(3)]

        with ThreadPoolExecutor(4) as pool:
            assert_close(list(pool.map(work, shapes)), [[mlp()(batch(rows, rows))] * 3 for rows in shapes])
        assert all(type(parameter) in (nn.Parameter, ShardedTensor) for parameter in module.parameters())

    from_threads(simulated(mlp(), pins=PINS), [3, 3, 4, 5])
    ranks(2, lambda: from_threads(eager_ranks(mlp(), pins=PINS), [3] * 4))


def test_the_commonest_program_is_never_evicted():
    model, plain = mlp(), mlp()
    ours, theirs = ((each, torch.optim.SGD(each.parameters(), 0.1)) for each in (model, plain))
    step = eager_ranks(regression_step, dynamic=False)
    with mock.patch("shardwise.runtime.programs.MOST_TRACES", 2):
        for rows in (8, 1, 8, 2, 8, 3, 8):
            assert_close(step(*ours, batch(0, rows)), regression_step(*theirs, batch(0, rows)))
    assert_same_state(ours, theirs)
    assert sw.stats(step).programs == 4
