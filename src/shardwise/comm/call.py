"""Works out the messages of one collective: which elements this rank sends to each member, and receives from each.

Every kind of collective becomes one or two rounds of messages between pairs of members, so a transport need not know
the kinds. A *member* is a position in the collective's group, and not a rank of the job.
"""

import hashlib
from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import torch

from shardwise.comm.spec import REDUCING_KINDS, Spec

# Above this, an all-reduce among three or more ranks saves more in bytes than it loses in a second round.
TWO_ROUND_BYTES = 64 * 1024
# malloc reuses smaller blocks, but maps one of this size afresh every time, which makes huge pages worth asking for.
LARGE_RESULT_BYTES = 32 * 2**20
MAX_TEXT_BYTES = 960  # How much of a call's description goes into a message's header in the C core.

# These dtypes are converted for a reduction, since the transports cannot reduce them.
_WIDER = {
    torch.uint16: torch.int64,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
    torch.complex32: torch.complex64,
}


class Span(NamedTuple):
    """A run of consecutive elements in one of a call's buffers."""

    buffer: int
    start: int
    length: int


class Round(NamedTuple):
    """One message to and from each member, this rank included. A message has one span for each tensor.

    If `op` names a reduction, all members' messages have the same destination, and are combined in the members' order.
    """

    sends: tuple[tuple[Span, ...], ...]
    receives: tuple[tuple[Span, ...], ...]
    op: str | None


class CollectiveCall:
    """A collective on tensors of given shapes and dtypes, as one rank sees it. It holds no tensors, and is reused.

    The buffers that its spans refer to are numbered inputs first, then results.

    Attributes:
        members: The ranks of this rank's group. `own` is this rank's position among them.
        wire_dtypes: The dtypes in which the tensors travel. `converts` says whether any differs from the input's.
        direct_round: The collective as a single round.
        rounds: The rounds to run: the direct one, or two for a large all-reduce.
        digest: A hash of all that the members must agree on. Members with equal digests are in the same call.
        text: A description for error messages and profiles.
    """

    def __init__(
        self,
        spec: Spec,
        rank: int,
        shapes: Sequence[Sequence[int]],
        dtypes: Sequence[torch.dtype],
        splits: Sequence[int] = (),
        device: torch.device = torch.device("cpu"),  # noqa: B008
    ) -> None:
        members = next((group for group in spec.groups if rank in group), None)
        if members is None:
            raise ValueError(f"rank {rank} is in none of the groups {spec.groups} of this {spec.kind}")
        self.spec = spec
        self.members = members
        self.own = members.index(rank)
        self.device = device
        self.shapes = [tuple(shape) for shape in shapes]
        self.splits = tuple(splits)
        if splits:
            self._check_splits()
        self.result_shapes = [spec.result_shape(shape, splits) for shape in shapes]
        self.dtypes = list(dtypes)
        self.wire_dtypes = [_reducible(dtype, spec.op) if spec.kind in REDUCING_KINDS else dtype for dtype in dtypes]
        self.converts = self.wire_dtypes != self.dtypes
        # As arguments for torch.empty, which parses separate sizes faster than a tuple.
        self.result_types: list[tuple[Any, torch.dtype]] = [
            (shape or ((),), dtype) for shape, dtype in zip(self.result_shapes, self.wire_dtypes, strict=True)
        ]
        self.large_results = [
            index
            for index, (shape, dtype) in enumerate(zip(self.result_shapes, self.wire_dtypes, strict=True))
            if device.type == "cpu" and prod(shape) * dtype.itemsize >= LARGE_RESULT_BYTES
        ]
        self.direct_round = self._direct_round()
        size = sum(prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, self.wire_dtypes, strict=True))
        two_rounds = spec.kind == "all_reduce" and len(members) > 2 and size > TWO_ROUND_BYTES
        self.rounds = self._scatter_then_gather() if two_rounds else (self.direct_round,)
        self.receives_nothing = (spec.kind == "reduce" and self.own != spec.src) or (
            spec.kind == "permute" and all(receiver != self.own for _, receiver in spec.pairs)
        )
        agreed_shapes = [("rows", *shape[1:]) for shape in self.shapes] if splits else self.shapes
        agreed = (spec.kind, members, spec.op, spec.src, spec.pairs, spec.name, agreed_shapes, self.dtypes, device.type)
        self.digest = hashlib.blake2b(repr(agreed).encode(), digest_size=16).digest()
        self.text = self._describe()
        self.prepared: Any = None  # The transport caches its own form of this call here.

    def message_bytes(self, spans: Sequence[Span]) -> int:
        """Return the size of a message that consists of these spans."""
        return sum(span.length * dtype.itemsize for span, dtype in zip(spans, self.wire_dtypes, strict=True))

    def _check_splits(self) -> None:
        n = len(self.members)
        if self.spec.kind != "all_to_all" or len(self.splits) != 2 * n or min(self.splits) < 0:
            raise ValueError(
                f"all_to_all among {n} ranks needs {n} row counts to send and {n} to receive, none negative, "
                f"but got {list(self.splits)}"
            )
        for shape in self.shapes:
            if not shape or shape[0] != sum(self.splits[:n]):
                raise ValueError(f"send={list(self.splits[:n])} must add up to the rows of x, of shape {list(shape)}")
        kept, expected = self.splits[self.own], self.splits[n + self.own]
        if kept != expected:
            raise ValueError(f"rank {self.members[self.own]} sends itself {kept} rows, but its recv expects {expected}")

    def _direct_round(self) -> Round:
        """Return the round in which each member sends straight to every member that needs its data."""
        spec, own = self.spec, self.own
        n, tensors = len(self.members), len(self.shapes)
        pairs = self._communicating_pairs()
        sends_to = [pairs is None or (own, other) in pairs for other in range(n)]
        receives_from = [pairs is None or (other, own) in pairs for other in range(n)]

        if spec.kind in ("reduce_scatter", "all_to_all"):
            rows = self.splits[:n] or [1] * n
            sends = [_row_spans(i, shape, rows) for i, shape in enumerate(self.shapes)]
        else:
            sends = [_whole_spans(i, shape, sends_to) for i, shape in enumerate(self.shapes)]

        if spec.kind in ("all_gather", "all_to_all"):
            rows = self.splits[n:] or [1] * n
            receives = [_row_spans(tensors + i, shape, rows) for i, shape in enumerate(self.result_shapes)]
        else:
            receives = [_whole_spans(tensors + i, shape, receives_from) for i, shape in enumerate(self.result_shapes)]

        return Round(_by_member(sends, n), _by_member(receives, n), spec.op if spec.kind in REDUCING_KINDS else None)

    def _communicating_pairs(self) -> set[tuple[int, int]] | None:
        """Return the (sender, receiver) pairs of members between which data moves, or None if all pairs take part."""
        spec, members = self.spec, range(len(self.members))
        if spec.kind == "broadcast":
            return {(spec.src, member) for member in members}
        if spec.kind == "reduce":
            return {(member, spec.src) for member in members}
        if spec.kind == "permute":
            return set(spec.pairs)
        return None

    def _scatter_then_gather(self) -> tuple[Round, Round]:
        """Return the rounds of an all-reduce that is done as a reduce-scatter and then an all-gather."""
        n, count = len(self.members), len(self.shapes)
        parts = [[(prod(shape) + member) // n for member in range(n)] for shape in self.shapes]
        inputs = _by_member([_consecutive(i, lengths) for i, lengths in enumerate(parts)], n)
        results = _by_member([_consecutive(count + i, lengths) for i, lengths in enumerate(parts)], n)
        own_part = (results[self.own],) * n
        return Round(inputs, own_part, self.spec.op), Round(own_part, results, None)

    def _describe(self) -> str:
        spec, n = self.spec, len(self.members)
        details = [
            f"{str(dtype).removeprefix('torch.')}{list(shape)}"
            for shape, dtype in zip(self.shapes[:4], self.dtypes, strict=False)
        ]
        if len(self.shapes) > 4:
            details.append(f"and {len(self.shapes) - 4} more")
        if self.device.type != "cpu":
            details.append(f"on {self.device.type}")
        if spec.kind in REDUCING_KINDS and not spec.name:
            details.append(f"op={spec.op}")
        if self.splits:
            details.append(f"send={list(self.splits[:n])}, recv={list(self.splits[n:])}")
        text = spec.name or spec.kind
        if not spec.is_internal:  # Its tensors would tell a user nothing.
            text += f" of {', '.join(details)} among ranks {list(self.members) if n <= 8 else f'({n})'}"
        return f"{text} at {spec.source}" if spec.source else text


def _row_spans(buffer: int, shape: Sequence[int], rows: Sequence[int]) -> list[Span]:
    """Return a span for each member, where member i has the next `rows[i]` rows of the buffer."""
    row_length = prod(shape[1:])
    return _consecutive(buffer, [row_length * count for count in rows])


def _whole_spans(buffer: int, shape: Sequence[int], takes_part: Sequence[bool]) -> list[Span]:
    """Return a span for each member: the whole buffer if that member takes part, and else an empty one."""
    return [Span(buffer, 0, prod(shape) if is_used else 0) for is_used in takes_part]


def _consecutive(buffer: int, lengths: Sequence[int]) -> list[Span]:
    """Return spans of these lengths that follow one another from the start of the buffer."""
    return [Span(buffer, end - length, length) for length, end in zip(lengths, accumulate(lengths), strict=True)]


def _by_member(by_tensor: Sequence[Sequence[Span]], members: int) -> tuple[tuple[Span, ...], ...]:
    """Transpose spans from `[tensor][member]` to `[member][tensor]`."""
    return tuple(tuple(spans[member] for spans in by_tensor) for member in range(members))


def _reducible(dtype: torch.dtype, op: str) -> torch.dtype:
    """Return a dtype that every transport can reduce, and that holds the values of this one."""
    if op != "sum" and (dtype.is_complex or dtype == torch.uint64):
        raise TypeError(f"{op} is not defined for {dtype}; convert the tensor to a real or signed dtype first")
    if dtype.is_floating_point and dtype.itemsize == 1:
        return torch.float32
    return _WIDER.get(dtype, dtype)
