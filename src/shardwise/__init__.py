"""Write a PyTorch step for one device; run it sharded on many."""

import importlib
from typing import Any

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
from shardwise.state.gather import gather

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
    "comm",
    "compile",
    "from_local",
    "gather",
    "rule",
    "spawn",
]

# Imported at first use, since the parts of torch that they need are slow to import.
_LATER = {"save": "checkpoint", "load": "checkpoint", "load_program": "package"}


def __getattr__(name: str) -> Any:
    if name not in _LATER:
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shardwise.{_LATER[name]}"), name)
