"""One rank of `shardwise run`. It replaces torch's DistributedDataParallel with ours, and then runs the script."""

import atexit
import importlib.abc
import json
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwise._torch.ddp import replace_torchs_class
from shardwise.cli import libraries
from shardwise.comm.job import leave_job
from shardwise.errors import Error
from shardwise.runtime.ddp import weights
from shardwise.runtime.ddp.wrapper import DistributedDataParallel, launch_options

SETTINGS = "SHARDWISE_RUN"  # The variable in which the launcher passes its flags on.

# By module, the functions and classes with which a script shards its model itself.
_OTHER_SHARDING = {"torch.distributed.fsdp": ("FullyShardedDataParallel", "fully_shard"), "deepspeed": ("initialize",)}


def main(script: Sequence[str]) -> None:
    """Prepare this process and run the script in it. `script` is what would follow `python` on a command line."""
    prepare()
    is_module = script[0] == "-m"
    sys.argv = list(script[1:] if is_module else script)
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(script[0]))
    try:
        if is_module:
            runpy.run_module(script[1], run_name="__main__", alter_sys=True)
        else:
            _run_file(script[0])
    except SystemExit as exit:
        if exit.code not in (None, 0):  # A rank that has failed must not wait for the others to finish.
            leave_job(exit)
        raise


def prepare() -> None:
    """Read the launcher's settings, and patch torch and other libraries. Call it before the script imports anything."""
    settings = json.loads(os.environ.get(SETTINGS, "{}"))
    launch_options.pins = settings.pop("pins", {})
    launch_options.options = {name: value for name, value in settings.items() if value is not None}
    if "reduce_dtype" in launch_options.options:
        launch_options.options["reduce_dtype"] = getattr(torch, launch_options.options["reduce_dtype"])
    replace_torchs_class(DistributedDataParallel)
    sys.meta_path.insert(0, _PatchingFinder())
    for name in _PATCHES.keys() & sys.modules.keys():
        _PATCHES[name](sys.modules[name])
    check = _WrappingCheck()
    register_optimizer_step_pre_hook(check)
    atexit.register(check.say_if_nothing_is_wrapped, os.getpid())


class _WrappingCheck:
    """A pre-hook of optimizers' steps that reports a script that has wrapped nothing, or a pin that matches nothing.

    By an optimizer's first step, a script has wrapped all that it is going to train.
    """

    def __init__(self) -> None:
        self._has_spoken = False

    def __call__(self, *_: object) -> None:
        if not launch_options.has_wrapped:
            self.say_if_nothing_is_wrapped(os.getpid())
            return
        for pattern in launch_options.pins:
            if pattern not in launch_options.matched:
                raise weights.unmatched(pattern, launch_options.names)

    def say_if_nothing_is_wrapped(self, process: int) -> None:
        """Print a notice once, on rank 0. A forked child of `process` says nothing, nor does a script that raised."""
        is_first_rank = os.environ.get("RANK", "0") == "0" and process == os.getpid()
        if is_first_rank and not (launch_options.has_wrapped or self._has_spoken or hasattr(sys, "last_value")):
            self._has_spoken = True
            text = "the script has not wrapped a module in DistributedDataParallel, so it runs as under torchrun"
            print(f"shardwise: {text}", file=sys.stderr)


class _PatchingFinder(importlib.abc.MetaPathFinder):
    """An import hook that patches each module in `_PATCHES` just after it has been executed.

    Those modules are slow to import, or not installed, so they are patched only if the script imports them.
    """

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _PATCHES:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = partial(_execute_and_patch, spec.loader.exec_module)
        return spec


def _execute_and_patch(execute: Callable[[ModuleType], None], module: ModuleType) -> None:
    execute(module)
    _PATCHES[module.__name__](module)


def _refuse_sharding_by(module: ModuleType) -> None:
    """Make the module's own ways to shard a model raise an error."""
    for name in _OTHER_SHARDING[module.__name__]:
        found = getattr(module, name, None)
        text = f"{module.__name__}.{name}"
        if isinstance(found, type):
            found.__init__ = _refusing(found.__init__, text)  # type: ignore[misc]
        elif found is not None:
            setattr(module, name, _refusing(found, text))


def _refusing(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Return a replacement for `function` that raises an error which names it."""

    @wraps(function)
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise Error(
            f"the script calls {name}, but shardwise run shards the model itself. Wrap the model in "
            "DistributedDataParallel instead, or start the script with torchrun."
        )

    return refuse


_PATCHES = dict.fromkeys(_OTHER_SHARDING, _refuse_sharding_by) | libraries.PATCHES


def _run_file(path: str) -> None:
    """Run a script as `__main__`.

    `runpy.run_path` would remove that module before the script's threads and exit handlers have run.
    """
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = path = os.path.abspath(path)
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(module))
