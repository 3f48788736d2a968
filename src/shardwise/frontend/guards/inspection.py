"""Questions about one Python object, asked while following what a step reads: what it holds, and whether it matters."""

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
from shardwise.frontend.guards.walk import Digest, digest, is_users_class, referent_of

# Objects of these packages keep nothing that a step could read, other than through a call that ends its trace.
_MACHINERY = tuple(
    f"{name}."
    for name in (
        *("enum", "io", "logging", "os", "pathlib", "shardwise", "typing", "weakref"),
        *("torch.autograd", "torch.distributed", "torch.profiler", OpOverload.__module__),
    )
)


def parts_of(value: Any) -> Iterable[object] | None:
    """What an object that cannot change holds, or None if it is not of such a kind."""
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
    return () if kind is MemberDescriptorType else None


def module_file(module: object) -> str:
    """One that was made by hand counts as the user's, and so does a package with no `__init__.py`."""
    attributes = vars(module)
    if (spec := attributes.get("__spec__")) is None:
        is_made_in_c = "." in attributes.get("__name__", "") and attributes["__name__"] in sys.modules
        return attributes.get("__file__") or ("<frozen >" if is_made_in_c else "")
    return attributes.get("__file__") or next(iter(spec.submodule_search_locations or ()), "<frozen >")


def items_now(value: Any) -> object:
    """All that a container holds at this moment, in a form that `guards.is_same` compares quickly."""
    if isinstance(value, dict):
        return tuple(dict.keys(value)), tuple(dict.values(value))
    if isinstance(value, (list, deque)):
        return tuple(value)
    return Digest(len(value), frozenset(value)) if isinstance(value, (set, frozenset)) else digest(value)


def cached_results(function: Any) -> list[object]:
    """The keys of the results that a function under `functools.cache` holds."""
    held = [item for item in gc.get_referents(function) if item is not vars(function)]
    return [item for each in held for item in (each.keys() if type(each) is dict else ())]


def is_data(key: object) -> bool:
    return not (isinstance(key, str) and key.startswith(("__", "_abc_")))


def is_used(key: object, value: object) -> bool:
    """Python's own attributes, such as `__doc__`, are left out. Special methods are not."""
    return is_data(key) or callable(value) or isinstance(value, (staticmethod, classmethod))


def is_standard(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in sys.stdlib_module_names and not is_users_class(kind)


def is_machinery(kind: type) -> bool:
    return not is_users_class(kind) and f"{kind.__module__}.".startswith(_MACHINERY)
