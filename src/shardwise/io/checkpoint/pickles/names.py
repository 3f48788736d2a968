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
        """Return the function or class, or None unless its module is imported already and has it.

        This runs no code, not even a module's `__getattr__`.
        """
        first, *nested = self.qualname.split(".")
        module = sys.modules.get(self.module)
        if module is None:
            return None
        found = object.__getattribute__(module, "__dict__").get(first)
        for name in nested:
            found = vars(found).get(name) if is_class(found) else None
        return found

    def refusal(self, reason: str) -> Refused:
        """Return the exception that refuses this name, for `reason` or because it cannot be found."""
        if self.find() is None:
            return Refused(self.name, "this process has not imported or defined. For an ordinary class that is enough")
        return Refused(self.name, reason)


def current_name(module: str, name: str) -> tuple[str, str]:
    """Translate a name from Python 2's spelling, which `torch.save` writes since it uses pickle protocol 2."""
    if (module, name) in _compat_pickle.NAME_MAPPING:
        return _compat_pickle.NAME_MAPPING[module, name]
    return _compat_pickle.IMPORT_MAPPING.get(module, module), name


def name_of(obj: Any) -> str:
    """Return the qualified name of a class or function, with its module."""
    return f"{obj.__module__}.{obj.__qualname__}"


def is_class(obj: object) -> bool:
    """Like `isinstance(obj, type)`, which would ask the object for its `__class__`, and so could run code."""
    return issubclass(type(obj), type)


def allowed_by_user() -> dict[str, Any]:
    """Return what was given to `torch.serialization.add_safe_globals`, by name."""
    allowed = {}
    for entry in torch.serialization.get_safe_globals():
        obj, name = entry if isinstance(entry, tuple) else (entry, name_of(entry))
        allowed[name] = obj
    return allowed
