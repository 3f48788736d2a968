"""Eager optimizers, clipping and GradScaler work on the shards, a list at a time, and give one device's answer."""

import copy
import math
from collections import Counter
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn, optim
from torch.optim import swa_utils
from torch.testing import assert_close

import shardwise as sw
from shardwise.comm import ops
from shardwise.comm.job import current_job
from shardwise.ir.layout.text import parse_layout
from shardwise.tensor import foreach_batches
from shardwise.tensor.gathered_ops import GatherCost
from shardwise.tensor.optimizers import install_optimizer_hooks
from shardwise.tensor.place import place
from shardwise.tensor.sharded import Sharded, ShardedTensor
from shardwise.tensor.shards import Placement

# Even, uneven, empty on some ranks, in several boxes, and not split.
SHAPES = [(12, 6), (7, 5), (1, 5), (10, 3), (4,)]
LAYOUTS = {1: ["S0", "S1", "S0", "S0/2", "R"], 2: ["S0,S1", "R,S1", "S0,S0", "S0/2,R", "R,R"]}
on_meshes = pytest.mark.parametrize("mesh", [sw.Mesh(2), sw.Mesh(3), sw.Mesh(2, 2)], ids=["2", "3", "2x2"])


def models(mesh, copies=1, dtypes=(torch.float32,)):
    """A sharded list of parameters, and a plain one with the same values."""
    torch.manual_seed(0)
    plain = nn.ParameterList(torch.randn(shape, dtype=dtype) for dtype in dtypes for shape in SHAPES * copies)
    model = copy.deepcopy(plain)
    layouts = LAYOUTS[mesh.ndim] * copies * len(dtypes)
    wanted = [(p, parse_layout(text, tuple(p.shape), mesh)) for p, text in zip(model, layouts, strict=True)]
    place([(p, Placement.of(mesh, layout)) for p, layout in wanted], current_job())
    assert [type(p) is ShardedTensor for p in model[:5]] == [True, True, True, True, False]
    install_optimizer_hooks()
    return model, plain


def give_gradients(model, seed, change=lambda index, grad: None):
    """Each shard's padding holds NaN, so that any code that reads padding fails the test."""
    torch.manual_seed(seed)
    for index, p in enumerate(model):
        change(index, grad := torch.randn(p.shape, dtype=p.dtype))
        if type(p) is ShardedTensor:
            parts, grad = p.cut(grad).without_padding(), p.with_local(torch.full_like(p.local, math.nan))
            for target, part in zip(grad.without_padding(), parts, strict=True):
                target.copy_(part)
        p.grad = grad


@contextmanager
def counted():
    """Gives the number of collectives, the gathered bytes, and how often each operator met sharded tensors."""
    counts, before = SimpleNamespace(), GatherCost.bytes
    with (
        mock.patch.object(ops, "begin", wraps=ops.begin) as begin,
        mock.patch.object(Sharded, "run_operator", wraps=Sharded.run_operator) as run,
    ):
        yield counts
    counts.collectives, counts.gathered = begin.call_count, GatherCost.bytes - before
    counts.operators = Counter(call.args[0].overloadpacket.__name__ for call in run.call_args_list)


def gradients(model):
    return sw.gather([p.grad for p in model])


@pytest.mark.full(but=["2"])
@on_meshes
def test_clipping_30_tensors_takes_one_collective(ranks, mesh):
    def run():
        model, plain = models(mesh, copies=6)
        for seed, order in enumerate([2, 1, 3.5, 0, -1, math.inf, -math.inf]):
            for foreach in (None, True, False):
                for each in (model, plain):
                    give_gradients(each, seed)
                with counted() as counts:
                    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5, order, True, foreach)
                    nn.utils.clip_grad_value_(model.parameters(), 0.02, foreach)
                assert_close(norm, nn.utils.clip_grad_norm_(plain.parameters(), 0.5, order))
                nn.utils.clip_grad_value_(plain.parameters(), 0.02)
                assert counts.gathered == 0
                assert counts.collectives == (24 if foreach is False else 1)
                assert foreach is False or counts.operators.total() == 4
            assert_close(gradients(model), gradients(plain))

    ranks(mesh.size, run, timeout=120)


OPTIMIZERS = [optim.Adadelta, optim.Adagrad, optim.Adam, optim.AdamW, optim.Adamax, optim.ASGD, optim.NAdam]
OPTIMIZERS += [optim.RAdam, optim.RMSprop, optim.Rprop, partial(optim.SGD, lr=0.1, momentum=0.9)]
OPTIMIZERS += [partial(optim.Adam, amsgrad=True, maximize=True, weight_decay=0.1)]
FUSED = [partial(kind, fused=True) for kind in (optim.AdamW, optim.Adagrad, partial(optim.SGD, lr=0.1, momentum=0.9))]
LOOPS = [partial(optim.AdamW, foreach=False), partial(optim.AdamW, lr=torch.tensor(0.01))]
LOOPS += [partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True)]


@pytest.mark.full(but=["2"])
@on_meshes
def test_optimizers_neither_gather_nor_communicate(ranks, mesh):
    def run():
        for make in OPTIMIZERS + FUSED + LOOPS:
            model, plain = models(mesh, dtypes=(torch.float32, torch.float64))
            ours, theirs = make(model.parameters()), make(plain.parameters())
            for seed in range(2):
                for each in (model, plain):
                    give_gradients(each, seed)
                with counted() as counts:
                    ours.step()
                    ours.zero_grad(set_to_none=False)
                theirs.step()
                assert (counts.collectives, counts.gathered) == (0, 0), make
            on_lists = [name for name in counts.operators if name.startswith(("_foreach", "_fused"))]
            assert bool(on_lists) == (make not in LOOPS), make
            assert_close(
                sw.gather([model, ours.state_dict()["state"]]), [plain.state_dict(), sw.gather(theirs)["state"]]
            )
            assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]

    ranks(mesh.size, run, timeout=120)


def test_default_adamw_takes_lists_of_bounded_size_and_obeys_hooks(ranks):
    def halve_the_rate(optimizer, args, kwargs):
        (group,) = optimizer.param_groups
        group["lr"] /= 2

    def run():
        model, plain = models(sw.Mesh(2), copies=6)
        pairs, found = [(each, optim.AdamW(each.parameters(), 0.1)) for each in (plain, model)], []
        for _, optimizer in pairs:
            optimizer.register_step_pre_hook(halve_the_rate)
        share = sum(getattr(p, "local", p).nbytes for p in model)
        for limit in (share, share, share // 3):
            for each, optimizer in pairs:
                give_gradients(each, 0)
                with mock.patch.object(foreach_batches, "BATCH_BYTES", limit), counted() as counts:
                    assert optimizer.step(lambda: 7) == 7
            found.append(counts.operators)
        assert_close(sw.gather(model), plain.state_dict())
        assert all(name.startswith("_foreach") for name in found[1]) and found[1].total() < 10
        return [operators["_foreach_sqrt"] for operators in found]

    assert ranks(2, run, timeout=120) == [[1, 1, 3]] * 2


@on_meshes
def test_every_rank_skips_a_step_in_which_any_shard_overflows(ranks, mesh):
    def overflow(where, value, index, grad):
        if index == where:
            grad.view(-1)[-1] = value

    def run():
        for make in [optim.AdamW, *FUSED]:
            model, plain = models(mesh)
            runs = [(each, make(each.parameters()), torch.amp.GradScaler("cpu", 16.0)) for each in (plain, model)]
            for seed, (where, value) in enumerate([(None, 0), (0, math.inf), (2, math.nan), (4, -math.inf), (None, 0)]):
                for each, optimizer, scaler in runs:
                    scaler.scale(torch.ones(()))
                    give_gradients(each, seed, partial(overflow, where, value))
                    with counted() as counts:
                        if seed % 2:
                            scaler.unscale_(optimizer)
                        scaler.step(optimizer)
                        scaler.update()
                assert (counts.collectives, counts.gathered) == (1, 0)
            assert [scaler.get_scale() for *_, scaler in runs] == [2, 2]
            assert_close(sw.gather(model), plain.state_dict())

    ranks(mesh.size, run, timeout=120)


@on_meshes
def test_reductions_of_lists_with_mixed_dtypes(ranks, mesh):
    def reductions(tensors):
        return [torch._foreach_norm(tensors), torch._foreach_max(tensors), torch._foreach_powsum(tensors, 3)]

    def run():
        model, plain = models(mesh, dtypes=(torch.float32, torch.bfloat16, torch.float64))
        for each in (model, plain):
            give_gradients(each, 0, lambda index, grad: grad.sub_(5))
        with counted() as counts:
            ours = reductions([p.grad for p in model])
        assert_close(ours, reductions([p.grad for p in plain]))
        assert (counts.collectives, counts.gathered) == (3, 0)
        with counted() as counts:
            total = nn.utils.get_total_norm([p.grad for p in model])
        assert_close(total, nn.utils.get_total_norm([p.grad for p in plain]), rtol=1e-2, atol=0)  # bfloat16 rounds.
        assert (counts.collectives, counts.gathered) == (3, 0)  # Torch makes a list for each dtype.

    ranks(mesh.size, run, timeout=120)


def test_only_the_rows_that_do_not_line_up_are_gathered(ranks):
    @torch.no_grad()
    def work(model):
        tensors = [model[0], model[1][2:], model[2], model[4]]
        torch._foreach_addcmul_(tensors, tensors, tensors, torch.tensor([0.1, 0.2, 0.3, 0.4]))
        return [torch._foreach_mul(tensors, [1, 2, 3, 4]), torch._foreach_norm(tensors)]

    @torch.no_grad()
    def not_element_wise(model):
        square = model[0] * 1
        square.data = model[0] @ model[0].t()
        place([(square, Placement(sw.Mesh(2), parse_layout("S0", (12, 12), sw.Mesh(2))))], current_job())
        return [torch._foreach_mm([square], [square]), torch._foreach_mul([model[1]], model[0][3, 3])]

    def run():
        model, plain = models(sw.Mesh(2))
        with counted() as counts:
            ours = work(model)
        assert_close(sw.gather([ours, model]), [work(plain), plain.state_dict()])
        assert counts.gathered == 3 * model[1].nbytes
        square = plain[0].detach() @ plain[0].detach().t()
        if hasattr(torch, "_foreach_mm"):  # Torch 2.11 lacks it.
            assert_close(sw.gather(not_element_wise(model)), [[square @ square], [plain[1] * plain[0][3, 3]]])
        with pytest.raises(RuntimeError, match="same number of tensors"):
            torch._foreach_add([model[0], model[1]], [model[0]])

    ranks(2, run, timeout=120)


def test_averages_of_a_sharded_model_stay_on_the_shards(ranks):
    def run():
        for average_by in (None, swa_utils.get_ema_multi_avg_fn(0.5), swa_utils.get_swa_multi_avg_fn()):
            model, plain = models(sw.Mesh(3))
            theirs, ours = (swa_utils.AveragedModel(each, multi_avg_fn=average_by) for each in (plain, model))
            with counted() as counts, torch.no_grad():
                for _ in range(3):
                    for each, average in ((plain, theirs), (model, ours)):
                        torch._foreach_mul_(list(each), 1.5)
                        average.update_parameters(each)
            assert (counts.collectives, counts.gathered) == (0, 0)
            assert_close(sw.gather(ours), theirs.state_dict())

    ranks(3, run, timeout=120)


def test_a_nesterov_step_leaves_the_gradients_alone(ranks):
    def run():
        both = models(sw.Mesh(2))
        for model in both:
            optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True)
            for parameter in model.parameters():
                parameter.grad = parameter.detach() * 2
            optimizer.step()
        ours, theirs = ([[p.detach(), p.grad] for p in model.parameters()] for model in both)
        assert any(hasattr(parameter, "local") for parameter in both[0].parameters())
        assert_close(sw.gather(ours), theirs)

    ranks(2, run, timeout=120)
