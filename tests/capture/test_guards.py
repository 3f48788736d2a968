"""What a trace really read is guarded, wherever it lives and however the code reached it."""

import array
import configparser
import contextvars
import cProfile
import gc
import importlib
import os
import sys
import threading
import types
import weakref
from collections import ChainMap, UserList

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from toys import batch, mlp, regression_step, simulated, split_rows, trace_count

import shardwise as sw
from shardwise.frontend.guards.observed import IdentityTuple

X = batch(0)

PROJECT = {
    "__init__": "",
    "config": "X = 2\nSTEP = 0\nTABLE = {'x': [2]}\nclass Defaults:\n    scale = 2",
    "lazy": "X = 2",
    "state": "calls = 0",
    "steps": """
import functools
import importlib
import sys
import myproj.config
import myproj.state
import torch

SCALE = 2

class Helper:
    def __init__(self):
        self.scale = SCALE

    def __mul__(self, x):
        return x * self.scale

class Slotted:
    __slots__ = ["scale"]

def config():
    return myproj.config

def imported(x):
    import myproj.lazy
    return x * myproj.lazy.X

def imported_as(x):
    import myproj.lazy as lazy
    return x * lazy.X

def imported_from(x):
    from .lazy import X
    return x * X

def counting(x):
    myproj.state.calls += 1
    myproj.state.last = x.sum()
    return x * 2

@functools.cache
def unbounded(size):
    return torch.arange(size), torch.ones(size)

@functools.lru_cache(maxsize=2)
def bounded(size):
    return torch.arange(size), torch.ones(size)

dotted = lambda x: x * myproj.config.X
nested = lambda x: x * myproj.config.TABLE["x"][0]
of_class = lambda x: x * myproj.config.Defaults().scale
in_init = lambda x: x * Helper().scale
operator = lambda x: Helper() * x
returned = lambda x: x * config().X
computed = lambda x: x * getattr(myproj.config, "x".upper())
defaulted = lambda x: x * getattr(myproj.config, "NEW", 2)
by_name = lambda x: x * importlib.import_module("myproj." + "lazy".lower()).X
in_modules = lambda x: x * sys.modules["myproj.config"].X
by_globals = lambda x: x * globals()["scale".upper()]
slotted = lambda x: x * myproj.state.slotted.scale
masked = lambda x: x * myproj.state.mask
drawing = lambda x: x * next(myproj.state.numbers)
modelled = lambda x: myproj.state.step(myproj.state.model, myproj.state.optimizer, x)

myproj.state.slotted = Slotted()
myproj.state.slotted.scale = 2
""",
}


@pytest.fixture(params=["own"])
def myproj(request, tmp_path, monkeypatch):
    folder = tmp_path / request.param / "myproj"
    folder.mkdir(parents=True)
    for name, text in PROJECT.items():
        (folder / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(folder.parent)
    importlib.import_module("myproj.steps")
    yield sys.modules["myproj"]
    for name in [name for name in sys.modules if name.partition(".")[0] == "myproj"]:
        del sys.modules[name]


def assert_followed(function, change):
    step, before = split_rows(function, X), function(X)
    assert_close(step(X), before)
    assert trace_count(step) == 1
    change()
    assert not torch.equal(function(X), before)
    for _ in range(2):
        assert_close(step(X), function(X))
    assert trace_count(step) == 2


CHANGES = {
    "dotted": "myproj.config.X = 3",
    "nested": "myproj.config.TABLE['x'][0] = 3",
    "of_class": "myproj.config.Defaults.scale = 3",
    "in_init": "myproj.steps.SCALE = 3",
    "operator": "myproj.steps.Helper.__mul__ = lambda self, x: x + 1",
    "returned": "myproj.config.X = 3",
    "computed": "myproj.config.X = 3",
    "defaulted": "myproj.config.NEW = 3",
    "by_name": "myproj.lazy.X = 3",
    "in_modules": "myproj.config.X = 3",
    "by_globals": "myproj.steps.SCALE = 3",
    "slotted": "myproj.state.slotted.scale = 3",
    "imported": "myproj.lazy.X = 3",
    "imported_as": "myproj.lazy.X = 3",
    "imported_from": "myproj.lazy.X = 3",
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_projects_settings_are_followed(myproj, name):
    assert_followed(getattr(myproj.steps, name), lambda: exec(CHANGES[name], {"myproj": myproj}))


@pytest.mark.parametrize("myproj", ["site-packages"], indirect=True)
@pytest.mark.parametrize("name", ["dotted", "nested", "of_class", "in_init", "operator", "returned", "imported_from"])
def test_an_installed_packages_settings_are_followed(myproj, name):
    assert_followed(getattr(myproj.steps, name), lambda: exec(CHANGES[name], {"myproj": myproj}))


def test_what_the_step_does_not_read_may_change(myproj):
    step = split_rows(myproj.steps.dotted, X)
    for index in range(3):
        myproj.config.STEP, myproj.config.X = index, int("2")
        setattr(myproj.config, f"new{index}", index)
        assert_close(step(X), X * 2)
    assert trace_count(step) == 1


def test_each_value_of_a_setting_is_traced_once(myproj):
    step = split_rows(myproj.steps.dotted, X)
    for text in ["0.5", "1.5"] * 3:
        myproj.config.X = float(text)
        assert_close(step(X), X * float(text))
    assert trace_count(step) == 3


def test_the_warning_names_the_setting(myproj):
    step = split_rows(myproj.steps.dotted, X)
    with pytest.warns(UserWarning, match=r"change in myproj\.config\.X"):
        for myproj.config.X in range(3, 10):
            step(X)


def test_assignments_to_a_module_happen_at_every_call(myproj):
    step = split_rows(myproj.steps.counting, X)
    assert myproj.state.calls == 0 and not hasattr(myproj.state, "last")
    for count in (1, 2, 3):
        step(X * count)
        assert_close((myproj.state.calls, myproj.state.last), (count, X.sum() * count))


def test_a_tensor_that_is_replaced_again_and_again_is_followed(myproj):
    myproj.state.mask = torch.zeros(6)
    step = split_rows(myproj.steps.masked, X)
    for value in range(5):
        myproj.state.mask = torch.full((6,), float(value))
        assert_close(step(X), X * value)
    assert trace_count(step) == 2


def test_a_tensor_that_was_also_the_argument_once_is_not_taken_for_it(myproj):
    myproj.state.mask = X
    step = split_rows(myproj.steps.masked, X)
    for x in (X, X + 1):
        assert_close(step(x), x * X)


def test_a_model_and_optimizer_in_another_module_are_state(myproj):
    state, plain = myproj.state, mlp()
    state.model, state.step = mlp(), regression_step
    state.optimizer, optimizer = (torch.optim.Adam(model.parameters()) for model in (state.model, plain))
    step = split_rows(myproj.steps.modelled, X)
    for _ in range(3):
        assert_close(step(X), regression_step(plain, optimizer, X))
    assert_close(state.model.state_dict(), plain.state_dict())
    assert "myproj.state.model.0.weight" in step.plan(X).layouts


def test_an_iterator_in_another_module_is_refused(myproj):
    myproj.state.numbers = iter(range(9))
    with pytest.raises(sw.CaptureError, match="would happen only once"):
        simulated(myproj.steps.drawing)(X)


@pytest.mark.parametrize("name", ["unbounded", "bounded"])
def test_another_packages_cache_keeps_no_fake_tensor(myproj, name):
    def function(x):
        return x * getattr(myproj.steps, name)(6)[0]

    step = split_rows(function, X)
    assert_close(step(X), X * torch.arange(6))
    assert type(getattr(myproj.steps, name)(6)[0]) is torch.Tensor
    assert_close(step(X), function(X))
    assert trace_count(step) == 1


def parser():
    made = configparser.ConfigParser()
    made.read_string("[model]\nscale = 2")
    return made


def local():
    made = threading.local()
    made.scale = 2
    return made


def variable():
    made = contextvars.ContextVar("scale")
    made.set(2)
    return made


@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (parser, lambda c: c.getint("model", "scale"), lambda c: c.set("model", "scale", "3")),
        (lambda: parser()["model"], lambda c: int(c["scale"]), lambda c: c.update(scale="3")),
        (parser, lambda c: c.getint("model", "new", fallback=2), lambda c: c.set("DEFAULT", "new", "3")),
        (lambda: ChainMap({}, {"a": 2}), lambda c: c["a"], lambda c: c.update(a=3)),
        (lambda: UserList([2]), lambda c: c[-1], lambda c: c.append(3)),
        (lambda: array.array("i", [2]), lambda c: c[-1], lambda c: c.append(3)),
        (lambda: bytearray([2]), lambda c: c[-1], lambda c: c.append(3)),
        (lambda: (types.MappingProxyType(d := {"a": 2}), d.update), lambda c: c[0]["a"], lambda c: c[1](a=3)),
        (lambda: types.ModuleType("made"), lambda c: getattr(c, "a", 2), lambda c: setattr(c, "a", 3)),
        (lambda: lambda: None, lambda c: getattr(c, "a", 2), lambda c: setattr(c, "a", 3)),
        (local, lambda c: c.scale, lambda c: setattr(c, "scale", 3)),
        (variable, lambda c: c.get(), lambda c: c.set(3)),
        (lambda: torch.distributions.Normal(2, 1), lambda c: c.mean, lambda c: setattr(c, "loc", torch.tensor(3.0))),
    ],
)
def test_the_objects_of_libraries_are_followed(make, read, change):
    held = make()
    assert_followed(lambda x: x * read(held), lambda: change(held))


def test_a_buffers_first_attribute_is_followed():
    layer = nn.BatchNorm1d(6)
    assert_followed(lambda x: x * getattr(layer.running_var, "gain", 2), lambda: setattr(layer.running_var, "gain", 3))


def test_objects_are_compared_by_identity():
    items = (1, [], torch.ones(2))
    assert IdentityTuple(items).matches((*items,)) and IdentityTuple(()).matches(())
    assert not any(map(IdentityTuple(items).matches, [items[:2], (True, *items[1:]), (*items[:2], torch.ones(2))]))


def test_a_librarys_object_keeps_no_tensor_of_the_trace():
    held = torch.distributions.Bernoulli(torch.full((6,), 0.25))
    assert_close(split_rows(lambda x: x * held.logits, X)(X), X * torch.tensor(0.25).logit())
    assert type(held.logits) is torch.Tensor


@pytest.mark.parametrize("read", [lambda: os.getenv("A_SCALE", "2"), lambda: dict(os.environ).get("A_SCALE", "2")])
def test_the_environment_is_followed(read, monkeypatch):
    assert_followed(lambda x: x * int(read()), lambda: monkeypatch.setenv("A_SCALE", "3"))


@pytest.mark.parametrize(
    ("owner", "name", "patch"),
    [
        (nn.GELU, "forward", lambda self, x: x + 1),
        (nn.GELU, "__call__", lambda self, x: x + 1),
        (F, "gelu", lambda x, **options: x + 1),
        (torch, "cos", torch.sin),
        (torch.Tensor, "split", lambda self, *args: [self]),
    ],
)
def test_a_patched_function_is_followed(owner, name, patch, monkeypatch):
    layer = nn.GELU()
    patched = lambda: monkeypatch.setattr(owner, name, patch)  # noqa: E731
    assert_followed(lambda x: torch.cos(layer(x)).split(3, 1)[0], patched)


def test_a_trace_keeps_nothing_alive_once_it_is_dropped():
    model = mlp()
    step = split_rows(regression_step, model, torch.optim.Adam(model.parameters()), X)
    weight = weakref.ref(model[0].weight)
    del model, step
    gc.collect()
    assert weight() is None


def test_torchs_switches_are_followed():
    def attend(x):
        return F.scaled_dot_product_attention(*[x.view(8, 1, 3, 2)] * 3)

    step = split_rows(attend, X)
    with sdpa_kernel(SDPBackend.MATH):
        assert_close(step(X), attend(X))
    assert trace_count(step) == 2


def test_a_hook_on_all_optimizers_is_followed():
    model = mlp()
    optimizer, step = torch.optim.SGD(model.parameters(), 0.1), simulated(regression_step, pins={"x": "S0"})
    step(model, optimizer, X)
    register = sys.modules[torch.optim.Optimizer.__module__].register_optimizer_step_post_hook
    with register(lambda optimizer, *_: optimizer.param_groups[0]["params"][0].data.zero_()):
        step(model, optimizer, X)
    assert not model[0].weight.any()


@pytest.mark.parametrize(("debugs", "profiles"), [(True, False), (False, True), (True, True)])
def test_debuggers_and_profilers_see_the_trace_and_hide_nothing(myproj, debugs, profiles):
    function, lines, profile, earlier = myproj.steps.in_init, [], cProfile.Profile(), sys.gettrace()

    def debugger(frame, event, _):
        if frame.f_code.co_filename == function.__code__.co_filename:
            lines.append(event)
            return debugger

    step = split_rows(function, X)
    myproj.steps.SCALE = 3
    sys.settrace(debugger if debugs else earlier)
    try:
        profile.runcall(step.plan, X) if profiles else step.plan(X)
        assert sys.gettrace() is (debugger if debugs else earlier)
    finally:
        sys.settrace(earlier)
    assert ("line" in lines) == debugs
    assert (function.__code__ in [entry.code for entry in profile.getstats()]) == profiles
    myproj.steps.SCALE = 4
    assert_close(step(X), X * 4)


@pytest.mark.filterwarnings("ignore:sw.compile has traced")
def test_the_commonest_trace_outlives_a_rotation(monkeypatch):
    monkeypatch.setattr("shardwise.frontend.cache.MOST_TRACES", 3)
    step = split_rows(lambda x: x * 2, X, dynamic=False)
    for rows in [9, 8, 10, 8, 11, 8, 12, 8, 13, 8, 9, 8]:
        assert_close(step(batch(0, rows)), batch(0, rows) * 2)
    assert trace_count(step) == 7
