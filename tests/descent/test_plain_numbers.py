"""In a trace, a size or a number that was read behaves as a plain one."""

import json
import math
import numbers
import operator

import numpy as np
import pytest
import torch
from descent.pairs import on_the_simulator, warnings_of_descent
from torch.testing import assert_close
from toys import simulated, trace_count

IN_ONE_GRAPH = {
    "a negative power": lambda x, k, v: x * 2**-k,
    "a power of a negative number": lambda x, k, v: x * (-k) ** 2,
    "round": lambda x, k, v: (x * round(v), round(v, 1)),
    "divmod": lambda x, k, v: x * divmod(k, 2)[0] + divmod(-k, 2)[1] + divmod(v, 2)[1],
    "bits": lambda x, k, v: x * (k << 2 | 1) + (~k & 7 ^ k >> 1),
    "its class": lambda x, k, v: x * (isinstance(k, numbers.Integral) + 2 * isinstance(v, numbers.Real)),
    "its type": lambda x, k, v: x * ((type(k) is int) + 2 * (type(v) is float)),
    "math": lambda x, k, v: x / math.sqrt(k) + math.floor(v) + math.log2(k),
}
OTHERS = {
    "a rounded factor": lambda x, k, v: x * round(v, 1),
    "a key": lambda x, k, v: x * {3: 1, 4: 2, 5: 3}[k],
    "a member of a set": lambda x, k, v: x * (k in {3, 5}),
    "text": lambda x, k, v: x * len(f"{k * 3} {v}" + str(k) + json.dumps([k, v])),
    "NumPy": lambda x, k, v: x * float(np.sqrt(k) + np.array([k, v]).sum()),
    "methods": lambda x, k, v: x * (k.bit_length() + v.is_integer() + k.real + v.as_integer_ratio()[1] % 7),
    "a repeated list": lambda x, k, v: x * len([0] * k) + operator.index(k),
    "a huge int": lambda x, k, v: x * (k**40 % 11) + (k * 2**61 * 4) % 7,
    "a complex power": lambda x, k, v: x * abs((-v) ** 0.5),
    "sorting": lambda x, k, v: x * sorted([k, 4, v])[1],
    "a caught error": lambda x, k, v: x * inverse_or_zero(k - 4),
}


def inverse_or_zero(number):
    try:
        return 1 / number
    except ZeroDivisionError:
        return 0


def from_values(use):
    return lambda x: use(x, x[0].long().item(), (x[0] * 0.75).item())


def from_sizes(use):
    return lambda x: use(x, x.shape[0], x.shape[0] * 0.75)


def compare(compiled, function, is_by_size):
    for n in (3, 4, 5):
        x = torch.full((n if is_by_size else 4,), float(n))
        assert_close(compiled(x), function(x))


@pytest.mark.parametrize("source", [from_values, from_sizes])
@pytest.mark.parametrize("name", IN_ONE_GRAPH)
def test_common_uses_stay_in_one_graph(name, source):
    function = source(IN_ONE_GRAPH[name])
    compare(simulated(function, pins={"x": "S0"}), function, source is from_sizes)


@pytest.mark.parametrize("source", [from_values, from_sizes])
@pytest.mark.parametrize("name", OTHERS)
def test_any_other_use_is_right(name, source):
    function = source(OTHERS[name])
    with warnings_of_descent():
        compare(on_the_simulator(function), function, source is from_sizes)


@pytest.mark.parametrize("function", [lambda x: x / math.sqrt(x.shape[0]), lambda x: x.sum() / len(x)])
def test_a_size_in_math_or_len_needs_no_trace_for_each_value(function):
    step = simulated(function, dynamic=True, pins={"x": "S0"})
    compare(step, function, is_by_size=True)
    assert trace_count(step) == 1
