"""Exchanges of small Python values between all ranks: checking that they agree, sharing a result, collecting results.

The ranks form a tree of small groups (see `topology.py`). Each exchange goes up that tree to rank 0 and down again, so
it costs a rank O(log N) messages.
"""

import hashlib
import hmac
import pickle
import struct
from array import array
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import accumulate, pairwise
from math import prod
from typing import Any, TypeVar

import torch
from torch import Tensor

from shardwise._torch.distributed import outside_tracing
from shardwise.comm import interrupts, topology
from shardwise.comm.call import CollectiveCall
from shardwise.comm.pickling import dumps
from shardwise.comm.remote_error import RemoteError
from shardwise.comm.rendezvous import name_ranks
from shardwise.comm.spec import Spec
from shardwise.comm.transports import Transport
from shardwise.comm.watchdog import Watchdog
from shardwise.errors import RankError, TraceError
from shardwise.source import user_line

T = TypeVar("T")
U = TypeVar("U")
TOKEN_BYTES = 16
_ENTRY = struct.Struct(f"{TOKEN_BYTES}sq")  # What each rank contributes to `agree`: its token and its number.
_AGREEMENT_NAME = "the check before a compiled step"
_VALUE, _ERROR = b"v", b"e"  # The first byte of a rank's result says whether a value or an error follows.
_SIGNATURE_BYTES = 32
_UNTRACED = b"?" * TOKEN_BYTES  # The token of a rank that has no program for a call.

Members = tuple[int, ...]
_PreparedCall = tuple[CollectiveCall, list[Tensor], memoryview, memoryview]  # With its input and result, also as bytes.


class UntracedElsewhere(TraceError):
    """Raised on every rank, by `Exchanges.agree`, when one of the ranks cannot trace the current call."""


class Exchanges:
    """Exchanges Python values between the ranks of a job. Every rank must make the same calls, in the same order.

    A transport that does not authenticate its peers, such as gloo, needs a `signing_key` that only the ranks know. A
    message is then unpickled only if it bears an HMAC under that key.
    """

    def __init__(
        self, rank: int, size: int, watchdog: Watchdog, transport: Transport, signing_key: bytes | None = None
    ) -> None:
        self.rank, self.size = rank, size
        self.watchdog = watchdog
        self._transport = transport
        self._signing_key = signing_key
        self._groups = topology.tree_groups(rank, size)
        self._cached_calls: dict[tuple[str, Members, str], _PreparedCall] = {}

    def busy(self) -> AbstractContextManager[None]:
        """Return a context in which this rank counts as working, so that ranks that wait for it do not time out."""
        return self.watchdog.busy()

    def agree(
        self, token: bytes, describe: Callable[[], dict[str, str]], what: str, number: int = 0, *, saves: bool = False
    ) -> list[int]:
        """Check that all ranks have the same `token` (see `token_of`), and return every rank's `number`.

        If the tokens differ, all ranks raise a `RankError` that shows the entries in which their `describe()` differs.
        `what` names the subject for that message.

        `saves` says that this rank is in `sw.save`. Ctrl-C may reach one rank before a step, so that it goes on to
        save, and another just inside the step. So if only some ranks save, the others get time to be interrupted too,
        and the check is repeated.
        """
        if len(token) != TOKEN_BYTES:
            raise ValueError(f"a token has {TOKEN_BYTES} bytes, not {len(token)}")
        while self.size > 1:
            entries = self._gather_entries(_ENTRY.pack(token, number), what)
            tokens, numbers = zip(*_ENTRY.iter_unpack(entries), strict=True)
            if tokens.count(token) == self.size:
                return list(numbers)
            if _UNTRACED in tokens:
                rank = tokens.index(_UNTRACED)
                reason = self.share(lambda: describe()["reason"], rank)
                raise UntracedElsewhere(f"{reason}\nThat is so on rank {rank}.")
            savers, descriptions = zip(*self.collect(lambda: (saves, describe())), strict=True)
            if len(set(savers)) == 1:
                raise RankError(_describe_differences(what, descriptions))
            if not all(self.collect(lambda: saves or interrupts.wait_for_signal())):
                saving = name_ranks([rank for rank in range(self.size) if savers[rank]])
                raise RankError(f"only {saving} called sw.save, as rank {self.rank} reached {what} at {user_line()}")
            if not saves:
                interrupts.deliver()
        return [number]

    def announce_untraced(self, reason: str, what: str) -> None:
        """Take part in the other ranks' `agree`, for a call that this rank cannot trace.

        The ranks that could trace it raise `UntracedElsewhere`, with this `reason`.
        """
        with suppress(UntracedElsewhere):
            self.agree(_UNTRACED, lambda: {"reason": reason}, what)

    def share(self, compute: Callable[[], T], src: int = 0) -> T:
        """Run `compute` on rank `src` only, and return its result, or raise its error, on all. It may take any time."""
        if not 0 <= src < self.size:
            raise ValueError(f"src is {src}, but the job's ranks are 0 to {self.size - 1}")
        if self.size == 1:
            return compute()
        own, answer = self._through_rank_0(
            compute if self.rank == src else lambda: None,
            lambda payloads: [payloads[src]] * self.size,
            f"the sharing of rank {src}'s result",
        )
        value: T = own if self.rank == src else pickle.loads(answer)
        return value

    def collect(self, compute: Callable[[], T]) -> list[T]:
        """Run `compute` on every rank, and return all the results in rank order. It may take any time.

        If it raises on any rank, this raises on all.
        """
        if self.size == 1:
            return [compute()]
        own, answer = self._through_rank_0(
            compute, lambda payloads: [pickle.dumps(payloads)] * self.size, "the collection of every rank's result"
        )
        return [own if rank == self.rank else pickle.loads(data) for rank, data in enumerate(pickle.loads(answer))]

    def decide(self, compute: Callable[[], T], answers_to: Callable[[list[T]], Sequence[U]]) -> U:
        """Run `compute` on every rank, and let rank 0 turn the results into one answer for each rank. Return this
        rank's.

        Unlike in `collect`, only rank 0 receives all the results. An error in either function is raised on all ranks.
        """
        if self.size == 1:
            return answers_to([compute()])[0]
        _, answer = self._through_rank_0(
            compute,
            lambda payloads: list(map(dumps, answers_to(list(map(pickle.loads, payloads))))),
            "the report to rank 0",
        )
        value: U = pickle.loads(answer)
        return value

    def _through_rank_0(
        self, compute: Callable[[], Any], answers_to: Callable[[list[bytes]], list[bytes]], name: str
    ) -> tuple[Any, bytes]:
        """Send the pickled result of `compute` up the tree, and rank 0's answers to all those results down again.

        Returns this rank's own result and its answer.
        """
        own, raised = None, None
        with self.busy():
            try:
                own = compute()
                parts = [_VALUE + dumps(own)]
            except Exception as error:
                raised = error
                parts = [_ERROR + pickle.dumps(RemoteError(error, self.rank))]

        # `parts` has an entry for each rank of this rank's subtree: a result going up, or an answer coming down.
        for members in self._groups:
            gathered = self._gather_in_group(members, pickle.dumps(parts), name)
            parts = [part for data in gathered for part in pickle.loads(data)]

        if self.rank == 0:
            failure = next((part for part in parts if part[:1] == _ERROR), None)
            if failure is not None:
                parts = [failure] * self.size
            else:
                with self.busy():
                    try:
                        parts = _tag_as_values(answers_to([part[1:] for part in parts]))
                    except Exception as error:
                        raised = error
                        parts = [_ERROR + pickle.dumps(RemoteError(error, self.rank))] * self.size

        for level, members in reversed(list(enumerate(self._groups))):
            subtree = topology.FAN**level  # The number of ranks below each member, itself included.
            shares = [pickle.dumps(parts[at * subtree : (at + 1) * subtree]) for at in range(len(members))]
            parts = pickle.loads(self._scatter_in_group(members, shares, name))

        if parts[0][:1] == _ERROR:
            raise raised or pickle.loads(parts[0][1:]).rebuild()
        return own, parts[0][1:]

    def _gather_in_group(self, members: Members, data: bytes, name: str) -> list[bytes]:
        """Send `data` to the group's first member. That one returns every member's data, and the others nothing."""
        data = self._sign(data)
        sizes = array("q", self._run("all_gather", members, array("q", [len(data)]).tobytes(), name)).tolist()
        is_first = self.rank == members[0]
        sent = [len(data)] + [0] * (len(members) - 1)
        received = sizes if is_first else [0] * len(members)
        joined = self._run("all_to_all", members, data, name, sent + received)
        if not is_first:
            return []
        return [self._verify(joined[start:end], name) for start, end in pairwise(accumulate(sizes, initial=0))]

    def _scatter_in_group(self, members: Members, shares: list[bytes], name: str) -> bytes:
        """Hand out the first member's `shares`, one to each member, and return this rank's."""
        shares = [self._sign(share) for share in shares]
        sizes = array("q", self._run("broadcast", members, array("q", map(len, shares)).tobytes(), name)).tolist()
        if self.rank == members[0]:
            data, sent = b"".join(shares), sizes
        else:
            data, sent = b"", [0] * len(members)
        received = [sizes[members.index(self.rank)]] + [0] * (len(members) - 1)
        return self._verify(self._run("all_to_all", members, data, name, sent + received), name)

    def _sign(self, data: bytes) -> bytes:
        if self._signing_key is None:
            return data
        return hmac.digest(self._signing_key, data, "sha256") + data

    def _verify(self, message: bytes, name: str) -> bytes:
        """Return the data of a message that `_sign` made. If its signature is wrong, fail the job."""
        if self._signing_key is None:
            return message
        data = message[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(message, self._sign(data)):
            self.watchdog.fail(
                f"rank {self.rank} got a message in {name} that no rank of this job signed, and did not read it. "
                "Another process may have connected to gloo's sockets. Restart the job on a network that you trust."
            )
        return data

    def _gather_entries(self, entry: bytes, what: str) -> bytes:
        """Return every rank's entry, joined in rank order. This runs at every call of a step, so it must be fast.

        The members of the top group all have the result already, so a small job needs only one round.
        """
        text = f"the check of {what} at {user_line()}"
        total = len(entry) * self.size
        data = entry
        for level, members in enumerate(self._groups):
            data = self._run_cached("all_gather", members, data.ljust(len(entry) * topology.FAN**level), text)
        is_in_top_group = topology.FAN ** len(self._groups) >= self.size
        groups_below_top = self._groups[:-1] if is_in_top_group else self._groups
        for members in reversed(groups_below_top):
            data = self._run_cached("broadcast", members, data[:total].ljust(total), text)
        return data[:total]

    def _run_cached(self, kind: str, members: Members, data: bytes, text: str) -> bytes:
        """Do what `_run` does, but reuse the call and its buffers."""
        key = kind, members, text
        # The entry is out of the cache while it runs, since a collective that does not finish still owns its buffers.
        prepared = self._cached_calls.pop(key, None)
        if prepared is None:
            prepared = self._prepare(kind, members, len(data), _AGREEMENT_NAME)
            prepared[0].text = text
        result = self._run_prepared(prepared, data)
        self._cached_calls[key] = prepared
        return result

    def _run(self, kind: str, members: Members, data: bytes, name: str, splits: Sequence[int] = ()) -> bytes:
        """Run one collective on bytes among `members`, and return its result."""
        with outside_tracing():
            return self._run_prepared(self._prepare(kind, members, len(data), name, splits), data)

    def _prepare(
        self, kind: str, members: Members, length: int, name: str, splits: Sequence[int] = ()
    ) -> _PreparedCall:
        """Make the call for a collective on `length` bytes, and allocate its buffers."""
        spec = Spec(kind, (members,), "sum", user_line(), 0, (), name)
        call = CollectiveCall(spec, self.rank, [(length,)], [torch.uint8], splits)
        input_tensor, input_bytes = _byte_buffer(length)
        result_tensor, result_bytes = _byte_buffer(prod(call.result_shapes[0]))
        return call, [input_tensor, result_tensor], input_bytes, result_bytes

    def _run_prepared(self, prepared: _PreparedCall, data: bytes) -> bytes:
        call, buffers, input_bytes, result_bytes = prepared
        if self.watchdog.failure is not None:
            self.watchdog.refuse(call.text)
        if len(call.members) == 1:
            return data
        input_bytes[:] = data
        self._transport.wait(call, self._transport.start(call, buffers))
        return bytes(result_bytes)


def token_of(*parts: object) -> bytes:
    """Hash the parts into a token for `Job.agree`. Equal parts must have the same `repr` in every process."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=TOKEN_BYTES).digest()


def _byte_buffer(length: int) -> tuple[Tensor, memoryview]:
    """Allocate that many bytes, and return them both as a tensor and as a memoryview."""
    memory = memoryview(bytearray(length or 1))  # torch.frombuffer refuses an empty buffer.
    return torch.frombuffer(memory, dtype=torch.uint8)[:length], memory[:length]


def _tag_as_values(answers: list[bytes]) -> list[bytes]:
    """Put `_VALUE` before each answer. Answers that are one object stay one, which a pickle then holds only once."""
    tagged: dict[int, bytes] = {}
    for answer in answers:
        if id(answer) not in tagged:
            tagged[id(answer)] = _VALUE + answer
    return [tagged[id(answer)] for answer in answers]


def _describe_differences(what: str, descriptions: Sequence[dict[str, str]]) -> str:
    """Return the error message for ranks that disagree, with a line for each entry in which they differ."""
    lines = []
    for name in dict.fromkeys(name for description in descriptions for name in description):
        ranks_by_value: dict[str, list[int]] = {}
        for rank, description in enumerate(descriptions):
            ranks_by_value.setdefault(description.get(name, "nothing"), []).append(rank)
        if len(ranks_by_value) > 1:
            lines.append(f"  {name}: " + "; ".join(f"{v} on {name_ranks(r)}" for v, r in ranks_by_value.items()))
    if len(lines) > 12:
        lines[12:] = [f"  and {len(lines) - 12} more"]
    return "\n".join([f"ranks disagree about {what} at {user_line()}" + (":" if lines else ""), *lines])
