"""`sw.callback`, `sw.opaque`, and text made from values."""

import functools
import logging

import pytest
import torch
from package.interpreted import program_for
from torch.testing import assert_close
from toys import batch, eager_ranks, mlp, simulated
from values.twins import PINS, loss_of, sgd, update

import shardwise as sw


class Log:
    def __init__(self):
        self.entries, self.count = [], 0

    def add(self, *args, **kwargs):
        self.entries.append((args, kwargs))
        self.count += 1


def logging_step(model, optimizer, log, x):
    loss = loss_of(model, x)
    sw.callback(log.add, model[0].weight, loss=loss.item())
    if loss.isfinite():
        update(optimizer, loss)
        sw.callback(functools.partial(log.add, [loss]), model[0].weight)
    sw.callback(lambda: log.add(loss.detach() * 2))


@pytest.mark.parametrize("mark", [sw.opaque, lambda log: log])
def test_callbacks_run_once_in_order_with_whole_values_as_they_were(ranks, mark):
    def run():
        class Copying(Log):
            def add(self, *args, **kwargs):
                super().add(
                    *torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.detach().clone(), args), **kwargs
                )

        ours, theirs = ((m, sgd(m), mark(Copying())) for m in (mlp(), mlp()))
        step = eager_ranks(logging_step, pins=PINS)
        step.check(*ours, batch(0))
        for x in [batch(0), batch(1), batch(2) / 0, *map(batch, range(6))]:
            step(*ours, x)
            logging_step(*theirs, x)
        assert_close(ours[2].entries, theirs[2].entries, equal_nan=True, rtol=1e-4, atol=1e-5)
        return sw.stats(step)

    assert ranks(2, run)[0].traces <= 5


def test_a_callback_goes_to_this_calls_object():
    step, logs = simulated(lambda log, x: sw.callback(log.add, x.sum().item())), [Log(), Log()]
    for n, log in enumerate(logs):
        step(log, torch.ones(2) * n)
    assert [log.entries for log in logs] == [[((0,), {})], [((2,), {})]] and sw.stats(step).traces == 1


def test_a_callback_waits_for_success_and_its_error_leaves_a_whole_step():
    seen = []

    def step(total, x, index):
        sw.callback(seen.append, x[index])
        total += 1
        sw.callback(lambda: 1 / (2 - len(seen)))

    compiled, total = simulated(step), torch.zeros(())
    compiled(total, torch.arange(3), torch.tensor([1]))
    with pytest.raises(IndexError):
        compiled(total, torch.arange(3), torch.tensor([3]))
    with pytest.raises(ZeroDivisionError):
        compiled(total, torch.arange(3), torch.tensor([2]))
    assert (seen, total) == ([1, 2], 2)


def test_outside_a_step_it_is_called_at_once():
    assert sw.callback((seen := []).append, 1) is None and seen == [1]
    with pytest.raises(TypeError, match="takes a function"):
        sw.callback(None)


def test_an_opaque_object_causes_no_trace_and_takes_no_traced_value():
    log = sw.opaque(Log())
    step = simulated(lambda x: sw.callback(log.add, x.sum()))
    for n in range(3):
        log.anything = object()
        step(torch.ones(2) * n)
    assert log.count == 3 and sw.stats(step).traces == 1
    with pytest.raises(sw.CaptureError, match=r"opaque object.*sw\.callback"):
        simulated(lambda x: log.add(x.sum().item()))(torch.ones(2))


def test_print_happens_at_every_call(capsys):
    def step(x, rate):
        print("sum", x.sum(), x.sum().item(), sep="|")
        print(x.max().item(), "at", rate, "%d" % 3)  # noqa: UP031
        if x.sum() > 1:
            print("large")

    compiled, texts = simulated(step, pins={"x": "S0"}), []
    for function in (compiled, step):
        for n in (0, 1, 2):
            function(torch.ones(2) * n, n / 2)
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] and sw.stats(compiled).traces == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x, rate: f"{x.sum().item():.2f}",
        lambda x, rate: str(x),
        lambda x, rate: "%.2f" % x.sum(),  # noqa: UP031
        lambda x, rate: logging.getLogger("values").warning("loss %s", x.sum()),
        lambda x, rate: logging.getLogger("values").warning("loss %f", x.sum().item()),
        lambda x, rate: print(len(f"{x.sum()}")),
    ],
)
def test_text_from_a_value_is_not_one_graph(function, caplog):
    with pytest.raises(sw.CaptureError, match=r"sw\.callback"):
        simulated(function)(torch.ones(2), 0.5)
    assert not caplog.text


def test_text_from_a_value_or_an_argument_is_this_calls():
    def step(x, rate):
        return f"{x.mean():.1f} {x.max().item()!r:>5}" if rate > 1 else f"rate {rate}"

    compiled = simulated(step, fullgraph=False)
    with pytest.warns(UserWarning, match="makes text from a value"):
        for n in range(5):
            assert compiled(torch.ones(2) * n, n / 2) == step(torch.ones(2) * n, n / 2)


def test_a_module_calls_back_from_its_forward():
    seen, model = [], mlp()
    model[0].register_forward_hook(lambda module, args, output: sw.callback(seen.append, output))
    module = simulated(model, pins={"0.weight": "S0"})
    for seed in range(4):
        module(batch(seed)).sum().backward()
    assert_close(seen, [mlp()[0](batch(seed)) for seed in range(4)])
    assert sw.stats(module).programs == 1 and sw.stats(module).traces <= 3


def test_a_package_refuses_a_callback():
    with pytest.raises(sw.CaptureError, match=r"callback at .*test_callbacks.py"):
        program_for(lambda x: sw.callback(print, x), torch.ones(2))
