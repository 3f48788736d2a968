"""A recorded graph has no writes and no strides, yet does what the code did."""

import pytest
import torch
import torch.nn.functional as F
from plans import FREE_LINKS
from torch.testing import assert_close

import shardwise as sw
from shardwise._torch.tracing import schema_of
from shardwise.ir.builder import Builder, trace
from shardwise.ir.execute import run_node
from shardwise.ir.graph import TensorType, Value
from shardwise.ir.recorder import Untraceable

aten = torch.ops.aten
X = torch.arange(24.0).reshape(4, 6).sin()


def traced(function, x=X):
    return trace(function, (Value(TensorType.of(x)),), {})[0]


def assert_same(function, x=X):
    graph = traced(function, x)
    graph.verify()
    assert not any(schema_of(node.op).is_mutating for node in graph.nodes)
    tensors = {graph.inputs[0]: x} | graph.constants
    for node in graph.nodes:
        run_node(node, tensors)
    assert_close([tensors[value] for value in graph.outputs], list(function(x)))
    return graph


VIEWS = {
    "whole": lambda x: x,
    "reshape": lambda x: x.view(2, 2, 6).unsqueeze(0),
    "transpose": lambda x: x.t(),
    "slice of a permutation": lambda x: x.view(2, 3, 4).permute(2, 0, 1)[1::2, :, -2:],
    "select": lambda x: x[:, -1],
    "empty": lambda x: x[3:1],
    "piece": lambda x: x.split([1, 3])[1].unbind(1)[2],
    "diagonal": lambda x: x.diagonal(1),
    "windows": lambda x: x.unfold(1, 2, 3),
    "strided": lambda x: x.as_strided((2, 2), (7, 2), 3),
    "restrided": lambda x: x.as_strided((6, 1, 4), (1, 1, 6)),
    "bits": lambda x: x.view(torch.int32),
    "complex": lambda x: torch.view_as_complex(x.view(4, 3, 2)).conj(),
    "detached": lambda x: x.detach().data,
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_write_through_a_view_reaches_every_alias(name):
    def function(x):
        base = x.clone()
        earlier, copied, view = base.t()[1:], base.clone(), VIEWS[name](base)
        view.add_(1)
        base.mul_(2)
        return base, earlier, copied, view

    assert_same(function)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: torch.add(x[0], x[1], out=x[2]),
        lambda x: torch.sum(x, 0, out=x.new_empty(0)),
        lambda x: torch.max(x, 1, out=(x.new_empty(4), x.new_empty(4, dtype=torch.int64)))[1],
        lambda x: x[:2].copy_(torch.arange(6)),
        lambda x: x.add_(x.double()),
        lambda x: x.masked_fill_(x > 0, 2).clamp_(max=1),
        lambda x: x.t_().unsqueeze_(0)[0, 1].zero_(),
        lambda x: F.batch_norm(x[:2], x[2], x[3].abs_(), training=True),
    ],
)
def test_each_way_of_writing_has_a_pure_form(write):
    assert_same(lambda x: (write(base := x.clone()), base))


def test_a_write_that_eager_rejects_is_rejected():
    with pytest.raises(RuntimeError, match="cannot write"):
        traced(lambda x: x.long().add_(x))
    with pytest.raises(Untraceable, match="changes the shape of an argument"):
        traced(lambda x: x.t_())


def test_the_whole_memory_in_another_shape_is_an_ordinary_view():
    graph = assert_same(lambda x: [VIEWS["restrided"](x * 2)])
    assert {node.op for node in graph.nodes} == {aten.mul.Tensor, aten.reshape.default, aten.permute.default}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * torch.arange(5).max().item(),
        lambda x: x if torch.equal(torch.ones(3), torch.zeros(3).add_(1)) else -x,
        lambda x: x.split(torch.tensor([1, 1]).cumsum(0).add_(torch.tensor([0, 1])).tolist())[1],
        lambda x: x[:, torch.arange(6) % 2 == 0],
        lambda x: x[torch.ones(4, 6).tril() > 0],
        lambda x: x.index_put((torch.arange(4) > 1,), x[:2]),
        lambda x: x.repeat_interleave(torch.tensor([1, 0, 2, 1]), 0),
    ],
)
def test_values_that_no_input_reaches_can_be_read(function):
    assert_same(lambda x: [function(x)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.zeros(2).add_(x[0, 0]).sum().item(),
        lambda x: torch.tensor(1.0).copy_(x[0, 0]).item(),
        lambda x: torch.rand(()).item(),
    ],
)
def test_values_that_can_vary_cannot_be_read(function):
    with pytest.raises(RuntimeError, match="local_scalar_dense"):
        traced(function)


def test_fingerprints_tell_apart_all_that_changes_a_result():
    functions = [
        lambda x: x * 1,
        lambda x: x * 1.0,
        lambda x: x * -0.0,
        lambda x: x * 0.0,
        lambda x: x * torch.tensor([1.0]),
        lambda x: x * torch.tensor([2.0]),
        lambda x: x - x.sin(),
        lambda x: x.sin() - x,
    ]
    assert len({traced(function).fingerprint for function in functions}) == len(functions)
    assert traced(torch.sin).fingerprint == traced(lambda x: (x.cos(), x.sin())[1]).fingerprint
    assert traced(torch.sin).fingerprint != traced(torch.sin, X.double()).fingerprint


def test_a_builder_merges_views_and_keeps_numbers_apart():
    builder = Builder()
    x = builder.new_input(TensorType.of(X.long()))
    assert builder.inline(lambda x: x.t().t().view(-1).view(4, 6), x) is x
    assert builder.reshape(x, [24]) is builder.reshape(x, [24])
    assert [builder.inline(torch.mul, x, factor).dtype for factor in (1, 1.0)] == [torch.int64, torch.float32]


def test_known_values_that_repeat_along_a_huge_batch_are_worked_out_once():
    def function(x):
        positions = (torch.arange(6) % 4).expand(x.shape[0], 6)
        starts = (torch.diff(positions, prepend=positions[:, :1] - 1) != 1).cumsum(-1)
        down = positions[:3].cumsum(0) + torch.arange(3)[:, None]
        return x * starts[-1].sum().item() * down.sum().item()

    step = sw.compile(function, 1, backend="simulator", hardware=FREE_LINKS)
    assert torch.equal(step(torch.ones(5)), function(torch.ones(5)))
    assert step.plan(torch.empty(2**36, device="meta")).layouts == {"x": "R"}
