"""Telling apart compiled modules that look the same, such as experts, before their parameters have serial numbers."""

import torch
from torch.utils.weak import WeakIdKeyDictionary

from shardwise.comm.job import Job
from shardwise.errors import RankError
from shardwise.source import user_line

_uncalled = WeakIdKeyDictionary()  # In the order in which they were compiled.


def note_compiled(module: torch.nn.Module) -> None:
    _uncalled.setdefault(module, True)


def refuse_other_lookalike(module: torch.nn.Module, job: Job) -> None:
    """Ranks that have compiled as many modules like this one must now be calling the same of them."""
    alike = [id(other) for other, is_new in _uncalled.items() if is_new and _look(other) == _look(module)]
    found = job.collect(lambda: (alike.index(id(module)) + 1 if id(module) in alike else 0, len(alike)))
    if len({count for _, count in found}) == 1 and len(set(found)) > 1:
        calls = ", ".join(f"rank {rank} calls number {place}" for rank, (place, _) in enumerate(found[:8]))
        raise RankError(
            f"ranks disagree about which of {len(alike)} compiled {type(module).__name__} modules to call, at "
            f"{user_line()}: {calls}. Every rank must call the same modules in the same order."
        )
    _uncalled[module] = False


def _look(module: torch.nn.Module) -> tuple[type, list[torch.Size | None]]:
    return type(module), [None if torch.nn.parameter.is_lazy(p) else p.shape for p in module.parameters()]
