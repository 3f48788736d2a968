"""`sw.save`: which rank writes which box, and what the folder says about them."""

import os
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as dcp

from shardwise.checkpoint import writing
from shardwise.checkpoint.folder import BY_RANK, FORMAT_VERSION, OWN, RANDOM_KEY, RANKS_KEY, VERSION_KEY
from shardwise.checkpoint.inventory import BoxName, Entry, Inventory, Offer
from shardwise.checkpoint.trees import key_of
from shardwise.comm.job import current_job
from shardwise.errors import Error
from shardwise.state.agreement import agree_on, agree_on_the_step


def save(path: str | os.PathLike[str], **objects: Any) -> None:
    """Write a torch.distributed.checkpoint folder. Every rank calls it, and writes only its share.

    `sw.save("ckpt", model=model, optimizer=optimizer, scheduler=scheduler, step=100)` takes anything that has
    `state_dict()` and `load_state_dict()`, generators, tensors and plain values. Torch's random state is saved too.
    What differs by rank is kept for each, except that a module's and an optimizer's tensors are rank 0's. A checkpoint
    that is at `path` stays whole until the new one is.
    """
    job, folder = current_job(), Path(path).expanduser()
    agree_on_the_step(job)
    own = Inventory(job)
    offers = job.collect(lambda: own.take(objects))
    agree_on(own.facts, "what to save", job)
    randoms = [offer.random for offer in offers]
    summary = {
        VERSION_KEY: FORMAT_VERSION,
        RANDOM_KEY: randoms[:1] if randoms.count(randoms[0]) == job.size else randoms,
        RANKS_KEY: {"count": job.size, "differing": _differing(offers)},
    }
    writers = _choose_writers(offers, own.common)
    with writing.new_version(folder, job) as version:
        items = {name: item for name, item in own.items.items() if writers[name] == job.rank}
        summary_entries, summary_items = own.of_the_job(summary) if job.rank == 0 else ({}, {})
        written = job.collect(lambda: version.write(items | summary_items))
        records = {name: record for each in written for name, record in each.items()}
        entries = own.common | _entries_of_ranks(offers) | summary_entries if job.rank == 0 else {}
        job.share(lambda: version.publish(_metadata(entries, records, folder, version.name)))


def _differing(offers: list[Offer]) -> dict[str, list[str]]:
    """By keyword, the keys that are not the same on all ranks."""
    found: dict[str, set[str]] = {}
    for offer in offers[1:]:
        for key, entry in offer.entries.items() ^ offers[0].entries.items():
            if entry.path[0] != OWN:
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


def _choose_writers(offers: list[Offer], common: dict[str, Entry]) -> dict[BoxName, int]:
    """A box that several ranks hold goes to the one with the least to write. Every rank finds the same."""
    holders: dict[BoxName, list[int]] = {}
    for rank, offer in enumerate(offers):
        for name in offer.sizes:
            holders.setdefault(name, []).append(rank)
    sizes = {name: offers[ranks[0]].sizes[name] for name, ranks in holders.items()}
    missing = {entry.source: torch.Size(entry.shape).numel() for entry in common.values()}
    loads, writers = [0] * len(offers), {}
    for name in sorted(holders, key=lambda name: (len(holders[name]), -sizes[name])):
        writers[name] = min(holders[name], key=loads.__getitem__)
        loads[writers[name]] += sizes[name]
        if name.source in missing:
            missing[name.source] -= torch.Size(name.size).numel()
    if uncovered := [key for key, entry in common.items() if missing[entry.source]]:
        raise Error(f"the ranks' parts of {uncovered[0]} do not make up the tensor. Was it sharded in another job?")
    return writers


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
