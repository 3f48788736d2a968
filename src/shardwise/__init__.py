"""Write a PyTorch step for one device; run it sharded on many."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from shardwise import comm
from shardwise.api import compile, stats
from shardwise.capture.callbacks import callback
from shardwise.capture.opaque import opaque
from shardwise.comm.devices import device
from shardwise.comm.loader_workers import protect_loader_workers
from shardwise.comm.preemption import should_stop
from shardwise.comm.spawn import spawn
from shardwise.ddp.wrapper import DistributedDataParallel
from shardwise.errors import CaptureError, Error, FormatError, MismatchError, PlanError, RankError
from shardwise.layout.mesh import Mesh
from shardwise.planner.hardware import Hardware
from shardwise.planner.plan import Plan
from shardwise.planner.prediction import Collective
from shardwise.rules.rule import Rule, rule
from shardwise.runtime.arguments.parts import from_local
from shardwise.runtime.checking.check import CheckReport
from shardwise.state.applied_gradients import watch_optimizers
from shardwise.state.build import build_sharded
from shardwise.state.gather import gather, gathered
from shardwise.state.materialize import materialize

if TYPE_CHECKING:
    from shardwise import embedding, remote, testing
    from shardwise import hf as hf
    from shardwise import lightning as lightning
    from shardwise.checkpoint import load, save, save_async
    from shardwise.package import load_program, read_weights

__all__ = [
    "CaptureError",
    "CheckReport",
    "Collective",
    "DistributedDataParallel",
    "Error",
    "FormatError",
    "Hardware",
    "Mesh",
    "MismatchError",
    "Plan",
    "PlanError",
    "RankError",
    "Rule",
    "build_sharded",
    "callback",
    "comm",
    "compile",
    "device",
    "embedding",
    "from_local",
    "gather",
    "gathered",
    "load",
    "load_program",
    "materialize",
    "opaque",
    "read_weights",
    "remote",
    "rule",
    "save",
    "save_async",
    "should_stop",
    "spawn",
    "stats",
    "testing",
]

# A checkpoint depends on both, and by the first `sw.should_stop` or `sw.save` it would be too late for them.
protect_loader_workers()
watch_optimizers()

# Pickles name the module that a class had when they were made.
_MOVED = {"compiled": "api", "options": "compiler.options", "check": "runtime.checking.check"}
_MOVED |= {"parts": "runtime.arguments.parts"}
sys.modules.update({f"shardwise.runtime.{old}": sys.modules[f"shardwise.{new}"] for old, new in _MOVED.items()})

# Imported at first use, since the parts of torch that they need are slow to import.
_LATER = dict.fromkeys(["save", "save_async", "load"], "checkpoint")
_LATER |= dict.fromkeys(["load_program", "read_weights"], "package")


def __getattr__(name: str) -> Any:
    if name in ("embedding", "hf", "lightning", "remote", "testing"):
        return importlib.import_module(f"shardwise.{name}")
    if name not in _LATER:
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shardwise.{_LATER[name]}"), name)
