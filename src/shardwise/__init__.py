"""Write a PyTorch step for one device; run it sharded on many."""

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
