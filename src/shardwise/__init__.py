"""Write a PyTorch step for one device; run it sharded on many."""

import importlib
from typing import TYPE_CHECKING, Any

from shardwise import comm
from shardwise.api import compile, stats
from shardwise.comm.devices import device
from shardwise.comm.loader_workers import protect_loader_workers
from shardwise.comm.preemption import should_stop
from shardwise.comm.spawn import spawn
from shardwise.compiler.rules.rule import Rule, rule
from shardwise.compiler.search.hardware import Hardware
from shardwise.compiler.search.plan import Plan
from shardwise.compiler.search.prediction import Collective
from shardwise.errors import CaptureError, Error, FormatError, MismatchError, PlanError, RankError
from shardwise.frontend.effects.callbacks import callback
from shardwise.frontend.guards.opaque import opaque
from shardwise.init.build import build_sharded
from shardwise.init.materialize import materialize
from shardwise.ir.layout.mesh import Mesh
from shardwise.old_pickles import register_old_modules
from shardwise.runtime.arguments.parts import from_local
from shardwise.runtime.checking.check import CheckReport
from shardwise.runtime.ddp.wrapper import DistributedDataParallel
from shardwise.tensor.applied_gradients import watch_optimizers
from shardwise.tensor.gather import gather, gathered

if TYPE_CHECKING:
    from shardwise import embedding, extend, remote, testing
    from shardwise import hf as hf
    from shardwise import lightning as lightning
    from shardwise.io.checkpoint import load, save, save_async
    from shardwise.io.package import load_program, read_weights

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
    "extend",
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
register_old_modules()

# Imported at first use, since the parts of torch that they need are slow to import.
_LATER = dict.fromkeys(["save", "save_async", "load"], "io.checkpoint")
_LATER |= dict.fromkeys(["load_program", "read_weights"], "io.package")


def __getattr__(name: str) -> Any:
    if name in ("embedding", "extend", "hf", "lightning", "remote", "testing"):
        return importlib.import_module(f"shardwise.{name}")
    if name not in _LATER:
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shardwise.{_LATER[name]}"), name)
