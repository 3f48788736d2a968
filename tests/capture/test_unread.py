"""A change that the step never reads causes no trace, and every way of reading one is noticed."""

import argparse
import configparser
import copy
import ctypes
import dataclasses
import functools
import inspect
import pickle
import random
import sys
import types
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from package.interpreted import interpreted
from plans import is_split
from torch import nn
from torch.testing import assert_close
from toys import assert_same_state, batch, eager_ranks, mlp, regression_step, simulated, trace_count

import shardwise as sw
from shardwise.frontend.guards import signature

X = batch(0)


@dataclasses.dataclass
class Settings:
    scale: int = 2
    epoch: int = 0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.settings, self.parser = mlp(), Settings(), configparser.ConfigParser()
        self.history, self.seen, self.last = [torch.ones(1)], 0, torch.zeros(3)
        self.by_name, self.names, self.counts = {}, set(), np.zeros(2)
        self.net.history = self.history
        self.shift = [1]  # After the others, so that what the trace knows by its index lies behind them.

    def forward(self, x):
        self.output = self.net(x) * self.settings.scale + self.shift[0]
        return self.output


CHANGES = {
    "a list of numbers": lambda model, n: model.history.append(n / 2),
    "a list of tensors": lambda model, n: model.history.append(torch.ones(n)),
    "a list of objects": lambda model, n: model.history.append(Settings(n)),
    "a new list": lambda model, n: setattr(model, "history", [[n]] * n),
    "a counter": lambda model, n: setattr(model, "seen", n),
    "a tensor's shape": lambda model, n: setattr(model, "last", torch.ones(n)),
    "a dict": lambda model, n: model.by_name.update({f"step {n}": [n]}),
    "a set": lambda model, n: model.names.add(n),
    "an array": lambda model, n: model.counts.fill(n),
    "new attributes": lambda model, n: setattr(model.net[0], f"note{n}", "text"),
    "a field beside one that is read": lambda model, n: setattr(model.settings, "epoch", n),
    "a library's object": lambda model, n: model.parser.add_section(str(n)),
    "a mode that nothing asks for": lambda model, n: model.train(n % 2 == 0),
    "what the step only assigns": lambda model, n: setattr(model, "output", str(n)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_an_attribute_that_is_never_read_may_change(name):
    model = Model()
    compiled = simulated(model, pins={"net.0.weight": "S0"})
    for n in range(1, 5):
        found = compiled(x := batch(n))
        assert_close(model.output, found)
        assert_close(found, model.net(x) * 2 + 1)
        CHANGES[name](model, n)
    assert compiled.plan(X).layouts["net.0.weight"] == "S0" and trace_count(compiled) == 1
    model.settings.scale, model.shift[0] = 3, 5
    assert_close(compiled(X), model.net(X) * 3 + 5)


def test_the_reason_for_a_trace_names_only_what_was_read():
    model = Model()
    compiled = simulated(model)
    for scale in (2, 3):
        model.history.append(scale)
        model.settings.scale = scale
        compiled(X)
    assert sw.stats(compiled).reasons == ["a change in settings.scale (from 2 to 3)"]


def test_a_list_that_grows_at_every_call_is_not_walked_again():
    model = Model()
    step = simulated(lambda model, x: model(x).sum())
    with mock.patch.object(signature, "PersistentPart", wraps=signature.PersistentPart) as walks:
        for _ in range(20):
            model.history.append(step(model, X))
    assert walks.call_count <= 4 and trace_count(step) == 1


def test_callbacks_and_assignments_reach_the_objects_of_this_call():
    def step(model, x):
        model.settings.latest = x.sum()
        sw.callback(lambda shift: shift.append(shift.pop()), model.shift)
        sw.callback(got.append, model.settings)

    got, step = sw.opaque([]), simulated(step)
    for n in range(3):
        model = Model()
        model.history += [[Settings()] for _ in range(n)]
        step(model, X + n)
        assert got[-1] is model.settings and model.shift == [1]
        assert_close(model.settings.latest, (X + n).sum())
    assert trace_count(step) == 1


WAYS_TO_READ = {
    "a computed name": lambda owner: getattr(owner, "".join(["le", "vel"])),
    "vars": lambda owner: sum(value for value in vars(owner).values() if type(value) is int),
    "a copy": lambda owner: copy.copy(owner).level,
    "a pickle": lambda owner: pickle.loads(pickle.dumps(owner)).level,
    "a format": lambda owner: int("{0.level}".format(owner)),  # noqa: UP030, UP032
    "object's own method": lambda owner: object.__getattribute__(owner, "".join(["le", "vel"])),
    "getattr_static": lambda owner: inspect.getattr_static(owner, "level"),
}


@pytest.mark.parametrize("make", [nn.Identity, nn.Module, Settings, argparse.Namespace, types.SimpleNamespace])
@pytest.mark.parametrize("name", WAYS_TO_READ)
def test_every_way_of_reading_an_attribute_is_noticed(name, make):
    def function(holder, x):
        return x * read(holder.inner)

    holder, read, step = nn.Identity(), WAYS_TO_READ[name], simulated(function)
    holder.inner = make()
    for level in (2, 3, 4):
        holder.inner.level = level
        assert_close(step(holder, X), function(holder, X))


def test_an_attribute_that_was_missing_or_that_another_path_reads_is_noticed():
    def function(model, x, reports):
        return x * getattr(model, "boost", 1) + (len(model.history) if reports else 0)

    model, step = Model(), simulated(function)
    for n in range(8):
        model.history.append(n)
        if n > 4:
            model.boost = n
        assert_close(step(model, X, n in (3, 7)), function(model, X, n in (3, 7)))
        assert trace_count(step) == [1, 1, 1, 2, 2, 3, 4, 5][n]


def test_what_an_unread_attribute_holds_may_be_read_by_another_way(monkeypatch):
    model, elsewhere = Model(), types.ModuleType("elsewhere")
    monkeypatch.setitem(sys.modules, "elsewhere", elsewhere)
    elsewhere.by_name, elsewhere.attributes = model.by_name, vars(model)
    model.tail = Settings(), model.history

    def function(model, x):
        import elsewhere

        return x * len(elsewhere.by_name) + elsewhere.attributes["seen"] + len(model.tail[1]) + model.tail[0].bonus

    step = simulated(function)
    monkeypatch.setattr(Settings, "bonus", 1, raising=False)
    for change in [
        lambda: None,
        lambda: model.by_name.update(a=1),
        lambda: setattr(model, "seen", 4),
        lambda: model.history.append(1),
        lambda: setattr(Settings, "bonus", 7),
    ]:
        change()
        assert_close(step(model, X), function(model, X))


def test_an_assignment_that_changed_nothing_at_first_is_still_made():
    def function(model, x):
        model.seen, model.settings.epoch = 0, 0
        return x + 1

    model, step = Model(), simulated(function)
    for n in range(3):
        model.seen = model.settings.epoch = n
        step(model, X)
        assert (model.seen, model.settings.epoch) == (0, 0)


@pytest.mark.parametrize("has_one_at_first", [False, True])
def test_an_unread_attribute_with_an_arguments_name_is_not_taken_for_it(has_one_at_first):
    class Keeping(nn.Linear):
        def forward(self, x):
            self.x = x
            return super().forward(x)

    layer = Keeping(6, 4)
    if has_one_at_first:
        layer.x = X
    compiled = simulated(layer)
    for seed in range(1, 6):
        assert_close(compiled(batch(seed)), nn.Linear.forward(layer, batch(seed)))
        assert_close(layer.x, batch(seed))
    assert trace_count(compiled) <= 1 + has_one_at_first


@functools.cache
def cached_settings():
    return {"scale": 1}


def test_an_attribute_that_a_cached_function_also_returns_is_followed():
    model, step = Model(), simulated(lambda model, x: x * cached_settings()["scale"])
    model.by_name = cached_settings()
    for scale in (1, 2):
        model.by_name["scale"] = scale
        assert_close(step(model, X), X * scale)


def test_a_write_to_one_object_does_not_hide_a_read_of_another_with_its_name():
    def exchange(written, read, x):
        written.scale = x
        return read.scale

    class Scaled(nn.Module):
        def forward(self, x):
            return x * exchange(settings, self.settings, x)

    settings, model = Settings(), Scaled()
    model.settings, compiled = Settings(), simulated(model)
    for scale in (2, 2, 2, 3):
        model.settings.scale = scale
        assert_close(compiled(X), X * scale)


def test_a_model_may_hold_an_object_whose_class_cannot_be_hooked():
    class Point(ctypes.Structure):
        _fields_ = (("x", ctypes.c_int),)

    model = mlp()
    model.point = Point()
    assert_close(simulated(model)(X), model(X))


def test_a_plan_serves_the_export_of_a_model_with_an_unread_tensor():
    model = mlp()
    model.example_input_array = torch.zeros(1, 6)
    with torch.no_grad(), interpreted() as path:
        sw.compile(model, plan=simulated(model, 1).plan(X)).export(path, X)
        assert_close(sw.load_program(path)(X), model(X))


def test_classes_are_left_as_they_were():
    model, before = Model(), [dict(vars(kind)) for kind in (Model, Settings, nn.Linear)]
    simulated(model)(X)
    with pytest.raises(sw.CaptureError):
        simulated(lambda model, x: model(x).numpy())(model, X)
    assert [dict(vars(kind)) for kind in (Model, Settings, nn.Linear)] == before


def test_arguments_and_entries_of_a_batch_that_the_code_never_reads_may_change():
    step = simulated(lambda given, index, name: given["x"] * given["scale"], pins={"given.x": "S0"})
    for n in range(4):
        given = {"x": X, "paths": [f"{n}.png"] * n, "scale": True if n < 3 else 3, "ids": np.arange(n)}
        assert_close(step(given, n, str(n)), X * given["scale"])
        assert trace_count(step) == 1 + n // 3
    assert is_split(step.plan(given, 0, ""))


@pytest.mark.parametrize(
    "function",
    [
        lambda given, again: given["x"] * len(given["name"]),
        lambda given, again: given["x"] * len(given.get("name")),
        lambda given, again: given["x"] * len(again["name"]),
        lambda given, again: given["x"] * sum(len(given[key]) for key in ["name"]),
        lambda given, again: given["x"] * len(locals()["given"]["name"]),
    ],
)
def test_every_way_of_reading_a_batchs_entry_is_noticed(function):
    step = simulated(function)
    for name in ("a", "bb"):
        assert_close(step(given := {"x": X, "name": name}, given), X * len(name))


def test_a_forward_that_looks_at_a_gradient_is_followed():
    class Curious(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (1 if self.weight.grad is None else 2)

    layer = Curious(6, 4)
    compiled = simulated(layer)
    for factor in (1, 2):
        assert_close(found := compiled(X), nn.Linear.forward(layer, X) * factor)
        found.sum().backward()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_recurrent_layer_is_traced_once(kind):
    for normed in (False, True):
        torch.manual_seed(0)
        layer, twin = kind(6, 4), kind(6, 4)
        twin.load_state_dict(layer.state_dict())
        if normed:  # Its forward then replaces the weight, and with it the weak references.
            nn.utils.weight_norm(layer, "weight_hh_l0"), nn.utils.weight_norm(twin, "weight_hh_l0")
        compiled = simulated(layer, pins={"weight_ih_l0": "S0"})
        for seed in range(5):
            for module in (compiled, twin):
                module(batch(seed, 2))[0].sum().backward()
            assert_close([p.grad for p in layer.parameters()], [p.grad for p in twin.parameters()])
            if seed == 2:
                settled = trace_count(compiled)
        assert trace_count(compiled) == settled and (normed or settled == 1)
        assert compiled.plan(batch(0, 2)).layouts["weight_ih_l0"] == "S0"
        assert_close(layer(X), twin(X))


def test_rank_0_alone_may_keep_a_history_on_the_model(ranks):
    def run():
        model, twin = Model(), Model()
        ours, theirs = ((each, torch.optim.AdamW(each.parameters())) for each in (model, twin))
        step = eager_ranks(regression_step, pins={"model.net.0.weight": "S0"})
        for seed in range(6):
            assert_close(loss := step(*ours, batch(seed)), regression_step(*theirs, batch(seed)))
            if dist.get_rank() == 0:
                model.history.append(loss)
        assert_same_state(ours, theirs)
        return model.net[0].weight.local.shape[0], sw.stats(step).traces, sw.stats(step).programs

    assert ranks(2, run) == [(5, 2, 1)] * 2  # The second trace is that with the optimizer's state.


@pytest.mark.filterwarnings("ignore:sw.compile has traced")
@pytest.mark.parametrize("seed", range(4))
def test_random_changes_and_reads_agree_with_eager(seed):
    def function(model, x, names):
        for name in names:
            x = x + len(repr(getattr(model, name, None))) if name != "settings" else x * model.settings.epoch
        return x

    generator, model, step = random.Random(seed), Model(), simulated(function)
    model.history.clear()
    changes = [change for name, change in CHANGES.items() if "tensor" not in name and "assigns" not in name]
    readable = ["history", "seen", "by_name", "names", "counts", "settings", "training", "missing"]
    paths = [tuple(generator.sample(readable, 2)) for _ in range(3)]
    for n in range(30):
        generator.choice(changes)(model, n)
        names = generator.choice(paths)
        assert_close(step(model, X, names), function(model, X, names))
