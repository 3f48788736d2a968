"""Python that reads, branches on or keeps a size, or an int argument, gives what it gives in eager."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from plans import is_split
from torch import nn
from torch.testing import assert_close
from toys import simulated

import shardwise as sw

SHAPES = [(5, 6), (4, 9), (2, 2), (7, 7), (3, 12), (2, 5), (1, 4), (6, 1), (5, 6)]
TABLE = {f"{rows}x{length}": rows - length for rows, length in SHAPES}


# With how many traces serve the first six shapes.
def ends_of(numbers):
    return numbers.start, numbers.stop


FUNCTIONS = {
    "a mean, a flip and a softmax": (lambda x: (x.mean(1), x.flip(1), x.softmax(1), x.var()), 1),
    "arithmetic": (lambda x: x * x.shape[1] ** -0.5 + x.shape[0] / x.numel() - x.shape[1] // 2, 1),
    "positions": (lambda x: x + torch.arange(x.shape[1]) + torch.ones(x.shape[1], x.shape[1]).tril().sum(0), 1),
    "returned sizes": (lambda x: (x.sin(), x.shape, x.numel(), x.shape[1] / 2, {"rows": x.size(0)}), 1),
    "a branch": (lambda x: x * 2 if x.shape[1] > 6 else x - 1, 2),
    "parity": (lambda x: x.sin() if x.shape[1] % 2 else x.unflatten(1, (2, -1)).amax(1), 3),
    "two sizes compared": (lambda x: x @ x if x.shape[0] == x.shape[1] else x @ x.T, 2),
    "a slice that may be short": (lambda x: (x[:, :7].sum(1), x[:, -5:].sum(1)), 3),
    "padding to a multiple": (lambda x: F.pad(x, (0, -x.shape[1] % 4)).cumsum(1).sin(), None),
    "a loop over chunks": (lambda x: sum(x[:, i : i + 16].sum(1) * (i + 1) for i in range(0, x.shape[1], 16)), 1),
    "several chunks": (lambda x: sum(x[:, i : i + 4].sum(1) * (i + 1) for i in range(0, x.shape[1], 4)), None),
    "the end of a range": (lambda x: x * range(0, x.shape[1], 16).stop, 6),
    "the end of a range, in a call": (lambda x: sum(x * n for n in ends_of(range(0, x.shape[1], 16))), 6),
    "a loop": (lambda x: sum(x[:, i] * i for i in range(x.shape[1])), 6),
    "len": (lambda x: x.sum() / len(x), 1),
    "math": (lambda x: x / math.sqrt(x.shape[1]), 1),
    "text": (lambda x: x + TABLE[f"{x.shape[0]}x{x.shape[1]:d}"], 6),
    "its class": (lambda x: x + 1 if isinstance(x.shape[1], int) else x - 1, 1),
    "a key": (lambda x: x + {tuple(x.shape): 2}[x.shape[0], x.shape[1]], 6),
    "squeezing": (lambda x: x.squeeze() + 1, 1),
    "a value that follows from it": (lambda x: x * torch.arange(x.shape[1]).sum().item(), 6),
}


@pytest.mark.filterwarnings("ignore:sw.compile has traced")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_of_sizes(name):
    function, traces = FUNCTIONS[name]
    step = simulated(function, 3, pins={"x": "S1"}, dynamic=True)
    for count, shape in enumerate(SHAPES, 1):
        x = torch.randn(shape)
        found = step(x)
        assert_close(found, function(x))
        if count == 6:
            assert step.plan(x).layouts["x"] == "S1" and sw.stats(step).traces == (traces or sw.stats(step).traces)
    if name == "returned sizes":
        assert list(map(type, found[1:4])) == [torch.Size, int, float]


def test_stats_say_which_line_fixed_a_size():
    def step(x):
        return x.sum() / len(range(len(x)))

    compiled = simulated(step, dynamic=True)
    for rows in (4, 5):
        compiled(torch.ones(rows, 3))
    line = step.__code__.co_firstlineno + 1
    assert sw.stats(compiled).reasons == [
        f"a change in x.shape[0], since {__file__}:{line} was traced for x.shape[0] == 4"
    ]


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [(lambda x: x + len(json.dumps(x.shape[0] % 2)), {}, "JSON"), (lambda x: x + 1, {"pins": {"x": "S0/2"}}, "S0/2")],
)
def test_what_cannot_take_a_symbol_gets_a_program_for_each_shape(function, options, cause):
    step = simulated(function, **options)
    for rows in (4, 8, 12):
        assert_close(step(torch.ones(rows)), torch.full((rows,), 2.0))
    stats = sw.stats(step)
    assert stats.programs == 3 and "sizes cannot be variables" in stats.reasons[-1] and cause in stats.reasons[-1]


def test_an_error_at_one_size_does_not_fix_the_others():
    layer = nn.Conv1d(2, 2, 5)
    step = simulated(lambda x: layer(x), dynamic=True)
    step(torch.randn(2, 2, 9))
    with pytest.raises(sw.CaptureError, match=r"(?i)kernel size"):
        step(torch.randn(2, 2, 3))
    assert_close(step(x := torch.randn(3, 2, 11)), layer(x))
    assert sw.stats(step).programs == 1


def test_slices_of_longer_tensors_share_a_trace_and_writes_go_through():
    def step(x):
        x[:, 1:] += x.reshape(-1).sum()
        return x.T.contiguous()

    compiled = simulated(step, pins={"x": "R"}, dynamic=True)
    for total, length in [(20, 5), (20, 9), (13, 12), (31, 4)]:
        ours, theirs = (whole := torch.randn(3, total)), whole.clone()
        assert_close((compiled(ours[:, :length]), ours), (step(theirs[:, :length]), theirs))
    assert sw.stats(compiled).traces == 1


def test_a_stored_size_is_a_plain_number():
    def step(x, log):
        log["length"] = x.shape[1]
        return x + 1

    compiled = simulated(step, dynamic=True)
    for length in (3, 8):
        compiled(torch.ones(2, length), log := {})
        assert log == {"length": length} and type(log["length"]) is int
    assert sw.stats(compiled).traces == 1


def test_random_numbers_do_not_depend_on_the_mesh_or_on_sizes_being_symbols():
    steps = [simulated(lambda x: F.dropout(x), n, pins={"x": "S1"}, dynamic=d) for n, d in ((1, False), (3, True))]
    for shape in [(4, 7), (2, 2), (3, 9)]:
        results = [(torch.manual_seed(0), step(torch.ones(shape)))[1] for step in steps]
        assert torch.equal(*results)
    assert sw.stats(steps[1]).programs == 1


INTEGERS = {
    "a divisor": (lambda x, n: x.sum() / n, 2),
    "arithmetic": (lambda x, n: (x * (n + 1) / (n * x.shape[0]), n - 1, x.shape[1] * n, x.add(x, alpha=n)), 2),
    "ints stay ints": (lambda x, n: (x.long() * n + n, x.long() >= n, x.long() // n, torch.tensor(n) * 2), 2),
    "a narrow type": (lambda x, n: ((x > 0).byte() * n, (x > 0).byte() < n * 100, x.bfloat16() * n), 4),
    "a size": (lambda x, n: (x[:, :n].sum(), x[n % 3], x.new_ones(n), x.topk(n).values, x.repeat(n, 1)), 3),
    "a branch": (lambda x, n: x + 1 if n > 2 else x, 3),
    "a name": (lambda x, n: x + len(f"{'a' * n}{n}") + {f"k{i}": i for i in range(9)}[f"k{n}"], 4),
    "bits": (lambda x, n: x + (n & 1) + (1 << n), 4),
}


@pytest.mark.parametrize("name", INTEGERS)
def test_an_int_that_changes_stays_live(name):
    function, traces = INTEGERS[name]
    step, x = simulated(function, pins={"x": "S0"}), torch.randn(4, 6) * 4
    for n in (1, 2, 5, 3):
        assert_close(step(x, n), function(x, n))
    assert is_split(step.plan(x, 3)) and sw.stats(step).traces == traces
