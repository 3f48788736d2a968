"""Symbolic numbers that remember their answers. Importing this file imports sympy, which is slow.

Behind each `SymInt` is a `SymNode`, and each sum or comparison of sizes is a call of one of its methods, which asks
sympy. A trace makes a few hundred different calls, each thousands of times. So here equal expressions share one node,
and a node keeps the result of each of its methods. A guard is added by the first call, and then holds for the rest.

Inductor's tracer must have seen how each size that it meets was computed. So what was computed while that tracer was
on, and what while it was off, are kept apart.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.sym_node import SymNode

_BINARY = ("add", "sub", "mul", "mod", "int_floordiv", "sym_max", "sym_min", "eq", "ne", "lt", "le", "gt", "ge")
_BINARY_LOGIC = ("and_", "or_", "sym_and", "sym_or")
_GUARDS: tuple[str, ...] = ("guard_bool", "guard_int", "expect_true", "guard_or_false", "guard_or_true")
if hasattr(SymNode, "guard_size_oblivious"):  # Newer releases have dropped it.
    _GUARDS += ("guard_size_oblivious",)
_OF_EXPRESSION = ("maybe_as_int", "str")
_OF_SIZES_AND_STRIDES = ("is_contiguous", "is_non_overlapping_and_dense")

_active_tracer = partial(torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.PROXY)


class SharedNode(SymNode):
    """The one node of a `NodeTable` that stands for its expression."""

    table: "NodeTable"
    answers: dict[Hashable, Any]

    def wrap_int(self, num: int) -> SymNode:
        constants = self.table.constants
        if type(num) is not int or num not in constants:
            constants[num] = self.table.share(super().wrap_int(num))
        return constants[num]


class NodeTable:
    """The shared nodes of one `ShapeEnv`. It keeps them alive, so their ids can serve as keys."""

    def __init__(self) -> None:
        self.constants: dict[int, SymNode] = {}
        self._nodes: dict[Hashable, SymNode] = {}

    def share(self, node: Any) -> Any:
        """Return the shared node with the same expression. Floats are not shared, since 0.0 equals -0.0."""
        if type(node) is not SymNode or node.pytype is float:
            return node
        key = node._expr, node.pytype, node.constant, _active_tracer()
        if key not in self._nodes:
            node.__class__ = SharedNode
            vars(node).update(table=self, answers={})
            self._nodes[key] = node
        return self._nodes[key]


def _remember_binary(name: str) -> Callable[..., Any]:
    compute = getattr(SymNode, name)

    def method(node: SharedNode, other: SymNode) -> Any:
        if type(other) is not SharedNode:
            return compute(node, other)
        key = name, id(other), _active_tracer()
        if key not in node.answers:
            node.answers[key] = node.table.share(compute(node, other))
        return node.answers[key]

    return method


def _remember_of_expression(name: str) -> Callable[..., Any]:
    compute = getattr(SymNode, name)

    def method(node: SharedNode) -> Any:
        # A node's expression changes only when one more symbol is replaced.
        key = name, len(node.shape_env.replacements)  # type: ignore[union-attr]
        if key not in node.answers:
            node.answers[key] = compute(node)
        return node.answers[key]

    return method


def _remember_guard(name: str) -> Callable[..., Any]:
    compute = getattr(SymNode, name)

    def method(node: SharedNode, file: str, line: int) -> Any:
        # An answer that was given while guards were suppressed has left no guard, so it must not serve other calls.
        key = name, node.shape_env._suppress_guards_tls()  # type: ignore[union-attr]
        if key not in node.answers:
            node.answers[key] = compute(node, file, line)
        return node.answers[key]

    return method


def _remember_of_sizes_and_strides(name: str) -> Callable[..., Any]:
    compute = getattr(SymNode, name)

    def method(node: SharedNode, sizes: list[SymNode], strides: list[SymNode]) -> Any:
        if any(type(each) is not SharedNode for each in [*sizes, *strides]):
            return compute(node, sizes, strides)
        is_quiet = node.shape_env._suppress_guards_tls()  # type: ignore[union-attr]
        key = name, is_quiet, _active_tracer(), *map(id, sizes), *map(id, strides)
        if key not in node.answers:
            node.answers[key] = node.table.share(compute(node, sizes, strides))
        return node.answers[key]

    return method


for _name in (*_BINARY, *_BINARY_LOGIC):
    setattr(SharedNode, _name, _remember_binary(_name))
for _name in _OF_EXPRESSION:
    setattr(SharedNode, _name, _remember_of_expression(_name))
for _name in _GUARDS:
    setattr(SharedNode, _name, _remember_guard(_name))
for _name in _OF_SIZES_AND_STRIDES:
    setattr(SharedNode, _name, _remember_of_sizes_and_strides(_name))
