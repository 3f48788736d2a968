"""`sw.from_local`: a batch of which each rank holds its own part.

Parts may have different numbers of rows. Before a call, the ranks tell each other their counts, and move rows so that
each holds what an even split would give it. So one program serves every way to divide a batch.
"""

import itertools
import math
import numbers
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.comm import ops
from shardwise.comm.exchanges import token_of
from shardwise.comm.job import Job
from shardwise.errors import RankError
from shardwise.frontend.guards.kinds import TensorLike
from shardwise.runtime.arguments.in_flight import waited
from shardwise.source import user_line
from shardwise.tensor.dtensors import padded
from shardwise.trees import KeyPath, map_tree

_MOST_SHOWN = 16  # How many ranks' shapes an error lists.
_ROW_BITS = 32  # The low bits of the number that `exchange_counts` sends hold a count of rows.

Number = bool | int | float


class Part(TensorLike):
    """This rank's rows of a tensor, as `from_local` returns them.

    Once `counts` has every rank's number of rows, `shape` is that of the whole tensor. `tensor` is the rank's rows,
    padded to the other ranks' sizes if need be, and `unpadded` is what the user passed.
    """

    pad: Any = None
    pad_side = "right"
    is_ragged = False  # Whether any rank's part needs padding.
    is_all_rows = False  # Whether `tensor` is the whole batch. An export tries totals that equal parts cannot make.

    def __init__(self, tensor: Any, dim: int, pad: Any = None, pad_side: str = "right") -> None:
        self.tensor = self.unpadded = tensor
        self.dim, self.pad, self.pad_side = dim, pad, pad_side
        self.dtype, self.device, self.requires_grad = tensor.dtype, tensor.device, tensor.requires_grad
        self.counts: list[int] = [tensor.shape[dim]]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"unpadded": state["tensor"]} | state)  # Older pickles lack that attribute.

    @property
    def shape(self) -> torch.Size:
        sizes = self.tensor.shape
        return torch.Size([*sizes[: self.dim], sum(self.counts), *sizes[self.dim + 1 :]])

    def pad_to(self, shape: Sequence[int]) -> None:
        """Set `tensor` to the rank's rows, padded to `shape` in every dimension but `dim`."""
        widths: list[int] = []  # As for `F.pad`: before and after each dimension, from the last to the first.
        for dim, (wanted, size) in enumerate(zip(shape, self.unpadded.shape, strict=True)):
            lacking = 0 if dim == self.dim else wanted - size
            ends = [lacking, 0] if self.pad_side == "left" else [0, lacking]
            widths = ends + widths
        self.tensor = torch.constant_pad_nd(waited(self.unpadded), widths, self.pad) if any(widths) else self.unpadded

    def __repr__(self) -> str:
        return f"from_local({self.unpadded!r}, dim={self.dim})"


def from_local(
    tensor: object, dim: int = 0, *, pad: Number | Mapping[Any, Number] | None = None, pad_side: str = "right"
) -> Any:
    """Mark a tensor, or a `Pending`, as this rank's part of the batch. The whole is the parts joined in rank order.

    In a dict, list or tuple, every tensor is marked.

    Args:
        dim: Parts may differ in size along this.
        pad: With it they may differ in their other dimensions too, and are padded to the largest. It is one value, or
            a dict by key: `{"input_ids": 0, "attention_mask": 0, "labels": -100}`.
        pad_side: "right" or "left".
    """
    if pad_side not in ("right", "left"):
        raise ValueError(f'pad_side must be "right" or "left", not {pad_side!r}')
    if isinstance(tensor, (Mapping, list, tuple)):

        def marked(path: KeyPath, item: object) -> object:
            own: Any = pad
            if isinstance(pad, Mapping):
                for key in path:  # The innermost key that `pad` has counts.
                    own = pad.get(key, own)
            if isinstance(item, (Tensor, TensorLike)):
                return from_local(item, dim, pad=None if isinstance(own, Mapping) else own, pad_side=pad_side)
            return from_local(item, dim, pad=own, pad_side=pad_side) if isinstance(item, Mapping) else item

        return map_tree(
            dict(tensor) if isinstance(tensor, Mapping) else tensor,
            marked,
            lambda value: type(value) is dict or isinstance(value, (list, tuple)),
        )
    if isinstance(tensor, Part) or not isinstance(tensor, (Tensor, TensorLike)):
        raise TypeError(f"from_local takes a tensor or a Pending, not {type(tensor).__name__}")
    if not (pad is None or isinstance(pad, numbers.Real)):
        raise TypeError(f"pad must be a number, or for a dict of tensors a dict of numbers, not {pad!r}")
    shape = tensor.shape  # type: ignore[union-attr]
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"from_local joins parts along dimension {dim}, which shape {list(shape)} does not have")
    if pad is not None and len(shape) > 1:
        _check_pad_fits(pad, tensor.dtype)  # type: ignore[union-attr]
    return Part(tensor, dim % len(shape), pad, pad_side)


def _check_pad_fits(pad: Any, dtype: torch.dtype) -> None:
    """Raise `ValueError` if the dtype cannot hold `pad`. Every rank raises, not only those that need padding."""
    if dtype.is_floating_point or dtype.is_complex:
        fits = not math.isfinite(pad) or abs(pad) <= torch.finfo(dtype).max
    else:
        low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        fits = low <= pad <= high and pad == int(pad)
    if not fits:
        raise ValueError(f"a tensor of {dtype} cannot hold pad={pad!r}. Give each tensor its own, in a dict by key.")


def count_as_equal(parts: dict[str, Part], ranks: int) -> None:
    """Set the parts' `counts` without communication, as if every rank had as many rows as this one."""
    for part in parts.values():
        rows = part.tensor.shape[part.dim]
        part.counts = even_split(rows, ranks) if part.is_all_rows else [rows] * ranks


def exchange_counts(parts: dict[str, Part], job: Job) -> None:
    """Set the parts' `counts` from all ranks, and pad the parts. Every rank must call this.

    Usually a rank's parts have one count of rows and need no padding. One number from each rank then says it all: a
    hash of the other sizes, followed by the count. Otherwise the ranks gather all shapes.
    """
    what = "the sizes of from_local parts"
    shapes = [list(part.unpadded.shape) for part in parts.values()]
    rows = {shape[part.dim] for shape, part in zip(shapes, parts.values(), strict=True)}
    others = [_without(shape, part.dim) for shape, part in zip(shapes, parts.values(), strict=True)]
    if len(rows) == 1 and max(rows) < 2**_ROW_BITS:
        others_hash = zlib.crc32(repr(others).encode()) >> 1  # 31 bits, so that the summary fits in an int64.
        summary = (others_hash << _ROW_BITS) | max(rows)
    else:
        summary = -1
    kinds = [(len(part.unpadded.shape), part.dim, part.pad is None, part.pad_side) for part in parts.values()]

    def describe() -> dict[str, str]:
        return {"the number of from_local parts": str(len(parts))} | {
            name: f"{ndim} dimensions, joined along {dim}, {'no pad' if is_plain else f'padded on the {side}'}"
            for name, (ndim, dim, is_plain, side) in zip(parts, kinds, strict=True)
        }

    shared = job.agree(token_of(kinds), describe, what, summary)
    if min(shared) >= 0 and min(shared) >> _ROW_BITS == max(shared) >> _ROW_BITS:
        counts = [number % 2**_ROW_BITS for number in shared]
        for part in parts.values():
            part.tensor, part.counts, part.is_ragged = part.unpadded, counts, False
        return
    spec = ops.collective_spec("all_gather", (job.everyone,), source=user_line(), name=what)
    gathered = ops.finish(ops.begin([torch.tensor(shape, device="cpu") for shape in shapes], spec))
    for (name, part), by_rank in zip(parts.items(), (tensor.tolist() for tensor in gathered), strict=True):
        part.is_ragged = len({_without(shape, part.dim) for shape in by_rank}) > 1
        if part.is_ragged and part.pad is None:
            raise RankError(_unequal_parts(name, part.dim, by_rank))
        part.counts = [shape[part.dim] for shape in by_rank]
        part.pad_to(list(map(max, zip(*by_rank, strict=True))))


def _without(shape: list[int], dim: int) -> tuple[int, ...]:
    return (*shape[:dim], *shape[dim + 1 :])


def _unequal_parts(name: str, dim: int, by_rank: list[list[int]]) -> str:
    """Return the error message for parts that differ in other dimensions than `dim`, and have no `pad`."""
    shown = [f"{shape} on rank {rank}" for rank, shape in enumerate(by_rank)]
    if len(shown) > _MOST_SHOWN:  # The first rank with each shape.
        shown = [f"{list(shape)} on rank {by_rank.index(list(shape))}" for shape in dict.fromkeys(map(tuple, by_rank))]
    return (
        f"the parts of {name} differ beyond dimension {dim}: {', '.join(shown[:_MOST_SHOWN])}. To pad them to the "
        "largest, pass sw.from_local(..., pad=value), or a dict of values by key."
    )


def even_counts(counts: Sequence[int]) -> list[int]:
    """Return how many of the same rows each rank holds after an even split, which is how programs take them."""
    return even_split(sum(counts), len(counts))


def even_split(total: int, ranks: int) -> list[int]:
    """Divide rows as a sharded dimension is divided: each rank takes the rounded-up share, while rows remain."""
    most = -(-total // ranks)
    return [min(max(total - rank * most, 0), most) for rank in range(ranks)]


def to_shard(rows: Tensor, dim: int, counts: list[int], held: list[int], job: Job, outer: int = 1) -> Tensor:
    """Turn this rank's own rows into its padded shard. It is the reverse of `from_shard`."""
    if outer > 1:
        blocks = rows.unflatten(dim, (outer, counts[job.rank]))
        return to_shard(blocks, dim + 1, counts, held, job).flatten(dim, dim + 1)
    rows = _redistributed(rows, dim, counts, held, job)
    return padded(rows, (*rows.shape[:dim], held[0], *rows.shape[dim + 1 :]))


def from_shard(shard: Tensor, dim: int, counts: list[int], held: list[int], job: Job, outer: int = 1) -> Tensor:
    """Turn this rank's padded shard into its own rows, exchanging rows with other ranks if need be.

    Each rank's shard has `held[rank]` real rows, and its caller gets `counts[rank]`. If `dim` consists of `outer`
    blocks, that holds for each block.
    """
    if outer > 1:
        return from_shard(shard.unflatten(dim, (outer, -1)), dim + 1, counts, held, job).flatten(dim, dim + 1)
    return _redistributed(shard.narrow(dim, 0, held[job.rank]), dim, held, counts, job)


def _redistributed(rows: Tensor, dim: int, before: list[int], after: list[int], job: Job) -> Tensor:
    """Move rows between ranks, keeping their order, so that the ranks' counts change from `before` to `after`."""
    if before == after:
        return rows
    old, new = (list(itertools.pairwise([0, *itertools.accumulate(counts)])) for counts in (before, after))

    def overlaps(own: tuple[int, int], others: list[tuple[int, int]]) -> list[int]:
        return [max(min(own[1], stop) - max(own[0], start), 0) for start, stop in others]

    spec = ops.collective_spec("all_to_all", (job.everyone,), source=user_line(), name="the evening out of from_local")
    splits = overlaps(old[job.rank], new) + overlaps(new[job.rank], old)
    return ops.finish(ops.begin([rows.movedim(dim, 0)], spec, splits))[0].movedim(0, dim).contiguous()
