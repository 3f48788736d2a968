"""The state of the process's global random generators: torch's, Python's and NumPy's."""

import random
from typing import Any

import numpy as np
import torch

from shardwise.comm.job import Job
from shardwise.tensor import random_state
from shardwise.trees import map_leaves

States = dict[str, Any]  # By "torch", "python" and "numpy". Each is plain data, which `==` compares.


def current(device: torch.device) -> States:
    """Return the generators' states. Torch's includes that of `device`."""
    numpy_state = map_leaves(np.random.get_state(legacy=False), np.ndarray, np.ndarray.tolist)
    return {"torch": random_state.current(device), "python": random.getstate(), "numpy": numpy_state}


def restore(states: States, device: torch.device) -> None:
    """Set those generators that `states` has."""
    if "torch" in states:
        random_state.restore(states["torch"], device)
    if "python" in states:
        random.setstate(states["python"])
    if "numpy" in states:
        np.random.set_state(states["numpy"])


def by_generator(of_ranks: list[States]) -> dict[str, list[Any]]:
    """Regroup the ranks' states by generator. If all ranks have the same state of one, it is listed only once."""
    result = {}
    for generator, first in of_ranks[0].items():
        states = [own[generator] for own in of_ranks]
        result[generator] = [first] if states.count(first) == len(states) else states
    return result


def states_for_this_rank(saved: dict[str, list[Any]], saved_ranks: int | None, job: Job) -> States:
    """Choose the saved states that this rank restores. Every rank calls it.

    Ranks that drew the same numbers go on doing so, and so do ranks that drew different ones. So a rank that did not
    exist in the job that saved keeps its own generators, unless they are meant to be like rank 0's.
    """
    alike = {generator for generator, states in saved.items() if len(states) == 1}
    if saved_ranks == 1 and job.size > 1:  # One rank's states do not tell, so go by how this job is seeded.
        own = current(torch.device("cpu"))
        first = job.share(lambda: own)
        alike = {generator for generator in alike if own[generator] == first[generator]}
    chosen = {}
    for generator, states in saved.items():
        if generator in alike:
            chosen[generator] = states[0]
        elif job.rank < len(states):
            chosen[generator] = states[job.rank]
    return chosen
