"""What a function can read, as far as its bytecode tells."""

import dis
import inspect
import itertools
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType, MemberDescriptorType
from typing import Any

_ON_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "STORE_FAST_LOAD")


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


@lru_cache(maxsize=4096)
def globals_in(code: CodeType) -> tuple[str, ...]:
    instructions = (op for each in _with_nested(code) for op in dis.get_instructions(each))
    return tuple(dict.fromkeys(op.argval for op in instructions if op.opname.endswith("_GLOBAL")))


@lru_cache(maxsize=4096)
def assigns_outside(code: CodeType) -> bool:
    """Whether code may assign to a global, or to a variable of the function around it."""
    instructions = (op for each in _with_nested(code) for op in dis.get_instructions(each))
    writes = (op for op in instructions if op.opname.startswith(("STORE_", "DELETE_")))
    return any(op.opname.endswith("_GLOBAL") or op.argval in code.co_freevars for op in writes)


@lru_cache(maxsize=4096)
def attributes_read(code: CodeType, variable: str, kind: type) -> tuple[str, ...] | None:
    """All attributes that code uses of the `kind` object in `variable`, also through the object's methods.

    None if the object goes anywhere else, as into a call, where anything could be read of it.
    """
    if hasattr(kind, "__getattr__"):
        return None
    names: dict[str, None] = {}
    waiting = [(code, variable)]
    for current, name in waiting:
        if (found := _direct_attributes(current, name)) is None:
            return None
        for attribute in (attribute for attribute in found if attribute not in names):
            names[attribute] = None
            member: Any = inspect.getattr_static(kind, attribute, None)
            if hasattr(member, "__get__") and not isinstance(member, (staticmethod, MemberDescriptorType)):
                method = member.fget if isinstance(member, property) else member
                if not isinstance(method, FunctionType) or not method.__code__.co_argcount:
                    return None
                waiting.append((method.__code__, method.__code__.co_varnames[0]))
    return tuple(names)


def _direct_attributes(code: CodeType, variable: str) -> list[str] | None:
    found = []
    for each in _with_nested(code):
        if "__class__" in each.co_freevars:  # super() takes self unseen.
            return None
        instructions = [op for op in dis.get_instructions(each) if op.opname != "EXTENDED_ARG"]
        for load, use in itertools.pairwise(instructions):
            loaded = load.argval if isinstance(load.argval, tuple) else (load.argval,)
            if load.opname.startswith(_LOADS) and variable in loaded:
                if variable in loaded[:-1] or use.opname not in _ON_ATTRIBUTE:
                    return None
                found.append(use.argval)
    return found
