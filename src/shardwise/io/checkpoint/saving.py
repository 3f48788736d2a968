"""`sw.save`: which rank writes which box, and what the folder says about them."""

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
from shardwise.io.checkpoint.folder import BY_RANK, FORMAT_VERSION, GRADIENTS, OWN, RANDOM_KEYS, RANKS_KEY, VERSION_KEY
from shardwise.io.checkpoint.inventory import BoxName, Entry, Inventory, Offer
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
    """`sw.save`, which returns as soon as this rank's share is copied to main memory. Training can go on at once.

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
    """What this rank writes. Only rank 0 learns what the others do."""

    def __init__(self, objects: dict[str, Any], job: Job) -> None:
        job.finish_background()
        agree_on_the_step(job)
        own, offered = Inventory(objects, job), list[Offer]()
        split_gradients = job.decide(own.find_gradients, lambda found: [gradients.merged(found)] * len(found))
        job.collect(lambda: offered.append(own.take(split_gradients)))
        self._warnings = list(own.needs_allowing.values())
        agree_on(own.facts, "what to save", job)
        self.items: dict[BoxName, Tensor | bytes] = {}
        self._entries: dict[str, Entry] = {}
        names = job.decide(offered.pop, lambda offers: self._divide(offers, own.common))
        self.items = {name: item for name, item in own.items.items() if name in names} | self.items

    def _divide(self, offers: list[Offer], common: dict[str, Entry]) -> list[set[BoxName]]:
        randoms = generators.by_generator([offer.random for offer in offers])
        summary = {
            VERSION_KEY: FORMAT_VERSION,
            **{RANDOM_KEYS[generator]: states for generator, states in randoms.items()},
            RANKS_KEY: {"count": len(offers), "differing": _differing(offers)},
        }
        entries, self.items = Inventory.of_the_job(summary)
        self._entries = common | _entries_of_ranks(offers) | entries
        return _choose_writers(offers, common)

    def warn(self) -> None:
        """Call it last, since a filter may turn a warning into an error."""
        for text in self._warnings:
            warnings.warn(text, stacklevel=3)

    def copy_items(self) -> None:
        for name, item in self.items.items():
            if isinstance(item, Tensor):
                self.items[name] = item.to("cpu", copy=True, memory_format=torch.contiguous_format)

    def write(self, folder: Path, ranks: Exchanges) -> None:
        with writing.new_version(folder, ranks) as version:

            def publish(written: list[dict[BoxName, object]]) -> list[None]:
                records = {name: record for each in written for name, record in each.items()}
                version.publish(_metadata(self._entries, records, folder, version.name))
                return [None] * len(written)

            ranks.decide(lambda: version.write(self.items), publish)


def _differing(offers: list[Offer]) -> dict[str, list[str]]:
    """By keyword, the keys that are not the same on all ranks."""
    found: dict[str, set[str]] = {}
    for offer in offers[1:]:
        for key, entry in offer.entries.items() ^ offers[0].entries.items():
            if entry.path[: len(GRADIENTS)] == GRADIENTS:
                found.setdefault(entry.path[len(GRADIENTS)], set()).add(key)
            elif entry.path[0] != OWN:
                found.setdefault(entry.path[0], set()).add(key)
    return {name: sorted(keys) for name, keys in found.items()}


def _entries_of_ranks(offers: list[Offer]) -> dict[str, Entry]:
    """Rank 0's have the keys that torch would give them. Another rank's have keys only where they differ."""
    entries = dict(offers[0].entries)
    for rank, offer in enumerate(offers):
        for key, entry in offer.entries.items():
            if entry != offers[0].entries.get(key):
                path = (*BY_RANK, str(rank), *entry.path)
                entries[key_of(path)] = entry._replace(path=path)
    return entries


def _choose_writers(offers: list[Offer], common: dict[str, Entry]) -> list[set[BoxName]]:
    """Each rank's boxes. One that several hold goes to the rank with the least to write."""
    holders: dict[BoxName, list[int]] = {}
    for rank, offer in enumerate(offers):
        for name in offer.sizes:
            holders.setdefault(name, []).append(rank)
    sizes = {name: offers[ranks[0]].sizes[name] for name, ranks in holders.items()}
    missing = {entry.source: torch.Size(entry.shape).numel() for entry in common.values()}
    loads, boxes = [0] * len(offers), [set[BoxName]() for _ in offers]
    for name in sorted(holders, key=lambda name: (len(holders[name]), -sizes[name])):
        writer = min(holders[name], key=loads.__getitem__)
        boxes[writer].add(name)
        loads[writer] += sizes[name]
        if name.source in missing:
            missing[name.source] -= torch.Size(name.size).numel()
    if uncovered := [key for key, entry in common.items() if missing[entry.source]]:
        raise Error(f"the ranks' parts of {uncovered[0]} do not make up the tensor. Was it sharded in another job?")
    return boxes


def _metadata(entries: dict[str, Entry], records: dict[BoxName, Any], folder: Path, save_id: str) -> dcp.Metadata:
    boxes: dict[str | bytes, list[BoxName]] = {}
    for name in sorted(records, key=lambda name: name.offset):
        boxes.setdefault(name.source, []).append(name)
    described: dict[str, Any] = {}
    storage = {}
    for key, entry in entries.items():
        names = boxes.get(entry.source, [])
        if entry.dtype is None:
            described[key], storage[dcp.MetadataIndex(key)] = dcp.BytesStorageMetadata(), records[names[0]]
            continue
        chunks = [dcp.ChunkStorageMetadata(torch.Size(name.offset), torch.Size(name.size)) for name in names]
        described[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(entry.dtype), torch.Size(entry.shape), chunks)
        storage |= {dcp.MetadataIndex(key, name.offset, index): records[name] for index, name in enumerate(names)}
    paths = {key: entry.path for key, entry in entries.items()}
    return dcp.Metadata(described, paths, storage, dcp.StorageMeta(str(folder), save_id), version="1.0.0")
