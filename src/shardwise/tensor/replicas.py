"""Making sure, at each call, that the ranks pass the same parameters, and that eager code has changed them alike."""

import operator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._torch.autograd import version_of
from shardwise.comm.job import Job
from shardwise.tensor.place import copy_rank_0s
from shardwise.tensor.sharded import ShardedTensor


@dataclass(slots=True)
class _Record:
    version: int  # When the ranks last held the same values.
    serial: int | None = None  # The same for one parameter on all ranks, since they number them together.


_records = WeakIdKeyDictionary()
_accepted_version = operator.attrgetter("version")


def is_known(tensor: Tensor) -> bool:
    return tensor in _records


def serial_of(tensor: Tensor) -> int | None:
    return record.serial if (record := _records.get(tensor)) else None


def number(parameters: list[Tensor], job: Job) -> None:
    """Every rank passes its parameters in the same order."""
    for parameter in parameters:
        if (record := _record(parameter)).serial is None:
            record.serial = next(job.serials)


def accept(tensors: list[Tensor]) -> bool:
    """These have the same values on every rank. Says whether any is a compiled program's."""
    known = [(tensor, record) for tensor in tensors if (record := _records.get(tensor))]
    for tensor, record in known:
        record.version = version_of(tensor)
    return bool(known)


class Replicas:
    """The parameters and buffers of one program, by name."""

    def __init__(self, tensors: dict[str, Tensor], written: set[str]) -> None:
        self._all = [(name, tensor, _record(tensor)) for name, tensor in tensors.items() if not tensor.is_inference()]
        self._tensors, self._records = [entry[1] for entry in self._all], [entry[2] for entry in self._all]
        self._written = [entry for entry in self._all if entry[0] in written]
        for _, tensor, record in self._all:
            if type(tensor) is ShardedTensor:
                tensor.serial = record.serial

    def touched(self) -> list[str]:
        """Those that eager code has written to, other than in an optimizer's step."""
        if list(map(version_of, self._tensors)) == list(map(_accepted_version, self._records)):
            return []
        return [name for name, tensor, record in self._all if version_of(tensor) != record.version]

    def settle(self, touched: list[str], job: Job) -> None:
        """As at the first call, rank 0's values count. The ranks may have drawn different random numbers."""
        names = set(touched)
        tensors = [tensor for name, tensor, _ in self._all if name in names]
        with torch.inference_mode(False), torch.no_grad():
            copy_rank_0s([tensor for tensor in tensors if type(tensor) is not ShardedTensor], job)
        accept(tensors)

    def accept_writes(self) -> None:
        for _, tensor, record in self._written:
            record.version = version_of(tensor)


def _record(tensor: Tensor) -> _Record:
    record: _Record = _records.setdefault(tensor, _Record(-1 if tensor.is_inference() else version_of(tensor)))
    return record
