"""Checking, at each call, that the ranks pass the same parameters, and that their copies of whole ones are still equal.

Each parameter gets a serial number, which the ranks compare. Each parameter and buffer also has the version counter
recorded at which all ranks held the same values. If eager code has written to it since, the ranks may have written
different values, so it is copied from rank 0 again.
"""

import operator

import torch
from torch import Tensor

from shardwise._torch.autograd import version_of
from shardwise.comm.job import Job
from shardwise.tensor.facts import TensorFacts, ensure_facts, find_facts
from shardwise.tensor.place import broadcast_from_rank_0
from shardwise.tensor.sharded import ShardedTensor

_synced_version = operator.attrgetter("synced_version")


def is_tracked(tensor: Tensor) -> bool:
    """Whether the tensor is a parameter or buffer of some compiled program."""
    facts = find_facts(tensor)
    return facts is not None and facts.synced_version is not None


def serial_of(tensor: Tensor) -> int | None:
    """Return the parameter's serial number, or None if it has not been given one."""
    facts = find_facts(tensor)
    return None if facts is None else facts.serial


def assign_serials(parameters: list[Tensor], job: Job) -> None:
    """Give a serial number to each parameter that has none. Every rank must pass its parameters in the same order."""
    for parameter in parameters:
        facts = _track(parameter)
        if facts.serial is None:
            facts.serial = next(job.serials)


def mark_synced(tensors: list[Tensor]) -> bool:
    """Record that these tensors have the same values on every rank. Return whether any is a compiled program's."""
    found_any = False
    for tensor in tensors:
        facts = find_facts(tensor)
        if facts is not None and facts.synced_version is not None:
            facts.synced_version = version_of(tensor)
            found_any = True
    return found_any


class Replicas:
    """Watches the parameters and buffers of one program for writes by eager code.

    `tensors` has them by name, and `written` names those that the program itself writes to.
    """

    def __init__(self, tensors: dict[str, Tensor], written: set[str]) -> None:
        self._all = [(name, tensor, _track(tensor)) for name, tensor in tensors.items() if not tensor.is_inference()]
        self._tensors = [tensor for _, tensor, _ in self._all]
        self._facts = [facts for _, _, facts in self._all]
        self._written = [(tensor, facts) for name, tensor, facts in self._all if name in written]
        for _, tensor, facts in self._all:
            if type(tensor) is ShardedTensor:
                tensor.serial = facts.serial

    def touched(self) -> list[str]:
        """Return the names of the tensors that eager code has written to, other than in an optimizer's step."""
        if list(map(version_of, self._tensors)) == list(map(_synced_version, self._facts)):
            return []
        return [name for name, tensor, facts in self._all if version_of(tensor) != facts.synced_version]

    def sync_replicas(self, touched: list[str], job: Job) -> None:
        """Give every rank rank 0's values of the named tensors, as at the first call. Shards are left as they are.

        The ranks may have drawn different random numbers for what they wrote.
        """
        names = set(touched)
        tensors = [tensor for name, tensor, _ in self._all if name in names]
        with torch.inference_mode(False), torch.no_grad():
            broadcast_from_rank_0([tensor for tensor in tensors if type(tensor) is not ShardedTensor], job)
        mark_synced(tensors)

    def accept_writes(self) -> None:
        """After the program has run, record that its own writes left the ranks equal."""
        for tensor, facts in self._written:
            facts.synced_version = version_of(tensor)


def _track(tensor: Tensor) -> TensorFacts:
    """Return the tensor's facts. If it is not yet tracked, its present values count as equal on all ranks."""
    facts = ensure_facts(tensor)
    if facts.synced_version is None:
        facts.synced_version = -1 if tensor.is_inference() else version_of(tensor)
    return facts
