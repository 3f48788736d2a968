"""Nested Python values as JSON, and back again without their classes: results, settings and optimizer state."""

import enum
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from shardwise.errors import CaptureError
from shardwise.frontend.guards.namespaces import attributes_of
from shardwise.frontend.trace.results import Build

_JSON = (type(None), bool, int, float, str)
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (torch.Size, list, tuple, set, frozenset)}


class Number(float):
    """Stands for a live number, in a value that is to be encoded. As a float, it is the number's register."""


class Record(OrderedDict[Any, Any]):
    """What a loaded program returns in place of a dict's subclass, such as a Hugging Face `ModelOutput`.

    It has the original's entries and attributes, and an entry can also be taken by its position.
    """

    def __missing__(self, key: object) -> Any:
        if type(key) is int and -len(self) <= key < len(self):
            return list(self.values())[key]
        raise KeyError(key)


def simplified(value: object) -> Any:
    """The built-in value that stands for an enum, a NumPy number, or a class or function that some object names."""
    if isinstance(value, enum.Enum):
        return simplified(value.value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, (type, FunctionType, BuiltinFunctionType, MethodType)):
        return f"{value.__module__}.{value.__qualname__}"
    return value


def encode(value: object, references: Mapping[int, int | str], what: str, within: tuple[int, ...] = ()) -> Any:
    """`references` gives, by id, where a `builder` will find each tensor. `what` names the value in an error."""

    def inner(item: object) -> Any:
        return encode(item, references, what, (*within, id(value)))

    def pairs(items: Mapping[Any, Any]) -> list[Any]:
        return [[inner(key), inner(item)] for key, item in items.items()]

    value = simplified(value)
    kind = type(value)
    if kind in _JSON:
        return value
    if kind is Number:
        return ["number", int(value)]
    if id(value) in references:
        return ["tensor", references[id(value)]]
    if kind in (complex, torch.dtype, torch.device):
        return [kind.__name__, str(value).removeprefix("torch.")]
    if kind is bytes:
        return ["bytes", value.hex()]
    if id(value) not in within:
        if isinstance(value, tuple) and (fields := getattr(kind, "_fields", getattr(kind, "__match_args__", None))):
            return ["namedtuple", kind.__name__, list(fields), list(map(inner, value))]
        for name, collection in _COLLECTIONS.items():
            if isinstance(value, collection):
                return [name, list(map(inner, value))]
        if isinstance(value, Mapping):
            return ["dict", pairs(value)] if kind is dict else ["record", pairs(value), pairs(attributes_of(value))]
        is_open = not isinstance(value, (torch.Tensor, torch.nn.Module, torch.optim.Optimizer, ModuleType))
        if is_open and (hasattr(value, "__dict__") or hasattr(value, "__slots__")):
            return ["object", pairs(attributes_of(value))]
    raise CaptureError(
        f"cannot export the step: {what} holds a {kind.__name__}{' that holds itself' * (id(value) in within)}, which "
        "a package cannot rebuild. Use tensors, numbers and strings, in tuples, lists, dicts or simple objects."
    )


def builder(data: object) -> Build:
    """What makes an encoded value afresh, from its tensors and live numbers."""
    if not isinstance(data, list):
        return lambda tensors, numbers: data
    kind, first, *rest = data
    if kind == "tensor":
        return lambda tensors, numbers: tensors[first]
    if kind == "number":
        return lambda tensors, numbers: numbers[first]
    if kind == "counter":
        dtype, device = builder(rest[0])((), ())
        return lambda tensors, numbers: torch.tensor(numbers[first], dtype=dtype, device=device)
    if kind in _PARSERS:
        constant = _PARSERS[kind](first)
        return lambda tensors, numbers: constant
    if kind == "namedtuple":
        return _collection(namedtuple(first, rest[0], rename=True)._make, rest[1])  # type: ignore[attr-defined]
    if kind in _COLLECTIONS:
        return _collection(_COLLECTIONS[kind], first)
    entries, *attributes = (_collection(dict, [["tuple", pair] for pair in part]) for part in (first, *rest))
    if kind == "object":
        return lambda *results: SimpleNamespace(**entries(*results))

    def record(*results: Any) -> Record:
        made = Record(entries(*results))
        vars(made).update(attributes[0](*results))
        return made

    return record if attributes else entries


def _collection(make: Callable[[list[Any]], Any], data: list[Any]) -> Build:
    items = list(map(builder, data))
    return lambda *results: make([item(*results) for item in items])


_PARSERS: dict[str, Callable[[str], Any]] = {
    "complex": complex,
    "bytes": bytes.fromhex,
    "dtype": lambda name: getattr(torch, name),
    "device": torch.device,
}
