"""Decides which functions and classes must be pickled by value, and when a function's pickle can be reused."""

import sys
from functools import cache
from importlib.machinery import PathFinder
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch

from shardwise.comm.pickling import is_importable
from shardwise.frontend.guards.bytecode import assigns_outside, globals_in

CONSTANTS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
_NAMED_KINDS = (FunctionType, BuiltinFunctionType, type)
_MAX_DEPTH = 4
_MAX_TEXT_LENGTH = 1000


@cache
def is_unimportable(module: object) -> bool:
    """Return whether the module of this name was loaded in a way that a new process would not repeat."""
    if module not in sys.modules or is_importable(sys.modules[module]):
        return False
    package, file = module.partition(".")[0], sys.modules[module].__file__ or ""
    if package in sys.stdlib_module_names or "-packages" in file:
        return False
    finders = [finder for finder in sys.meta_path if finder is not PathFinder]  # Editable installs have their own.
    return not any(finder.find_spec(package, None) for finder in finders)


def is_pickled_by_name(value: Any) -> bool:
    """Return whether another process gets this function or class by importing it."""
    if (module := value.__module__) == "__main__":
        return False
    found: Any = sys.modules.get(module)
    for name in (value.__name__ if type(value) is BuiltinFunctionType else value.__qualname__).split("."):
        found = getattr(found, name, None)
    return found is value and not is_unimportable(module)


def fingerprint(value: Any, depth: int = 0) -> Any:
    """Return a key that is equal for functions that have the same pickle.

    Returns None for a function that has, or refers to, anything mutable, since its pickle could change between calls.
    """
    kind: type = type(value)
    if kind in CONSTANTS:
        is_long = kind in (str, bytes) and len(value) > _MAX_TEXT_LENGTH
        return None if is_long else repr(value)
    if kind is ModuleType:
        return value if not is_unimportable(value.__name__) and sys.modules.get(value.__name__) is value else None
    if kind in _NAMED_KINDS and is_pickled_by_name(value):
        return value
    if kind is not FunctionType or depth > _MAX_DEPTH or value.__dict__ or value.__kwdefaults__:
        return None
    code, scope = value.__code__, value.__globals__
    if not (globals_in(code) or value.__closure__ or value.__defaults__):
        return code, code.co_filename, value.__qualname__
    if assigns_outside(code):
        return None
    names = [name for name in globals_in(code) if name in scope]
    try:
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
    except ValueError:  # A variable that has no value yet.
        return None
    referenced = [*map(scope.get, names), *cells, *(value.__defaults__ or ())]
    parts = [fingerprint(part, depth + 1) for part in referenced]
    return None if None in parts else (code, code.co_filename, value.__qualname__, *names, *parts)
