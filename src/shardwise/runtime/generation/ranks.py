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


class Own(NamedTuple):
    """This rank's share of the joined prompts."""

    start: int
    stop: int
    total: int
    padding: int  # The columns that were put before its tokens.

    def rows(self, length: int) -> slice:
        """Of a tensor that has some rows for each prompt."""
        return slice(self.start * length // self.total, self.stop * length // self.total)

    def of(self, result: Any, longest: int | None) -> Any:
        """Of what `generate` returns, at this rank's own length."""

        def own(path: KeyPath, value: object) -> object:
            if not isinstance(value, Tensor):
                return value
            rows = value[self.rows(len(value))]
            return rows[:, self.padding : longest] if path in ((), ("sequences",)) else rows

        if isinstance(result, ModelOutput):
            return type(result)(**map_tree(dict(result), own))
        return map_tree(result, own)


def own_rows(arguments: Any) -> Any:
    return map_tree(arguments, lambda _, x: waited(x.unpadded) if type(x) is Part else x, shares=True)


def joined(arguments: Any, job: Job, ranks: int, has_encoder: bool) -> tuple[Any, Own | None]:
    """With every `from_local` part made whole. If the job has fewer `ranks`, the others' are taken to be the same."""
    parts: dict[str, Part] = {}
    map_tree(arguments, lambda path, x: parts.setdefault(str(path[-1]), x) if type(x) is Part else x, shares=True)
    if not parts:
        return arguments, None
    exchange_counts(parts, job) if job.size == ranks else count_as_equal(parts, ranks)
    spec = ops.transfer_spec("all_gather", (job.everyone,), source=user_line(), name="the prompts of generate")

    def whole(_: KeyPath, part: Any) -> object:
        if type(part) is not Part:
            return part
        own = waited(part.tensor).movedim(part.dim, 0)
        own = padded(own, (max(part.counts), *own.shape[1:])).contiguous()
        each = ops.finish(ops.begin([own], spec))[0] if job.size > 1 else [own] * ranks
        return torch.cat([rows[:count] for rows, count in zip(each, part.counts, strict=True)]).movedim(0, part.dim)

    first = next((parts[name] for name in ("0", "inputs", "input_ids") if name in parts), None)
    is_shifted = first is not None and first.pad_side == "left" and not has_encoder
    padding = first.tensor.shape[-1] - first.unpadded.shape[-1] if first and is_shifted else 0
    counts = (first or next(iter(parts.values()))).counts
    start = sum(counts[: job.rank])
    return map_tree(arguments, whole, shares=True), Own(start, start + counts[job.rank], sum(counts), padding)


@contextmanager
def drawing_alike(job: Job, device: torch.device) -> Iterator[None]:
    """All draw what rank 0 does. A rank with a seed of its own then goes on where it was."""
    own = random_state.current(device)
    first = job.share(lambda: own)
    if first != own:
        random_state.restore(first, device)
    try:
        yield
    finally:
        if first != own:
            random_state.restore(own, device)


class Agreed(StoppingCriteriaList):
    """A row ends when the rank that brought it says so; or if all brought it, when any does, as a clock may."""

    def __init__(self, criteria: StoppingCriteriaList, job: Job, own: Own | None) -> None:
        super().__init__(criteria)
        self._criteria, self._own = criteria, own
        self._spec = ops.transfer_spec("all_reduce", (job.everyone,), op="max", name="the stopping criteria")

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        ended = self._criteria(input_ids, scores, **kwargs).int()
        if self._own is not None:
            rows, said = self._own.rows(len(ended)), ended
            ended = torch.zeros_like(said)
            ended[rows] = said[rows]
        return ops.finish(ops.begin([ended], self._spec))[0].bool()


class OwnStreamer:
    def __init__(self, streamer: Any, own: Own) -> None:
        self._streamer, self._own, self._skipped = streamer, own, own.padding

    def put(self, tokens: Tensor) -> None:
        """The prompts come first."""
        self._streamer.put(tokens[self._own.rows(len(tokens))][..., self._skipped :])
        self._skipped = 0

    def end(self) -> None:
        self._streamer.end()
