"""The wrapper's arguments, its plans, its memory, and its copies."""

import copy
import io
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ddp.twins import PINS, WIDTH, alone_in_a_job, beside_ddp, joint_plan, mlp, ours, sgd, train
from descent.pairs import share_held
from descent.test_memory import most_allocated
from plans import random_plans
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from toys import Decoder, Workload

import shardwise as sw
from shardwise._torch.ddp import TorchDDP
from shardwise.tensor.gather import is_split

SLOW_LINKS = sw.Hardware(flops=1e8, memory_bandwidth=1e10, link_bandwidth=1e7, link_latency=1e-6)


class WithLoss(nn.Module):
    def __init__(self, workload):
        super().__init__()
        self.workload, self.model = workload, Decoder(workload)

    def forward(self, tokens):
        return self.workload.result(self.model, tokens)


def decoder_script(workload, lengths=lambda: 0):
    def script(wrap):
        model = wrap(WithLoss(workload))
        return train(
            model, lambda step: model(torch.randint(workload.vocab, (workload.batch, workload.seq + 1 + lengths()))), 2
        )

    return script


def test_few_rows_and_large_weights_get_tensor_parallelism(ranks):
    workload = Workload(dim=64, layers=1, batch=1, seq=3, vocab=64, head_dim=16)

    def check(wrapper):
        weights = sum(parameter.nbytes for parameter in wrapper.parameters())
        assert sum(collective.bytes for collective in joint_plan(wrapper).collectives) < weights / 3
        assert share_held(wrapper) < 0.6

    beside_ddp(ranks, 2, decoder_script(workload), check, hardware=SLOW_LINKS)


def test_many_rows_and_small_weights_stay_on_their_ranks(ranks):
    workload = Workload(dim=8, layers=1, batch=16, seq=16, vocab=8, head_dim=4)

    def check(wrapper):
        weights = sum(parameter.nbytes for parameter in wrapper.parameters())
        assert sum(collective.bytes for collective in joint_plan(wrapper).collectives) < 3 * weights

    beside_ddp(ranks, 2, decoder_script(workload), check, hardware=SLOW_LINKS)


@pytest.mark.full(but=["0-2"])
@pytest.mark.parametrize(("seed", "count"), [(0, 2), (1, 2), (2, 2), (3, 3), (4, 4), (5, 4)])
def test_any_valid_plan_gives_ddps_answer(ranks, seed, count):
    def script(wrap):
        with random_plans(seed):
            return decoder_script(Workload(dim=16, layers=1, batch=2, seq=5, vocab=11, head_dim=4))(wrap)

    def check(wrapper):
        assert joint_plan(wrapper).collectives and any(map(is_split, wrapper.parameters()))

    beside_ddp(ranks, count, script, check)


@pytest.mark.full(but=["equal shapes"])
@pytest.mark.parametrize("how", ["equal shapes", "own shapes", "no_sync", "Python"])
def test_a_model_larger_than_the_budget_trains_from_the_meta_device(ranks, how):
    class Stack(nn.Sequential):
        def forward(self, x):
            x = x * float(x.numpy().std()) if how == "Python" else x
            for layer in self:
                x = x + layer(x) / 8
            return x

    def run():
        with torch.device("meta"):
            module = Stack(*(nn.Linear(512, 512, bias=False) for _ in range(32)))
        weights = sum(parameter.nbytes for parameter in module.parameters())
        budget = int(0.95 * weights)  # A quarter each for weights, gradients and momentum.
        model = ours(module, memory=budget, optimizer=1, hardware=SLOW_LINKS)
        optimizer, x = sgd(model), torch.randn(4 + dist.get_rank() * (how != "equal shapes"), 512)

        def step():
            with model.no_sync() if how == "no_sync" else torch.enable_grad():
                model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        with pytest.warns(match="as Python") if how == "Python" and not dist.get_rank() else torch.enable_grad():
            step()
        before = sw.gather(module[0].weight)
        assert 2 * share_held(model) * weights + most_allocated(step) <= budget < weights
        assert not torch.equal(before, sw.gather(module[0].weight))

    ranks(4, alone_in_a_job, run)


def test_state_that_cannot_fit_is_refused_at_once(ranks):
    def run():
        with pytest.raises(sw.PlanError, match="Raise memory="):
            ours(mlp(), memory=500)

    ranks(2, alone_in_a_job, run)


def test_gradients_travel_in_the_type_that_is_asked_for(ranks):
    def run():
        model = ours(mlp(), pins=PINS, reduce_dtype=torch.bfloat16)
        model(torch.randn(4 + dist.get_rank(), WIDTH)).sin().sum().backward()
        for grad in sw.gather([parameter.grad for parameter in model.parameters()]):
            assert grad.dtype == torch.float32 and torch.equal(grad, grad.bfloat16().float())

    ranks(2, alone_in_a_job, run)


def test_it_is_torchs_wrapper_to_scripts_and_to_files(ranks):
    def run():
        model = ours(module := mlp(), pins=PINS, find_unused_parameters=True)
        assert isinstance(model, TorchDDP) and model.module is module and model.process_group is dist.group.WORLD
        assert list(model.state_dict()) == [f"module.{name}" for name in module.state_dict()]
        model.register_comm_hook(None, default_hooks.allreduce_hook)
        torch.save(model, file := io.BytesIO())
        loaded, x = torch.load(io.BytesIO(file.getvalue()), weights_only=False), torch.randn(3, WIDTH)
        assert b"shardwise" not in file.getvalue() and type(loaded) is TorchDDP
        with torch.no_grad():
            torch.testing.assert_close([loaded(x), copy.deepcopy(model)(x)], [model(x)] * 2)
        with pytest.raises(sw.Error, match="copy the module and wrap that"):
            copy.deepcopy(model)(x).sum().backward()

    ranks(2, alone_in_a_job, run)


def test_what_cannot_be_honoured_is_refused_when_it_is_set_up(ranks):
    def run():
        with pytest.raises(sw.Error, match=r"bf16_compress_hook.*reduce_dtype"):
            ours(mlp()).register_comm_hook(None, default_hooks.bf16_compress_hook)
        with pytest.raises(sw.Error, match=r"mixed_precision.*autocast"):
            ours(mlp(), mixed_precision=object())
        with pytest.raises(sw.PlanError, match=r"matches no parameter.*0\.weight"):
            ours(mlp(), pins={"0.wieght": "S0"})
        with pytest.raises(TypeError, match="outputs"):
            ours(mlp(), outputs="local")
        with pytest.raises(sw.Error, match="one or the other"):
            ours(sw.compile(mlp()))
        with pytest.raises(sw.RankError, match="the module to wrap"):
            ours(nn.Linear(3, 3 + dist.get_rank()))
        with pytest.raises(sw.CaptureError, match="depend on a tensor's values"):
            ours(nn.Sequential(mlp(), nn.RReLU()), fullgraph=True)(torch.ones(2, WIDTH))

    ranks(2, alone_in_a_job, run)


def test_some_of_the_ranks_get_torchs_own_wrapper(ranks):
    def run():
        groups = [dist.new_group([rank]) for rank in range(2)]
        with pytest.warns(UserWarning, match="torch's own wrapper"):
            model = ours(mlp(), process_group=groups[dist.get_rank()])
        model(torch.ones(2, WIDTH)).sum().backward()
        assert isinstance(model, sw.DistributedDataParallel) and model.process_group is groups[dist.get_rank()]
        return model.module[0].weight.grad

    assert not torch.equal(*ranks(2, alone_in_a_job, run))


@pytest.mark.full
def test_an_optimizer_that_divides_the_parameters_itself(ranks):
    def script(wrap):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        model = wrap(mlp())
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(4, WIDTH)).sin().mean().backward()
            optimizer.step()
        return model.state_dict()

    beside_ddp(ranks, 2, script, lambda wrapper: None, pins=PINS)


def test_our_checkpoints_hold_a_wrapped_model(ranks, tmp_path):
    def run(saves):
        model = ours(mlp(), pins=PINS)
        optimizer, x = sgd(model), torch.ones(2, WIDTH)
        if saves:
            train(model, lambda step: model(x).sum(), 2, optimizer)
            sw.save(tmp_path / "saved", model=model, optimizer=optimizer)
        else:
            sw.load(tmp_path / "saved", model=model, optimizer=optimizer)
        return sw.gather(train(model, lambda step: model(x).sum(), 2, optimizer))

    torch.testing.assert_close(ranks(2, alone_in_a_job, run, True)[0], ranks(3, alone_in_a_job, run, False)[0])


@pytest.mark.parametrize("memory", [None, "1GiB"])
def test_frozen_weights_are_split_only_if_a_budget_asks_for_it(ranks, memory):
    def run():
        module = nn.Sequential(nn.Linear(128, 128).requires_grad_(False), nn.Linear(128, 128))
        sw.DistributedDataParallel(module, backend="eager", memory=memory)
        return [is_split(layer.weight) for layer in module]

    assert ranks(2, alone_in_a_job, run) == [[memory is not None, True]] * 2


def test_a_loop_over_slices_of_a_weight_gathers_it_once(ranks):
    def run():
        weight = ours(mlp(), pins=PINS).module[0].weight
        expected = sw.gather(weight).sum(0)
        with mock.patch.object(type(weight), "whole", autospec=True, side_effect=type(weight).whole) as gathers:
            assert_close(sum(row.clone() for row in weight.detach()), expected)
            assert gathers.call_count == 1
        weight.detach().mul_(2)
        assert_close(sum(row.clone() for row in weight.detach()), 2 * expected)

    ranks(2, alone_in_a_job, run)


def test_direct_calls_of_the_module_are_compiled_but_not_in_copies_or_under_a_tracer(ranks):
    def run():
        model, x = ours(nn.GRU(WIDTH, WIDTH), pins={"weight_ih_l0": "S0"}), torch.ones(2, WIDTH)
        with torch.no_grad():
            expected = model.module(x)
            assert sw.stats(model).programs == sw.stats(model).calls == 1
            assert_close(pickle.loads(pickle.dumps(model.module))(x), expected)
            with FlopCounterMode(display=False):
                assert_close(model.module(x), expected)
        assert sw.stats(model).calls == 1

    ranks(2, alone_in_a_job, run)
