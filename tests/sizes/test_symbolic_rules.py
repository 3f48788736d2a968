"""Every strategy of every rule with symbolic sizes, against the whole operator at several of them."""

import functools

import pytest
import torch
from rules.calls import CALLS
from rules.kernel_calls import NOT_IN_CALLS

import shardwise as sw
from shardwise import testing
from shardwise.compiler.rules.factors import Factors, call_key
from shardwise.compiler.rules.rule import NODE_RULES, RULES
from shardwise.ir.execute import plain_operators, run_node
from shardwise.ir.layout.conditions import broken
from shardwise.ir.layout.sizes import at, sizes_in
from shardwise.trees import leaves, map_leaves


@functools.cache
def traced(name):
    op, *args = CALLS[name]
    tensors = [leaf.detach() for leaf in leaves(args) if torch.is_tensor(leaf)]
    places = map_leaves(args, torch.Tensor, lambda _: torch.Tensor)

    def call(tensors):
        given = iter(tensors)
        return op(*map_leaves(places, type, lambda _: next(given)))

    found = sw.compile(call, 1, dynamic=True)._programs.find_alone((tensors,), {})
    return call, found, found.trace.graph


def resized(tensor, shape):
    """By repeating it, so that indices stay in range."""
    for dim, size in enumerate(shape):
        tensor = (
            tensor.index_select(dim, torch.arange(size) % tensor.shape[dim]) if size != tensor.shape[dim] else tensor
        )
    return tensor


# They have the most dimensions, and so the most strategies.
SLOWEST = ("convolution", "grid sample", "group norm", "bilinear", "transposed", "einsum", "pooling")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.full) if name.endswith(SLOWEST) else name for name in CALLS]
)
def test_every_strategy_gives_the_whole_result_at_every_size(name):
    function, call, graph = traced(name)
    seen, tried = {name: symbol.seen for name, symbol in graph.symbols().items()}, []
    for more in (0, 1, 2):
        sizes = call.sizes | {name: size + more for name, size in seen.items()}
        values = dict(graph.constants)
        values |= {v: resized(x, at(v.shape, sizes)) for v, x in zip(graph.inputs, call.inputs(), strict=True)}
        own = [c for c in graph.conditions if seen.keys() >= {symbol.name for symbol in c.test.symbols}]
        try:
            expected = [x for x in leaves(function([values[v].clone() for v in graph.inputs])) if torch.is_tensor(x)]
        except RuntimeError:  # A repeated row makes a matrix singular.
            assert more
            continue
        if broken(own, sizes):
            continue
        with plain_operators():
            for node in graph.nodes:
                run_node(node, values, sizes)
            for node in {call_key(node): node for node in graph.nodes if node.values}.values():
                if any(sizes_in([value.shape for value in node.operands + node.values])):
                    tried += testing._check_node(node, factors_of(node), sw.Mesh(3), values, sizes)
        for value, whole in zip(graph.outputs, expected, strict=True):
            assert not testing._difference(values[value], whole, [])
    assert any("split and padded" in strategy for strategy in tried)


@functools.cache
def factors_of(node):
    return Factors(node, testing.rule_of(node))


def test_the_calls_reach_every_rule_with_a_symbol():
    nodes = [node for name in CALLS for node in traced(name)[2].nodes]
    reached = {str(n.op) for n in nodes if not n.values or any(sizes_in([v.shape for v in n.operands + n.values]))}
    ours = {op: rule for op, rule in (RULES | NODE_RULES).items() if rule.__module__.startswith("shardwise.")}
    missed = {rule.__qualname__ for rule in ours.values()} - {ours[op].__qualname__ for op in reached & ours.keys()}
    assert missed == NOT_IN_CALLS
