"""Searches the source of a module's constructor for writes to tensors, whose values the meta device has not kept.

A meta tensor's version counter counts the writes to it, and `materialize` compares that count first. But a write
through `.data` is not counted, and a copied or replaced tensor starts a new count. What is found here can only make
`materialize` refuse a model. It never decides a value.
"""

import ast
import inspect
from collections.abc import Iterator
from functools import lru_cache
from operator import attrgetter
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

# Their layers are made to be built on the meta device, and have initialisers that we run.
_LIBRARIES = ("torch", "transformers", "peft", "shardwise")
_KEEP_VALUES = ("requires_grad_", "share_memory_", "detach_")  # In-place methods that change no values.


def is_from_library(function: object) -> bool:
    """Whether the function is defined in one of `_LIBRARIES`."""
    return str(getattr(function, "__module__", "")).partition(".")[0] in _LIBRARIES


class ConstructorWrite(NamedTuple):
    """A line of a constructor that seems to write to a tensor."""

    line: str  # As `file:line`.
    target: str  # The expression for the tensor, such as `self.head.weight`, or `p` in a loop.
    is_counted: bool  # Whether it advances the tensor's version counter.

    def may_reach(self, module: nn.Module) -> list[Tensor]:
        """Return the tensors that the line may have written to, when it ran in the constructor of `module`."""
        first, _, path = self.target.partition(".")
        if first == "self" and all(name.isidentifier() for name in path.split(".")):
            try:
                return [attrgetter(path)(module)]
            except AttributeError:  # The line was in a branch that did not run.
                return []
        last = path.rpartition(".")[2]
        named = [*module.named_parameters(), *module.named_buffers()]
        return [tensor for name, tensor in named if not last.isidentifier() or name.rpartition(".")[2] == last]


@lru_cache(maxsize=1024)
def writes_in_constructor(kind: type, repeated: frozenset[str]) -> list[ConstructorWrite]:
    """Find the writes in a class's `__init__`, and in the functions and methods that it refers to, at any depth.

    Methods named in `repeated` are skipped, since `materialize` runs those again. So is the code of `_LIBRARIES`.
    """
    waiting = [vars(base).get("__init__") for base in kind.__mro__]
    seen, writes = set(), []
    while waiting:
        function = waiting.pop()
        function = inspect.unwrap(function) if isinstance(function, (FunctionType, staticmethod)) else None
        if not isinstance(function, FunctionType) or function in seen or is_from_library(function):
            continue
        seen.add(function)
        for node in _nodes_of(function):
            line = f"{function.__code__.co_filename}:{getattr(node, 'lineno', 0)}"
            writes += [
                ConstructorWrite(line, ast.unparse(target), is_counted) for target, is_counted in _writes_in(node)
            ]
            if not (isinstance(node, ast.Attribute) and node.attr in repeated):
                waiting.append(_resolve_name(node, function, kind))
    return writes


def _nodes_of(function: FunctionType) -> Iterator[ast.AST]:
    """Return all nodes of the function's syntax tree, with the file's line numbers. Without source there are none."""
    try:
        lines, first = inspect.getsourcelines(function)
        is_indented = lines[0][0].isspace()
        # An indented function parses only inside a block. Either way, one line comes before it.
        tree = ast.parse("".join(["if True:\n" if is_indented else "\n", *lines]))
    except (OSError, SyntaxError):
        return iter(())
    return ast.walk(ast.increment_lineno(tree, first - 2))


def _resolve_name(node: ast.AST, function: FunctionType, kind: type) -> Any:
    """Return the object that `name`, `self.name` or `python_module.name` refers to in the function, or None."""
    match node:
        case ast.Name(id=name):
            return function.__globals__.get(name)
        case ast.Attribute(value=ast.Name(id="self"), attr=name):
            return inspect.getattr_static(kind, name, None)
        case ast.Attribute(value=ast.Name(id=owner), attr=name):
            holder = function.__globals__.get(owner)
            return vars(holder).get(name) if isinstance(holder, ModuleType) else None
    return None


def _writes_in(node: ast.AST) -> Iterator[tuple[ast.expr, bool]]:
    """Yield an expression for each tensor that one statement or call writes to, with whether the write is counted."""
    match node:
        case ast.Call(func=ast.Attribute(value=owner, attr=name), args=args) if _is_in_place(name):
            is_initialiser = ast.unparse(owner).rpartition(".")[2] == "init"
            yield from _written_tensor(args[0] if is_initialiser and args else owner, is_initialiser)
        case ast.Call(func=ast.Name(id=name), args=[first, *_]) if _is_in_place(name):  # An imported initialiser.
            yield from _written_tensor(first, True)
        case ast.Assign(targets=[ast.Attribute(value=owner) as target], value=ast.Call(func=maker)) if (
            ast.unparse(maker).rpartition(".")[2] == "Parameter" and ast.unparse(owner) != "self"
        ):  # It replaces a parameter of another layer.
            yield target, False
        case ast.Assign(targets=[target]) | ast.AugAssign(target=target) if _is_through_data(target):
            yield from _written_tensor(target, False)


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__") and name not in _KEEP_VALUES


def _is_through_data(target: ast.expr) -> bool:
    """Whether the expression is a tensor's `.data`, or an index into that."""
    while isinstance(target, ast.Subscript):
        target = target.value
    return isinstance(target, ast.Attribute) and target.attr == "data" and ast.unparse(target.value) != "self"


def _written_tensor(target: ast.expr, is_initialiser: bool) -> Iterator[tuple[ast.expr, bool]]:
    """Yield the tensor behind the target of a write, if it may be a module's, with whether the write is counted.

    A bare name is taken only where it is likely to be a parameter: in `p.data.zero_()`, but not in `mask.zero_()`.
    """
    is_counted = not _is_through_data(target)
    while isinstance(target, ast.Subscript):
        target = target.value
    if isinstance(target, ast.Attribute) and not is_counted:
        yield target.value, False
    elif isinstance(target, ast.Attribute) or (isinstance(target, ast.Name) and is_initialiser):
        yield target, True
