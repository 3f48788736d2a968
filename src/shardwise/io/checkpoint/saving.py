"""`sw.save` and `sw.save_async`.

Each rank lists what it could write (see `inventory.py`). Rank 0 divides that among the ranks, so that each item is
written once. When all have written their files, rank 0 publishes the list of contents (see `writing.py`).
"""

import os
import warnings
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp

from shardwise.comm.exchanges import Exchanges
from shardwise.comm.job import Job, current_job
from shardwise.errors import Error
from shardwise.io.checkpoint import generators, gradients, writing
from shardwise.io.checkpoint.folder import (
    BY_RANK,
    FORMAT_VERSION,
    GRADIENTS,
    OUR_KEYWORD,
    RANDOM_KEYS,
    RANKS_KEY,
    VERSION_KEY,
)
from shardwise.io.checkpoint.inventory import Inventory, ItemId, Offer, SavedEntry
from shardwise.io.checkpoint.trees import key_of
from shardwise.paths import local_path
from shardwise.tensor.agreement import agree_on, agree_on_the_step


def save(path: str | os.PathLike[str], **objects: object) -> None:
    """Write a torch.distributed.checkpoint folder. Every rank calls it, and writes only its share.

    `sw.save("ckpt", model=model, optimizer=optimizer, scheduler=scheduler, step=100)` takes anything that has
    `state_dict()` and `load_state_dict()`, generators, tensors and plain values. The random state of torch, Python
    and NumPy is saved too, and with an optimizer the gradients that it has yet to apply. What differs by rank is kept
    for each, except that a module's and an optimizer's tensors are rank 0's. A checkpoint that is at `path` stays
    whole until the new one is.
    """
    folder, job = local_path(path), current_job()
    saving = _Save(objects, job)
    saving.write(folder, job)
    saving.warn()


def save_async(path: str | os.PathLike[str], **objects: object) -> "Future[None]":
    """Like `sw.save`, but return as soon as this rank's share is copied to main memory, so that training can go on.

    The future ends when the checkpoint is whole. A later save or load, and the end of the process, wait for that.
    """
    folder, job = local_path(path).absolute(), current_job()
    saving = _Save(objects, job)
    job.collect(saving.copy_items)

    def write(ranks: Exchanges) -> None:
        try:
            saving.write(folder, ranks)
        except Exception as error:  # Nobody may ever ask the future.
            warnings.warn(f"sw.save_async has not written {folder}: {error}", stacklevel=1)
            raise
        finally:
            saving.items.clear()

    future = job.in_background(write)
    saving.warn()
    return future


class _Save:
    """One save. Every rank creates it, and so learns which items it writes. Only rank 0 learns about the others'."""

    def __init__(self, objects: dict[str, Any], job: Job) -> None:
        job.finish_background()
        agree_on_the_step(job)
        own = Inventory(objects, job)
        sharded = job.decide(own.find_gradients, lambda found: [gradients.merge_descriptions(found)] * len(found))
        # `collect` makes an error on one rank an error on all. The offer is large, so it is sent later, to rank 0 only.
        offered: list[Offer] = []
        job.collect(lambda: offered.append(own.make_offer(sharded)))
        self._warnings = list(own.warnings.values())
        agree_on(own.facts, "what to save", job)
        self.items: dict[ItemId, Tensor | bytes] = {}
        self._entries: dict[str, SavedEntry] = {}
        names = job.decide(offered.pop, lambda offers: self._divide(offers, own.common))
        self.items = {name: item for name, item in own.items.items() if name in names} | self.items

    def _divide(self, offers: list[Offer], common: dict[str, SavedEntry]) -> list[set[ItemId]]:
        """On rank 0, make the checkpoint's entries and the items of its summary, and return what each rank writes."""
        randoms = generators.by_generator([offer.random for offer in offers])
        summary = {
            VERSION_KEY: FORMAT_VERSION,
            **{RANDOM_KEYS[generator]: states for generator, states in randoms.items()},
            RANKS_KEY: {"count": len(offers), "differing": _differing(offers)},
        }
        entries, self.items = Inventory.of_summary(summary)
        self._entries = common | _entries_of_ranks(offers) | entries
        return _choose_writers(offers, common)

    def warn(self) -> None:
        """Warn of values that a load would refuse. Call it last, since a filter may turn a warning into an error."""
        for text in self._warnings:
            warnings.warn(text, stacklevel=3)

    def copy_items(self) -> None:
        """Copy the tensors to main memory, so that training may change the originals."""
        for name, item in self.items.items():
            if isinstance(item, Tensor):
                self.items[name] = item.to("cpu", copy=True, memory_format=torch.contiguous_format)

    def write(self, folder: Path, ranks: Exchanges) -> None:
        """Write this rank's file. Once all ranks have, rank 0 publishes the checkpoint."""
        with writing.begin_save(folder, ranks) as checkpoint:

            def publish(written: list[dict[ItemId, object]]) -> list[None]:
                records = {name: record for each in written for name, record in each.items()}
                checkpoint.publish(_metadata(self._entries, records, folder, checkpoint.name))
                return [None] * len(written)

            ranks.decide(lambda: checkpoint.write(self.items), publish)


def _differing(offers: list[Offer]) -> dict[str, list[str]]:
    """Return the keys that are not the same on all ranks, by keyword."""
    found: dict[str, set[str]] = {}
    for offer in offers[1:]:
        for key, entry in offer.entries.items() ^ offers[0].entries.items():
            if entry.path[: len(GRADIENTS)] == GRADIENTS:
                found.setdefault(entry.path[len(GRADIENTS)], set()).add(key)
            elif entry.path[0] != OUR_KEYWORD:
                found.setdefault(entry.path[0], set()).add(key)
    return {name: sorted(keys) for name, keys in found.items()}


def _entries_of_ranks(offers: list[Offer]) -> dict[str, SavedEntry]:
    """Return the entries for the ranks' own values.

    Rank 0's have the keys that torch would give them. Another rank's have keys, under `BY_RANK`, only where they
    differ.
    """
    entries = dict(offers[0].entries)
    for rank, offer in enumerate(offers):
        for key, entry in offer.entries.items():
            if entry != offers[0].entries.get(key):
                path = (*BY_RANK, str(rank), *entry.path)
                entries[key_of(path)] = entry._replace(path=path)
    return entries


def _choose_writers(offers: list[Offer], common: dict[str, SavedEntry]) -> list[set[ItemId]]:
    """Return the items that each rank writes. One that several hold goes to the rank with the least to write."""
    holders: dict[ItemId, list[int]] = {}
    for rank, offer in enumerate(offers):
        for name in offer.sizes:
            holders.setdefault(name, []).append(rank)
    sizes = {name: offers[ranks[0]].sizes[name] for name, ranks in holders.items()}
    # For each common tensor, the number of its elements that no rank has been given yet.
    missing = {entry.source: torch.Size(entry.shape).numel() for entry in common.values()}
    loads = [0] * len(offers)  # In bytes.
    boxes = [set[ItemId]() for _ in offers]
    for name in sorted(holders, key=lambda name: (len(holders[name]), -sizes[name])):
        writer = min(holders[name], key=loads.__getitem__)
        boxes[writer].add(name)
        loads[writer] += sizes[name]
        if name.source in missing:
            missing[name.source] -= torch.Size(name.size).numel()
    if uncovered := [key for key, entry in common.items() if missing[entry.source]]:
        raise Error(f"the ranks' parts of {uncovered[0]} do not make up the tensor. Was it sharded in another job?")
    return boxes


def _metadata(entries: dict[str, SavedEntry], records: dict[ItemId, Any], folder: Path, save_id: str) -> dcp.Metadata:
    """Build torch's list of contents from the entries, and the records that say where each item was written."""
    boxes: dict[str | bytes, list[ItemId]] = {}
    for name in sorted(records, key=lambda name: name.offset):
        boxes.setdefault(name.source, []).append(name)
    described: dict[str, Any] = {}
    storage = {}
    for key, entry in entries.items():
        names = boxes.get(entry.source, [])
        if entry.dtype is None:
            described[key] = dcp.BytesStorageMetadata()
            storage[dcp.MetadataIndex(key)] = records[names[0]]
            continue
        chunks = [dcp.ChunkStorageMetadata(torch.Size(name.offset), torch.Size(name.size)) for name in names]
        described[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(entry.dtype), torch.Size(entry.shape), chunks)
        storage |= {dcp.MetadataIndex(key, name.offset, index): records[name] for index, name in enumerate(names)}
    paths = {key: entry.path for key, entry in entries.items()}
    return dcp.Metadata(described, paths, storage, dcp.StorageMeta(str(folder), save_id), version="1.0.0")
