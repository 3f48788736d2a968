"""The sharded memory behind a transformers cache, for the length of one `generate`.

Keys and values are stacked in a few *buffers*, as `steps.py` describes. A cache has one *side* for self-attention, and
in an encoder-decoder model a second for cross-attention.
"""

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
from shardwise.runtime.generation.steps import POSITIONS, ROWS, Arrangement, CacheBuffer, CacheSlot, Forms, arranged
from shardwise.tensor.gather import is_split, whole
from shardwise.tensor.place import mark_agreed
from shardwise.tensor.sharded import ShardedTensor, placement_of
from shardwise.tensor.shards import Placement, take_shard

_KINDS = caches.DynamicLayer, caches.DynamicSlidingWindowLayer, caches.StaticLayer, caches.StaticSlidingWindowLayer
_FIRST_ROOM = 1024  # How many positions a buffer has beyond the prompt at first. It doubles when it is full.
_CHECK = "the check of generate's cache"

Layouts = tuple[Mesh, list[str]] | None  # The buffers' layouts. As text, they fit any number of rows.


def sides_of(cache: Any) -> list[Any]:
    """Return the cache for self-attention, followed by that for cross-attention if there is one."""
    is_pair = type(cache) is caches.EncoderDecoderCache
    return [cache.self_attention_cache, cache.cross_attention_cache] if is_pair else [cache]


def can_store(cache: object) -> bool:
    """Whether the cache is of a kind that holds plain keys and values, so that a `Store` can take its place."""
    return all(
        type(side) in (caches.DynamicCache, caches.StaticCache)
        and not side.offloading
        and all(type(layer) in _KINDS for layer in side.layers)
        for side in sides_of(cache)
    )


class Store:
    """Holds a cache's keys and values in sharded buffers, and takes the place of its layers until `close`.

    `limit` is the greatest length that is expected. The buffers are made by `open`, once their layouts are known.
    """

    buffers: list[Tensor]
    arrangement: Arrangement

    def __init__(self, cache: Any, limit: int, job: Job) -> None:
        self.cache, self.limit, self._job = cache, limit, job
        self._sides = sides_of(cache)
        self.buffers = []
        self._originals = [side.layers for side in self._sides]
        self.length = int(cache.get_seq_length())
        self.has_cross = any(side.get_seq_length() for side in self._sides[1:])  # Whether that side is filled.
        # Whether positions that have left a sliding window must be kept all the same.
        self._keeps_all = any(getattr(layer, "record_past", False) for layer in self._originals[0])
        self._ends: list[int] = []  # How many positions each buffer holds.
        for side in self._sides:
            count = max(len(side.layers), 1)
            side.layers = [_LayerHandle(self, is_first=side is self._sides[0] and i == 0) for i in range(count)]

    def arrange(self, sides: list[Forms]) -> Arrangement:
        """Assign slots for what the model keeps. A cache that was made without the model's config has no windows."""
        slides = any(layer.is_sliding for layer in self._originals[0])

        def buffer(form: Any) -> CacheBuffer:
            return CacheBuffer(*form) if slides else CacheBuffer(*form)._replace(window=None)

        self.arrangement = arranged(*(tuple(tuple(map(buffer, layer)) for layer in side) for side in sides))
        return self.arrangement

    def shapes(self, rows: int, count: int, source: int) -> list[Shape]:
        """Return the buffers' shapes, for a first call with `count` new positions and `source` from the encoder."""
        return [
            (
                size,
                rows,
                buffer.heads,
                source if buffer.is_cross else self._capacity(buffer, self.length + count),
                buffer.width,
            )
            for buffer, size in self.arrangement.buffers.items()
        ]

    def check_contents(self, rows: int) -> None:
        """Raise an error unless all ranks bring the same cache, for the whole batch. Each takes its shard of it."""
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
        """Allocate the buffers, and copy into them what the cache held."""
        self._ends = [0] * len(shapes)
        for index, (buffer, shape) in enumerate(zip(self.arrangement.buffers, shapes, strict=True)):
            placement = None
            if layouts is not None:
                mesh, texts = layouts
                placement = Placement.of(mesh, parse_layout(texts[index], shape, mesh))
            self.buffers.append(self._blank(shape, buffer.dtype, device, placement))
        for layer, slots in self._layers():
            length = int(layer.get_seq_length())
            if not length:
                continue
            for (index, place), kept in zip(slots, (layer.keys, layer.values), strict=True):
                end = self._ends[index] = min(length, kept.shape[2])
                _local(self.buffers[index])[place, :, :, :end] = self._shard_of(kept, self._slot_placement(index))[
                    :, :, :end
                ]

    def make_room(self, count: int) -> dict[int, Tensor]:
        """Make room for `count` more positions. Returns the `spans` of buffers with windows: see `steps.decode`."""
        spans = {}
        for index, buffer in enumerate(self.arrangement.buffers):
            if buffer.is_cross:
                continue
            old, end = self.buffers[index], self._ends[index]
            if end + count >= old.shape[POSITIONS]:
                kept = end if buffer.window is None or self._keeps_all else min(end, buffer.window)
                shape = (*old.shape[:POSITIONS], self._capacity(buffer, kept + count), old.shape[-1])
                self.buffers[index] = new = self._blank(shape, old.dtype, old.device, placement_of(old))
                _local(new)[:, :, :, :kept] = _local(old)[:, :, :, end - kept : end]
                self._ends[index] = end = kept
            if buffer.window is not None:
                spans[index] = torch.empty(end + count, min(end, buffer.window - 1) + count, 0, device=old.device)
        return spans

    def advance(self, count: int) -> None:
        """Record that `count` positions have been added. A negative count drops positions."""
        self.length += count
        self.has_cross = len(self._sides) > 1
        for index, buffer in enumerate(self.arrangement.buffers):
            self._ends[index] = self.buffers[index].shape[POSITIONS] if buffer.is_cross else self._ends[index] + count

    def reorder(self, rows: Tensor) -> None:
        """Replace the rows with those at the indices `rows`, as beam search does after each token."""
        for index, (buffer, end) in enumerate(zip(self.buffers, self._ends, strict=True)):
            placement, own = self._slot_placement(index), rows.to(buffer.device)
            split = next((s for s in placement.layout.splits if s.dim == 0), None) if placement else None
            for slot in _local(buffer)[:, :, :, :end]:
                if split is None:
                    slot.copy_(slot.index_select(0, own))
                else:  # Beams pass between ranks.
                    slot.copy_(self._shard_of(whole(self._as_sharded(slot, index)).index_select(0, own), placement))

    def close(self, hands_back: bool) -> None:
        """Give the cache its own layers again. If it `hands_back`, they get the keys and values, which stay sharded."""
        for side, layers in zip(self._sides, self._originals, strict=True):
            side.layers = layers
        if hands_back and self.buffers:
            for layer, slots in self._layers():
                self._hand_back(layer, slots)
        if hands_back and self.has_cross:
            self.cache.is_updated = dict.fromkeys(range(len(self._originals[1])), True)
        self.buffers = []

    def _hand_back(self, layer: Any, slots: list[CacheSlot]) -> None:
        """Fill one of the cache's own layers from its slots."""
        end = self._ends[slots[0].buffer]
        if not end:
            return
        layer.is_initialized = False
        layer.reset()
        layer.update(*(_local(self.buffers[index])[place, :, :, :end] for index, place in slots))
        layer.keys, layer.values = map(self._as_sharded, (layer.keys, layer.values), (slot.buffer for slot in slots))
        # The layer has seen only this rank's shard, and only the positions that were kept. Correct its counts.
        counts = {"batch_size": layer.keys.shape[0], "num_heads": layer.keys.shape[1]}
        if layer.is_sliding and not list(self.arrangement.buffers)[slots[0].buffer].is_cross:
            counts |= dict.fromkeys(("cumulative_length", "cumulative_length_int"), self.length)
        vars(layer).update({name: number for name, number in counts.items() if type(vars(layer).get(name)) is int})

    def _layers(self) -> Iterator[tuple[Any, list[CacheSlot]]]:
        """Yield each of the cache's own layers that keeps something, with its slots. Missing layers are made."""
        for side, layers, slots in zip(self._sides, self._originals, self.arrangement.slots, strict=True):
            if side.layer_class_to_replicate is not None:
                layers += [side.layer_class_to_replicate() for _ in range(len(layers), len(slots))]
            yield from ((layer, own) for layer, own in zip(layers, slots, strict=False) if own)

    def _capacity(self, buffer: CacheBuffer, needed: int) -> int:
        """Return how many positions to allocate. Never exactly `needed`, since a full slice needs its own trace."""
        ample = (
            needed + max(needed, _FIRST_ROOM) if buffer.window is None or self._keeps_all else needed + buffer.window
        )
        return 1 + (min(ample, self.limit) if needed <= self.limit else ample)

    def _blank(self, shape: Shape, dtype: torch.dtype, device: torch.device, placement: Placement | None) -> Tensor:
        """Allocate a buffer, without initialising it."""
        local = torch.empty(placement.layout.local_shape(shape) if placement else shape, dtype=dtype, device=device)
        mark_agreed(local)
        return ShardedTensor(local, shape, placement, self._job.rank) if placement else local

    def _slot_placement(self, index: int) -> Placement | None:
        """Return the placement of one slot of a buffer, which lacks the buffer's first dimension."""
        placement = placement_of(self.buffers[index])
        return placement and placement._replace(layout=placement.layout.renumbered(range(-ROWS, 4)))

    def _as_sharded(self, local: Tensor, index: int) -> Tensor:
        """Return the keys or values of which `local` is this rank's shard, given the index of their buffer."""
        _, rows, heads, _, width = self.buffers[index].shape
        placement, shape = self._slot_placement(index), (rows, heads, local.shape[2], width)
        return ShardedTensor(local.contiguous(), shape, placement, self._job.rank) if placement else local

    def _shard_of(self, tensor: Tensor, placement: Placement | None) -> Tensor:
        """Return this rank's shard of the tensor in that placement, whatever layout the tensor has."""
        if placement_of(tensor) == placement and (placement or not is_split(tensor)):
            return _local(tensor)
        tensor = whole(tensor) if is_split(tensor) else tensor
        return take_shard(tensor, placement, self._job.rank) if placement else tensor


def _local(tensor: Tensor) -> Tensor:
    return tensor.local if type(tensor) is ShardedTensor else tensor


class _LayerHandle(caches.CacheLayerMixin):
    """What `generate` finds in place of a layer of the cache.

    It reorders or crops all layers alike, so only the first handle passes that on to the store.
    """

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
