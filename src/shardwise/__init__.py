"""Write a PyTorch step for one device; run it sharded on many."""

import importlib
from typing import TYPE_CHECKING, Any

from shardwise import comm
from shardwise.comm.spawn import spawn
from shardwise.errors import CaptureError, Error, FormatError, MismatchError, PlanError, RankError
from shardwise.layout.mesh import Mesh
from shardwise.planner.hardware import Hardware
from shardwise.planner.plan import Collective, Plan
from shardwise.rules.rule import Rule, rule
from shardwise.runtime.check import CheckReport
from shardwise.runtime.compiled import compile
from shardwise.runtime.parts import from_local
from shardwise.state.build import build_sharded
from shardwise.state.gather import gather, gathered
from shardwise.state.materialize import materialize

if TYPE_CHECKING:
    from shardwise import embedding, remote, testing
    from shardwise.checkpoint import load, save
    from shardwise.package import load_program, read_weights

__all__ = [
    "CaptureError",
    "CheckReport",
    "Collective",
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
    "comm",
    "compile",
    "embedding",
    "from_local",
    "gather",
    "gathered",
    "load",
    "load_program",
    "materialize",
    "read_weights",
    "remote",
    "rule",
    "save",
    "spawn",
    "testing",
]

# Imported at first use, since the parts of torch that they need are slow to import.
_LATER = {"save": "checkpoint", "load": "checkpoint", "load_program": "package", "read_weights": "package"}


def __getattr__(name: str) -> Any:
    if name in ("embedding", "remote", "testing"):
        return importlib.import_module(f"shardwise.{name}")
    if name not in _LATER:
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shardwise.{_LATER[name]}"), name)
