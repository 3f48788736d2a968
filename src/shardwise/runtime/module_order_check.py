"""Checking that the ranks call the same one of several compiled modules that look alike, such as experts.

A module's first call gives its parameters serial numbers, which ranks compare from then on. Until then, only the order
in which the modules were compiled tells them apart.
"""

import torch
from torch.utils.weak import WeakIdKeyDictionary

from shardwise.comm.job import Job
from shardwise.errors import RankError
from shardwise.source import user_line

# For each compiled module, in the order of compiling: whether its first call is still to come.
_uncalled = WeakIdKeyDictionary()


def note_compiled(module: torch.nn.Module) -> None:
    """Record that `sw.compile` has been given this module."""
    _uncalled.setdefault(module, True)


def check_module_order(module: torch.nn.Module, job: Job) -> None:
    """Raise `RankError` if the ranks have equally many uncalled modules like this one, but call different ones."""
    alike = [
        id(other)
        for other, is_new in _uncalled.items()
        if is_new and _class_and_shapes(other) == _class_and_shapes(module)
    ]
    own_number = alike.index(id(module)) + 1 if id(module) in alike else 0
    found = job.collect(lambda: (own_number, len(alike)))
    if len({count for _, count in found}) == 1 and len(set(found)) > 1:
        calls = ", ".join(f"rank {rank} calls number {number}" for rank, (number, _) in enumerate(found[:8]))
        raise RankError(
            f"ranks disagree about which of {len(alike)} compiled {type(module).__name__} modules to call, at "
            f"{user_line()}: {calls}. Every rank must call the same modules in the same order."
        )
    _uncalled[module] = False


def _class_and_shapes(module: torch.nn.Module) -> tuple[type, list[torch.Size | None]]:
    return type(module), [None if torch.nn.parameter.is_lazy(p) else p.shape for p in module.parameters()]
