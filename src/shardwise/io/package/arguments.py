"""A call's arguments as named leaves, found in the same way at export and in a loaded program."""

import inspect
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.frontend.guards.namespaces import Attributes, Items, Namespace, attributes_of
from shardwise.frontend.guards.walk import MAX_ITEMS, TensorLike, digest, join
from shardwise.io.package.values import simplified
from shardwise.runtime.arguments.parts import Part

FLOAT = "a float"
STATE_OBJECTS = (torch.nn.Module, torch.optim.Optimizer)

# By path: a tensor's shape, with a symbol's name for each variable size; or nothing, for an int that stays live.
Variables = Mapping[str, Sequence[int | str]]

_NONE: Variables = MappingProxyType({})
_PLAIN = (type(None), bool, int, float, str)


class Leaves:
    """What nested containers and objects hold, by path. Classes do not count, so a dict can stand for a dataclass."""

    def __init__(self, named: Mapping[str, Any]) -> None:
        self.values: dict[str, Any] = {}
        self.namespaces: dict[str, Namespace] = {}
        for path, value in named.items():
            self._visit(path, value, ())

    def _visit(self, path: str, value: object, within: tuple[int, ...]) -> None:
        if isinstance(value, (Tensor, *_PLAIN, TensorLike, *STATE_OBJECTS)) and not isinstance(value, np.generic):
            self.values[path] = value
            return
        value = simplified(value)
        items: Any
        if isinstance(value, Mapping):
            self.namespaces[path] = value  # type: ignore[assignment]
            items = {key: item for key, item in attributes_of(value).items() if torch.is_tensor(item)} | dict(value)
        elif isinstance(value, (list, tuple)):
            items = dict(enumerate(value))
            if isinstance(value, list):
                self.namespaces[path] = Items(value)
        elif items := attributes_of(value):
            self.namespaces[path] = vars(value) if hasattr(value, "__dict__") else Attributes(value, items)
        else:
            self.values[path] = value
            return
        if len(items) + len(self.values) > MAX_ITEMS:
            raise ValueError(f"the arguments hold over {MAX_ITEMS:,} values, in {path}. Pass tensors instead.")
        if not items or id(value) in within:
            self.values[path] = ()
            return
        for key, item in items.items():
            self._visit(join(path, key), item, (*within, id(value)))

    def described(self, follows_gradients: bool, variables: Variables = _NONE) -> dict[str, str]:
        """All that the choice of a compiled variant depends on, but for floats' values and `from_local` rows."""
        return {path: describe(x, follows_gradients, variables.get(path)) for path, x in self.values.items()}


def describe(value: Any, follows_gradients: bool = False, pattern: Sequence[int | str] | None = None) -> str:
    if type(value) is int and pattern is not None:
        return "an int"
    if isinstance(value, float):
        return FLOAT
    if isinstance(value, np.ndarray):
        return f"a NumPy array of shape {list(value.shape)} with digest {digest(value)[-1].hex()[:16]}"
    if isinstance(value, (set, frozenset)):
        return f"{{{', '.join(sorted(map(repr, value)))}}}"
    if not is_tensor(value):
        return repr(simplified(value))
    if isinstance(value, Tensor) and (value.is_nested or value.layout != torch.strided):
        return "a sparse or nested tensor"
    sizes = list(map(str, value.shape))
    if pattern and len(pattern) == len(sizes):
        sizes = ["any" if isinstance(symbol, str) else size for symbol, size in zip(pattern, sizes, strict=True)]
    if type(value) is Part:
        sizes[value.dim] = "from_local"
    text = f"{str(value.dtype).removeprefix('torch.')}[{', '.join(sizes)}]"
    if value.device.type != "cpu":
        text += f" on {value.device.type}"
    if follows_gradients and value.requires_grad:
        is_leaf = getattr(value, "is_leaf", False)
        text += " that requires grad" if is_leaf else " with an autograd history"
        text += " and has a .grad" if is_leaf and value.grad is not None else ""
    return text


def is_tensor(value: object) -> bool:
    return isinstance(value, (Tensor, TensorLike))


class Parameters:
    """What a loaded program takes: the function's parameters, less those whose arguments the package holds."""

    def __init__(self, data: list[list[Any]]) -> None:
        """Each entry is a name, a kind and, if the default is a plain value, that default."""
        self.data = data
        self.defaults = {name: default[0] for name, _, *default in data if default}
        parameters = [inspect.Parameter(name, getattr(inspect.Parameter, kind)) for name, kind, *_ in data]
        self._signature = inspect.Signature(parameters)
        self._keywords = next((name for name, kind, *_ in data if kind == "VAR_KEYWORD"), None)

    @staticmethod
    def of(parameters: list[inspect.Parameter]) -> "Parameters":
        return Parameters([[p.name, p.kind.name, *[p.default] * (type(p.default) in _PLAIN)] for p in parameters])

    def leaves(self, args: Any, kwargs: dict[str, Any]) -> Leaves:
        return self.leaves_of(self._signature.bind_partial(*args, **kwargs).arguments)

    def leaves_of(self, arguments: Mapping[str, Any]) -> Leaves:
        named = {**self.defaults, **arguments}
        keywords = named.pop(self._keywords, {}) if self._keywords else {}
        return Leaves(named | keywords)

    def __str__(self) -> str:
        marks = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}
        return f"({', '.join(marks.get(kind, '') + name for name, kind, *_ in self.data)})"
