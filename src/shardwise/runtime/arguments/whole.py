"""Converting between each rank's own rows and whole tensors, in eager code.

Python that could not be traced needs this, since it runs on whole tensors. Both directions are differentiable, any
number of times.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.comm import ops
from shardwise.comm.job import Job
from shardwise.runtime.arguments.in_flight import collective_behind, is_in_flight, waited
from shardwise.runtime.arguments.parts import Part, count_as_equal, exchange_counts
from shardwise.source import user_line
from shardwise.tensor.dtensors import is_dtensor, padded
from shardwise.trees import KeyPath, map_tree


class Division(NamedTuple):
    """How the ranks divide one dimension. It consists of `outer` blocks, and a rank has `counts[rank]` rows of each."""

    dim: int
    counts: list[int]
    outer: int = 1


def own_rows(whole: Tensor, division: Division, job: Job) -> Tensor:
    """Take this rank's rows of a whole tensor. Backward joins the ranks' gradients, so their losses add up."""
    rows: Tensor = _TakeOwnRows.apply(whole, division, job)
    return rows


def joined_rows(rows: Tensor, division: Division, job: Job) -> Tensor:
    """Join all ranks' rows into the whole tensor. A job of one rank takes the others' rows to equal its own."""
    whole: Tensor = _JoinedRows.apply(rows, division, job)
    return whole


def counted_parts(arguments: object, job: Job, ranks: int) -> dict[str, Part]:
    """Find the `from_local` parts among nested arguments, set their `counts`, and return them by their paths.

    If the job does not have `ranks` ranks, as in the simulator, the others are taken to have as many rows as this one.
    """
    parts: dict[str, Part] = {}

    def note(path: KeyPath, value: object) -> object:
        if type(value) is Part:
            parts[".".join(map(str, path[1:]))] = value
        return value

    map_tree(arguments, note, shares=True)
    if parts and job.size == ranks:
        exchange_counts(parts, job)
    elif parts:
        count_as_equal(parts, ranks)
    return parts


def made_whole(arguments: Any, job: Job) -> Any:
    """Replace each counted part, DTensor and tensor in flight with a plain, whole tensor.

    A container that holds none of them is returned as it is, not copied.
    """
    made: dict[int, Tensor] = {}

    def whole(_: KeyPath, value: Any) -> object:
        if id(value) not in made:
            if type(value) is Part:
                made[id(value)] = joined_rows(waited(value.tensor), Division(value.dim, value.counts), job)
            elif is_dtensor(value):
                made[id(value)] = waited(value.full_tensor())
            elif is_in_flight(value):
                made[id(value)] = with_shared_gradient(waited(value), job)
        return made.get(id(value), value)

    return map_tree(arguments, whole, shares=True)


def with_shared_gradient(tensor: Tensor, job: Job) -> Tensor:
    """If a collective brought this whole tensor, return an alias whose gradient is divided among the ranks.

    Every rank will compute the same gradient, and the collective's backward will add them up.
    """
    if job.size == 1 or not tensor.requires_grad or collective_behind(tensor) is None:
        return tensor
    alias = tensor.view_as(tensor)
    alias.register_hook(lambda grad: grad / job.size)
    return alias


class _TakeOwnRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, division: Division, job: Job) -> Tensor:
        ctx.division, ctx.job = division, job
        dim, counts, outer = division
        blocks = whole.unflatten(dim, (outer, sum(counts)))
        return blocks.narrow(dim + 1, sum(counts[: job.rank]), counts[job.rank]).flatten(dim, dim + 1).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return joined_rows(grad, ctx.division, ctx.job), None, None


class _JoinedRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, division: Division, job: Job) -> Tensor:
        ctx.division, ctx.job = division, job
        dim, counts, outer = division
        own = rows.unflatten(dim, (outer, counts[job.rank])).movedim(dim + 1, 0)
        own = padded(own, (max(counts), *own.shape[1:])).contiguous()
        if job.size > 1:
            spec = ops.collective_spec("all_gather", (job.everyone,), source=user_line(), name="the joining of rows")
            by_rank = list(ops.finish(ops.begin([own], spec))[0])
        else:
            by_rank = [own] * len(counts)
        pieces = [piece[:count].movedim(0, dim + 1) for piece, count in zip(by_rank, counts, strict=True)]
        return torch.cat(pieces, dim + 1).flatten(dim, dim + 1).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return own_rows(grad, ctx.division, ctx.job), None, None
