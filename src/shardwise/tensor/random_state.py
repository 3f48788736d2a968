"""Gets, sets and shares the state of random generators.

Compiled steps draw their random keys from rank 0's CPU generator.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from shardwise.comm.job import Job
from shardwise.trees import leaves

Accessors = tuple[Callable[[], Any], Callable[[Any], object]]  # What gets a generator's state, and what sets it.
RandomState = dict[str, bytes]  # By the type of device.


def current(device: torch.device) -> RandomState:
    """Return the state of torch's generator for the CPU, and of that for `device`."""
    states = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return {kind: state.numpy().tobytes() for kind, state in states.items()}


def restore(saved: RandomState, device: torch.device) -> None:
    """Set torch's generators to a state that `current` returned. That of another type of device is ignored."""
    states = {kind: torch.frombuffer(bytearray(state), dtype=torch.uint8) for kind, state in saved.items()}
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)


def is_generator(value: object) -> bool:
    """Whether it is a random generator of torch, Python or NumPy."""
    return type(value) in (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


def accessors(device: torch.device, own: Sequence[Any] = ()) -> list[Accessors]:
    """Return a getter and a setter for the state of each global generator, and of each generator in `own`.

    The global ones are torch's, Python's and NumPy's.
    """
    found: list[Accessors] = [
        (partial(current, device), partial(restore, device=device)),
        (random.getstate, random.setstate),
        (partial(np.random.get_state, legacy=False), np.random.set_state),
    ]
    return found + [_accessors_of(generator) for generator in own]


def _accessors_of(generator: Any) -> Accessors:
    if isinstance(generator, torch.Generator):
        return (lambda: generator.get_state().numpy()), (lambda state: generator.set_state(torch.from_numpy(state)))
    if isinstance(generator, random.Random):
        return generator.getstate, generator.setstate
    if isinstance(generator, np.random.RandomState):
        return partial(generator.get_state, legacy=False), generator.set_state
    return partial(getattr, generator.bit_generator, "state"), partial(setattr, generator.bit_generator, "state")


@contextmanager
def rank_0s_random_numbers(job: Job, device: torch.device, own: Sequence[Any] = ()) -> Iterator[None]:
    """In the block, the global generators and `own` ones go on from rank 0's state, on every rank.

    Afterwards, each generator that was seeded like rank 0's has moved on with it, and the others are where they were.
    """
    generators = accessors(device, own)
    states = [get_state() for get_state, _ in generators]
    with ExitStack() as undo:
        for (_, set_state), mine, first in zip(generators, states, job.share(lambda: states), strict=True):
            if not _is_same_state(mine, first):
                undo.callback(set_state, mine)
                set_state(first)
        yield


def _is_same_state(one: Any, other: Any) -> bool:
    return one is other or all(
        np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b
        for a, b in zip(leaves(one), leaves(other), strict=False)
    )
