"""Pickles functions and results for other ranks. It uses cloudpickle, so lambdas and a notebook's code work too."""

import importlib
import io
import marshal
import os
import pickle
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from types import CodeType, ModuleType
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):
    """A cloudpickle pickler that keeps the file names of code, and accepts subclasses of module."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, which errors and tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        # cloudpickle refuses subclasses of module, so any function that mentions torch.ops or torch.backends.
        if isinstance(value, ModuleType) and type(value) is not ModuleType and sys.modules.get(value.__name__) is value:
            return importlib.import_module, (value.__name__,)
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    with io.BytesIO() as file:
        Pickler(file).dump(value)
        return file.getvalue()


def pickle_task(fn: Callable[..., Any], args: tuple[Any, ...]) -> bytes:
    """Pickle a function and its arguments for a new process.

    If that process could not import the module that one of them comes from, its code is pickled by value.
    """
    names = {getattr(value, "__module__", None) for value in (fn, getattr(fn, "func", None), *args)}
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [sys.modules[name] for name in names if name in sys.modules and name not in registered]
    unimportable = [module for module in modules if not is_importable(module)]
    for module in unimportable:
        cloudpickle.register_pickle_by_value(module)
    try:
        return dumps((fn, args))
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"the function and its arguments must be picklable to reach the ranks: {error}. "
            "Create that object inside the function instead."
        ) from error
    finally:
        for module in unimportable:
            cloudpickle.unregister_pickle_by_value(module)


def is_importable(module: ModuleType) -> bool:
    """Return whether a new process with our `sys.path` would find this module by its name.

    It would not find one that was loaded from a path, as pytest's importlib mode loads tests.
    """
    file = getattr(module, "__file__", None)
    if file is None or module.__name__ == "__main__" or module.__name__.partition(".")[0] == "shardwise":
        return True
    folders, spec = sys.path, None
    for part in module.__name__.split("."):
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return False
        folders = [os.path.join(folder or os.curdir, part) for folder in folders]
    return spec is not None and spec.origin is not None and os.path.realpath(spec.origin) == os.path.realpath(file)
