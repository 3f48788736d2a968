"""Each rank gets what the module gives for its own arguments, and gradients are the ranks' mean."""

import copy
import io
import random
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from ddp.twins import PINS, WIDTH, assert_split, beside_ddp, joint_plan, mlp, sgd, state_of, train
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise.tensor.gather import is_split


def rows(count=4):
    return torch.randn(count, WIDTH)


def own_count(step=0):
    return 3 + dist.get_rank() + step


def assert_joint(wrapper):
    assert_split(wrapper)
    assert joint_plan(wrapper) is not None and sw.stats(wrapper).programs == 1


def assert_own(wrapper):
    assert_split(wrapper)
    assert joint_plan(wrapper) is None and sw.stats(wrapper).programs and not sw.stats(wrapper).eager


def assert_python(wrapper):
    assert_split(wrapper)
    assert sw.stats(wrapper).eager


LAYERS = {
    "plain": lambda: (),
    "batch norm": lambda: (nn.BatchNorm1d(WIDTH),),
    "dropout": lambda: (nn.Dropout(0.3), nn.LayerNorm(WIDTH), nn.Dropout(0.5)),
}


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.full)])
@pytest.mark.parametrize("same_shapes", [True, False], ids=["equal shapes", "own shapes"])
@pytest.mark.parametrize("name", LAYERS)
def test_training(ranks, name, same_shapes, count):
    def script(wrap):
        model, inputs = wrap(mlp(*LAYERS[name]())), []

        def loss_of(step):
            inputs.append(rows(4 if same_shapes else own_count(step)).requires_grad_())
            return model(inputs[-1]).sin().mean()

        return train(model, loss_of), [x.grad for x in inputs]

    beside_ddp(ranks, count, script, assert_joint if same_shapes else assert_own, pins=PINS)


@pytest.mark.full
@pytest.mark.parametrize("same_shapes", [True, False])
def test_inductor(ranks, same_shapes):
    def script(wrap):
        model = wrap(mlp(nn.Dropout(), nn.BatchNorm1d(WIDTH)))
        return train(model, lambda step: model(rows(4 if same_shapes else own_count())).sin().mean())

    beside_ddp(ranks, 2, script, assert_joint if same_shapes else assert_own, pins=PINS, backend="inductor")


def test_other_transports(ranks, transport):
    def script(wrap):
        model = wrap(mlp())
        return train(model, lambda step: model(rows(own_count() if step else 4)).sin().mean())

    beside_ddp(ranks, 2, script, pins=PINS)


def test_one_rank(ranks):
    def script(wrap):
        model = wrap(mlp(nn.Dropout()))
        return train(model, lambda step: model(rows()).sin().mean())

    assert beside_ddp(ranks, 1, script, lambda wrapper: sw.stats(wrapper).programs) == [1]


class Between(nn.Sequential):
    def __init__(self, between):
        super().__init__(*mlp())
        self.between, self.scale = between, nn.Parameter(torch.rand(WIDTH, WIDTH))

    def forward(self, x):
        return self[2](self.between(self, self[1](self[0](x)))) @ self.scale


class Leaf(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight, self.bias) * float(self.weight.detach().numpy().std())


def with_a_barrier(model, y):
    dist.barrier()
    dist.all_gather_object(names := [None] * dist.get_world_size(), dist.get_rank())
    return y * sum(names)


PYTHON = {
    "NumPy": lambda model, y: y * float(y.detach().numpy().max()),
    "own random numbers": lambda model, y: y * random.random() * torch.multinomial(y.exp(), 1),
    "a shape from the data": lambda model, y: y[y[:, 0] >= y[:, 0].median()],
    "a differentiable collective": lambda model, y: y * differentiable.all_reduce(y.mean(0)),
    "a barrier": with_a_barrier,
    "a checkpoint": lambda model, y: checkpoint(
        lambda y: model[0](y[:, :WIDTH] * y.detach().numpy().max()), y, use_reentrant=False
    ),
}


@pytest.mark.parametrize("name", PYTHON)
def test_python_runs_on_the_ranks_own_tensors(ranks, name):
    def script(wrap):
        model = wrap(Between(PYTHON[name]))
        return train(model, lambda step: model(rows(own_count())).sin().mean())

    beside_ddp(ranks, 2, script, assert_python, runs_python=True, pins=PINS | {"scale": "S0"})


def test_a_layer_that_cannot_be_traced_and_a_reentrant_checkpoint(ranks):
    class Model(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[2], self[1](self[0](x)), use_reentrant=True)

    def script(wrap):
        model = wrap(Model(Leaf(WIDTH, 12), nn.Tanh(), Leaf(12, WIDTH)))
        return train(model, lambda step: model(rows(own_count())).sin().mean())

    beside_ddp(ranks, 2, script, assert_python, runs_python=True, pins=PINS)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, used):
        for index in used() if callable(used) else used:
            x = x + self.layers[index](x).tanh()
        return x


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.full)])
@pytest.mark.parametrize("traced", [True, False])
def test_ranks_take_different_paths(ranks, traced, count):
    def script(wrap):
        model = wrap(Branching(), find_unused_parameters=True)

        def loss_of(step):
            used = random.sample(range(3), random.randint(1, 3))
            return model(rows(), used if traced else lambda: used * (random.random() < 2)).sin().mean()

        return train(model, loss_of, steps=5)

    beside_ddp(ranks, count, script, runs_python=not traced, pins={"*.weight": "S0"})


def test_a_branch_on_the_ranks_own_values(ranks):
    def script(wrap):
        model = wrap(Between(lambda model, y: F.dropout(y) if y.sum() > 0 else y.exp()))
        return train(model, lambda step: model(rows()).sin().mean(), steps=5)

    beside_ddp(ranks, 2, script, assert_own, pins=PINS)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_no_sync_keeps_the_ranks_own_gradients(ranks, set_to_none):
    def script(wrap):
        model, seen = wrap(mlp()), []
        optimizer = sgd(model)
        for _ in range(3):
            for is_last in [False] * (1 + dist.get_rank()) + [True]:
                with nullcontext() if is_last else model.no_sync():
                    model(rows()).sin().mean().backward()
                seen.append(sw.gather(model.module[0].weight.grad))
            optimizer.step()
            optimizer.zero_grad(set_to_none)
        return seen, state_of(model, optimizer)

    beside_ddp(ranks, 2, script, pins=PINS)


def test_accumulating_without_no_sync_and_clipping(ranks):
    def script(wrap):
        model, norms = wrap(mlp()), []
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            for _ in range(2):
                model(rows()).sin().mean().backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step()
            optimizer.zero_grad()
        assert isinstance(model, sw.DistributedDataParallel) == is_split(
            optimizer.state[model.module[0].weight]["exp_avg"]
        )
        return norms, state_of(model, optimizer)

    beside_ddp(ranks, 2, script, assert_joint, pins=PINS)


@pytest.mark.parametrize("same_shapes", [True, False])
def test_a_loss_that_uses_the_weights_and_two_forwards(ranks, same_shapes):
    def script(wrap):
        model = wrap(mlp())
        first, last = model.module[0], model.module[2]

        def loss_of(step):
            x = rows(4 if same_shapes else own_count())
            penalty = (first.weight**2).sum() * random.random() + last.weight.norm()
            return (model(x) * model(x + 1) @ last.weight).mean() + penalty + first(x).sum()

        return train(model, loss_of)

    beside_ddp(ranks, 2, script, pins=PINS)


@pytest.mark.parametrize("same_shapes", [True, False])
def test_gradients_that_are_asked_for_or_hooked_are_the_ranks_own(ranks, same_shapes):
    def script(wrap):
        model, seen = wrap(mlp(nn.Dropout())), []

        def loss_of(step):
            x = rows(4 if same_shapes else own_count()).requires_grad_()
            y = model(x).sin().sum()
            seen.append(torch.autograd.grad(y, [x, *model.parameters()], retain_graph=True))
            (slope,) = torch.autograd.grad(y, x, create_graph=True)
            if step == 2:
                model.module[0].weight.register_hook(lambda grad: seen.append(grad.clone()) or grad.clamp(-0.1, 0.1))
            return y + slope.square().sum() if step == 1 else y

        return train(model, loss_of, steps=4), seen

    beside_ddp(ranks, 2, script, pins=PINS)


def test_ranks_evaluate_different_numbers_of_batches(ranks):
    def script(wrap):
        model, results = wrap(mlp()), []
        for _ in range(2):
            results.append(train(model, lambda step: model(rows()).sin().mean(), steps=2)[0])
            with torch.no_grad():
                results += [model(rows(own_count())) for _ in range(3 - 3 * dist.get_rank() // 2)]
            if dist.get_rank() == 0:
                results.append(model(rows()))  # As scripts do that forget no_grad.
            dist.barrier()
        return results

    beside_ddp(ranks, 2, script, pins=PINS)


@pytest.mark.parametrize("divide_by_all", [True, False])
def test_join(ranks, divide_by_all):
    def script(wrap):
        model = wrap(mlp(nn.BatchNorm1d(WIDTH)))
        optimizer, was_split = sgd(model), any(map(is_split, model.parameters()))
        assert was_split == isinstance(model, sw.DistributedDataParallel)
        with model.join(divide_by_initial_world_size=divide_by_all):
            losses, _ = train(model, lambda step: model(rows()).sin().mean(), 4 - 2 * dist.get_rank(), optimizer)
        return losses, train(model, lambda step: model(rows()).sin().mean(), 2, optimizer)

    beside_ddp(ranks, 2, script, lambda wrapper: None, pins=PINS)


def test_a_join_of_even_inputs_stays_sharded(ranks):
    def script(wrap):
        model = wrap(mlp())
        with Join([model]):
            result = train(model, lambda step: model(rows()).sin().mean())
        return result

    beside_ddp(ranks, 2, script, pins=PINS)


def test_sparse_frozen_tied_and_ignored_parameters(ranks):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.first, self.second = nn.Embedding(5, WIDTH, sparse=True), mlp(), mlp()
            self.own = nn.Parameter(torch.rand(WIDTH))
            self.second[0].weight = self.first[0].weight
            self.first[2].requires_grad_(False)
            self._ddp_params_and_buffers_to_ignore = ["own", ".own"]

        def forward(self, ids):
            return self.second(self.first(self.table(ids)) * self.own)

    def script(wrap):
        model = wrap(Model())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return train(model, lambda step: model(torch.randint(5, (4,))).sin().mean(), 3, optimizer)[1][0]

    beside_ddp(ranks, 2, script, runs_python=True, pins={"*.0.weight": "S0", "first.2.weight": "S0"})


def clamp(model):
    for parameter in model.parameters():
        parameter.data.clamp_(-0.2, 0.2)


def swap_on_rank_0(model):
    if dist.get_rank() == 0:
        kept = copy.deepcopy(model.state_dict())
        model.load_state_dict({name: torch.ones(x.shape) for name, x in kept.items()})
        with torch.no_grad():
            assert model.module(torch.zeros(WIDTH)).allclose(12 * torch.tensor(1.0).tanh() + 1)
        model.load_state_dict(kept)


def broadcast_from_rank_1(model):
    for parameter in model.parameters():
        if dist.get_rank() == 1:
            parameter.data.uniform_()
        dist.broadcast(parameter.data, 1)


def through_numpy(model):
    model.module[0].weight.data.numpy()[3:] *= 0.5


def drift_apart(model):
    with torch.no_grad():
        model.module[0].weight.add_(torch.randn(12, WIDTH))


@pytest.mark.parametrize("write", [clamp, swap_on_rank_0, broadcast_from_rank_1, through_numpy, drift_apart])
def test_eager_writes_to_the_weights(ranks, write):
    def script(wrap):
        model = wrap(mlp())
        return train(model, lambda step: write(model) or model(rows()).sin().mean())

    def check(wrapper):
        assert is_split(wrapper.module[0].weight) == (write is not drift_apart) and is_split(wrapper.module[2].weight)

    beside_ddp(ranks, 2, script, check, pins=PINS)


def test_gradients_that_only_one_rank_has_zeroed_when_they_meet(ranks):
    """Rank 1 evaluates before it zeroes them, and later reads their norm while rank 0 is clipping."""

    def script(wrap):
        model, norms = wrap(mlp()), []
        optimizer = sgd(model)
        for _ in range(2):
            model(rows()).sin().mean().backward()
            if dist.get_rank() == 1:
                norms.append(nn.utils.get_total_norm([p.grad for p in model.parameters()]))
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            if dist.get_rank() == 1:
                with torch.no_grad():
                    model(rows())
            optimizer.zero_grad(set_to_none=False)
        return norms, state_of(model, optimizer)

    beside_ddp(ranks, 2, script, pins=PINS)


@pytest.mark.parametrize("averages", [True, False])
def test_gradients_that_the_script_averages_itself_or_never(ranks, averages):
    def script(wrap):
        model = wrap(mlp())
        optimizer = sgd(model)
        for _ in range(2):
            with model.no_sync():
                model(rows()).sin().mean().backward()
            for parameter in model.parameters() if averages else ():
                dist.all_reduce(parameter.grad)
            optimizer.step()
            optimizer.zero_grad()
        return state_of(model, optimizer)

    assert beside_ddp(ranks, 2, script, lambda x: is_split(x.module[0].weight), pins=PINS) == [averages] * 2


def test_a_copy_that_each_rank_trains_by_itself(ranks):
    def script(wrap):
        model = wrap(mlp())
        train(model, lambda step: model(rows()).sin().mean(), steps=1)
        own = copy.deepcopy(model.module)
        inner = train(own, lambda step: own(rows()).sin().mean(), steps=1 + dist.get_rank())
        return inner, train(model, lambda step: model(rows()).sin().mean(), steps=1)

    beside_ddp(ranks, 2, script, pins=PINS)


def test_a_closure_and_a_gradient_scaler(ranks):
    def script(wrap):
        model, scaler = wrap(mlp()), torch.amp.GradScaler("cpu")
        optimizer = sgd(model)

        def closure():
            optimizer.zero_grad()
            model(rows()).sin().mean().backward()
            if dist.get_rank() == 0:
                torch.save(model.state_dict(), io.BytesIO())

        optimizer.step(closure)
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(model(rows()).sin().mean() / (step != 1 or dist.get_rank())).backward()
            scaler.step(optimizer)
            scaler.update()
        return state_of(model, optimizer), scaler.get_scale()

    beside_ddp(ranks, 2, script, pins=PINS)


def test_only_the_rank_with_a_bad_index_raises(ranks):
    def script(wrap):
        model = wrap(nn.Sequential(nn.Embedding(6, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 12)))
        ids = torch.tensor([1, 2])
        with pytest.raises(IndexError) if dist.get_rank() else nullcontext():
            model(ids + 9 * dist.get_rank())
        return train(model, lambda step: model(ids + dist.get_rank()).sin().mean())

    beside_ddp(ranks, 2, script, pins=PINS)


@pytest.mark.full(but=["after"])
@pytest.mark.parametrize("order", ["before", "after"])
def test_torch_compile_is_harmless(ranks, order):
    def script(wrap):
        compiled = torch.compile(backend="eager")
        model = wrap(compiled(mlp())) if order == "before" else compiled(wrap(mlp()))
        return train(model, lambda step: model(rows()).sin().mean())

    beside_ddp(ranks, 2, script, assert_joint, pins={"*0.weight": "S0"})


@pytest.mark.parametrize("holds_it", [False, True])
def test_a_closure_that_ends_an_accumulation_in_a_module_that_holds_its_optimizer(ranks, holds_it):
    def script(wrap):
        model = wrap(mlp(nn.BatchNorm1d(WIDTH), nn.Dropout(0.1)))
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-2)
        model.module.optimizer = optimizer if holds_it else None

        def backward():
            model(torch.randn(4, WIDTH)).sin().mean().backward()

        for step in range(4):
            for _ in range(step // 2):
                with model.no_sync():
                    backward()
            optimizer.step(backward)
            optimizer.zero_grad()
        return state_of(model, optimizer)

    beside_ddp(ranks, 2, script, pins=PINS)


def test_a_size_that_differs_between_ranks_is_a_variable_from_the_first_call(ranks):
    def script(wrap):
        model = wrap(mlp())
        return train(model, lambda step: model(torch.randn(4, 3 + 2 * step + dist.get_rank(), WIDTH)).sin().mean())

    def check(wrapper):
        assert_split(wrapper)
        return sw.stats(wrapper).traces, sw.stats(wrapper).programs

    assert beside_ddp(ranks, 2, script, check, pins=PINS) == [(1, 1)] * 2
