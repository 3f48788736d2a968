"""How one rank alone can get the whole value of a sharded tensor.

Either every rank serves its shard, or the value follows from such tensors by operators that this rank can run again.
Equal digests mean equal values, on any rank.
"""

import ctypes
import hashlib
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shardwise.compiler.spmd.runtime_checks import checksum
from shardwise.ir.layout.layout import Shape
from shardwise.tensor.shards import Placement, assemble, take_shard
from shardwise.trees import leaves, map_leaves

Key = tuple[int, int]  # The number of the section that published a shard, and the shard's number in that.
Read = Callable[[Key, int, Tensor], None]  # Fills a CPU tensor with one rank's shard.


@dataclass(frozen=True)
class Form:
    """A sharded tensor, but for its values."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    placement: Placement


class Recipe:
    digest: bytes
    depth = 0  # Of the operators that it runs again.
    is_readable = True

    def whole(self, read: Read) -> Tensor:
        """A fresh, plain tensor."""
        raise NotImplementedError

    def shards(self, read: Read, form: Form, ranks: list[int]) -> list[Tensor]:
        whole = self.whole(read)
        return [take_shard(whole, form.placement, rank) for rank in ranks]


class Published(Recipe):
    def __init__(self, key: Key, form: Form) -> None:
        self.key, self.form, self.digest = key, form, digest_of("published", key)

    def whole(self, read: Read) -> Tensor:
        return self.on_the_host(read).to(self.form.device)

    def on_the_host(self, read: Read) -> Tensor:
        shape, placement = self.form.shape, self.form.placement
        ranks = placement.holders
        if not placement.is_even_by_rows(shape):
            return assemble({rank: self._shard(read, rank) for rank in ranks}, shape, placement)
        whole = torch.empty(shape, dtype=self.form.dtype, device="cpu")
        for rank, rows in zip(ranks, whole.chunk(len(ranks)), strict=True):
            read(self.key, rank, rows)
        return whole

    def shards(self, read: Read, form: Form, ranks: list[int]) -> list[Tensor]:
        return [self._shard(read, rank).to(form.device) for rank in ranks]

    def _shard(self, read: Read, rank: int) -> Tensor:
        shape = self.form.placement.layout.local_shape(self.form.shape)
        read(self.key, rank, shard := torch.empty(shape, dtype=self.form.dtype, device="cpu"))
        return shard


class Constant(Recipe):
    """A copy of a plain tensor, on the host."""

    def __init__(self, value: Tensor) -> None:
        self._value, self._device = value.detach().to("cpu", copy=True), value.device
        self.digest = digest_of_values(self._value)

    def whole(self, read: Read) -> Tensor:
        return self._value.to(self._device, copy=True)


class Blank(Recipe):
    """An operand whose values the operator does not read."""

    def __init__(self, form: Form) -> None:
        self._form, self.digest = form, digest_of(form.shape, form.dtype, form.placement)

    def whole(self, read: Read) -> Tensor:
        return torch.empty(self._form.shape, dtype=self._form.dtype, device=self._form.device)


@dataclass(eq=False)
class Computed(Recipe):
    """The tensor at `place` among what a call writes to and returns. Its tensors are given as recipes."""

    op: Any
    args: Any
    kwargs: dict[str, Any]
    place: int
    written: Callable[[Any, Any, dict[str, Any]], list[Tensor]] = field(repr=False)

    def __post_init__(self) -> None:
        operands = [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Recipe)]
        self.depth = 1 + max(operand.depth for operand in operands)
        self.is_readable = all(operand.is_readable for operand in operands)
        # Each rank names a GPU of its own.
        arguments = map_leaves((self.args, self.kwargs), torch.device, lambda device: device.type)
        self.digest = digest_of(str(self.op), map_leaves(arguments, Recipe, lambda x: x.digest), self.place)

    def whole(self, read: Read) -> Tensor:
        args, kwargs = map_leaves((self.args, self.kwargs), Recipe, lambda operand: operand.whole(read))
        returned = self.op(*args, **kwargs)
        results: list[Tensor] = self.written(self.op, args, kwargs) or list(leaves(returned))
        return results[self.place]


class Unknown(Recipe):
    """Our own code has made it, on all ranks. Until it is published, only all ranks together can read it."""

    is_readable = False

    def __init__(self, *identity: object) -> None:
        self.digest = digest_of("unknown", *identity)


def digest_of(*parts: object) -> bytes:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()


def digest_of_values(tensor: Tensor) -> bytes:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if not tensor.is_cpu:
        return digest_of(tensor.shape, tensor.dtype, int(checksum(tensor)))
    data = tensor.contiguous().reshape(-1).view(torch.uint8)
    crc = zlib.crc32((ctypes.c_char * data.numel()).from_address(data.data_ptr())) if data.numel() else 0
    return digest_of(tensor.shape, tensor.dtype, crc)
