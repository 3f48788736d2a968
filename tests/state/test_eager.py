"""Ordinary eager code on a sharded model gives one device's answer."""

import copy
import inspect
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from toys import batch, eager_ranks, mlp, regression_step

import shardwise as sw
from shardwise.comm import ops
from shardwise.tensor.gathered_ops import GatherCost
from shardwise.tensor.gradients import _SummingHook
from shardwise.tensor.sharded import ShardedTensor

PINS = {"0.weight": "S0", "0.bias": "S0", "2.weight": "S1"}
MESHES = [(2, None, PINS), (3, None, PINS), (4, sw.Mesh(2, 2), {"0.weight": "R,S0", "2.weight": "S0,S1"})]


def sharded(model, pins=PINS, mesh=None, x=None):
    module = eager_ranks(model, mesh, pins=pins)
    module(batch(0) if x is None else x)
    for name in pins:
        assert type(model.state_dict()[name]) is ShardedTensor
    return module


def gradients(model):
    return sw.gather([parameter.grad for parameter in model.parameters()])


def reads(model):
    w, other = model[0].weight, model[2].weight
    found = [model(batch(1)), w.sum(0), w[3], w[2:7, ::2] + 1, w.t() @ w, w.flip(0), w.softmax(0), other @ w]
    found += [w.sum(), w.mean(), w.abs().max(), w.min(), (w > 0).any(), w.isfinite().all(), w.std(), w.sort(0).values]
    found += [torch.cat([p.reshape(-1) for p in model.parameters()]), list(w.chunk(3)), w[w > 0], w[[1, 1, 8]]]
    found += [w.tolist(), w[1, 2].item(), float(f"{w[0, 0]:.3f}"), torch.equal(w, w.clone()), w * torch.arange(6)]
    found += [w.detach().view(torch.int32) >> 20, w.new_zeros(3), w[0].new_ones(2), torch.zeros_like(w[:2])]
    found += [torch.complex(w, w).conj() * 2, torch.complex(w, w).conj().imag + 1]
    return sw.gather([*found, copy.deepcopy(w.detach()[1]), torch.zeros(10, 6).copy_(w), w.to(torch.float64).T.clone()])


@torch.no_grad()
def writes(model):
    w, other = model[0].weight, model[2].weight
    row, flat = w[2], w.data.view(-1)
    w[7] = 1
    w.data[:, 1].mul_(3)
    w.mul_(0.5)
    flat[::5] += row.sum()
    row.add_(w[3])
    w.data.t_()[4] = 2
    w.index_add_(0, torch.tensor([1, 9]), torch.ones(2, 6))
    w.masked_fill_(w < -0.1, 0)
    torch.mul(w[:4].sum(1, keepdim=True), other.cumsum(1), out=other)
    torch._foreach_add_([w[0], other], [torch.ones(6), other.flip(0)])
    other.data = other.data * 2
    w.data = w.data.flip(1) + torch.ones(10, 6)
    return sw.gather([row, model])


@pytest.mark.full(but=["2"])
@pytest.mark.parametrize(("size", "mesh", "pins"), MESHES, ids=["2", "3", "2x2"])
def test_reads_and_writes(ranks, size, mesh, pins):
    def run():
        model, plain = mlp(), mlp()
        module = sharded(model, pins, mesh)
        for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
            with mode():
                assert_close(reads(model), reads(plain))
        assert_close(writes(model), writes(plain))
        assert_close(module(batch(1)), plain(batch(1)))
        assert type(model[0].weight) is ShardedTensor

    ranks(size, run)


def test_the_fast_paths_gather_nothing(ranks):
    def run():
        _SummingHook.any_is_local = False  # Ranks are reused.
        model = mlp()
        module, optimizer = sharded(model), torch.optim.AdamW(model.parameters())
        average, before = copy.deepcopy(model), GatherCost.count
        for _ in range(2):
            (module(batch(0)).sum() + model[0].weight.square().sum()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        with mock.patch.object(ops, "begin", side_effect=AssertionError), torch.no_grad():
            optimizer.step()
            torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.1)
            model.load_state_dict(mlp(1).state_dict())
            model[0].weight.t()[3:].unbind()
        return GatherCost.count - before

    assert ranks(2, run) == [0, 0]


def test_eager_uses_of_parameters_train_and_leave_sharded_gradients(ranks):
    class Model(nn.Sequential):
        def encode(self, x):
            return self[1](self[0](x))

    def train(model, module):
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for loss_of in (
            lambda x: model.encode(x).square().sum() + model[2](x[:, :1].expand(8, 10)).sum(),
            lambda x: F.linear(module(x), model[2].weight.t()).sin().sum(),
            lambda x: torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).sum(),
        ):
            optimizer.zero_grad()
            loss_of(batch(1)).backward()
            optimizer.step()
        return sw.gather(model), gradients(model)

    def run():
        model, plain = Model(*mlp()), Model(*mlp())
        assert_close(train(model, sharded(model)), train(plain, plain))
        assert model[0].weight.grad.placement == model[0].weight.placement
        with pytest.raises(sw.RankError, match=rf"gradients of .* differ, in the backward at {__file__}"):
            model(batch(dist.get_rank())).sum().backward()

    ranks(2, run)


def by_assignment(average, p):
    average.data = 0.9 * average.data + 0.1 * p.data


def by_copy(average, p):
    average.data = p.data.clone()


def by_view(average, p):
    average.data = p.data[:].clone() if p.ndim == 1 else (p.data * 2).t().t()


AVERAGES = [by_assignment, by_copy, by_view, lambda average, p: average.data.mul_(0.9).add_(p.data, alpha=0.1)]


def test_averages_in_plain_and_sharded_copies(ranks):
    def train(model, module, early):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        copies = [copy.deepcopy(source) for source in (early, model) for _ in AVERAGES]
        ema = torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)
        swa = [torch.optim.swa_utils.AveragedModel(source, multi_avg_fn=ema) for source in (early, model)]
        for seed in range(2):
            regression_step(module, optimizer, batch(seed))
            for average, update in zip(copies, AVERAGES * 2, strict=True):
                list(map(update, average.parameters(), model.parameters()))
            for each in swa:
                each.update_parameters(model)
        assert {type(p) for average in copies[: len(AVERAGES)] for p in average.parameters()} == {nn.Parameter}
        return [average(batch(5)) for average in copies + swa]

    def run():
        model, plain = mlp(), mlp()
        assert_close(train(model, sharded(model), mlp()), train(plain, plain, mlp()))

    ranks(2, run)


def test_layers_are_initialised_anew_with_rank_0s_numbers(ranks):
    def initialise(model):
        nn.init.orthogonal_(model[2].weight)
        nn.init.trunc_normal_(model[0].weight, std=0.1)
        model[0].reset_parameters()
        model[2].bias.data.normal_()
        nn.init.uniform_(model[2].bias)

    def run():
        model, plain = mlp(), mlp()
        module = sharded(model)
        for each, seed in ((model, dist.get_rank()), (plain, 0)):
            torch.manual_seed(seed)
            initialise(each)
        assert_close(module(batch(0)), plain(batch(0)))
        assert_close(sw.gather(model), plain.state_dict())

    ranks(2, run)


@pytest.mark.full
@pytest.mark.parametrize("block", [sw.gathered, lambda model: torch.no_grad()], ids=["gathered", "sharded"])
def test_a_vocabulary_grows_and_training_goes_on(ranks, block):
    def train(model, module, block):
        for size in (20, 24):
            with block(model):
                torch.manual_seed(1)
                model.resize_token_embeddings(size)
            tokens = torch.arange(size - 8, size).view(2, 4)
            module(input_ids=tokens, labels=tokens).loss.backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
            model.zero_grad()
        return sw.gather(model)

    def run():
        import transformers

        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=0, n_head=1, bos_token_id=0, eos_token_id=0)
        model = transformers.GPT2LMHeadModel(config).eval()
        plain, module = copy.deepcopy(model), eager_ranks(model, pins={"lm_head.weight": "S0"})
        ours = train(model, module, block)
        assert_close(ours, train(plain, plain, lambda model: torch.no_grad()))
        return model.lm_head.weight.local.shape

    assert ranks(2, run) == [(12, 8)] * 2


def test_batch_norm_updates_sharded_statistics(ranks):
    def run():
        model, plain = nn.BatchNorm1d(6), nn.BatchNorm1d(6)
        sharded(model, {"running_mean": "S0", "running_var": "S0", "weight": "S0"})
        plain(batch(0))
        assert_close((model(batch(1)), sw.gather(model)), (plain(batch(1)), plain.state_dict()))

    ranks(2, run)


def test_torchs_own_checkpoints(ranks, tmp_path):
    def run():
        model, other, plain = mlp(), mlp(1), mlp(2)
        sharded(model, {"0.weight": "S0/2", "2.weight": "S1"})
        sharded(other, {"0.weight": "S1", "2.bias": "S0"})
        dcp.save(model.state_dict(), checkpoint_id=tmp_path / "now")
        dcp.async_save(model.state_dict(), checkpoint_id=tmp_path / "later").result()
        for each, name in ((other, "now"), (plain, "later")):
            dcp.load(each.state_dict(), checkpoint_id=tmp_path / name)
            assert_close(sw.gather(each), mlp().state_dict())
        plain = mlp(3)
        plain.load_state_dict(model.state_dict())
        assert_close(plain.state_dict(), mlp().state_dict())

    ranks(3, run)


def test_a_rank_that_draws_into_a_sharded_tensor_alone_is_named_with_its_line(ranks):
    def run():
        module = sharded(model := mlp(), {"0.weight": "S0"})
        with pytest.raises(sw.RankError) as caught:
            module(batch(0)) if dist.get_rank() else model[0].weight.data.normal_()
        return str(caught.value), inspect.currentframe().f_lineno - 1

    for message, line in ranks(2, run):
        assert "eager aten.normal_" in message and f"{__file__}:{line}" in message


def test_costly_gathering_warns_once_with_the_line(ranks):
    def run():
        model = nn.Linear(6, 2**17)
        sharded(model, {"weight": "S0"})
        GatherCost.bytes, GatherCost.count, GatherCost.has_warned = 0, 0, False
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model.weight[0].sum()
            assert not caught
            for _ in range(30):
                model.weight[0].sum()
        return [(each.filename, each.lineno - inspect.currentframe().f_lineno) for each in caught]

    assert ranks(2, run) == [[(__file__, -1)]] * 2
