"""A call's arguments as named leaves, found in the same way at export and in a loaded program.

A leaf's name is its *path*, such as `batch.labels` or `sizes.0`. Its *description* is a text, such as `float32[8, 6]`,
that is equal for two values if the same compiled code can take both.
"""

import inspect
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.frontend.guards.kinds import MAX_ITEMS, TensorLike, digest, join
from shardwise.frontend.guards.namespaces import Attributes, Items, Namespace, attributes_of
from shardwise.io.package.values import as_builtin
from shardwise.runtime.arguments.parts import Part

FLOAT = "a float"  # The description of every float.
STATE_OBJECTS = (torch.nn.Module, torch.optim.Optimizer)  # A package holds these, and is not passed them.

# What may vary between calls, by path. A tensor has its shape, with a symbol's name for each variable size. An int that
# is a traced scalar has an empty sequence.
Variables = Mapping[str, Sequence[int | str]]

_NO_VARIABLES: Variables = MappingProxyType({})
_PLAIN = (type(None), bool, int, float, str)


class Leaves:
    """What nested containers and objects hold, by path. Classes do not count, so a dict can stand for a dataclass."""

    def __init__(self, named: Mapping[str, Any]) -> None:
        self.values: dict[str, Any] = {}
        self.namespaces: dict[str, Namespace] = {}  # The containers that a step could assign to.
        for path, value in named.items():
            self._visit(path, value, ())

    def _visit(self, path: str, value: object, within: tuple[int, ...]) -> None:
        """Add the leaves of `value`. `within` has the ids of the containers around it, so that a cycle ends."""
        if isinstance(value, (Tensor, *_PLAIN, TensorLike, *STATE_OBJECTS)) and not isinstance(value, np.generic):
            self.values[path] = value
            return
        value = as_builtin(value)
        items: Any
        if isinstance(value, Mapping):
            self.namespaces[path] = value  # type: ignore[assignment]
            items = {key: item for key, item in attributes_of(value).items() if torch.is_tensor(item)}
            items.update(value)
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

    def descriptions(self, follows_gradients: bool, variables: Variables = _NO_VARIABLES) -> dict[str, str]:
        """Describe each leaf. That leaves out only the values of traced scalars and the rows of `from_local` parts."""
        return {path: describe(x, follows_gradients, variables.get(path)) for path, x in self.values.items()}


def describe(value: Any, follows_gradients: bool = False, pattern: Sequence[int | str] | None = None) -> str:
    """Return a leaf's description. Packages store these texts, so they are part of the format.

    `pattern` is the leaf's entry in `Variables`. With `follows_gradients`, a tensor's autograd state is described too.
    """
    if type(value) is int and pattern is not None:
        return "an int"
    if isinstance(value, float):
        return FLOAT
    if isinstance(value, np.ndarray):
        return f"a NumPy array of shape {list(value.shape)} with digest {digest(value)[-1].hex()[:16]}"
    if isinstance(value, (set, frozenset)):
        return f"{{{', '.join(sorted(map(repr, value)))}}}"
    if not is_tensor(value):
        return repr(as_builtin(value))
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
        if not getattr(value, "is_leaf", False):
            text += " with an autograd history"
        elif value.grad is None:
            text += " that requires grad"
        else:
            text += " that requires grad and has a .grad"
    return text


def is_tensor(value: object) -> bool:
    """Whether it is a tensor, or an object that a call takes in place of one, such as a `from_local` part."""
    return isinstance(value, (Tensor, TensorLike))


class FunctionParameters:
    """What a loaded program takes: the function's parameters, less those whose arguments the package holds."""

    def __init__(self, data: list[list[Any]]) -> None:
        """Each entry of `data` is a name, a kind and, if the default is a plain value, that default."""
        self.data = data
        self.defaults = {name: default[0] for name, _, *default in data if default}
        parameters = [inspect.Parameter(name, getattr(inspect.Parameter, kind)) for name, kind, *_ in data]
        self._signature = inspect.Signature(parameters)
        self._var_keyword = next((name for name, kind, *_ in data if kind == "VAR_KEYWORD"), None)

    @staticmethod
    def of(parameters: list[inspect.Parameter]) -> "FunctionParameters":
        data = []
        for parameter in parameters:
            entry = [parameter.name, parameter.kind.name]
            if type(parameter.default) in _PLAIN:
                entry.append(parameter.default)
            data.append(entry)
        return FunctionParameters(data)

    def leaves(self, args: Any, kwargs: dict[str, Any]) -> Leaves:
        """Bind a call's arguments to the parameters, and flatten them."""
        return self.leaves_of(self._signature.bind_partial(*args, **kwargs).arguments)

    def leaves_of(self, arguments: Mapping[str, Any]) -> Leaves:
        """Flatten bound arguments and defaults. The path of an entry of `**kwargs` starts with its own keyword."""
        named = {**self.defaults, **arguments}
        keywords = named.pop(self._var_keyword, {}) if self._var_keyword else {}
        return Leaves(named | keywords)

    def __str__(self) -> str:
        marks = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}
        return f"({', '.join(marks.get(kind, '') + name for name, kind, *_ in self.data)})"
