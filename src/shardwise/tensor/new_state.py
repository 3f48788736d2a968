"""Shards an optimizer's state like its parameters, also while its first step is creating that state."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from shardwise.comm.job import current_job
from shardwise.quantised.parts import is_composite, parts_of
from shardwise.tensor.place import place
from shardwise.tensor.sharded import placement_of
from shardwise.tensor.shards import Placement


def follow_parameters(entries: list[tuple[Any, Any]]) -> None:
    """For each pair of a parameter and a value of its state, give the value the parameter's placement.

    Only tensors with the parameter's shape are changed. Every rank must call this.
    """
    wanted: list[tuple[Any, Placement | None]] = []
    for parameter, value in entries:
        tensors = parts_of(value).values() if is_composite(value) else [value]
        for tensor in tensors:
            is_alike = isinstance(tensor, Tensor) and tensor.shape == parameter.shape
            if is_alike and placement_of(tensor) != placement_of(parameter):
                vars(tensor).pop("is_paged", None)  # bitsandbytes would go on prefetching memory that is gone.
                wanted.append((tensor, placement_of(parameter)))
    if wanted:
        place(wanted, current_job())


@contextmanager
def splitting_new_state(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """In this block, shard each new tensor of the optimizer's state as soon as it is stored.

    This is for the step of an optimizer that creates whole tensors, so that a rank never holds all of them at once.
    """
    state: Any = optimizer.state
    if type(state) is not defaultdict or state.default_factory is not dict:
        yield
        return
    state.default_factory = lambda: _NewState(state)
    try:
        yield
    finally:
        state.default_factory = dict
        state.update({parameter: dict(own) for parameter, own in state.items() if type(own) is _NewState})


class _NewState(dict[Any, Any]):
    """The state of one parameter, which shards each value that is stored in it."""

    def __init__(self, all_state: dict[Any, Any]) -> None:
        super().__init__()
        self._all_state = all_state

    def __setitem__(self, key: object, value: object) -> None:
        owner = next((owner for owner, own in reversed(self._all_state.items()) if own is self), None)
        if placement_of(owner) is not None:
            follow_parameters([(owner, value)])
        super().__setitem__(key, value)
