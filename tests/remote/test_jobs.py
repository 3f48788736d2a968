import copy
import time

import pytest
import torch
import torch.distributed as dist
from package.interpreted import interpreted
from torch.testing import assert_close

import shardwise as sw


def train_step(model, optimizer, x):
    loss = (model(x) - x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def total(x):
    return sw.comm.all_reduce(torch.as_tensor(x)).wait().item()


def test_a_job_takes_each_workers_own_part_and_copies_of_the_rest(cluster):
    ranks, ten = cluster.submit(dist.get_rank), cluster[1].put(10)
    assert ranks.get() == [0, 1, 2] and ranks.owner is None and cluster.live_refs() == 4
    assert cluster.submit(lambda rank, ten, last: total(rank + ten) + last, ranks, ten, ranks.on(2)).get() == [35] * 3
    assert cluster[1].submit(lambda all: all, ranks).get() == [0, 1, 2] and not dist.is_initialized()


def test_a_compiled_step_trains_state_that_stays_sharded_on_the_workers(cluster):
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.Tanh(), torch.nn.Linear(12, 6))
    reference, model = torch.optim.AdamW(plain.parameters()), cluster.put(plain)
    optimizer = cluster.submit(lambda m: torch.optim.AdamW(m.parameters()), model)
    options = {"backend": "eager", "pins": {"model.0.weight": "S0"}, "hardware": sw.Hardware(1e9, 1e9, 1e9, 1e-6)}
    step = cluster.submit(sw.compile, train_step, **options)
    for index, x in enumerate(torch.randn(3, 6, 6)):
        assert_close(step(model, optimizer, cluster[index].put(x)).get(), [train_step(plain, reference, x)] * 3)
        with pytest.raises(ZeroDivisionError):  # The job is made anew, and the state outlasts that.
            cluster.submit(lambda: total(1 / dist.get_rank())).get()
    assert cluster.submit(lambda m: len(m[0].weight.local), model).get() == [4, 4, 4]
    assert_close(cluster.submit(sw.gather, model).on(0).get(), plain.state_dict())
    with pytest.raises(sw.Error, match=r"sw\.gather"):
        model.get()
    with pytest.raises(sw.Error, match="needs all of its ranks"):
        cluster[0].submit(lambda m: m[0].weight.norm(), model.on(0)).get()


@pytest.mark.parametrize("source", ["driver", "leaf", "history"])
def test_backward_through_a_sharded_module_counts_its_loss_once(cluster, source):
    plain, x = torch.nn.Linear(6, 6), torch.randn(6, 6, requires_grad=True)
    options = {"backend": "eager", "pins": {"weight": "S0"}, "hardware": sw.Hardware(1e9, 1e9, 1e9, 1e-6)}
    layer = cluster.submit(sw.compile, cluster.put(plain), **options)
    mine = x.detach().requires_grad_()
    given = mine if source == "driver" else cluster[1].submit(torch.clone if source == "history" else lambda t: t, mine)
    loss = layer(given).call("sum")
    with pytest.raises(sw.RankError, match="needs all workers"):
        loss.on(0).backward(retain_graph=True).result(60)
    loss.backward().result(60)
    plain(x).sum().backward()
    assert_close(mine.grad, x.grad)
    assert_close(cluster.submit(lambda m: sw.gather(m.weight.grad), layer).get(), [plain.weight.grad] * 3)


def test_backward_from_a_jobs_result_adds_up_over_workers(cluster):
    x = torch.ones(1, requires_grad=True)
    losses = cluster.submit(lambda x: sw.comm.all_reduce(x * dist.get_rank()).wait().sum(), x)
    losses.backward().result(60)
    assert x.grad.item() == 9


def test_a_worker_that_is_busy_or_idle_is_no_stall(cluster):
    environment = cluster.submit(lambda: __import__("os").environ)
    environment.call("update", SHARDWISE_TIMEOUT="0.5")
    cluster[1].submit(time.sleep, 1)
    late = cluster.submit(total, 1)
    environment.call("pop", "SHARDWISE_TIMEOUT")
    assert late.get() == [3, 3, 3]


def test_a_ref_feeds_a_compiled_or_loaded_program_on_one_worker_or_on_the_driver(cluster):
    layer, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
    options = {"backend": "eager", "hardware": sw.Hardware(1e9, 1e9, 1e9, 1e-6)}
    ref, failed = cluster[0].put(x), cluster[0].submit(lambda: {}["input"])
    function = sw.compile(lambda layer, batch: layer(batch["x"][0]), **options)
    with torch.no_grad(), interpreted() as path:
        function.export(path, layer, {"x": [ref]})
        assert_close(function(layer, {"x": [ref]}), layer(x))
        assert_close(sw.load_program(path)({"x": [ref]}), layer(x))
        with pytest.raises(KeyError, match="input"):
            function(layer, {"x": [failed]})
    stage, x = cluster[1].submit(sw.compile, copy.deepcopy(layer), **options), x.requires_grad_()
    cluster[2].submit(torch.sum, stage(x)).backward().result(60)
    assert_close(x.grad, layer.weight.sum(0).expand(4, 3))


def test_a_jobs_step_may_also_run_on_one_worker(cluster):
    step = cluster.submit(sw.compile, lambda x: x.sum(), backend="eager", hardware=sw.Hardware(1e9, 1e9, 1e9, 1e-6))
    x = torch.arange(6.0)
    for _ in range(2):
        assert step(x).get() == [15] * 3 and step.on(0)(x).get() == 15
