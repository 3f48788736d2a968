"""Questions that `reads.py` asks about one Python object: what it holds, and whether it needs guards."""

import functools
import gc
import sys
import weakref
from collections import deque
from collections.abc import Iterable
from functools import partial
from types import MappingProxyType, MemberDescriptorType, MethodType
from typing import Any

from shardwise._torch.tracing import OpOverload
from shardwise.frontend.guards.kinds import Digest, digest, is_users_class, referent_of

# Objects of these packages keep nothing that a step could read, other than through a call that ends its trace.
_MACHINERY = tuple(
    f"{name}."
    for name in (
        *("enum", "io", "logging", "os", "pathlib", "shardwise", "typing", "weakref"),
        *("torch.autograd", "torch.distributed", "torch.profiler", OpOverload.__module__),
    )
)


def parts_of(value: Any) -> Iterable[object] | None:
    """Return what an immutable object holds, such as a tuple or a bound method. For any other object, None."""
    kind = type(value)
    if issubclass(kind, (tuple, frozenset)):
        return kind, *value
    if kind in (staticmethod, classmethod):
        return (value.__func__,)
    if kind in (MethodType, property, partial, functools.partialmethod, MappingProxyType):
        return gc.get_referents(value)
    if kind is functools.cached_property:
        return (value.func,)
    if kind is weakref.ref:
        return (value(),)
    if kind in weakref.ProxyTypes:
        return (referent_of(value),)
    if kind is MemberDescriptorType:
        return ()
    return None


def module_file(module: object) -> str:
    """Return a Python module's file, or a substitute by which `is_user_file` can tell whose the module is.

    A module that was made by hand counts as the user's. A package with no `__init__.py` is judged by its folder.
    """
    attributes = vars(module)
    if attributes.get("__file__"):
        return attributes["__file__"]
    spec = attributes.get("__spec__")
    if spec is not None:
        return next(iter(spec.submodule_search_locations or ()), "<frozen >")
    is_made_in_c = "." in attributes.get("__name__", "") and attributes["__name__"] in sys.modules
    return "<frozen >" if is_made_in_c else ""


def items_now(value: Any) -> object:
    """Return all that a container holds at this moment, in a form that `observed.is_same` compares quickly."""
    if isinstance(value, dict):
        return tuple(dict.keys(value)), tuple(dict.values(value))
    if isinstance(value, (list, deque)):
        return tuple(value)
    if isinstance(value, (set, frozenset)):
        return Digest(len(value), frozenset(value))
    return digest(value)


def cached_keys(function: object) -> list[object]:
    """Return the keys of the results that a function under `functools.cache` holds."""
    tables = [item for item in gc.get_referents(function) if type(item) is dict and item is not vars(function)]
    return [key for table in tables for key in table]


def is_ordinary_key(key: object) -> bool:
    """Whether a key is not one of Python's own attributes, such as `__doc__`, `__call__` or `_abc_impl`."""
    return not (isinstance(key, str) and key.startswith(("__", "_abc_")))


def is_relevant_entry(key: object, value: object) -> bool:
    """Whether an entry can affect a step. Of Python's own attributes, only the special methods can."""
    return is_ordinary_key(key) or callable(value) or isinstance(value, (staticmethod, classmethod))


def is_standard_class(kind: type) -> bool:
    """Whether a class belongs to Python's own library."""
    return str(kind.__module__).partition(".")[0] in sys.stdlib_module_names and not is_users_class(kind)


def is_machinery(kind: type) -> bool:
    """Whether a class is infrastructure, such as a logger or a file, whose attributes need no guards."""
    return not is_users_class(kind) and f"{kind.__module__}.".startswith(_MACHINERY)
