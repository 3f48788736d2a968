"""A trace and the other threads of its process leave each other alone."""

import itertools
import os
import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from plans import is_split
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from toys import batch, mlp, simulated, split_rows, trace_count, unseen

import shardwise as sw

X = batch(0)


class Meanwhile:
    """`pause()` lets another thread do `work`. The step sees only two numbers, so that is not a thing that it reads."""

    def __init__(self, work):
        (asked, ask), (done, finish) = self._pipes = os.pipe(), os.pipe()
        self.results = []

        def serve():
            while os.read(asked, 1):
                try:
                    self.results.append(work())
                finally:
                    os.write(finish, b".")

        self.pause = unseen(lambda: os.write(ask, b".") and os.read(done, 1))
        self._thread = threading.Thread(target=serve)

    def __enter__(self):
        self._thread.start()
        return self.pause, self.results

    def __exit__(self, *error):
        (asked, ask), others = self._pipes
        os.close(ask)
        self._thread.join()
        for end in (asked, *others):
            os.close(end)


@pytest.mark.parametrize("reentrant", [False, True])
def test_another_threads_random_numbers_stay_fresh(reentrant):
    def block(x):
        pause()
        return nn.functional.dropout(x)

    def function(x):
        x = x.abs().add(1).requires_grad_()
        y = checkpoint(block, x, use_reentrant=reentrant)
        pause()
        y.sum().backward()
        return y.detach(), x.grad

    with Meanwhile(lambda: int(torch.randint(2**62, ()))) as (pause, drawn):
        torch.manual_seed(0)
        for _ in range(2):
            step = split_rows(function, X)
        assert len(set(drawn)) == len(drawn) == 6
        y, grad = step(X)
    assert torch.equal(y != 0, grad != 0) and 0 < grad.count_nonzero() < grad.numel()


def test_draws_are_those_that_saved_plans_hold():
    step = split_rows(lambda x: x + torch.rand_like(x) + torch.rand_like(x), X)
    (trace,) = step._programs.traces._by_use
    seeded = torch.Generator().manual_seed(0x5EED_0F_7ACE)
    expected = [int(torch.randint(2**62, (), generator=seeded)) for _ in range(2)]
    assert [node.draw for node in trace.captured.graph.nodes if node.draw] == expected


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_another_thread_may_draw_and_the_step_may_not(draw):
    with Meanwhile(draw) as (pause, drawn):
        for _ in range(2):
            assert_close(split_rows(lambda x: pause() and x * 2, X)(X), X * 2)
        assert len(set(drawn)) == 2
        for function in (lambda x: x * draw(), lambda x: x * random.randint(0, 9), lambda x: x * np.random.randn()):
            with pytest.raises(sw.CaptureError, match="random numbers"):
                simulated(function)(X)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.requests, self.seen, self.scale = mlp(), [], set(), 1
        self.options = types.SimpleNamespace(verbose=False)

    def forward(self, x, pause):
        pause()
        self.evaluated = True
        return self.layers(x) * self.scale


@torch.no_grad()
def test_another_threads_writes_are_kept_and_not_repeated():
    model = Model()

    def write():
        if not model.requests:
            model.save_now = model.options.verbose = True
            model.requests.append("save")
            model.seen.add("save")

    compiled = simulated(model, pins={"x": "S0"})
    with Meanwhile(write) as (pause, _):
        assert_close(compiled(X, pause), model.layers(X))
        assert model.save_now and model.options.verbose and model.evaluated
        del model.save_now, model.evaluated
        model.options.verbose = False
        model.requests.append("wait")
        for _ in range(2):
            compiled(X, pause)
        assert is_split(compiled.plan(X, pause))
    assert not hasattr(model, "save_now") and not model.options.verbose and model.evaluated
    assert (model.requests, model.seen) == (["save", "wait"], {"save"})


@torch.no_grad()
def test_a_trace_that_saw_another_threads_write_is_not_kept():
    model, scales = Model(), iter([2, 1, 1])
    compiled = simulated(model, pins={"x": "S0"})
    with Meanwhile(lambda: setattr(model, "scale", next(scales))) as (pause, _):
        assert_close(compiled(X, pause), model.layers(X) * 2)
        model.scale = 1
        del model.evaluated
        assert_close(compiled(X, pause), model.layers(X))


def test_the_steps_own_writes_are_repeated_beside_other_threads():
    state = types.SimpleNamespace(flag=False, counts={}, row=[0])

    def function(x):
        state.flag, state.counts[len(x)], state.row[0] = True, 1, 1
        setattr(state, f"rows{len(x)}", True)
        return x * 2

    with Meanwhile(list):
        step = split_rows(function, X)
        for _ in range(2):
            assert vars(state) == {"flag": False, "counts": {}, "row": [0]}
            step(X)
            assert vars(state) == {"flag": True, "counts": {8: 1}, "row": [1], "rows8": True}
            state.flag, state.row[0] = False, 0
            del state.rows8, state.counts[8]
    assert trace_count(step) == 1


def test_another_thread_sees_the_real_model_and_data():
    model = mlp()
    model.data, model.order = X.clone(), itertools.count()

    def look():
        compiling = torch.compiler.is_compiling()
        return model(model.data[:2]), model[0].weight.sum().item(), next(model.order), bool(compiling)

    with Meanwhile(look) as (pause, seen):
        step = split_rows(lambda x: pause() and model(x) * 2, X)
        assert_close(step(X), model(X) * 2)
    assert_close(seen, [(model(X[:2]), model[0].weight.sum().item(), 0, False)])
    assert type(seen[0][0]) is torch.Tensor and trace_count(step) == 1


def test_work_that_the_step_gives_to_a_thread_is_never_stale():
    weight = torch.ones(6)

    def on_a_thread(work):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(work).result()

    step = simulated(lambda x: x * on_a_thread(lambda: weight * 2), fullgraph=False)
    with pytest.warns(UserWarning, match="as Python"):
        for factor in (4, 8):
            weight.mul_(2)
            assert_close(step(X), X * factor)
