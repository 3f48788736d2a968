"""Data loaders whose batches are the whole job's: as many of a loader's own as there are ranks, collated together."""

import copy
import itertools
import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

_KEPT = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "generator")
_KEPT_TOO = ("prefetch_factor", "persistent_workers")


def with_global_batches(loader: DataLoader[Any], ranks: int) -> DataLoader[Any]:
    """Every rank loads all of each. They are the same if the ranks' generators are."""
    return DataLoader(loader.dataset, **_global_options(loader, ranks))


class InTurn(DataLoader[Any]):
    """The ranks take turns to load one, and send it to the rest with the state of their generators."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        options, self._takes_turns = _global_options(loader, dist.get_world_size()), loader.batch_sampler is not None
        self._takes_turns &= not isinstance(loader.dataset, IterableDataset)
        if self._takes_turns:
            own = [options.pop(key, None) for key in ("sampler", "batch_size", "drop_last")]
            options["batch_sampler"] = _OwnTurns(options.get("batch_sampler") or BatchSampler(*own))
        super().__init__(loader.dataset, **options)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        from_rank(0, None)  # So that all shuffle alike.
        for number, batch in enumerate(super().__iter__()):
            yield from_rank(number % dist.get_world_size() if self._takes_turns else 0, batch)


def from_rank(source: int, batch: object) -> object:
    """Its batch, and the state of its generators."""
    sent: list[Any] = [batch, torch.get_rng_state(), random.getstate(), np.random.get_state()]
    dist.broadcast_object_list(sent, source)
    torch.set_rng_state(sent[1])
    random.setstate(sent[2])
    np.random.set_state(sent[3])
    return sent[0]


def _global_options(loader: DataLoader[Any], ranks: int) -> dict[str, Any]:
    options = {name: getattr(loader, name) for name in (*_KEPT, *_KEPT_TOO)}
    if isinstance(seeding := loader.worker_init_fn, partial) and "rank" in seeding.keywords:
        options["worker_init_fn"] = partial(seeding, rank=0)
    if isinstance(loader.dataset, IterableDataset):
        return options | {"batch_size": loader.batch_size and loader.batch_size * ranks, "drop_last": loader.drop_last}
    batches: Any = loader.batch_sampler
    if batches is None:
        return options | {"sampler": _for_one_rank(loader.sampler), "batch_size": None}
    if type(batches) is BatchSampler:
        sizes = {"batch_size": batches.batch_size * ranks, "drop_last": batches.drop_last}
        return options | sizes | {"sampler": _for_one_rank(batches.sampler)}
    return options | {"batch_sampler": _Joined(batches, ranks)}


def _for_one_rank(sampler: Any) -> Any:
    if isinstance(sampler, DistributedSampler):
        sampler = copy.copy(sampler)
        sampler.num_replicas, sampler.rank = 1, 0
        sampler.num_samples = sampler.total_size = len(sampler.dataset)
    return sampler


class _Joined:
    def __init__(self, batches: Any, count: int) -> None:
        self.sampler, self._batches, self._count = getattr(batches, "sampler", None), batches, count

    def __len__(self) -> int:
        return -(-len(self._batches) // self._count)

    def __iter__(self) -> Iterator[list[int]]:
        batches = (batch for batch in self._batches)  # Lightning's starts again at each `iter`.
        while joined := list(itertools.chain(*itertools.islice(batches, self._count))):
            yield joined

    def set_epoch(self, epoch: int) -> None:
        getattr(self._batches, "set_epoch", int)(epoch)


class _OwnTurns(_Joined):
    """Of another rank's batch, only one sample is loaded."""

    def __init__(self, batches: Any) -> None:
        super().__init__(batches, 1)

    def __iter__(self) -> Iterator[list[int]]:
        for number, batch in enumerate(self._batches):
            yield batch if number % dist.get_world_size() == dist.get_rank() else batch[:1]
