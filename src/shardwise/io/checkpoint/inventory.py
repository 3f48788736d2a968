"""What one rank has to save.

Split tensors, and those of modules and optimizers, are common: the job has one of each. Everything else is the rank's
own, and is named by a hash of its bytes, so that what several ranks have alike is written once.
"""

import hashlib
import io
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.comm.job import Job
from shardwise.errors import Error
from shardwise.io.checkpoint import generators, gradients
from shardwise.io.checkpoint.folder import CONTENTS_KEY, OWN
from shardwise.io.checkpoint.objects import (
    common_tensors,
    device_of,
    has_state,
    kind_of,
    optimizers_of,
    parameter_shapes,
    state_of,
    unwrapped,
)
from shardwise.io.checkpoint.pickles.archives import refusal_of
from shardwise.io.checkpoint.traits import traits_of
from shardwise.io.checkpoint.trees import KeyPath, key_of, map_tree
from shardwise.io.stored import memory_of
from shardwise.ir.layout.layout import Shape
from shardwise.tensor.boxes import boxes_of, is_whole
from shardwise.tensor.gather import whole
from shardwise.tensor.place import is_agreed
from shardwise.tensor.regions import held_part
from shardwise.tensor.sharded import placement_of
from shardwise.tensor.unplanned import share_of

_MOST_BOXES = 64


class Entry(NamedTuple):
    path: KeyPath
    source: str | bytes  # The first key of a tensor, since ties are written once; or a hash.
    dtype: torch.dtype | None = None  # None for a pickled value.
    shape: Shape = ()


class BoxName(NamedTuple):
    source: str | bytes
    offset: Shape = ()
    size: Shape = ()


class Offer(NamedTuple):
    """What a rank tells the others."""

    entries: dict[str, Entry]  # Its own.
    sizes: dict[BoxName, int]  # The bytes of each box that it could write.
    random: generators.States


class Inventory:
    def __init__(self, objects: dict[str, Any], job: Job) -> None:
        self._things, self._job = {name: unwrapped(thing) for name, thing in objects.items()}, job
        self._gradients: dict[str, dict[str, Any]] = {}  # Their descriptions, by key.
        self._own: dict[str, Entry] = {}
        self._tensors: dict[int, tuple[Tensor, Entry, bool]] = {}  # By id, with whether it is common.
        self.common: dict[str, Entry] = {}
        self.items: dict[BoxName, Tensor | bytes] = {}
        self.facts: dict[str, str] = {}
        self.needs_allowing: dict[str, str] = {}  # For what a load would refuse, by its name: a warning.

    def find_gradients(self) -> dict[str, dict[str, Any]]:
        """Gives the descriptions of those that are split, on which the ranks must agree."""
        with torch.no_grad():
            self._gradients, shared = gradients.describe(self._things)
        return {key: self._gradients[key] for key in shared}

    def take(self, split_gradients: dict[str, dict[str, Any]]) -> Offer:
        things = self._things
        if not things or OWN in things:
            raise TypeError(f'name what to save, as in sw.save("ckpt", model=model), with any keyword but {OWN!r}')
        self._gradients |= split_gradients
        common_ids = {id(tensor) for thing in things.values() for tensor in common_tensors(thing)}
        with torch.no_grad():
            contents = {name: self._add_thing(name, thing, common_ids) for name, thing in things.items()}
        self._add_value(tuple(CONTENTS_KEY.split(".")), contents)
        sizes = {name: len(item) if isinstance(item, bytes) else item.nbytes for name, item in self.items.items()}
        device = device_of(tensor for tensor, _, _ in self._tensors.values())
        return Offer(self._own, sizes, generators.current(device))

    @staticmethod
    def of_the_job(values: dict[str, Any]) -> tuple[dict[str, Entry], dict[BoxName, Tensor | bytes]]:
        """The entries and items for values that describe the whole save."""
        entries = {key: Entry(tuple(key.split(".")), key) for key in values}
        return entries, {BoxName(key): _pickled(key, value) for key, value in values.items()}

    def _add_thing(self, name: str, thing: object, common_ids: set[int]) -> dict[str, Any]:
        traits = {}

        def add(path: KeyPath, leaf: object) -> None:
            if (key := key_of(path)) in self._own or key in self.common:
                raise ValueError(f"two entries would both have the key {key!r}. Rename one of them.")
            if not isinstance(leaf, Tensor):
                return self._add_value(path, leaf)
            self._add_tensor(path, leaf, id(leaf) in common_ids or not is_whole(leaf))
            if key in self._own and (own := traits_of(leaf)):
                traits[key] = own

        self.facts[name] = kind_of(thing)
        tree = map_tree(state_of(thing), (name,), add)
        shapes = {path: parameter_shapes(optimizer) for path, optimizer in optimizers_of(thing).items()}
        content = {"kind": kind_of(thing), "tree": tree, "shapes": shapes, "traits": traits}
        return content | {"gradients": self._add_gradients(name, thing)}

    def _add_gradients(self, name: str, thing: object) -> dict[str, dict[str, Any]]:
        described = {}
        for path, parameter in gradients.parameters_of(name, thing):
            if (key := key_of(path)) in self._gradients:
                described[key] = self._gradients[key]
                if described[key]["holds"] == gradients.VALUES:
                    gradient = gradients.savable(parameter)
                    self._add_tensor(path, gradient, is_common=not is_whole(gradient))
        return described

    def _add_value(self, path: KeyPath, value: object) -> None:
        data = _pickled(key_of(path), value)
        # Each process orders a set of strings in its own way.
        canonical = _pickled(key_of(path), (type(value), sorted(value, key=repr))) if type(value) is set else data
        self._own[key_of(path)] = entry = Entry(path, hashlib.sha256(canonical).digest())
        self.items[BoxName(entry.source)] = data
        if type(value) not in (bool, int, float, str, type(None)) and (refusal := refusal_of(data)):
            what = "a tensor's attribute, or a container of tensors," if path[0] == OWN else key_of(path)
            self.needs_allowing.setdefault(refusal.name, f"{what} is saved, but sw.load will refuse it: {refusal}.")

    def _add_tensor(self, path: KeyPath, tensor: Tensor, is_common: bool) -> None:
        key, job = key_of(path), self._job
        if id(tensor) not in self._tensors:
            if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise Error(f"{key} holds no values yet. Call the model, sw.materialize or sw.load before saving it.")
            if held_part(tensor).layout != torch.strided or tensor.is_nested or tensor.is_quantized:
                raise TypeError(f"{key} is a sparse, nested or quantized tensor. Save a dense one.")
            stored = _in_few_boxes(tensor, job)
            source = key if is_common or job.size == 1 else _hash_of(tensor)
            self._tensors[id(tensor)] = tensor, Entry(path, source, tensor.dtype, tuple(tensor.shape)), is_common
            if job.rank == 0 or not is_common or not is_whole(tensor) or is_agreed(tensor):
                self.items |= {BoxName(source, offset, tuple(box.shape)): box for offset, box in boxes_of(stored)}
        _, entry, is_common = self._tensors[id(tensor)]
        (self.common if is_common else self._own)[key] = entry._replace(path=path)
        if is_common:
            self.facts[key] = f"{tensor.dtype}{list(tensor.shape)}"


def _in_few_boxes(tensor: Tensor, job: Job) -> Tensor:
    """Each box costs over a kilobyte. A packed weight that is split by columns would have one for each row."""
    placement = placement_of(tensor)
    if placement is None or math.prod(split.outer for split in placement.layout.splits) <= _MOST_BOXES:
        return tensor
    return share_of(whole(tensor), job)


def _hash_of(tensor: Tensor) -> bytes:
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    digest = hashlib.sha256(f"{dense.dtype}{list(dense.shape)}".encode())
    digest.update(memory_of(dense) if dense.numel() else b"")
    return digest.digest()


def _pickled(key: str, value: object) -> bytes:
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
