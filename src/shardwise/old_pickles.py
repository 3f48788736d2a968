"""Opening pickles that earlier releases wrote. A pickle names the module that each class had at the time.

The classes and functions in the modules listed here must keep their names, and their instances' attributes.
"""

import importlib
import sys
from types import ModuleType

_MOVED = {
    "layout.conditions": "ir.layout.conditions",
    "layout.layout": "ir.layout.layout",
    "layout.mesh": "ir.layout.mesh",
    "layout.sizes": "ir.layout.sizes",
    "package.values": "io.package.values",
    "planner.hardware": "compiler.search.hardware",
    "planner.plan": "compiler.search.plan",
    "planner.prediction": "compiler.search.prediction",
    "planner.task": "compiler.search.task",
    "rules.rule": "compiler.rules.rule",
    "runtime.check": "runtime.checking.check",
    "runtime.compiled": "api",
    "runtime.options": "compiler.options",
    "runtime.parts": "runtime.arguments.parts",
    "runtime.stats": "frontend.stats",
}


class _MovedModule(ModuleType):
    """Stands at a module's old name. It imports the new module only when a name is looked up in it."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # Tools that look over `sys.modules` ask for these.
            raise AttributeError(name)
        return getattr(importlib.import_module(f"shardwise.{_MOVED[self.__name__.removeprefix('shardwise.')]}"), name)


def register_old_modules() -> None:
    """Let `pickle` find the moved modules under their old names."""
    for old in _MOVED:
        sys.modules[f"shardwise.{old}"] = _MovedModule(f"shardwise.{old}")
