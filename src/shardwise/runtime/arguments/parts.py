"""`sw.from_local`: a batch of which each rank holds its own part."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.capture.walk import TensorLike
from shardwise.comm import ops
from shardwise.comm.exchanges import token_of
from shardwise.comm.job import Job
from shardwise.source import user_line
from shardwise.state.dtensors import padded
from shardwise.trees import map_tree


class Part(TensorLike):
    """This rank's rows of a tensor. `shape` is the whole tensor's once `counts`, every rank's rows, is known."""

    def __init__(self, tensor: Any, dim: int) -> None:
        self.tensor, self.dim = tensor, dim
        self.dtype, self.device, self.requires_grad = tensor.dtype, tensor.device, tensor.requires_grad
        self.counts: list[int] = [tensor.shape[dim]]

    @property
    def shape(self) -> torch.Size:
        sizes = self.tensor.shape
        return torch.Size([*sizes[: self.dim], sum(self.counts), *sizes[self.dim + 1 :]])

    def __repr__(self) -> str:
        return f"from_local({self.tensor!r}, dim={self.dim})"


def from_local(tensor: object, dim: int = 0) -> Any:
    """Mark a tensor, or a `Pending`, as this rank's part of the batch. The whole is the parts joined in rank order.

    Parts may differ in size along `dim` only. In a dict, list or tuple, every tensor is marked.
    """
    if isinstance(tensor, (Mapping, list, tuple)):
        return map_tree(
            dict(tensor) if isinstance(tensor, Mapping) else tensor,
            lambda _, item: from_local(item, dim) if isinstance(item, (Tensor, TensorLike, Mapping)) else item,
            lambda value: type(value) is dict or isinstance(value, (list, tuple)),
        )
    if isinstance(tensor, Part) or not isinstance(tensor, (Tensor, TensorLike)):
        raise TypeError(f"from_local takes a tensor or a Pending, not {type(tensor).__name__}")
    shape = tensor.shape  # type: ignore[union-attr]
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"from_local joins parts along dimension {dim}, which shape {list(shape)} does not have")
    return Part(tensor, dim % len(shape))


def count_as_equal(parts: list[Part], ranks: int) -> None:
    """With no job to ask, every rank is taken to have as many rows as this one."""
    for part in parts:
        part.counts = [part.tensor.shape[part.dim]] * ranks


def exchange_counts(parts: list[Part], job: Job) -> None:
    own, what = [part.tensor.shape[part.dim] for part in parts], "the sizes of from_local parts"
    description = {"the number of from_local parts": str(len(parts))}
    shared = job.agree(token_of(description), lambda: description, what, own[0] if len(set(own)) == 1 else -1)
    by_part = [shared] * len(parts)
    if min(shared) < 0:
        spec = ops.transfer_spec("all_gather", (job.everyone,), source=user_line(), name=what)
        by_part = ops.finish(ops.begin([torch.tensor(own, device="cpu")], spec))[0].t().tolist()
    for part, counts in zip(parts, by_part, strict=True):
        part.counts = counts


def even_counts(counts: Sequence[int]) -> list[int]:
    """The same rows as a plain split holds them. Programs see only that, so one serves every way to divide a batch."""
    total = sum(counts)
    most = -(-total // len(counts))
    return [min(max(total - rank * most, 0), most) for rank in range(len(counts))]


def to_shard(rows: Tensor, dim: int, counts: list[int], held: list[int], job: Job, outer: int = 1) -> Tensor:
    """The reverse of `from_shard`."""
    if outer > 1:
        blocks = rows.unflatten(dim, (outer, counts[job.rank]))
        return to_shard(blocks, dim + 1, counts, held, job).flatten(dim, dim + 1)
    rows = _moved(rows, dim, counts, held, job)
    return padded(rows, (*rows.shape[:dim], held[0], *rows.shape[dim + 1 :]))


def from_shard(shard: Tensor, dim: int, counts: list[int], held: list[int], job: Job, outer: int = 1) -> Tensor:
    """This rank's `counts` rows of each of `outer` blocks, from a padded shard in which the ranks have `held`."""
    if outer > 1:
        return from_shard(shard.unflatten(dim, (outer, -1)), dim + 1, counts, held, job).flatten(dim, dim + 1)
    return _moved(shard.narrow(dim, 0, held[job.rank]), dim, held, counts, job)


def _moved(rows: Tensor, dim: int, before: list[int], after: list[int], job: Job) -> Tensor:
    if before == after:
        return rows
    old, new = (list(itertools.pairwise([0, *itertools.accumulate(counts)])) for counts in (before, after))

    def overlaps(own: tuple[int, int], others: list[tuple[int, int]]) -> list[int]:
        return [max(min(own[1], stop) - max(own[0], start), 0) for start, stop in others]

    spec = ops.transfer_spec("all_to_all", (job.everyone,), source=user_line(), name="the evening out of from_local")
    splits = overlaps(old[job.rank], new) + overlaps(new[job.rank], old)
    return ops.finish(ops.begin([rows.movedim(dim, 0)], spec, splits))[0].movedim(0, dim).contiguous()
