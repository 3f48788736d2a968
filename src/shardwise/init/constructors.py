"""Reading a constructor's source for writes to tensors, which the meta device has forgotten.

A meta tensor counts the writes to it, and `materialize` compares that count first. But a write through `.data` is not
counted, and a copied or replaced tensor starts a new count. What is found here can only make `materialize` refuse a
model. It never decides a value.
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
_KEEP_VALUES = ("requires_grad_", "share_memory_", "detach_")


def is_from_library(function: object) -> bool:
    return str(getattr(function, "__module__", "")).partition(".")[0] in _LIBRARIES


class Write(NamedTuple):
    line: str  # As `file:line`.
    target: str  # The expression for the tensor, such as `self.head.weight`, or `p` in a loop.
    is_counted: bool  # Whether it adds to the tensor's count of writes.

    def may_reach(self, module: nn.Module) -> list[Tensor]:
        """The tensors that it may have written to, when it ran in the constructor of `module`."""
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
def writes_in_constructor(kind: type, repeated: frozenset[str]) -> list[Write]:
    """Those in the class's `__init__`, and in the functions and methods that it names, except the `repeated` ones."""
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
            writes += [Write(line, ast.unparse(target), is_counted) for target, is_counted in _written_by(node)]
            if not (isinstance(node, ast.Attribute) and node.attr in repeated):
                waiting.append(_named_by(node, function, kind))
    return writes


def _nodes_of(function: FunctionType) -> Iterator[ast.AST]:
    """There are none if the source cannot be read."""
    try:
        lines, first = inspect.getsourcelines(function)
        is_indented = lines[0][0].isspace()
        tree = ast.parse("".join(["if True:\n" if is_indented else "\n", *lines]))
    except (OSError, SyntaxError):
        return iter(())
    return ast.walk(ast.increment_lineno(tree, first - 2))


def _named_by(node: ast.AST, function: FunctionType, kind: type) -> Any:
    """What `name`, `self.name` or `python_module.name` stands for in the function, or None."""
    match node:
        case ast.Name(id=name):
            return function.__globals__.get(name)
        case ast.Attribute(value=ast.Name(id="self"), attr=name):
            return inspect.getattr_static(kind, name, None)
        case ast.Attribute(value=ast.Name(id=owner), attr=name):
            holder = function.__globals__.get(owner)
            return vars(holder).get(name) if isinstance(holder, ModuleType) else None
    return None


def _written_by(node: ast.AST) -> Iterator[tuple[ast.expr, bool]]:
    """The tensors that one statement or call writes to, each with whether the write is counted."""
    match node:
        case ast.Call(func=ast.Attribute(value=owner, attr=name), args=args) if _is_in_place(name):
            is_initialiser = ast.unparse(owner).rpartition(".")[2] == "init"
            yield from _written(args[0] if is_initialiser and args else owner, is_initialiser)
        case ast.Call(func=ast.Name(id=name), args=[first, *_]) if _is_in_place(name):  # An imported initialiser.
            yield from _written(first, True)
        case ast.Assign(targets=[ast.Attribute(value=owner) as target], value=ast.Call(func=maker)) if (
            ast.unparse(maker).rpartition(".")[2] == "Parameter" and ast.unparse(owner) != "self"
        ):  # It replaces a parameter of another layer.
            yield target, False
        case ast.Assign(targets=[target]) | ast.AugAssign(target=target) if _is_through_data(target):
            yield from _written(target, False)


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__") and name not in _KEEP_VALUES


def _is_through_data(target: ast.expr) -> bool:
    while isinstance(target, ast.Subscript):
        target = target.value
    return isinstance(target, ast.Attribute) and target.attr == "data" and ast.unparse(target.value) != "self"


def _written(target: ast.expr, is_initialiser: bool) -> Iterator[tuple[ast.expr, bool]]:
    """A bare name counts only where it is likely to be a parameter: in `p.data.zero_()`, but not in `mask.zero_()`."""
    is_counted = not _is_through_data(target)
    while isinstance(target, ast.Subscript):
        target = target.value
    if isinstance(target, ast.Attribute) and not is_counted:
        yield target.value, False
    elif isinstance(target, ast.Attribute) or (isinstance(target, ast.Name) and is_initialiser):
        yield target, True
