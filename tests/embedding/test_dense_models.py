"""Tables beside a compiled dense model: the right answer, and both transfers hidden behind its work."""

import copy
import re
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch
from embedding_cases import HARDWARE, OneDevice, bags_of, one_of_each, own_batch, random_batches, rank
from torch import nn
from torch.testing import assert_close
from toys import eager_ranks, trace_count

import shardwise as sw
from shardwise.embedding import EmbeddingSequences, lookup
from tests.runtime.test_gradients_in_flight import EVENTS, noted_product
from tests.runtime.test_gradients_in_flight import train as train_step

OVERLAPPED = ["vectors leave", "bottom", "vectors arrive", "gradients leave", "bottom backward", "gradients arrive"]


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.bottom, self.top = nn.Parameter(torch.randn(6, 6)), nn.Linear(26, 1)

    def forward(self, counts, pooled):
        hidden = noted_product(counts, self.bottom, "bottom").tanh()
        pooled = pooled.wait() if isinstance(pooled, sw.comm.Pending) else pooled
        return self.top(torch.cat([hidden, pooled], 1)).square().sum()


def noting_transfers():
    def noted(method, event):
        return lambda *args: EVENTS.append(event) or method(*args)

    stack = ExitStack()
    for kind, what in ((lookup._VectorDelivery, "vectors"), (lookup._GradientDelivery, "gradients")):
        for method, verb in (("__init__", "leave"), ("finish", "arrive")):
            stack.enter_context(mock.patch.object(kind, method, noted(getattr(kind, method), f"{what} {verb}")))
    return stack


def train_beside_one_device(make_step, samples=(4, 4)):
    """Gives the events of the last step. Each batch has another number of ids."""
    tables = one_of_each(pooling="mean")
    bags, dense, plain_dense = bags_of(tables), Dense(), Dense()
    plain = OneDevice(tables, bags)
    sparse_optimizer, optimizer = (torch.optim.SGD(module.parameters(), 0.01) for module in (bags, dense))
    plain_optimizer = torch.optim.SGD([*plain.parameters(), *plain_dense.parameters()], 0.01)
    step, batches = make_step(dense, optimizer), [random_batches(tables, samples, seed) for seed in range(4)]
    upcoming = bags.prefetch(batches[0][rank()])
    for index in range(3):
        counts = torch.randn(sum(samples), 6, generator=torch.Generator().manual_seed(index))
        train_step(plain_dense, plain_optimizer, counts, torch.cat([plain(batch) for batch in batches[index]]))
        EVENTS.clear()
        with noting_transfers():
            pooled, upcoming = bags(upcoming), bags.prefetch(batches[index + 1][rank()])
            step(counts.split(samples)[rank()].clone(), pooled)
        sparse_optimizer.step()
        sparse_optimizer.zero_grad()
        assert_close((sw.gather(bags), sw.gather(dense)), (plain.state_dict(), plain_dense.state_dict()))
    return copy.copy(EVENTS)


@pytest.mark.parametrize("samples", [(4, 4), (7, 0)], ids=["even", "uneven"])
@pytest.mark.parametrize("compiles", ["step", "module"])
def test_under_sw_compile(ranks, compiles, samples):
    def make_step(dense, optimizer):
        compiled = eager_ranks(train_step if compiles == "step" else dense)

        def step(*parts):
            if compiles == "step":
                compiled(dense, optimizer, *sw.from_local(parts))
                assert trace_count(compiled) == 1
            else:
                train_step(compiled, optimizer, *sw.from_local(parts))

        return step

    for events in ranks(2, train_beside_one_device, make_step, samples):
        assert events == OVERLAPPED


@pytest.mark.full
def test_under_torch_compile(ranks):
    def make_step(dense, optimizer):
        compiled, calls = torch.compile(dense, fullgraph=True), []

        def step(counts, pooled):
            with torch.compiler.set_stance("fail_on_recompile" if calls else "default"):
                calls.append(compiled(counts, pooled).backward())
            for parameter in dense.parameters():
                parameter.grad = sw.comm.all_reduce(parameter.grad).wait()
            optimizer.step()
            optimizer.zero_grad()

        return step

    assert ranks(2, train_beside_one_device, make_step) == [OVERLAPPED] * 2


def test_padded_sequences_do_not_compile_again(ranks):
    def run():
        tables = one_of_each()
        sequences = EmbeddingSequences(tables, length=3, hardware=HARDWARE)
        total = eager_ranks(lambda vectors: vectors.sum(2).flatten(1), outputs="local")
        for seed in range(3):
            batch = own_batch(tables, seed)
            assert_close(total(sw.from_local(sequences(batch))), OneDevice(tables, sequences)(batch))
        return trace_count(total)

    assert ranks(2, run) == [1, 1]


class Whole(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.bags, self.dense = bags_of(tables), Dense()

    def forward(self, counts, batch):
        return self.dense(counts, self.bags(batch))


def test_a_model_that_holds_the_tables_beside_its_dense_part(ranks):
    def run():
        tables = one_of_each(12)
        model, batch, counts = Whole(tables), own_batch(tables, 0), torch.ones(4, 6)
        before, expected = sw.gather(model.bags), model(counts, batch)
        with pytest.raises(sw.CaptureError, match=r"bags holds sharded embedding tables.*only the dense part"):
            eager_ranks(model)(counts, batch)
        with pytest.raises(sw.CaptureError, match="weight of a sharded embedding table"):
            eager_ranks(lambda layer: layer[0].sum())(nn.ParameterList([model.bags.t1.weight]))
        total = eager_ranks(model.dense)(*sw.from_local((counts, model.bags(batch))))
        assert_close(total, sw.comm.all_reduce(expected).wait())
        model.dense = Dense()
        assert_close(sw.gather(model.bags), before, rtol=0, atol=0)
        with pytest.raises(Exception, match="Compile only the dense part"):
            torch.compile(model, backend="eager", fullgraph=True)(counts, batch)
        assert_close(torch.compile(model, backend="eager")(counts, batch), expected)

    ranks(2, run)


def test_the_manuals_example_runs(ranks):
    code = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs" / "embeddings.md").read_text(), re.S)[
        1
    ]

    def run():
        names = {}
        exec(code.replace("sw.compile(train_step)", "sw.compile(train_step, backend='eager')"), names)
        return names["loss"].item(), names["bags"].plan["item"].sharding

    first, second = ranks(2, run)
    assert first == second and first[0] < 0.3 and first[1] == "row"
