"""Making the ranks run `generate` as one: on all their prompts, with the same random numbers, and equally long."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import StoppingCriteriaList
from transformers.utils import ModelOutput

from shardwise.comm import ops
from shardwise.comm.job import Job
from shardwise.runtime.arguments.in_flight import waited
from shardwise.runtime.arguments.parts import Part, count_as_equal, exchange_counts
from shardwise.source import user_line
from shardwise.tensor import random_state
from shardwise.tensor.dtensors import padded
from shardwise.trees import KeyPath, map_tree


class OwnRows(NamedTuple):
    """Where this rank's prompts lie among all ranks' joined ones: the rows from `start` to `stop`, of `total`."""

    start: int
    stop: int
    total: int
    padding: int  # How many columns were put before its tokens.

    def rows(self, length: int) -> slice:
        """Return this rank's rows of a tensor with `length` rows, which may have several for each prompt."""
        return slice(self.start * length // self.total, self.stop * length // self.total)

    def of(self, result: Any, longest: int | None) -> Any:
        """Return this rank's rows of what `generate` returns, with its sequences unpadded and cut at `longest`."""

        def own(path: KeyPath, value: object) -> object:
            if not isinstance(value, Tensor):
                return value
            rows = value[self.rows(len(value))]
            return rows[:, self.padding : longest] if path in ((), ("sequences",)) else rows

        if isinstance(result, ModelOutput):
            return type(result)(**map_tree(dict(result), own))
        return map_tree(result, own)


def own_rows(arguments: Any) -> Any:
    """Replace each `from_local` part with the tensor that the user passed."""
    return map_tree(arguments, lambda _, x: waited(x.unpadded) if type(x) is Part else x, shares=True)


def joined(arguments: Any, job: Job, ranks: int, has_encoder: bool) -> tuple[Any, OwnRows | None]:
    """Replace each `from_local` part with all ranks' rows. Also returns where this rank's lie, if there are parts.

    If the job has fewer than `ranks` ranks, as in the simulator, the others' rows are taken to equal this one's.
    """
    parts: dict[str, Part] = {}

    def note(path: KeyPath, value: object) -> object:
        if type(value) is Part:
            parts.setdefault(str(path[-1]), value)
        return value

    map_tree(arguments, note, shares=True)
    if not parts:
        return arguments, None
    if job.size == ranks:
        exchange_counts(parts, job)
    else:
        count_as_equal(parts, ranks)
    spec = ops.collective_spec("all_gather", (job.everyone,), source=user_line(), name="the prompts of generate")

    def whole(_: KeyPath, part: Any) -> object:
        if type(part) is not Part:
            return part
        own = waited(part.tensor).movedim(part.dim, 0)
        own = padded(own, (max(part.counts), *own.shape[1:])).contiguous()
        each = ops.finish(ops.begin([own], spec))[0] if job.size > 1 else [own] * ranks
        return torch.cat([rows[:count] for rows, count in zip(each, part.counts, strict=True)]).movedim(0, part.dim)

    prompts = next((parts[name] for name in ("0", "inputs", "input_ids") if name in parts), None)
    padding = 0
    if prompts is not None and prompts.pad_side == "left" and not has_encoder:
        padding = prompts.tensor.shape[-1] - prompts.unpadded.shape[-1]
    counts = (prompts or next(iter(parts.values()))).counts
    start = sum(counts[: job.rank])
    return map_tree(arguments, whole, shares=True), OwnRows(start, start + counts[job.rank], sum(counts), padding)


@contextmanager
def drawing_alike(job: Job, device: torch.device) -> Iterator[None]:
    """In this block all ranks draw rank 0's random numbers. A rank with a seed of its own gets that back after it."""
    own = random_state.current(device)
    first = job.share(lambda: own)
    if first != own:
        random_state.restore(first, device)
    try:
        yield
    finally:
        if first != own:
            random_state.restore(own, device)


class AgreedCriteria(StoppingCriteriaList):
    """Stopping criteria that give the same answer on all ranks.

    A row ends when the rank that brought it says so. If all ranks brought it, it ends when any does, since a criterion
    such as a time limit may differ between them.
    """

    def __init__(self, criteria: StoppingCriteriaList, job: Job, own: OwnRows | None) -> None:
        super().__init__(criteria)
        self._criteria, self._own = criteria, own
        self._spec = ops.collective_spec("all_reduce", (job.everyone,), op="max", name="the stopping criteria")

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        ended = self._criteria(input_ids, scores, **kwargs).int()
        if self._own is not None:
            rows, said = self._own.rows(len(ended)), ended
            ended = torch.zeros_like(said)
            ended[rows] = said[rows]
        return ops.finish(ops.begin([ended], self._spec))[0].bool()


class OwnStreamer:
    """Passes only this rank's rows on to the user's streamer."""

    def __init__(self, streamer: Any, own: OwnRows) -> None:
        self._streamer, self._own, self._skipped = streamer, own, own.padding

    def put(self, tokens: Tensor) -> None:
        """Pass on tokens. The first call has the prompts, whose padding is left out."""
        self._streamer.put(tokens[self._own.rows(len(tokens))][..., self._skipped :])
        self._skipped = 0

    def end(self) -> None:
        self._streamer.end()
