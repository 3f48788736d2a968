"""Ordinary classes: those whose instances can be rebuilt without running any code of the class.

Such an instance is allocated by the built-in type that its class derives from, and its attributes are written straight
into its `__dict__` or slots. Neither `__init__`, `__setattr__` nor a property is called.
"""

import collections
import dataclasses
import enum
import inspect
import types
from collections.abc import Iterable
from typing import Any

from shardwise.io.checkpoint.pickles.names import Refused, name_of

CONTAINERS = (
    *(collections.OrderedDict, collections.defaultdict, collections.Counter, collections.deque),
    *(dict, list, tuple, set, frozenset),
)
_BUILT_IN_BASES = (*CONTAINERS, str, bytes, int, float, types.SimpleNamespace, object)

# Python calls these by itself: to make an instance, to answer `isinstance`, and when the instance is dropped.
_IMPLICIT_METHODS = ("__new__", "__setstate__", "__getattribute__", "__class__", "__dict__", "__del__")
# A load fills, walks and copies containers through these.
_CONTAINER_METHODS = (
    *("__iter__", "__len__", "__getitem__", "__setitem__", "__copy__", "__reduce__", "__reduce_ex__", "__getstate__"),
    *("__contains__", "__missing__", "__bool__", "__getnewargs__", "__getnewargs_ex__"),
    *("items", "keys", "values", "get", "setdefault", "append", "extend", "add", "_make"),
)
# A key is hashed and compared, and becomes part of a checkpoint's key as text.
_KEY_METHODS = ("__hash__", "__eq__", "__str__", "__repr__")

# Libraries' methods that do no more than read or write attributes, by the class that defines them.
_HARMLESS_METHODS = {
    ("pydantic.main.BaseModel", "__setstate__"),
    ("transformers.configuration_utils.PreTrainedConfig", "__getattribute__"),
    ("transformers.integrations.heterogeneity.configuration_utils.HeterogeneousConfigMixin", "__getattribute__"),
}
# The methods of transformers above search these attributes, which is harmless only if they are plain dicts.
_SEARCHED_ATTRIBUTES = ("attribute_map", "_heterogeneity_spec")


def built_in_base(cls: type) -> type:
    """Return the built-in type that allocates the class's instances."""
    return next(base for base in cls.__mro__ if base in _BUILT_IN_BASES)


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and isinstance(inspect.getattr_static(cls, "_fields", None), tuple)


def require_ordinary(cls: type) -> None:
    """Raise `Refused` if making, filling or copying an instance would run a method that the class's author wrote."""
    methods = list(_IMPLICIT_METHODS)
    if issubclass(cls, CONTAINERS):
        methods += _CONTAINER_METHODS
        if built_in_base(cls) is not dict:  # Only a dict is copied without a call of its class.
            methods.append("__init__")
    if is_named_tuple(cls):  # It is made from its fields, by tuple's own `__new__`.
        methods.remove("__new__")
    if method := _own_method(cls, methods):
        raise Refused(name_of(cls), f"has a {method} of its own that would run")


def require_plain_key(key: object, ordinary_classes: set[type]) -> None:
    """Refuse a key of a dict, or a member of a set, if hashing or printing it would run code of an ordinary class."""
    cls = type(key)
    if cls in ordinary_classes:
        if method := _own_method(cls, _KEY_METHODS):
            raise Refused(name_of(cls), f"has a {method} of its own that would run for a key")
        if dataclasses.is_dataclass(cls):
            for field in dataclasses.fields(cls):
                require_plain_key(_stored_attribute(key, field.name), ordinary_classes)
    if issubclass(cls, CONTAINERS):
        container: Any = key
        for item in container.items() if issubclass(cls, dict) else container:
            require_plain_key(item, ordinary_classes)


def set_state(instance: Any, state: Any) -> None:
    """Give an instance its pickled attributes."""
    cls = type(instance)
    if inspect.getattr_static(cls, "__setstate__", None) is not None:  # `require_ordinary` has found it harmless.
        if type(state) not in (dict, list):
            raise ValueError(f"the state of a {name_of(cls)} is neither a dict nor a list")
        cls.__setstate__(instance, state)
        if cls.__dictoffset__:
            for name, value in dict.items(vars(instance)):
                _require_plain_attribute(cls, name, value)
    else:
        set_default_state(instance, state)


def set_default_state(instance: object, state: Any) -> None:
    """Set the state that pickle stores by default: a dict of attributes, or a pair of that and a dict of slots."""
    cls = type(instance)
    attributes, slots = state if type(state) is tuple else (state, None)
    if attributes is not None:
        set_attributes(instance, attributes)
    for name, value in dict.items({} if slots is None else slots):
        slot = inspect.getattr_static(cls, name, None)
        if type(slot) is not types.MemberDescriptorType or slot.__objclass__ in _BUILT_IN_BASES:
            raise ValueError(f"{name_of(cls)} has no slot {name!r}")
        slot.__set__(instance, value)


def set_attributes(instance: object, attributes: dict[str, Any]) -> None:
    """Write attributes straight into the instance's `__dict__`. Raises `Refused` for one that could run code."""
    for name, value in dict.items(attributes):
        _require_plain_attribute(type(instance), name, value)
        vars(instance)[name] = value


def replaces_a_method(cls: type, name: str, value: object) -> bool:
    """Whether an attribute of an instance would be called where a method of its class is meant."""
    return callable(value) and (name.startswith("__") or inspect.isroutine(inspect.getattr_static(cls, name, None)))


def _require_plain_attribute(cls: type, name: str, value: object) -> None:
    if type(name) is not str:
        raise ValueError(f"the name of an attribute of a {name_of(cls)} is no string")
    if replaces_a_method(cls, name, value):
        raise Refused(name_of(cls), f"would have its method {name} replaced by a stored value")
    if name in _SEARCHED_ATTRIBUTES and type(value) is not dict and _has_python_getattribute(cls):
        raise Refused(name_of(cls), f"would search its stored {name} whenever an attribute is read")


def _has_python_getattribute(cls: type) -> bool:
    return type(inspect.getattr_static(cls, "__getattribute__")) is types.FunctionType


def _stored_attribute(instance: object, name: str) -> object:
    """Return an attribute's value without running a property or `__getattribute__`."""
    value = inspect.getattr_static(instance, name)
    if type(value) is types.MemberDescriptorType:
        return value.__get__(instance)
    if inspect.isdatadescriptor(value):
        raise Refused(name_of(type(instance)), f"has a property {name} that would run for a key")
    return value


def _own_method(cls: type, names: Iterable[str]) -> str | None:
    """Return the first of these methods that the class's author has written, or None."""
    for owner in cls.__mro__:
        if owner in _BUILT_IN_BASES:
            continue
        for name in names:
            if vars(owner).get(name) is not None and not _is_harmless(owner, name):
                return name
    return None


def _is_harmless(owner: type, name: str) -> bool:
    """Whether Python itself generated this method, as for a dataclass, or `_HARMLESS_METHODS` lists it."""
    method = vars(owner)[name]
    if name == "__dict__":
        return type(method) is types.GetSetDescriptorType
    if (name_of(owner), name) in _HARMLESS_METHODS:
        return True
    function = method.__func__ if isinstance(method, (classmethod, staticmethod)) else method
    if type(function) is not types.FunctionType:
        return False
    file = inspect.unwrap(function).__code__.co_filename
    if "__dataclass_fields__" in vars(owner):
        return file == dataclasses.__file__ or (file == "<string>" and name in _KEY_METHODS)
    return "_fields" in vars(owner) and file == collections.__file__


def enum_member(cls: type[enum.Enum], value: object) -> enum.Enum:
    """Return the member with this value. `cls(value)` would call the class's own `_missing_` for one that it lacks."""
    for member in cls.__members__.values():
        if member._value_ == value:
            return member
    if issubclass(cls, enum.Flag) and type(value) is int and cls._missing_.__module__ == "enum":
        return cls(value)  # Several flags together.
    raise Refused(name_of(cls), f"has no member with the value {value!r}")
