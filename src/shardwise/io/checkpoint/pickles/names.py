"""The functions and classes that a pickle names: finding them, and refusing them."""

import _compat_pickle
import sys
from typing import Any

import torch


class Refused(Exception):
    """A pickle needs something that only the user can allow."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(
            f"it needs {name}, which {reason}. If you trust the checkpoint, import that and call "
            f"torch.serialization.add_safe_globals([{name.removeprefix('__main__.')}]) before sw.load"
        )
        self.name = name


class Named:
    """Stands for a function or class while a pickle runs. It cannot be called, so it is harmless anywhere."""

    def __init__(self, module: str, qualname: str) -> None:
        self.module, self.qualname = module, qualname
        self.name = f"{module}.{qualname}"

    def find(self) -> Any:
        """None unless its module is imported already. This runs no code, not even a module's `__getattr__`."""
        first, *nested = self.qualname.split(".")
        module = sys.modules.get(self.module)
        if module is None:
            return None
        found = object.__getattribute__(module, "__dict__").get(first)
        for name in nested:
            found = vars(found).get(name) if is_class(found) else None
        return found

    def refusal(self, reason: str) -> Refused:
        if self.find() is None:
            return Refused(self.name, "this process has not imported or defined. For an ordinary class that is enough")
        return Refused(self.name, reason)


def current_name(module: str, name: str) -> tuple[str, str]:
    """`torch.save` uses protocol 2, which writes the names of Python 2."""
    if (module, name) in _compat_pickle.NAME_MAPPING:
        return _compat_pickle.NAME_MAPPING[module, name]
    return _compat_pickle.IMPORT_MAPPING.get(module, module), name


def name_of(thing: Any) -> str:
    return f"{thing.__module__}.{thing.__qualname__}"


def is_class(thing: object) -> bool:
    """`isinstance` would ask the thing for its `__class__`, which can run code."""
    return issubclass(type(thing), type)


def allowed_by_user() -> dict[str, Any]:
    """What was given to `torch.serialization.add_safe_globals`, by name."""
    allowed = {}
    for entry in torch.serialization.get_safe_globals():
        thing, name = entry if isinstance(entry, tuple) else (entry, name_of(entry))
        allowed[name] = thing
    return allowed
