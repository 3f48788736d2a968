"""Tree specs (frontend/trace/results.py) as JSON, and back. They describe results, settings and optimizer state.

A loaded program does not have the user's classes, so only the structure is stored. A value that JSON has is stored as
it is. Any other is a list that starts with a tag, such as `["tuple", [1, ["tensor", 0]]]`.
"""

import enum
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from shardwise.errors import CaptureError
from shardwise.frontend.guards.namespaces import attributes_of
from shardwise.frontend.trace.results import (
    Build,
    Collection,
    Constant,
    Instance,
    NewCounter,
    ScalarLeaf,
    TensorLeaf,
    TensorSubclass,
    WeakReference,
)

_JSON_TYPES = (type(None), bool, int, float, str)
_COLLECTIONS: dict[str, type] = {kind.__name__: kind for kind in (torch.Size, list, tuple, set, frozenset)}
_PARSERS: dict[str, Callable[[str], Any]] = {
    "complex": complex,
    "bytes": bytes.fromhex,
    "dtype": lambda name: getattr(torch, name),
    "device": torch.device,
}
# A plain object with the same attributes would be of no use in place of these.
_NOT_PLAIN_DATA = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer, ModuleType)


class Record(OrderedDict[Any, Any]):
    """What a loaded program returns in place of a dict's subclass, such as a Hugging Face `ModelOutput`.

    It has the original's entries and attributes, and an entry can also be taken by its position.
    """

    def __missing__(self, key: object) -> Any:
        if type(key) is int and -len(self) <= key < len(self):
            return list(self.values())[key]
        raise KeyError(key)


def as_builtin(value: object) -> Any:
    """Replace an enum by its value, a NumPy number by Python's, and a class or a function by its name."""
    if isinstance(value, enum.Enum):
        return as_builtin(value.value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, (type, FunctionType, BuiltinFunctionType, MethodType)):
        return f"{value.__module__}.{value.__qualname__}"
    return value


def tree_to_json(build: Build, what: str) -> Any:
    """Encode a tree spec. `what` names the object in the error for a part that a package cannot rebuild."""
    return _SpecEncoder(what, {}).encode(build)


def value_to_json(value: object, what: str, tensor_names: Mapping[int, str] = {}) -> Any:
    """Encode an object that is known at export. It may hold the tensors that `tensor_names` names, by their ids."""
    return _SpecEncoder(what, tensor_names).encode(Constant(value))


def tree_from_json(data: Any) -> Build:
    """Decode a tree spec. Each call of it makes all of its containers afresh."""
    match data:
        case ["tensor", index]:
            return TensorLeaf(index)
        case ["number", register]:
            return ScalarLeaf(register)
        case ["counter", register, options]:
            dtype, device = value_from_json(options)
            return NewCounter(register, dtype, torch.device(device))
        case ["namedtuple", name, fields, items]:
            return Collection(namedtuple(name, fields, rename=True), list(map(tree_from_json, items)))
        case ["dict", entries]:
            return Instance(dict, _pairs_from_json(entries), [])
        case ["record", entries, attributes]:
            return Instance(Record, _pairs_from_json(entries), _pairs_from_json(attributes))
        case ["object", attributes]:
            return Instance(SimpleNamespace, [], _pairs_from_json(attributes))
        case [tag, items] if tag in _COLLECTIONS:
            return Collection(_COLLECTIONS[tag], list(map(tree_from_json, items)))
        case [tag, text]:
            return Constant(_PARSERS[tag](text))
    return Constant(data)


def value_from_json(data: Any, tensors: Any = ()) -> Any:
    """Decode what `value_to_json` gave. If it names tensors, `tensors` is the dict of those."""
    return tree_from_json(data)(tensors, ())


def _pairs_from_json(pairs: list[Any]) -> list[tuple[Any, Build]]:
    return [(value_from_json(key), tree_from_json(item)) for key, item in pairs]


class _SpecEncoder:
    """Writes one tree spec as JSON."""

    def __init__(self, what: str, tensor_names: Mapping[int, str]) -> None:
        self._what = what
        self._tensor_names = tensor_names
        self._open: set[int] = set()  # The ids of the constants that are being encoded, to find cycles.

    def encode(self, build: Build) -> Any:
        match build:
            case Constant(value):
                return self._encode_constant(as_builtin(value))
            case TensorLeaf(index):
                return ["tensor", index]
            case ScalarLeaf(register):
                return ["number", register]
            case NewCounter(register, dtype, device):
                return ["counter", register, self._encode_constant((dtype, device.type))]
            case Collection(kind, items):
                return self._encode_collection(kind, items)
            case Instance():
                return self._encode_instance(build)
            case TensorSubclass(kind):
                raise self._refusal(kind.__name__)
        assert isinstance(build, WeakReference), "a package holds no callbacks"
        raise self._refusal("weak reference")

    def _encode_constant(self, value: Any) -> Any:
        kind = type(value)
        if kind in _JSON_TYPES:
            return value
        if kind in (TensorLeaf, ScalarLeaf):  # See `_encode_instance`.
            return self.encode(value)
        if id(value) in self._tensor_names:
            return ["tensor", self._tensor_names[id(value)]]
        if kind in (complex, torch.dtype, torch.device):
            return [kind.__name__, str(value).removeprefix("torch.")]
        if kind is bytes:
            return ["bytes", value.hex()]
        if id(value) in self._open:
            raise self._refusal(f"{kind.__name__} that holds itself")

        # A package cannot refer to the object itself, so it stores how to make one like it.
        self._open.add(id(value))
        if isinstance(value, (list, tuple, set, frozenset)):
            data = self._encode_collection(kind, [Constant(item) for item in value])
        elif isinstance(value, Mapping):
            data = self._encode_mapping(kind, _constants(value), _constants(attributes_of(value)))
        elif hasattr(value, "__dict__") or hasattr(value, "__slots__"):
            data = self._encode_instance(Instance(kind, [], _constants(attributes_of(value))))
        else:
            raise self._refusal(kind.__name__)
        self._open.remove(id(value))
        return data

    def _encode_collection(self, kind: type, items: list[Build]) -> list[Any]:
        encoded = list(map(self.encode, items))
        fields = getattr(kind, "_fields", getattr(kind, "__match_args__", None))
        if issubclass(kind, tuple) and fields:
            return ["namedtuple", kind.__name__, list(fields), encoded]
        tag = next(tag for tag, base in _COLLECTIONS.items() if issubclass(kind, base))
        return [tag, encoded]

    def _encode_instance(self, build: Instance) -> list[Any]:
        if issubclass(build.kind, dict):
            return self._encode_mapping(build.kind, build.entries, build.attributes)
        if issubclass(build.kind, Mapping):
            # Only the methods of a class such as UserDict know its entries. So make one that holds the leaves.
            tensors: Any = _LeafByIndex(TensorLeaf)
            numbers: Any = _LeafByIndex(ScalarLeaf)
            return self._encode_constant(build(tensors, numbers))
        if issubclass(build.kind, _NOT_PLAIN_DATA):
            raise self._refusal(build.kind.__name__)
        return ["object", self._encode_pairs(build.attributes)]

    def _encode_mapping(
        self, kind: type, entries: list[tuple[Any, Build]], attributes: list[tuple[str, Build]]
    ) -> list[Any]:
        if kind is dict:
            return ["dict", self._encode_pairs(entries)]
        return ["record", self._encode_pairs(entries), self._encode_pairs(attributes)]

    def _encode_pairs(self, pairs: list[tuple[Any, Build]]) -> list[Any]:
        return [[self.encode(Constant(key)), self.encode(item)] for key, item in pairs]

    def _refusal(self, thing: str) -> CaptureError:
        return CaptureError(
            f"cannot export the step: {self._what} holds a {thing}, which a package cannot rebuild. Use tensors, "
            "numbers and strings, in tuples, lists, dicts or simple objects."
        )


class _LeafByIndex:
    """Takes the place of a run's tensors or numbers, and gives the leaf for an index in place of its value."""

    def __init__(self, leaf_class: type[TensorLeaf | ScalarLeaf]) -> None:
        self._leaf_class = leaf_class

    def __getitem__(self, index: int) -> Build:
        return self._leaf_class(index)


def _constants(mapping: Mapping[Any, Any]) -> list[tuple[Any, Build]]:
    return [(key, Constant(item)) for key, item in mapping.items()]
