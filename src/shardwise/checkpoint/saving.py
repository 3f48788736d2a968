"""`sw.save`: which rank writes which box, and what the folder says about them."""

import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp

from shardwise.checkpoint import writing
from shardwise.checkpoint.folder import CONTENTS_KEY, FORMAT_VERSION, OWN, RANDOM_KEY, VERSION_KEY
from shardwise.checkpoint.objects import (
    device_of,
    has_state,
    kind_of,
    optimizers_of,
    parameter_shapes,
    state_of,
    unwrapped,
)
from shardwise.checkpoint.trees import KeyPath, key_of, leaves_of, map_tree
from shardwise.comm.job import Job, current_job
from shardwise.errors import Error
from shardwise.layout.layout import Shape
from shardwise.state import random_state
from shardwise.state.agreement import agree_on
from shardwise.state.boxes import boxes_of, is_whole
from shardwise.state.place import is_agreed
from shardwise.state.regions import held_part

BoxName = tuple[str, Shape, Shape]  # A tensor's first key, and the box's offset and size.


def save(path: str | os.PathLike[str], **objects: Any) -> None:
    """Write a torch.distributed.checkpoint folder. Every rank calls it, and writes only its share.

    `sw.save("ckpt", model=model, optimizer=optimizer, scheduler=scheduler, step=100)` takes anything that has
    `state_dict()` and `load_state_dict()`, generators, tensors and plain values. Torch's random state is saved too.
    What is not sharded is saved as rank 0 has it. A checkpoint that is at `path` stays whole until the new one is.
    """
    job, folder = current_job(), Path(path).expanduser()
    state = _State()
    offers = job.collect(lambda: state.survey(objects, job))
    agree_on(state.facts, "what to save", job)
    writers = _choose_writers([boxes for boxes, _ in offers], state.tensors)
    randoms = [random for _, random in offers]
    state.values[RANDOM_KEY] = _pickled(RANDOM_KEY, randoms[:1] if randoms.count(randoms[0]) == job.size else randoms)
    own: dict[Any, Tensor | bytes] = {name: box for name, box in state.boxes.items() if writers[name] == job.rank}
    with writing.new_version(folder, job) as version:
        written = job.collect(lambda: version.write(own | state.values if job.rank == 0 else own))
        records = {name: record for each in written for name, record in each.items()}
        job.share(lambda: version.publish(_metadata(state, records, folder, version.name)))


@dataclass
class _Saved:
    path: KeyPath
    first_key: str  # Tied tensors are written once.


class _State:
    """This rank's part of what is to be saved."""

    def __init__(self) -> None:
        self.keys: dict[str, _Saved] = {}
        self.tensors: dict[str, Tensor] = {}
        self.values: dict[str, bytes] = {}
        self.boxes: dict[BoxName, Tensor] = {}
        self.facts: dict[str, str] = {}

    def survey(self, objects: dict[str, Any], job: Job) -> tuple[list[BoxName], random_state.RandomState]:
        """The boxes that this rank could write, and its random state."""
        if not objects or OWN in objects:
            raise TypeError(f'name what to save, as in sw.save("ckpt", model=model), with any keyword but {OWN!r}')
        contents = {}
        leaves: dict[str, Any] = {}
        for name, thing in objects.items():
            thing = unwrapped(thing)
            tree = state_of(thing)
            if clashes := leaves.keys() & (own := leaves_of(tree, name)).keys():
                raise ValueError(f"two entries would both have the key {min(clashes)!r}. Rename one of them.")
            leaves |= own
            shapes = {path: parameter_shapes(optimizer) for path, optimizer in optimizers_of(thing).items()}
            contents[name] = {
                "kind": kind_of(thing),
                "tree": map_tree(tree, (name,), self._note_path),
                "shapes": shapes,
            }
        self.facts = {name: content["kind"] for name, content in contents.items()}
        first_keys: dict[int, str] = {}
        for key, leaf in leaves.items():
            if not isinstance(leaf, Tensor):
                self.values[key] = _pickled(key, leaf)
                continue
            self.keys[key].first_key = first_keys.setdefault(id(leaf), key)
            if first_keys[id(leaf)] == key:
                self._add_tensor(key, leaf, job)
        self.values |= {VERSION_KEY: _pickled(OWN, FORMAT_VERSION), CONTENTS_KEY: _pickled(OWN, contents)}
        for key in (VERSION_KEY, CONTENTS_KEY, RANDOM_KEY):
            self._note_path(tuple(key.split(".")), None)
        return list(self.boxes), random_state.current(device_of(leaves.values()))

    def _note_path(self, path: KeyPath, leaf: Any) -> None:
        self.keys[key_of(path)] = _Saved(path, key_of(path))

    def _add_tensor(self, key: str, tensor: Tensor, job: Job) -> None:
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise Error(f"{key} holds no values yet. Call the model, sw.materialize or sw.load before saving it.")
        if held_part(tensor).layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise TypeError(f"{key} is a sparse, nested or quantized tensor. Save a dense one.")
        self.tensors[key] = tensor
        self.facts[key] = f"{tensor.dtype}{list(tensor.shape)}"
        if job.rank == 0 or not is_whole(tensor) or is_agreed(tensor):
            self.boxes |= {(key, offset, tuple(box.shape)): box for offset, box in boxes_of(tensor)}


def _pickled(key: str, value: Any) -> bytes:
    if has_state(value):
        raise TypeError(f"{key} is a {type(value).__name__} within another value. Pass it under a keyword of its own.")
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
    except Error:
        raise
    except Exception as error:
        raise TypeError(f"{key} cannot be saved, since it cannot be pickled: {error}") from error
    return buffer.getvalue()


def _choose_writers(offers: list[list[BoxName]], tensors: dict[str, Tensor]) -> dict[BoxName, int]:
    """A box that several ranks hold goes to the one with the least to write. Every rank finds the same."""
    holders: dict[BoxName, list[int]] = {}
    for rank, names in enumerate(offers):
        for name in names:
            holders.setdefault(name, []).append(rank)
    sizes = {name: torch.Size(name[2]).numel() for name in holders}
    missing = {key: tensor.numel() for key, tensor in tensors.items()}
    loads, writers = [0] * len(offers), {}
    for name in sorted(holders, key=lambda name: (len(holders[name]), -sizes[name])):
        writers[name] = min(holders[name], key=loads.__getitem__)
        loads[writers[name]] += sizes[name] * tensors[name[0]].dtype.itemsize
        missing[name[0]] -= sizes[name]
    if uncovered := [key for key, count in missing.items() if count]:
        raise Error(f"the ranks' parts of {uncovered[0]} do not make up the tensor. Was it sharded in another job?")
    return writers


def _metadata(state: _State, records: dict[Any, Any], folder: Path, save_id: str) -> dcp.Metadata:
    chunks: dict[str, list[BoxName]] = {key: [] for key in state.tensors}
    for name in records.keys() - state.values.keys():
        chunks[name[0]].append(name)
    entries: dict[str, Any] = {}
    storage = {}
    for key, saved in state.keys.items():
        if key in state.values:
            entries[key], storage[dcp.MetadataIndex(key)] = dcp.BytesStorageMetadata(), records[key]
            continue
        tensor, names = state.tensors[saved.first_key], sorted(chunks[saved.first_key])
        boxes = [dcp.ChunkStorageMetadata(torch.Size(offset), torch.Size(size)) for _, offset, size in names]
        entries[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(tensor.dtype), torch.Size(tensor.shape), boxes)
        storage |= {dcp.MetadataIndex(key, name[1], index): records[name] for index, name in enumerate(names)}
    paths = {key: saved.path for key, saved in state.keys.items()}
    return dcp.Metadata(entries, paths, storage, dcp.StorageMeta(str(folder), save_id), version="1.0.0")
