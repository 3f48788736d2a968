"""Whatever a trace depended on is followed, or traced again."""

import dataclasses
import functools
import gc
import importlib.util
import itertools
import math
import queue
import random
import threading
import types
import warnings
import weakref
from collections import OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from plans import FREE_LINKS, is_split
from torch import nn
from torch.testing import assert_close
from toys import batch, mlp, regression_step, simulated, split_rows, trace_count, train_both

import shardwise as sw

X = batch(0)
SCALE = 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x, c: x * c + 1 / c - (c**2 - x),
        lambda x, c: torch.add(x, x, alpha=c).clamp(min=-1, max=c),
        lambda x, c: (x.sum() * c, x.long() * c, x.bfloat16() / c, x.double().sum() + c, c * 2),
        lambda x, c: torch.where(x > c - 2, x, c) * torch.tensor(c) if isinstance(c, float) and c > 0 else None,
    ],
)
def test_a_float_argument_stays_live(function):
    step = split_rows(function, X, 1.0)
    for value in (1.0, 2.0, 3.0):
        assert_close(step(X, value), function(X, value))
    assert trace_count(step) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, c: x * math.sqrt(c),
        lambda x, c: x + 1 if c > 1.5 else x - 1,
        lambda x, c: nn.functional.leaky_relu(x, c)[: int(c)],
        lambda x, c: x * np.float32(c),
    ],
)
def test_a_float_that_python_reads_is_guarded(function):
    step = split_rows(function, X, 1.0)
    for value in (1.0, 2.0, 3.0, 1.0):
        assert_close(step(X, value), function(X, value))


def test_other_arguments_and_shapes_are_guarded():
    def function(x, how):
        return (x.int() * how[0]).sum(how[1]["dim"])

    step = split_rows(function, X, [1, {"dim": 0}])
    for x, how in [(X, [1, {"dim": 0}]), (X, [1, {"dim": 1}]), (X[:5], [True, {"dim": 1}]), (X.t(), [1.0, {"dim": 1}])]:
        assert_close(step(x, how), function(x, how))


def test_batches_of_8_8_and_5():
    batches = [batch(0), batch(1), batch(2, rows=5), batch(3)]
    step = simulated(regression_step, pins={"x": "S0"})
    train_both(step, regression_step, mlp(), lambda model: torch.optim.AdamW(model.parameters()), batches)


def test_closures_and_globals_are_followed(monkeypatch):
    offset, settings, table = torch.zeros(6), types.SimpleNamespace(power=2), np.ones(6, dtype=np.float32)

    def helper(x):
        return x * SCALE

    def function(x):
        return helper(x + offset) ** settings.power * torch.from_numpy(table)

    step = split_rows(function, X)
    assert_close(step(X), function(X))
    offset.add_(1)
    assert_close(step(X), function(X))
    offset = torch.full((6,), 5.0)
    assert_close(step(X), function(X))
    assert trace_count(step) == 1
    for change in (lambda: monkeypatch.setitem(globals(), "SCALE", 3), lambda: setattr(settings, "power", 3)):
        change()
        assert_close(step(X), function(X))
    table[0] = 7
    assert_close(step(X), function(X))


def test_a_key_that_is_renamed_is_followed():
    mode = {"add": True}
    step = split_rows(lambda x: x + 1 if "add" in mode else x - 1, X)
    assert_close(step(X), X + 1)
    mode["subtract"] = mode.pop("add")
    assert_close(step(X), X - 1)


def test_attributes_that_the_collector_does_not_list_are_followed(monkeypatch):
    model, listed = nn.LeakyReLU(0.1), gc.get_referents
    monkeypatch.setattr(gc, "get_referents", lambda *held: listed(*(each for each in held if each is not vars(model))))
    step = split_rows(lambda x: model(x), X)
    for model.negative_slope in (0.1, 0.5):
        assert_close(step(X), model(X))


def test_a_model_and_optimizer_in_a_closure_are_state():
    model, plain = mlp(), mlp()
    optimizer, plain_optimizer = (torch.optim.Adam(m.parameters()) for m in (model, plain))
    step = simulated(lambda x: regression_step(model, optimizer, x), pins={"model.0.weight": "S0"})
    for _ in range(3):
        assert_close(step(X), regression_step(plain, plain_optimizer, X))
    assert_close(model.state_dict(), plain.state_dict())
    assert is_split(step.plan(X))


@pytest.mark.parametrize("decorated", [False, True])
def test_a_trainer_is_followed_only_in_what_the_step_reads(decorated):
    class Trainer:
        def __init__(self):
            self.model, self.scale, self.steps_done = mlp(), 1, 0

        def scaled(self, y):
            return y * self.scale

        def evaluate(self, x):
            return self.scaled(self.model(x))

        compiled = simulated(evaluate, pins={"x": "S0"})

    trainer = Trainer()
    step = trainer.compiled if decorated else simulated(trainer.evaluate, pins={"x": "S0"})
    assert is_split(step.plan(X))
    for index in range(4):
        trainer.steps_done, trainer.scale = index, 1 + index // 2
        assert_close(step(X), trainer.evaluate(X))
    assert trace_count(step) == 2


def test_an_object_that_is_passed_on_is_followed_whole():
    class Batch:
        def __init__(self, x, power):
            self.x, self.power = x, power

    class Model(nn.Module):
        def forward(self, given):
            return given.x**given.power

    step = simulated(lambda model, given: model(given), pins={"given.x": "S0"})
    assert is_split(step.plan(Model(), Batch(X, 2)))
    for given in (Batch(X, 2), Batch(X + 1, 2), Batch(X, 3)):
        assert_close(step(Model(), given), given.x**given.power)
    assert trace_count(step) == 2


@pytest.mark.filterwarnings("ignore:sw.compile has traced")
def test_changes_to_a_module_are_followed():
    model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.LeakyReLU(0.1)).eval()
    compiled = simulated(model, pins={"input": "S0"})
    changes = [
        lambda: None,
        lambda: setattr(model[0], "weight", nn.Parameter(torch.randn(6, 6))),
        lambda: setattr(model[2], "negative_slope", 0.5),
        lambda: model[1].running_mean.add_(1),
        lambda: model.append(nn.Tanh()),
        lambda: model[0].register_forward_hook(lambda module, args, output: output * 2),
        compiled.train,
        compiled.eval,
        model.double,
    ]
    with torch.no_grad():
        for change in changes:
            change()
            x = X.to(model[0].weight.dtype)
            assert_close(compiled(x), model(x))
    assert list(compiled.state_dict()) == list(model.state_dict())
    assert not compiled.training and compiled.plan(x).layouts["input"] == "S0"


def test_evaluation_between_training_steps():
    def evaluate(model, x):
        model.eval()
        with torch.inference_mode():
            output = model(x)
        model.train()
        return output

    model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    train, test = split_rows(regression_step, model, optimizer, X), split_rows(evaluate, model, X)
    for count in (1, 2):
        assert is_split(train.check(model, optimizer, X).plan)
        train(model, optimizer, X)
        assert_close(test(model, X), evaluate(model, X))
        assert model.training and model[1].num_batches_tracked == count


def test_autocast_and_grad_mode_around_the_call_are_followed():
    model = mlp()
    compiled = simulated(model, pins={"input": "S0"})
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert compiled(X).dtype == torch.bfloat16
    with torch.inference_mode():
        assert_close(compiled(X), model(X))
        assert is_split(compiled.plan(X))


def test_assignments_in_the_step_happen_at_every_call():
    class Tracker(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(6))

        def forward(self, x, extras):
            self.total = self.total + x.sum(0) * extras.pop("weight")
            self.last = x.mean()
            self.eval()

    tracker = Tracker()
    compiled = simulated(tracker, pins={"x": "S0"})
    for count in (1, 2, 3):
        tracker.train()
        compiled(X * count, extras := {"weight": 1 / count})
        assert_close((tracker.total, tracker.last), (X.sum(0) * count, X.mean() * count))
        assert extras == {} and not tracker.training
    assert is_split(compiled.plan(X, {"weight": 1.0}))


def test_inputs_change_in_place():
    def function(x, y):
        before = x.clone()
        x[:, 1:3].mul_(2)
        y.copy_(before)
        return before

    ours, theirs = ([batch(0), batch(1).t().contiguous().t()] for _ in range(2))
    assert_close(split_rows(function, *ours)(*ours), function(*theirs))
    assert_close(ours, theirs)


def swapped(a, b):
    a.data, b.data = b.data, a.data


def lent_and_restored(a, b):
    own, a.data = a.data, b.data
    doubled, a.data = a * 2, own
    return doubled


def moved_by(a, b):
    before, a.data = a.data, a.data - b
    a.mul_(2)
    return a - before


def rebound_view(a, b):
    row = a[0]
    row.data = b[1]
    return row.add_(1) * 2


@pytest.mark.parametrize("function", [swapped, lent_and_restored, moved_by, rebound_view])
def test_assigning_data_leaves_the_old_memory_alone(function):
    ours, theirs = ([batch(0), batch(1)] for _ in range(2))
    step = simulated(function, pins={"a": "S0"})
    assert step.plan(*ours).layouts["a"] == "S0"
    for _ in range(2):
        assert_close((step(*ours), ours), (function(*theirs), theirs))


@pytest.mark.parametrize("make", [list, dict, set, OrderedDict, lambda: defaultdict(list)])
def test_an_empty_container_is_made_at_every_call(make):
    step = split_rows(lambda x: (x + 1, make()), X)
    first, second = step(X)[1], step(X)[1]
    assert first == second == make() and first is not second


@pytest.mark.parametrize(
    "hide",
    [
        lambda y: {"y": y}.values(),
        lambda y: (y + offset for offset in range(2)),
        lambda y: zip([y], "a", strict=True),
        lambda y: deque([y]),
        lambda y: types.MappingProxyType({"y": y}),
        lambda y: functools.partial(torch.add, y),
        lambda y: y.sum,
        lambda y: lambda: y,
        lambda y: (lambda held: lambda: held)([y]),
    ],
)
def test_a_result_that_cannot_be_rebuilt_is_refused(hide):
    with pytest.raises(sw.CaptureError, match="holds a traced tensor"):
        simulated(lambda x: hide(x + 1))(X)


def test_a_method_of_the_model_can_be_a_result():
    model = mlp()
    assert split_rows(lambda x: (x + 1, model.forward), X)(X)[1] == model.forward


def test_nested_results_are_rebuilt_at_every_call():
    pair = namedtuple("pair", "first second")

    @dataclasses.dataclass(frozen=True, slots=True)
    class Result:
        parts: list
        label: str

    def function(x):
        return Result([OrderedDict(a=x + 1), pair(x.max(0), None)], "done")

    step = split_rows(function, X)
    results = [step(x) for x in (X, X * 2)]
    for result, x in zip(results, (X, X * 2), strict=True):
        assert_close(result.parts, function(x).parts)
        assert result.label == "done" and result.parts[1].first.indices.shape == (6,)


def test_backward_continues_into_an_arguments_history():
    def function(x, w):
        (x @ w).square().sum().backward()

    grads = []
    for run in (
        function,
        split_rows(function, X * torch.ones(6, requires_grad=True), torch.ones(6, 2, requires_grad=True)),
    ):
        leaf, w = X.clone().requires_grad_(), torch.ones(6, 2, requires_grad=True)
        run(leaf.tanh(), w)
        run(leaf * 2, w)
        grads.append((leaf.grad, w.grad))
    assert_close(*grads)


def test_a_compiled_function_inside_another_is_part_of_it():
    inner = simulated(mlp())
    assert_close(split_rows(lambda x: inner(x).detach() * 2, X)(X), mlp()(X).detach() * 2)


def test_repeated_tracing_warns_once_with_the_cause():
    step = split_rows(lambda x, count: x * len(range(count)), X, 0)
    with pytest.warns(UserWarning, match="8 times.*change in count.*only in arithmetic") as caught:
        for count in range(12):
            step(X, count)
    assert len(caught) == 1 and caught[0].filename == __file__


def test_attributes_of_a_parameter_are_followed():
    def function(model, x):
        for parameter in model.parameters():
            parameter.last = x.sum() * getattr(parameter, "scale", 1)

    model = nn.Linear(6, 4)
    step = split_rows(function, model, X)
    for count, scale in enumerate([1, 2, 3], start=1):
        if scale > 1:
            model.weight.scale = scale
        step(model, X * count)
        assert_close((model.weight.last, model.bias.last), (X.sum() * count * scale, X.sum() * count))


def test_parameters_can_be_keys_and_members():
    model = nn.Linear(6, 4)
    averages, skipped = {p: torch.zeros_like(p) for p in model.parameters()}, {model.bias}

    def function(model, x):
        for parameter in model.parameters():
            if parameter not in skipped:
                averages[parameter].add_(parameter.detach() * x.sum())

    step = split_rows(function, model, X)
    step(model, X)
    skipped.clear()
    step(model, X)
    assert_close(list(averages.values()), [model.weight * X.sum() * 2, model.bias * X.sum()])
    with pytest.raises(sw.CaptureError, match="averages, whose keys are tensors"):
        simulated(lambda model: averages.update({model.bias: model.bias + 1}))(model)
    assert list(map(id, averages)) == list(map(id, model.parameters()))


@pytest.mark.parametrize(
    ("source", "draw"),
    [
        (itertools.count(), next),
        (iter(torch.utils.data.DataLoader(range(4))), next),
        ((index for index in range(4)), sum),
        (random.Random(0), lambda source: source.random()),
        (np.random.default_rng(0), lambda source: source.random()),
    ],
)
def test_what_would_advance_only_once_is_refused(source, draw):
    with pytest.raises(sw.CaptureError, match="would happen only once"):
        simulated(lambda x: x * draw(source))(X)
    assert_close(split_rows(lambda x: x * (source is not None), X)(X), X)


def test_a_cached_function_is_left_with_real_tensors():
    @functools.cache
    def ramp(size):
        return torch.arange(size) * 2

    step = split_rows(lambda x: x * ramp(6), X)
    assert_close(step(X), X * ramp(6))
    ramp(6).add_(1)
    assert_close(step(X), X * (torch.arange(6) * 2 + 1))


@torch.no_grad()
def test_a_hook_on_all_modules_is_followed():
    model = mlp()
    compiled = simulated(model, pins={"input": "S0"})
    before = compiled(X)
    with nn.modules.module.register_module_forward_hook(lambda module, _, y: y + 1 if module is model else y):
        assert_close(compiled.forward(X), before + 1)
    assert_close(compiled(X), before)
    assert is_split(compiled.plan(X))


def test_a_rule_that_is_corrected_takes_effect():
    @torch.library.custom_op("tests::corrected", mutates_args=())
    def total(x: torch.Tensor) -> torch.Tensor:
        return x.sum(0).square()

    total.register_fake(lambda x: x.new_empty(x.shape[1:]))
    step = split_rows(lambda x: total(x * 2), X)
    sw.rule(total)(lambda x: sw.Rule("a_->_"))
    with pytest.raises(sw.MismatchError):
        step.check(X)
    sw.rule(total)(lambda x: sw.Rule("__->_"))
    assert is_split(step.check(X).plan)


@pytest.mark.full
def test_the_disk_cache_never_serves_changed_code(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path))
    for body in ("x * 2", "x * 3", "x * torch.tensor([2.0])", "x * torch.tensor([3.0])"):
        exec(compile(f"def step(x): return {body}", "step.py", "exec"), names := {"torch": torch})
        assert_close(sw.compile(names["step"], hardware=FREE_LINKS)(X), names["step"](X))
    assert list(tmp_path.iterdir())


def changes_are_noticed(function, change):
    """One graph or not. The function is compiled before the change, and called three times around two of them."""
    step = simulated(function, fullgraph=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "sw.compile runs")
        for value in (2, 3):
            before = step(X)
            change(value)
            assert_close(step(X), function(X))
            assert not torch.equal(step(X), before)


def test_a_samplers_epoch_an_event_and_a_queue():
    sampler, event, jobs = torch.utils.data.DistributedSampler(range(4), 1, 0), threading.Event(), queue.Queue()
    changes_are_noticed(lambda x: x * sampler.epoch, sampler.set_epoch)
    changes_are_noticed(lambda x: x * event.is_set(), lambda n: event.clear() if n % 2 else event.set())
    changes_are_noticed(lambda x: x * jobs.qsize(), jobs.put)


@pytest.mark.parametrize("make", [list, lambda items: dict(enumerate(items)), np.array])
def test_one_item_of_a_vocabulary(make):
    table = make([1] * 50_257)
    changes_are_noticed(lambda x: x * int(table[40_000]), lambda n: table.__setitem__(40_000, n))


def test_a_cache_that_is_cleared_and_a_switch_of_torchs():
    levels = [1]
    level = functools.cache(lambda: levels[-1])
    changes_are_noticed(lambda x: x * level(), lambda n: (level.cache_clear(), levels.append(n)))
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        changes_are_noticed(lambda x: x * torch.get_num_threads(), torch.set_num_threads)
    finally:
        torch.set_num_threads(threads)


def test_what_a_weak_proxy_stands_for():
    model = mlp()
    model.gain, proxy = 1, weakref.proxy(model)
    changes_are_noticed(lambda x: proxy(x) * proxy.gain, lambda n: setattr(model, "gain", n))
    assert_close(simulated(lambda x: proxy(x))(X), model(X))


@pytest.mark.parametrize("folder", ["site-packages", "project"])
def test_where_a_file_is_installed_makes_no_difference(tmp_path, folder):
    (path := tmp_path / folder / "helpers.py").parent.mkdir()
    path.write_text("SCALES = {'a': 1}\ndef label(lr):\n    return f'lr {lr}', globals()['SCA' + 'LES']['a']\n")
    helpers = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location("helpers", path))
    spec.loader.exec_module(helpers)
    step = simulated(lambda x, lr: (x + 1, helpers.label(lr))[1])
    for lr, scale in ((0.1, 1), (0.2, 1), (0.2, 5)):
        helpers.SCALES["a"] = scale
        assert step(X, lr) == (f"lr {lr}", scale)
