"""Making torch's symbolic numbers behave as plain ones in the user's code, for the length of a trace."""

import operator
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import numpy as np

from shardwise._torch.symbols import PLAIN_TYPES, SYMBOLIC
from shardwise.source import is_standard_file, is_user_file


def _may_fail(name: str, first: Any, second: Any) -> bool:
    """Whether Python's operator of this name could raise, or give a complex number. Asking adds a guard."""
    if name == "pow":
        return not (type(second) is int and second >= 0) and bool(first <= 0)
    return bool(second == 0)


@contextmanager
def passing_for_numbers() -> Iterator[None]:
    """Make symbolic numbers pass for plain ones, to this thread's code outside torch.

    Otherwise `isinstance(n, int)` and `f"{n}"` would silently give other results than in eager PyTorch. Whatever needs
    a number's value specialises the trace to that value.
    """
    thread, own_hash = threading.get_ident(), {kind: kind.__hash__ for kind in SYMBOLIC}

    def is_asked_by_the_step() -> bool:
        frame: Any = sys._getframe(2)
        while is_standard_file(frame.f_code.co_filename) and frame.f_back:  # As for `isinstance(n, numbers.Integral)`.
            frame = frame.f_back
        return threading.get_ident() == thread and is_user_file(frame.f_code.co_filename)

    def plain(number: Any) -> Any:
        return PLAIN_TYPES[type(number)](number)

    def attribute(number: Any, name: str) -> Any:
        if name == "node":  # Torch reads it for every operation, and a plain number has no such attribute.
            return object.__getattribute__(number, name)
        kind = PLAIN_TYPES[type(number)]
        if name == "__class__" and is_asked_by_the_step():
            return kind
        if name[0] != "_" and hasattr(kind, name) and is_asked_by_the_step():
            return getattr(plain(number), name)
        return object.__getattribute__(number, name)

    def text(number: Any) -> str:
        return repr(plain(number)) if is_asked_by_the_step() else str(number.node.expr)

    def formatted(number: Any, spec: str) -> str:
        return format(plain(number), spec) if spec or is_asked_by_the_step() else str(number.node.expr)

    def hashed(number: Any) -> int:
        return hash(plain(number)) if is_asked_by_the_step() else own_hash[type(number)](number)

    def array(number: Any, *args: Any, **kwargs: Any) -> Any:
        return np.array(plain(number), *args, **kwargs)

    methods = {"__getattribute__": attribute, "__repr__": text, "__format__": formatted, "__hash__": hashed}
    methods["__array__"] = array

    def checked(unchecked: Callable[[Any, Any], Any], name: str, is_reflected: bool) -> Callable[[Any, Any], Any]:
        """Wrap an operator of torch's so that it raises where Python's would, as on division by zero."""
        function = getattr(operator, name)

        def method(number: Any, other: Any) -> Any:
            operands = (other, number) if is_reflected else (number, other)
            if type(other) in (int, float, *SYMBOLIC) and is_asked_by_the_step() and _may_fail(name, *operands):
                return function(*(plain(x) if type(x) in SYMBOLIC else x for x in operands))
            return unchecked(number, other)

        return method

    patches: dict[tuple[type, str], Any] = {(kind, name): methods[name] for kind in SYMBOLIC for name in methods}
    for kind, name, is_reflected in product(SYMBOLIC[:2], ("truediv", "floordiv", "mod", "pow"), (False, True)):
        special = f"__r{name}__" if is_reflected else f"__{name}__"
        if hasattr(kind, special):
            patches[kind, special] = checked(getattr(kind, special), name, is_reflected)
    before = {(kind, name): vars(kind).get(name) for kind, name in patches}
    try:
        for (kind, name), method in patches.items():
            setattr(kind, name, method)
        yield
    finally:
        for (kind, name), method in before.items():
            if method is None:
                delattr(kind, name)
            else:
                setattr(kind, name, method)
