"""What _torch/symbols.py relies on. If a new torch breaks one of these, that file is the place to mend."""

from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from toys import unseen

from shardwise._torch.fake_results import FakeResults, RememberingFakeMode
from shardwise._torch.plain_numbers import passing_for_numbers
from shardwise._torch.symbols import Symbols, always_holds, hint_of
from shardwise._torch.tracing import new_fake_mode
from shardwise.ir.layout.conditions import broken
from shardwise.ir.layout.sizes import Size, Symbol, at

LENGTH = Size.of(Symbol("s0", 12, 12))


@pytest.mark.parametrize(
    "function",
    [
        lambda n: (n * n - 3) // 5 % 7,
        lambda n: torch.sym_max(n, 9) - torch.sym_min(n, 20),
        lambda n: n / 8 + torch.sym_float(n) ** 0.5,
    ],
)
def test_arithmetic_comes_back_as_ours_and_assumes_nothing(function):
    symbols = Symbols()
    size = symbols.untraced(function(symbols.traced(LENGTH)))
    assert [at(size, {"s0": n}) for n in (2, 12, 31)] == list(map(function, (2, 12, 31)))
    assert not symbols.conditions()


def test_a_comparison_leaves_a_condition_with_its_line():
    symbols = Symbols(lambda: "here")
    length = symbols.traced(LENGTH)
    assert hint_of(length) == 12 and always_holds(length >= 2) and not always_holds(length > 5)
    assert not symbols.conditions()
    assert length != 7
    conditions = symbols.conditions(only_for_values=True)
    assert broken(conditions, {"s0": 8}) is None and broken(conditions, {"s0": 7}).source == "here"


def test_a_convolution_assumes_nothing_for_the_choice_of_its_kernel():
    symbols = Symbols()
    with symbols.current(), FakeTensorMode(shape_env=symbols.env):
        result = torch.conv2d(torch.empty(symbols.traced(LENGTH), 3, 8, 8), torch.empty(4, 3, 1, 1))
    assert symbols.untraced(tuple(result.shape)) == (LENGTH, 4, 8, 8)
    assert all(broken(symbols.conditions(True), {"s0": n}) is None for n in (2, 16, 10**6))


def test_a_symbol_passes_for_an_int_only_in_the_users_code():
    length = Symbols().traced(LENGTH)
    with passing_for_numbers():
        assert isinstance(length, int) and f"{length}" == "12"
        assert not unseen(lambda: isinstance(length, int))()
    assert not isinstance(length, int)


def test_a_remembered_answer_leaves_the_same_conditions_as_a_fresh_one():
    symbols = Symbols()
    size = symbols.traced(Size.of(Symbol("s0", 8, 8)))
    assert (size * 3 + 1).node is (1 + 3 * size).node and (size > 4).node is (size > 4).node
    with symbols.env.suppress_guards():
        assert size > 4
    assert symbols.conditions() == []
    assert size > 4 and size > 4
    assert len(symbols.conditions()) == 1
    assert (size + 1).node.maybe_as_int() is None
    assert size == 8
    assert (size + 1).node.maybe_as_int() == 9


def test_remembered_fake_results_have_the_same_symbolic_shapes_and_strides():
    symbols = Symbols()
    rows = symbols.traced(Size.of(Symbol("s0", 8, 8)))
    mode = new_fake_mode(symbols.env)
    results, aten = FakeResults(mode), torch.ops.aten
    x = results.empty((rows, 6), None, torch.float32, torch.device("cpu"))

    def described(tensor):
        shares_memory = tensor.untyped_storage()._cdata == x.untyped_storage()._cdata
        return symbols.untraced([list(tensor.shape), list(tensor.stride()), tensor.storage_offset()]), shares_memory

    calls = [(aten.t.default,), (aten.sin.default,), (aten._unsafe_view.default, [2 * rows, 3])]
    calls += [(aten.select.int, 0, rows - 1), (aten.sum.dim_IntList, [1])]
    with mode:
        for op, *args in calls:
            fresh = results(op, (x, *args), {})
            conditions = symbols.conditions()
            with mock.patch.object(mode, "dispatch", wraps=mode.dispatch) as dispatch:
                remembered = results(op, (x, *args), {})
            assert op not in [call.args[0] for call in dispatch.call_args_list]
            assert described(remembered) == described(fresh) and symbols.conditions() == conditions


def test_inductors_tracer_sees_how_a_size_was_computed_that_was_remembered_before():
    symbols = Symbols(for_inductor=True)
    with RememberingFakeMode(shape_env=symbols.env):
        x = torch.empty(symbols.traced(Size.of(Symbol("s0", 8, 8))), 6)

    def function(x):
        return x.new_ones(x.shape[0] * 3 + 1), x.sin().view(x.shape[0] * 3, 2)

    function(x)
    traced = make_fx(function, tracing_mode="real")(x)
    assert [result.shape for result in traced(torch.ones(5, 6))] == [(16,), (15, 2)]
