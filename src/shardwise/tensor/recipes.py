"""Recipes: how one rank alone can get the whole value of a sharded tensor.

Either every rank serves its shard of the tensor, which is then *published* (see `ledger.py`), or the value follows from
published tensors and plain ones by operators that this rank can run again. Each recipe has a digest, by which the ranks
compare tensors without sending them: equal digests mean equal values, on any rank.
"""

import ctypes
import hashlib
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.tracing import OpOverload
from shardwise.compiler.spmd.runtime_checks import checksum
from shardwise.ir.layout.layout import Shape
from shardwise.tensor.shards import Placement, assemble, take_shard
from shardwise.trees import leaves, map_leaves

Key = tuple[int, int]  # The number of the section that published a shard, and the shard's number in that.
Read = Callable[[Key, int, Tensor], None]  # Fills a CPU tensor with one rank's shard.


@dataclass(frozen=True)
class ShardedMeta:
    """Everything about a sharded tensor except its values."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    placement: Placement


class ValueRecipe:
    """A way to compute the whole value of a sharded tensor without collectives."""

    digest: bytes
    depth = 0  # The length of the longest chain of operators that it runs again.
    is_readable = True  # False if it is, or depends on, an `Unknown`.

    def whole(self, read: Read) -> Tensor:
        """Compute the whole value as a new plain tensor. `read` fetches published shards."""
        raise NotImplementedError

    def shards(self, read: Read, meta: ShardedMeta, ranks: list[int]) -> list[Tensor]:
        """Compute the shards that these ranks would hold."""
        whole = self.whole(read)
        return [take_shard(whole, meta.placement, rank) for rank in ranks]


class Published(ValueRecipe):
    """A tensor whose shard every rank serves under `key`."""

    def __init__(self, key: Key, meta: ShardedMeta) -> None:
        self.key = key
        self.meta = meta
        self.digest = digest_of("published", key)

    def whole(self, read: Read) -> Tensor:
        return self.on_the_host(read).to(self.meta.device)

    def on_the_host(self, read: Read) -> Tensor:
        """Fetch the shards, and join them into a CPU tensor."""
        shape, placement = self.meta.shape, self.meta.placement
        ranks = placement.holders
        if not placement.is_even_by_rows(shape):
            return assemble({rank: self._shard(read, rank) for rank in ranks}, shape, placement)
        whole = torch.empty(shape, dtype=self.meta.dtype, device="cpu")
        for rank, rows in zip(ranks, whole.chunk(len(ranks)), strict=True):
            read(self.key, rank, rows)
        return whole

    def shards(self, read: Read, meta: ShardedMeta, ranks: list[int]) -> list[Tensor]:
        return [self._shard(read, rank).to(meta.device) for rank in ranks]

    def _shard(self, read: Read, rank: int) -> Tensor:
        shape = self.meta.placement.layout.local_shape(self.meta.shape)
        shard = torch.empty(shape, dtype=self.meta.dtype, device="cpu")
        read(self.key, rank, shard)
        return shard


class ConstantRecipe(ValueRecipe):
    """A copy of a plain tensor, on the host."""

    def __init__(self, value: Tensor) -> None:
        self._value = value.detach().to("cpu", copy=True)
        self._device = value.device
        self.digest = digest_of_values(self._value)

    def whole(self, read: Read) -> Tensor:
        return self._value.to(self._device, copy=True)


class Blank(ValueRecipe):
    """An operand whose values the operator does not read."""

    def __init__(self, meta: ShardedMeta) -> None:
        self._meta = meta
        self.digest = digest_of(meta.shape, meta.dtype, meta.placement)

    def whole(self, read: Read) -> Tensor:
        return torch.empty(self._meta.shape, dtype=self._meta.dtype, device=self._meta.device)


@dataclass(eq=False)
class Computed(ValueRecipe):
    """One result of an operator call, whose tensor arguments are given as recipes.

    `place` is its index among the tensors that the call writes to or, if it writes to none, among those it returns.
    """

    op: OpOverload
    args: Any
    kwargs: dict[str, Any]
    place: int
    written: Callable[[Any, Any, dict[str, Any]], list[Tensor]] = field(repr=False)

    def __post_init__(self) -> None:
        operands = [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, ValueRecipe)]
        self.depth = 1 + max(operand.depth for operand in operands)
        self.is_readable = all(operand.is_readable for operand in operands)
        # Each rank has a GPU with another index, so only a device's type goes into the digest.
        arguments = map_leaves((self.args, self.kwargs), torch.device, lambda device: device.type)
        self.digest = digest_of(str(self.op), map_leaves(arguments, ValueRecipe, lambda x: x.digest), self.place)

    def whole(self, read: Read) -> Tensor:
        args, kwargs = map_leaves((self.args, self.kwargs), ValueRecipe, lambda operand: operand.whole(read))
        returned = self.op(*args, **kwargs)
        results: list[Tensor] = self.written(self.op, args, kwargs) or list(leaves(returned))
        return results[self.place]


class Unknown(ValueRecipe):
    """A tensor that shardwise itself has made, on all ranks, and not by an operator that could be run again.

    Until it is published, it can be read only by all ranks together, with a collective.
    """

    is_readable = False

    def __init__(self, *identity: object) -> None:
        self.digest = digest_of("unknown", *identity)


def digest_of(*parts: object) -> bytes:
    """Hash values whose `repr` is the same on every rank."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()


def digest_of_values(tensor: Tensor) -> bytes:
    """Hash a plain tensor's shape, dtype and values. The values go through a fast checksum, on their own device."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if not tensor.is_cpu:
        return digest_of(tensor.shape, tensor.dtype, int(checksum(tensor)))
    data = tensor.contiguous().reshape(-1).view(torch.uint8)
    crc = zlib.crc32((ctypes.c_char * data.numel()).from_address(data.data_ptr())) if data.numel() else 0
    return digest_of(tensor.shape, tensor.dtype, crc)
