"""The sharded memory behind a transformers cache, for the length of one `generate`."""

import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils as caches

from shardwise.comm.exchanges import token_of
from shardwise.comm.job import Job
from shardwise.compiler.spmd.runtime_checks import checksum
from shardwise.errors import RankError
from shardwise.ir.layout.layout import Shape
from shardwise.ir.layout.mesh import Mesh
from shardwise.ir.layout.text import parse_layout
from shardwise.runtime.generation.steps import POSITIONS, ROWS, Arrangement, CacheBuffer, Forms, Slot, arranged
from shardwise.tensor.gather import is_split, whole
from shardwise.tensor.place import mark_agreed
from shardwise.tensor.sharded import ShardedTensor, placement_of
from shardwise.tensor.shards import Placement, take_shard

_KINDS = caches.DynamicLayer, caches.DynamicSlidingWindowLayer, caches.StaticLayer, caches.StaticSlidingWindowLayer
_FIRST_ROOM = 1024  # Positions beyond the prompt. A shelf doubles when it is full.
_CHECK = "the check of generate's cache"

Layouts = tuple[Mesh, list[str]] | None  # Of the shelves. As text, they fit any number of rows.


def sides_of(cache: Any) -> list[Any]:
    is_pair = type(cache) is caches.EncoderDecoderCache
    return [cache.self_attention_cache, cache.cross_attention_cache] if is_pair else [cache]


def can_store(cache: object) -> bool:
    """Whether it holds plain keys and values."""
    return all(
        type(side) in (caches.DynamicCache, caches.StaticCache)
        and not side.offloading
        and all(type(layer) in _KINDS for layer in side.layers)
        for side in sides_of(cache)
    )


class Store:
    """It takes the place of the cache's layers, until `close`. `limit` is the length that is expected at most."""

    shelves: list[Tensor]
    arrangement: Arrangement

    def __init__(self, cache: Any, limit: int, job: Job) -> None:
        self.cache, self.limit, self._job = cache, limit, job
        self._sides, self.shelves = sides_of(cache), []
        self._originals = [side.layers for side in self._sides]
        self.length, self.has_cross = int(cache.get_seq_length()), any(s.get_seq_length() for s in self._sides[1:])
        self._keeps_all = any(getattr(layer, "record_past", False) for layer in self._originals[0])
        self._ends: list[int] = []  # How many positions each shelf holds.
        for side in self._sides:
            side.layers = [_Handle(self, side is self._sides[0] and not i) for i in range(len(side.layers) or 1)]

    def arrange(self, sides: list[Forms]) -> Arrangement:
        """A cache that was made without the model's config knows of no windows."""
        slides = any(layer.is_sliding for layer in self._originals[0])

        def shelf(form: Any) -> CacheBuffer:
            return CacheBuffer(*form) if slides else CacheBuffer(*form)._replace(window=None)

        self.arrangement = arranged(*(tuple(tuple(map(shelf, layer)) for layer in side) for side in sides))
        return self.arrangement

    def shapes(self, rows: int, count: int, source: int) -> list[Shape]:
        """For a first call with `count` new positions, and `source` from the encoder."""
        return [
            (size, rows, shelf.heads, source if shelf.is_cross else self._room(shelf, self.length + count), shelf.width)
            for shelf, size in self.arrangement.shelves.items()
        ]

    def check_contents(self, rows: int) -> None:
        """Each rank takes its part of what the cache holds, so all must bring the same cache, for the whole batch."""
        layers = [layer for side in self._originals for layer in side if layer.get_seq_length()]
        held = [tensor for layer in layers for tensor in (layer.keys, layer.values)]
        sums = [int(checksum(tensor)) for tensor in held if not is_split(tensor)] if self._job.size > 1 else []
        remedy = "Every rank must pass the same cache, with the rows of all ranks, as an earlier generate returns it."
        summary = zlib.crc32(repr((self.length, sums)).encode())
        summaries = self._job.agree(token_of(_CHECK), lambda: {"this is": _CHECK}, _CHECK, summary)
        if differing := [rank for rank, other in enumerate(summaries) if other != summaries[0]]:
            raise RankError(f"generate's cache holds different data on rank {differing[0]} than on rank 0. {remedy}")
        if held and len(held[0]) != rows:
            raise ValueError(f"the cache has {len(held[0])} rows, but the batch has {rows}. {remedy}")

    def open(self, shapes: list[Shape], layouts: Layouts, device: torch.device) -> None:
        """With what the cache held."""
        self._ends = [0] * len(shapes)
        for index, (shelf, shape) in enumerate(zip(self.arrangement.shelves, shapes, strict=True)):
            placement = layouts and Placement.of(layouts[0], parse_layout(layouts[1][index], shape, layouts[0]))
            self.shelves.append(self._blank(shape, shelf.dtype, device, placement))
        for layer, slots in self._layers():
            length = int(layer.get_seq_length())
            for (index, place), kept in zip(slots, (layer.keys, layer.values), strict=True) if length else ():
                end = self._ends[index] = min(length, kept.shape[2])
                _local(self.shelves[index])[place, :, :, :end] = self._part(kept, self._of_slot(index))[:, :, :end]

    def make_room(self, count: int) -> dict[int, Tensor]:
        """For that many more positions. Gives the spans of the shelves that have a window."""
        spans = {}
        for index, shelf in enumerate(self.arrangement.shelves):
            if shelf.is_cross:
                continue
            old, end = self.shelves[index], self._ends[index]
            if end + count >= old.shape[POSITIONS]:
                kept = end if shelf.window is None or self._keeps_all else min(end, shelf.window)
                shape = (*old.shape[:POSITIONS], self._room(shelf, kept + count), old.shape[-1])
                self.shelves[index] = new = self._blank(shape, old.dtype, old.device, placement_of(old))
                _local(new)[:, :, :, :kept] = _local(old)[:, :, :, end - kept : end]
                self._ends[index] = end = kept
            if shelf.window is not None:
                spans[index] = torch.empty(end + count, min(end, shelf.window - 1) + count, 0, device=old.device)
        return spans

    def advance(self, count: int) -> None:
        """A negative count drops positions."""
        self.length, self.has_cross = self.length + count, len(self._sides) > 1
        for index, shelf in enumerate(self.arrangement.shelves):
            self._ends[index] = self.shelves[index].shape[POSITIONS] if shelf.is_cross else self._ends[index] + count

    def reorder(self, rows: Tensor) -> None:
        for index, (shelf, end) in enumerate(zip(self.shelves, self._ends, strict=True)):
            placement, own = self._of_slot(index), rows.to(shelf.device)
            split = next((s for s in placement.layout.splits if s.dim == 0), None) if placement else None
            for slot in _local(shelf)[:, :, :, :end]:
                if split is None:
                    slot.copy_(slot.index_select(0, own))
                else:  # Beams pass between ranks.
                    slot.copy_(self._part(whole(self._wrapped(slot, index)).index_select(0, own), placement))

    def close(self, hands_back: bool) -> None:
        """The cache gets its own layers again; and if it is still wanted, its keys and values, which stay sharded."""
        for side, layers in zip(self._sides, self._originals, strict=True):
            side.layers = layers
        for layer, slots in self._layers() if hands_back and self.shelves else ():
            if not (end := self._ends[slots[0].shelf]):
                continue
            layer.is_initialized = False
            layer.reset()
            layer.update(*(_local(self.shelves[index])[place, :, :, :end] for index, place in slots))
            layer.keys, layer.values = map(self._wrapped, (layer.keys, layer.values), (slot.shelf for slot in slots))
            true = {"batch_size": layer.keys.shape[0], "num_heads": layer.keys.shape[1]}
            if layer.is_sliding and not list(self.arrangement.shelves)[slots[0].shelf].is_cross:
                true |= dict.fromkeys(("cumulative_length", "cumulative_length_int"), self.length)
            vars(layer).update({name: number for name, number in true.items() if type(vars(layer).get(name)) is int})
        if hands_back and self.has_cross:
            self.cache.is_updated = dict.fromkeys(range(len(self._originals[1])), True)
        self.shelves = []

    def _layers(self) -> Iterator[tuple[Any, list[Slot]]]:
        for side, layers, slots in zip(self._sides, self._originals, self.arrangement.slots, strict=True):
            if side.layer_class_to_replicate is not None:
                layers += [side.layer_class_to_replicate() for _ in range(len(layers), len(slots))]
            yield from ((layer, own) for layer, own in zip(layers, slots, strict=False) if own)

    def _room(self, shelf: CacheBuffer, needed: int) -> int:
        """Never just enough, since a slice that is all of a tensor is traced apart."""
        ample = needed + max(needed, _FIRST_ROOM) if shelf.window is None or self._keeps_all else needed + shelf.window
        return 1 + (min(ample, self.limit) if needed <= self.limit else ample)

    def _blank(self, shape: Shape, dtype: torch.dtype, device: torch.device, placement: Placement | None) -> Tensor:
        local = torch.empty(placement.layout.local_shape(shape) if placement else shape, dtype=dtype, device=device)
        mark_agreed(local)
        return ShardedTensor(local, shape, placement, self._job.rank) if placement else local

    def _of_slot(self, index: int) -> Placement | None:
        placement = placement_of(self.shelves[index])
        return placement and placement._replace(layout=placement.layout.renumbered(range(-ROWS, 4)))

    def _wrapped(self, local: Tensor, index: int) -> Tensor:
        _, rows, heads, _, width = self.shelves[index].shape
        placement, shape = self._of_slot(index), (rows, heads, local.shape[2], width)
        return ShardedTensor(local.contiguous(), shape, placement, self._job.rank) if placement else local

    def _part(self, tensor: Tensor, placement: Placement | None) -> Tensor:
        if placement_of(tensor) == placement and (placement or not is_split(tensor)):
            return _local(tensor)
        tensor = whole(tensor) if is_split(tensor) else tensor
        return take_shard(tensor, placement, self._job.rank) if placement else tensor


def _local(tensor: Tensor) -> Tensor:
    return tensor.local if type(tensor) is ShardedTensor else tensor


class _Handle(caches.CacheLayerMixin):
    """What `generate` finds in place of a layer. It does the same to all, so only the first passes that on."""

    is_croppable, is_sliding = True, False

    def __init__(self, store: Store, is_first: bool) -> None:
        super().__init__()
        self._store, self._is_first, self.is_initialized = store, is_first, True

    def get_seq_length(self) -> int:
        return self._store.length

    def get_max_length(self) -> int:
        return -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._store.length + query_length, 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self._is_first:
            self._store.reorder(beam_idx)

    def crop(self, tokens_to_remove: int) -> None:
        if self._is_first and tokens_to_remove:
            self._store.advance(-abs(tokens_to_remove))

    def update(self, *_: Any, **__: Any) -> Any:
        raise RuntimeError("only generate's own calls of the model can use its cache. Use `with sw.gathered(model):`.")

    lazy_initialization = update
