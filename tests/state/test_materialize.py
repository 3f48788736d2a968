"""Models that no rank ever holds whole: built on the meta device, or under `sw.build_sharded`."""

import copy
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from toys import assert_same_state, eager_ranks, regression_step, simulated, trace_count

import shardwise as sw
from shardwise._torch.subclass import has_views
from shardwise.init.on_demand import WorkingSet
from shardwise.tensor.sharded import ShardedTensor

EXACT = {"rtol": 0, "atol": 0}


def on_meta(build):
    with torch.device("meta"):
        return build()


def seeded(build, seed=0):
    torch.manual_seed(seed)
    return build()


def wide_mlp():
    return nn.Sequential(nn.Linear(130, 131), nn.BatchNorm1d(131), nn.Tanh(), nn.Linear(131, 130))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(301, 64, padding_idx=200)
        self.recurrent = nn.LSTM(64, 64)
        self.head = nn.Linear(64, 301, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("positions", torch.arange(5), persistent=False)

    def reset_parameters(self):
        self.positions = torch.arange(5)


class SetInConstructor(nn.Module):
    """No method could repeat what this constructor does."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 2, 130, batch_first=True), 2)
        self.table = nn.Parameter(torch.randn(200, 128) * 0.1)
        self.head = nn.Linear(128, 200).double()
        self.register_buffer("mask", torch.ones(4, 4).tril(), persistent=False)
        for name, parameter in self.named_parameters():
            if name.endswith("linear2.weight"):
                nn.init.trunc_normal_(parameter, std=0.02)
        nn.init.orthogonal_(self.head.weight)
        self.head.weight.data[3] = self.table.data[5]


def held_fraction(model):
    held = sum((p.local if isinstance(p, ShardedTensor) else p).numel() for p in model.parameters())
    return held / sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_meta_model_gets_the_values_of_one_device(ranks, size):
    def run():
        expected, next_number = seeded(Tied), torch.rand(1)
        model = on_meta(Tied)
        weight = model.embed.weight
        torch.manual_seed(dist.get_rank() if size > 1 else 0)
        sw.materialize(model)
        assert_close(sw.gather(model), expected.state_dict(), **EXACT)
        assert model.head.weight is model.embed.weight is weight and isinstance(weight, nn.Parameter)
        assert weight.requires_grad and model.positions.tolist() == [0, 1, 2, 3, 4]
        assert held_fraction(model) < 1.05 / size
        return torch.equal(torch.rand(1), next_number)

    assert (ranks(size, run) if size > 1 else [run()]) == [True] + [False] * (size - 1)


def test_initialisers_that_reach_into_children_and_one_that_is_passed(ranks):
    def build():
        return nn.Transformer(128, 2, 1, 1, 130, batch_first=True)

    def scale(module):
        if isinstance(module, nn.LayerNorm):
            module.weight.mul_(3)

    def run():
        torch.manual_seed(0)
        return sw.gather(sw.materialize(on_meta(build), scale))

    alone = run()
    assert_close(ranks(2, run), [alone] * 2, **EXACT)
    assert alone["encoder.norm.weight"].eq(3).all()
    assert alone["encoder.layers.0.linear1.weight"].abs().max() > 130**-0.5  # Xavier's range, not Linear's.


def test_tensors_that_have_values_keep_them(ranks):
    def run():
        model = seeded(wide_mlp)
        before = sw.gather(model)
        model[0].bias = nn.Parameter(torch.empty(131, device="meta"))
        after = sw.gather(sw.materialize(model))
        assert not torch.equal(after.pop("0.bias"), before.pop("0.bias"))
        assert_close(after, before, **EXACT)

    ranks(2, run)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool], ids=str)
def test_a_tensor_that_nothing_sets_wholly_is_an_error(ranks, dtype):
    class Partly(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.register_buffer("table", torch.ones(200, 100, dtype=dtype))
            self.scale = torch.ones(2)

        def reset_parameters(self):
            super().reset_parameters()
            if hasattr(self, "table"):
                self.table[:199] = 1

    def run():
        model = on_meta(lambda: nn.Sequential(Partly()))
        with pytest.raises(sw.CaptureError, match=r"0\.table is on the meta .* 1 more.*Partly.reset_parameters"):
            sw.materialize(model)
        assert all(tensor.is_meta for tensor in [*model.state_dict().values(), model[0].scale])

    ranks(2, run)


class LowRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(4, 2), nn.Linear(2, 4)
        nn.init.zeros_(self.up.weight)


def test_a_child_that_its_parents_constructor_initialises_never_gets_default_values():
    model = on_meta(LowRank)
    with pytest.raises(sw.CaptureError, match=r"up\.weight was written to on the meta device.*build_sharded"):
        sw.materialize(model)
    assert model.down.weight.is_meta
    sw.materialize(model, lambda module: module is model and model.up.weight.zero_())
    assert model.up.weight.eq(0).all()


def test_initialisers_that_write_less_than_the_constructor_did_are_refused():
    class Repeated(LowRank):
        def __init__(self, scale):
            super().__init__()
            if scale:
                self.up.weight.detach().mul_(scale)

        def reset_parameters(self):
            nn.init.zeros_(self.up.weight)

    assert sw.materialize(on_meta(lambda: Repeated(None))).up.weight.eq(0).all()
    with pytest.raises(sw.CaptureError, match=r"up\.weight was written to on the meta device"):
        sw.materialize(on_meta(lambda: Repeated(2)))
    with pytest.raises(sw.CaptureError, match=r"up\.weight was written to on the meta device"):
        sw.materialize(on_meta(LowRank), lambda module: None)


class LikeNanoGPT(nn.Module):
    def __init__(self, rescales=True):
        super().__init__()
        self.embed, self.proj, self.head = nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5)
        self.embed.weight = self.head.weight
        self.apply(self._init_weights)
        for name, parameter in self.named_parameters():
            if rescales and name.endswith("proj.weight"):
                nn.init.normal_(parameter, std=0.001)

    def _init_weights(self, module):
        if isinstance(module, (nn.Linear, nn.Embedding)):
            nn.init.normal_(module.weight, std=0.02)


class RescalesData(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.proj = nn.Linear(4, 4), nn.Linear(4, 4)
        self.proj.weight.data *= 0.1


def draw_small_weights(module):
    if isinstance(module, nn.Linear):
        module.weight.data.normal_(0, 0.02)


class AppliesAFunction(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(4, 4)
        self.apply(draw_small_weights)


class ReplacesAWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(4, 4)
        self.proj.weight = nn.Parameter(torch.eye(4))


class InitialisesCopies(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = copy.deepcopy(nn.Linear(4, 4))
        self.start()

    def start(self):
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.xavier_uniform_(parameter)


@pytest.mark.parametrize("kind", [LikeNanoGPT, RescalesData, AppliesAFunction, ReplacesAWeight, InitialisesCopies])
def test_a_constructors_write_that_no_initialiser_repeats_is_an_error(kind):
    model = on_meta(kind)
    with pytest.raises(sw.CaptureError, match=r"^proj\.weight was written to .*py:\d+\. .*sw\.build_sharded"):
        sw.materialize(model)
    assert all(parameter.is_meta for parameter in model.parameters())
    sw.materialize(model, lambda module: module is model and model.proj.weight.data.fill_(3))
    assert model.proj.weight.eq(3).all()


def test_a_write_that_did_not_run_is_not_held_against_a_layer_beside_deep_copies():
    class Model(nn.Module):
        def __init__(self, zeros):
            super().__init__()
            self.encoder, self.head = copy.deepcopy(nn.Linear(4, 4)), nn.Linear(4, 4)
            if zeros:
                nn.init.zeros_(self.head.weight)

    assert sw.materialize(on_meta(lambda: Model(False))).head.weight.ne(0).all()
    with pytest.raises(sw.CaptureError, match=r"^head\.weight was written to"):
        sw.materialize(on_meta(lambda: Model(True)))


def test_a_transformers_model_is_filled_unless_a_wrapper_initialises_it():
    import transformers

    config = transformers.GPT2Config(vocab_size=11, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)

    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = transformers.GPT2LMHeadModel(config)
            nn.init.zeros_(self.inner.transformer.wpe.weight)

    model = on_meta(Wrapper)
    with pytest.raises(sw.CaptureError, match=r"^inner\.transformer\.wpe\.weight was written to"):
        sw.materialize(model)
    assert sw.materialize(model.inner).transformer.wpe.weight.std() < 0.1


def test_ordinary_models_are_not_refused():
    class Ordinary(nn.Module):
        def __init__(self):
            super().__init__()
            self.data, self.gpt = "a name", LikeNanoGPT(rescales=False)
            self.layers = nn.ModuleList([nn.GRU(4, 4), nn.Conv2d(2, 2, 1), nn.Embedding(3, 4, 1), nn.GroupNorm(1, 2)])
            self.layers += [nn.Transformer(4, 2, 1, 1, 4, batch_first=True), nn.PReLU(), nn.Bilinear(2, 2, 2)]
            self.gain = nn.Parameter(torch.empty(3))
            self.layers[0].requires_grad_(False)
            self.reset_parameters()

        def reset_parameters(self):
            self.gain.data.fill_(2)

    assert sw.materialize(on_meta(Ordinary)).gain.tolist() == [2, 2, 2]


class DrawsElsewhere(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.seed = seed
        self.large, self.small, self.own = (nn.Parameter(torch.empty(size, 130)) for size in (130, 1, 130))
        self.reset_parameters()

    def reset_parameters(self):
        self.large.data.copy_(torch.from_numpy(np.random.rand(130, 130)) + random.random())
        self.small.data.fill_(random.random() + np.random.rand())
        self.own.data.copy_(torch.from_numpy(np.random.default_rng(self.seed).permutation(np.eye(130))))


def test_pythons_and_numpys_generators_give_rank_0s_model(ranks):
    def seed_all(seed):
        random.seed(seed)
        np.random.seed(seed)

    def run():
        rank = dist.get_rank()
        seed_all(0)
        expected = DrawsElsewhere(0).state_dict()
        model = on_meta(lambda: DrawsElsewhere(rank))
        seed_all(rank)
        assert_close(sw.gather(sw.materialize(model)), expected, **EXACT)
        seed_all(rank)
        with sw.build_sharded():
            model = DrawsElsewhere(rank)
        assert_close(sw.gather(model), expected, **EXACT)
        assert type(model.large) is type(model.own) is ShardedTensor
        return random.random() == random.Random(rank).random(), np.random.rand() == np.random.RandomState(rank).rand()

    assert ranks(2, run, timeout=120) == [(False, False), (True, True)]


@pytest.mark.full
@pytest.mark.parametrize("fused", [None, True])
def test_adagrad_may_be_made_on_the_meta_device(ranks, fused):
    def run():
        for is_whole_step in (True, False):
            plain, model, x = seeded(wide_mlp).eval(), on_meta(wide_mlp).eval(), torch.randn(8, 130)
            ours, theirs = (
                torch.optim.Adagrad(each.parameters(), initial_accumulator_value=0.5, fused=fused)
                for each in (model, plain)
            )
            compiled = eager_ranks(regression_step if is_whole_step else model, pins={"*0.weight": "S1"})
            torch.manual_seed(0)
            for _ in range(2):
                loss = compiled(model, ours, x) if is_whole_step else regression_step(compiled, ours, x)
                assert_close(loss, regression_step(plain, theirs, x))
            assert_same_state((model, ours), (plain, theirs))
            assert type(ours.state[model[0].weight]["sum"]) is ShardedTensor

    ranks(2, run, timeout=120)


def test_adagrad_from_the_meta_device_can_be_saved_before_its_first_step(tmp_path):
    model, other = on_meta(lambda: nn.Linear(2, 2)), nn.Linear(2, 2)
    optimizer = torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.5)
    sw.save(tmp_path, model=sw.materialize(model), optimizer=optimizer)
    sw.load(tmp_path, model=other, optimizer=(loaded := torch.optim.Adagrad(other.parameters())))
    assert loaded.state[other.bias]["sum"].tolist() == [0.5, 0.5]


def test_initialisers_see_a_tensors_attributes():
    model = on_meta(lambda: nn.Linear(2, 2))
    model.bias.start = 3
    sw.materialize(model, lambda module: module.bias.fill_(module.bias.start))
    assert model.bias.tolist() == [3, 3] and model.bias.start == 3


def test_ranks_that_build_different_models_are_told(ranks):
    def run():
        with pytest.raises(sw.RankError, match=r"weight: torch.float32\[2, 3\] on the meta device on rank 0"):
            sw.materialize(nn.Linear(3 + dist.get_rank(), 2, device="meta"))

    ranks(2, run)


@pytest.mark.parametrize("size", [2, 3])
def test_build_sharded_runs_the_constructor(ranks, size):
    def run():
        expected = seeded(SetInConstructor)
        torch.manual_seed(dist.get_rank())
        with sw.build_sharded():
            model = SetInConstructor()
        assert_close(sw.gather(model), expected.state_dict(), **EXACT)
        assert torch.equal(model.mask, expected.mask) and held_fraction(model) < 1.05 / size
        assert all(isinstance(p, nn.Parameter) and p.requires_grad for p in model.parameters())
        assert type(nn.Linear(200, 200).weight) is nn.Parameter

    ranks(size, run)


@pytest.mark.parametrize("pins", [{"*.0.weight": "S1", "*.3.weight": "S0"}, {"model.*": "R"}], ids=["split", "whole"])
def test_the_first_call_initialises_and_the_plan_is_free(ranks, pins):
    def run():
        plain, model = seeded(wide_mlp), on_meta(wide_mlp)
        ours, theirs = [(each, torch.optim.SGD(each.parameters(), 0.1, 0.9)) for each in (model, plain)]
        step, x = eager_ranks(regression_step, pins=pins), torch.randn(8, 130)
        torch.manual_seed(0)
        for _ in range(2):
            assert_close(step(*ours, x), regression_step(*theirs, x))
        assert_same_state(ours, theirs)
        assert trace_count(step) <= 2  # With and without optimizer state, but never on meta tensors.
        assert not any(getattr(p, "is_unplanned", False) for p in model.parameters())
        return getattr(model[0].weight, "local", model[0].weight).shape

    assert ranks(2, run) == [(131, 130 if "model.*" in pins else 65)] * 2


def test_the_simulator_initialises_too_but_planning_does_not():
    model, step, x = on_meta(wide_mlp), simulated(lambda model, x: model(x).detach()), torch.randn(4, 130)
    step.plan(model, x)
    assert model[0].weight.is_meta
    assert_close(seeded(lambda: step(model, x)), seeded(wide_mlp)(x))


def test_a_call_refuses_a_meta_tensor_that_nothing_fills():
    model = on_meta(lambda: nn.Linear(2, 2))
    step = eager_ranks(regression_step)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    optimizer.state[model.weight]["momentum_buffer"] = torch.ones_like(model.weight)
    with pytest.raises(sw.CaptureError, match=r"momentum_buffer is on the meta device.*sw\.materialize"):
        step(model, optimizer, torch.ones(1, 2))
    with pytest.raises(sw.Error, match=r"'momentum_buffer' of SGD was made on the meta device"):
        optimizer.step()
    model.shift = nn.Parameter(torch.zeros(2, device="meta"))
    with pytest.raises(sw.CaptureError, match=r"model\.shift is on the meta device, and no initialiser"):
        step(model, torch.optim.SGD(model.parameters()), torch.ones(1, 2))


def test_only_a_tensor_or_two_is_whole_at_a_time(ranks):
    def build():
        return nn.Sequential(*(nn.Linear(128, 128) for _ in range(6)))

    def run():
        wholes, most, assign = [], [], WorkingSet.add

        def add(bench, draft, needed):
            assign(bench, draft, needed)
            wholes.append(draft)
            most.append(sum(each.whole is not None and each.whole.ndim == 2 for each in set(wholes) - {draft}))

        with mock.patch.object(WorkingSet, "add", add):
            sw.materialize(on_meta(build), lambda module: [p.mul_(2) for p in module.parameters()])
            with sw.build_sharded():
                build()
        return len(most) >= 18, max(most)

    assert ranks(2, run) == [(True, 1)] * 2


def test_a_unplanned_split_does_not_bind_the_planner(ranks):
    def run():
        slow_links = sw.Hardware(flops=1e12, memory_bandwidth=1e12, link_bandwidth=1e3, link_latency=1)
        model = sw.materialize(on_meta(wide_mlp))
        assert held_fraction(model) < 0.6
        sw.compile(lambda model, x: model(x).sum().detach(), backend="eager", hardware=slow_links)(
            model, torch.ones(2, 130)
        )
        return held_fraction(model)

    assert ranks(2, run) == [1, 1]


def test_has_views_contract():
    tensor = torch.zeros(4)
    assert not has_views(tensor)
    view = tensor.detach()[1:]
    assert has_views(tensor)
    del view
    assert not has_views(tensor)
