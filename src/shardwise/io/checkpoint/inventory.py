"""Listing what one rank has to save.

Sharded tensors, and the tensors of modules and optimizers, are "common": the job has one of each. Everything else is
the rank's own. It is identified by a hash of its bytes, so that what several ranks have alike is written once.

An item is what one record will hold: a pickled value, or one box (a rectangular part) of a tensor.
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
from shardwise.io.checkpoint.folder import CONTENTS_KEY, OUR_KEYWORD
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
from shardwise.tensor.regions import unwrap_region
from shardwise.tensor.sharded import placement_of
from shardwise.tensor.unplanned import share_of

_MAX_BOXES = 64


class SavedEntry(NamedTuple):
    """Describes one key of a checkpoint. Keys that have the same source share their records."""

    path: KeyPath
    source: str | bytes  # A hash of the contents, or else the first key of the tensor, since ties are written once.
    dtype: torch.dtype | None = None  # None for a pickled value.
    shape: Shape = ()


class ItemId(NamedTuple):
    """Identifies an item on all ranks. A pickled value has no offset and no size."""

    source: str | bytes
    offset: Shape = ()
    size: Shape = ()


class Offer(NamedTuple):
    """What a rank tells rank 0, which then decides who writes what."""

    entries: dict[str, SavedEntry]  # Only the rank's own, not the common ones.
    sizes: dict[ItemId, int]  # The bytes of each box that it could write.
    random: generators.States


class Inventory:
    """This rank's entries and items. Call `find_gradients`, and then `make_offer`."""

    def __init__(self, objects: dict[str, Any], job: Job) -> None:
        self._objects, self._job = {name: unwrapped(obj) for name, obj in objects.items()}, job
        self._gradients: dict[str, dict[str, Any]] = {}  # Their descriptions, by key.
        self._own: dict[str, SavedEntry] = {}
        self._tensors: dict[int, tuple[Tensor, SavedEntry, bool]] = {}  # By id, with whether it is common.
        self.common: dict[str, SavedEntry] = {}
        self.items: dict[ItemId, Tensor | bytes] = {}
        self.facts: dict[str, str] = {}  # What must be the same on all ranks.
        self.warnings: dict[str, str] = {}  # A warning for each class or function that a load would refuse.

    def find_gradients(self) -> dict[str, dict[str, Any]]:
        """Find the gradients to save. Return the descriptions of the sharded ones, on which the ranks must agree."""
        with torch.no_grad():
            self._gradients, sharded = gradients.describe(self._objects)
        return {key: self._gradients[key] for key in sharded}

    def make_offer(self, sharded_gradients: dict[str, dict[str, Any]]) -> Offer:
        """List all that this rank has to save, given the ranks' merged descriptions of the sharded gradients."""
        objects = self._objects
        if not objects or OUR_KEYWORD in objects:
            raise TypeError(
                f'name what to save, as in sw.save("ckpt", model=model), with any keyword but {OUR_KEYWORD!r}'
            )
        self._gradients |= sharded_gradients
        common_ids = {id(tensor) for obj in objects.values() for tensor in common_tensors(obj)}
        with torch.no_grad():
            contents = {name: self._add_object(name, obj, common_ids) for name, obj in objects.items()}
        self._add_value(tuple(CONTENTS_KEY.split(".")), contents)
        sizes = {name: len(item) if isinstance(item, bytes) else item.nbytes for name, item in self.items.items()}
        device = device_of(tensor for tensor, _, _ in self._tensors.values())
        return Offer(self._own, sizes, generators.current(device))

    @staticmethod
    def of_summary(values: dict[str, Any]) -> tuple[dict[str, SavedEntry], dict[ItemId, Tensor | bytes]]:
        """Return the entries and items for values that describe the whole save, such as its format version."""
        entries = {key: SavedEntry(tuple(key.split(".")), key) for key in values}
        return entries, {ItemId(key): _pickled(key, value) for key, value in values.items()}

    def _add_object(self, name: str, obj: object, common_ids: set[int]) -> dict[str, Any]:
        """Add the leaves of an object's state, and return the description of it that the checkpoint stores."""
        traits = {}

        def add(path: KeyPath, leaf: object) -> None:
            if (key := key_of(path)) in self._own or key in self.common:
                raise ValueError(f"two entries would both have the key {key!r}. Rename one of them.")
            if not isinstance(leaf, Tensor):
                return self._add_value(path, leaf)
            self._add_tensor(path, leaf, id(leaf) in common_ids or not is_whole(leaf))
            if key in self._own and (own := traits_of(leaf)):
                traits[key] = own

        self.facts[name] = kind_of(obj)
        tree = map_tree(state_of(obj), (name,), add)
        shapes = {path: parameter_shapes(optimizer) for path, optimizer in optimizers_of(obj).items()}
        content = {"kind": kind_of(obj), "tree": tree, "shapes": shapes, "traits": traits}
        return content | {"gradients": self._add_gradients(name, obj)}

    def _add_gradients(self, name: str, obj: object) -> dict[str, dict[str, Any]]:
        """Add the gradients of the object's optimizers, and return their descriptions by key."""
        described = {}
        for path, parameter in gradients.parameters_of(name, obj):
            if (key := key_of(path)) in self._gradients:
                described[key] = self._gradients[key]
                if described[key]["holds"] == gradients.VALUES:
                    gradient = gradients.dense_gradient(parameter)
                    self._add_tensor(path, gradient, is_common=not is_whole(gradient))
        return described

    def _add_value(self, path: KeyPath, value: object) -> None:
        """Add a leaf that is not a tensor, and note a warning if `sw.load` is going to refuse it."""
        data = _pickled(key_of(path), value)
        # Each process orders a set of strings in its own way.
        canonical = _pickled(key_of(path), (type(value), sorted(value, key=repr))) if type(value) is set else data
        entry = SavedEntry(path, hashlib.sha256(canonical).digest())
        self._own[key_of(path)] = entry
        self.items[ItemId(entry.source)] = data
        if type(value) not in (bool, int, float, str, type(None)) and (refusal := refusal_of(data)):
            what = "a tensor's attribute, or a container of tensors," if path[0] == OUR_KEYWORD else key_of(path)
            self.warnings.setdefault(refusal.name, f"{what} is saved, but sw.load will refuse it: {refusal}.")

    def _add_tensor(self, path: KeyPath, tensor: Tensor, is_common: bool) -> None:
        """Add a tensor's entry, and its boxes unless it is tied to one that was added before."""
        key, job = key_of(path), self._job
        if id(tensor) not in self._tensors:
            if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise Error(f"{key} holds no values yet. Call the model, sw.materialize or sw.load before saving it.")
            if unwrap_region(tensor).layout != torch.strided or tensor.is_nested or tensor.is_quantized:
                raise TypeError(f"{key} is a sparse, nested or quantized tensor. Save a dense one.")
            stored = _in_few_boxes(tensor, job)
            source = key if is_common or job.size == 1 else _hash_of(tensor)
            self._tensors[id(tensor)] = tensor, SavedEntry(path, source, tensor.dtype, tuple(tensor.shape)), is_common
            # An unsharded common tensor may differ by rank. Unless it is known not to, only rank 0 offers it.
            if job.rank == 0 or not is_common or not is_whole(tensor) or is_agreed(tensor):
                self.items |= {ItemId(source, offset, tuple(box.shape)): box for offset, box in boxes_of(stored)}
        _, entry, is_common = self._tensors[id(tensor)]
        if is_common:
            self.common[key] = entry._replace(path=path)
            self.facts[key] = f"{tensor.dtype}{list(tensor.shape)}"
        else:
            self._own[key] = entry._replace(path=path)


def _in_few_boxes(tensor: Tensor, job: Job) -> Tensor:
    """Return the tensor, or if its shards consist of many boxes, a copy that is sharded more simply.

    Each box costs over a kilobyte. A packed weight that is split by columns would have one for each row.
    """
    placement = placement_of(tensor)
    if placement is None or math.prod(split.outer for split in placement.layout.splits) <= _MAX_BOXES:
        return tensor
    return share_of(whole(tensor), job)


def _hash_of(tensor: Tensor) -> bytes:
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    digest = hashlib.sha256(f"{dense.dtype}{list(dense.shape)}".encode())
    if dense.numel():
        digest.update(memory_of(dense))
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
