"""The exchanges that keep a job's ranks in step. Each goes up and down a tree, and costs a rank O(log N) messages."""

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
_ENTRY = struct.Struct(f"{TOKEN_BYTES}sq")  # What each rank gives in an agreement.
_AGREEMENT = "the check before a compiled step"
_VALUE, _ERROR = b"v", b"e"
_SIGNATURE_BYTES = 32
_UNTRACED = b"?" * TOKEN_BYTES  # The token of a rank that has no program for a call.

Members = tuple[int, ...]
_Prepared = tuple[CollectiveCall, list[Tensor], memoryview, memoryview]  # With its buffers, also as bytes.


class UntracedElsewhere(TraceError):
    """Another rank cannot trace this call, and all ranks know that."""


class Exchanges:
    """Every rank must make the same ones, in the same order.

    A transport that does not authenticate its peers, as gloo, needs a `signing_key` that only the ranks know. Then a
    message is unpickled only if it bears an HMAC under that key.
    """

    def __init__(
        self, rank: int, size: int, watchdog: Watchdog, transport: Transport, signing_key: bytes | None = None
    ) -> None:
        self.rank, self.size, self.watchdog, self._transport = rank, size, watchdog, transport
        self._signing_key = signing_key
        self._groups = topology.tree_groups(rank, size)
        self._agreements: dict[tuple[str, Members, str], _Prepared] = {}

    def busy(self) -> AbstractContextManager[None]:
        """Marks this rank as working, so that ranks that wait for it do not count a stall."""
        return self.watchdog.busy()

    def agree(
        self, token: bytes, describe: Callable[[], dict[str, str]], what: str, number: int = 0, *, saves: bool = False
    ) -> list[int]:
        """Every rank's `number`. Unless all tokens match, `RankError`, with the entries of `describe()` that differ.

        Ctrl-C reaches one rank before a step and another just inside it. So a rank that `saves` waits for the others to
        be interrupted too.
        """
        if len(token) != TOKEN_BYTES:
            raise ValueError(f"a token has {TOKEN_BYTES} bytes, not {len(token)}")
        while self.size > 1:
            tokens, numbers = zip(*_ENTRY.iter_unpack(self._everyones(_ENTRY.pack(token, number), what)), strict=True)
            if tokens.count(token) == self.size:
                return list(numbers)
            if _UNTRACED in tokens:
                rank = tokens.index(_UNTRACED)
                reason = self.share(lambda: describe()["reason"], rank)
                raise UntracedElsewhere(f"{reason}\nThat is so on rank {rank}.")
            savers, descriptions = zip(*self.collect(lambda: (saves, describe())), strict=True)
            if len(set(savers)) == 1:
                raise RankError(_differences(what, descriptions))
            if not all(self.collect(lambda: saves or interrupts.arrives())):
                saving = name_ranks([rank for rank in range(self.size) if savers[rank]])
                raise RankError(f"only {saving} called sw.save, as rank {self.rank} reached {what} at {user_line()}")
            if not saves:
                interrupts.deliver()
        return [number]

    def announce_untraced(self, reason: str, what: str) -> None:
        """Take part in an `agree` for a call that this rank cannot trace. Ranks that could get a `TraceError`."""
        with suppress(UntracedElsewhere):
            self.agree(_UNTRACED, lambda: {"reason": reason}, what)

    def share(self, compute: Callable[[], T], src: int = 0) -> T:
        """What `compute()` returns, or raises, on rank `src`. It may take any time."""
        if not 0 <= src < self.size:
            raise ValueError(f"src is {src}, but the job's ranks are 0 to {self.size - 1}")
        if self.size == 1:
            return compute()
        own, answer = self._through_rank_0(
            compute if self.rank == src else bool,
            lambda payloads: [payloads[src]] * self.size,
            f"the sharing of rank {src}'s result",
        )
        value: T = own if self.rank == src else pickle.loads(answer)
        return value

    def collect(self, compute: Callable[[], T]) -> list[T]:
        """What `compute()` returns on each rank. If it raises on any, it raises on all. It may take any time."""
        if self.size == 1:
            return [compute()]
        own, answer = self._through_rank_0(
            compute, lambda payloads: [pickle.dumps(payloads)] * self.size, "the collection of every rank's result"
        )
        return [own if rank == self.rank else pickle.loads(data) for rank, data in enumerate(pickle.loads(answer))]

    def decide(self, compute: Callable[[], T], answers_to: Callable[[list[T]], Sequence[U]]) -> U:
        """As `collect`, but only rank 0 gets the results. It makes an answer for each rank, which gets only its own."""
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
        """This rank's own result, and its answer."""
        own, raised = None, None
        with self.busy():
            try:
                own = compute()
                parts = [_VALUE + dumps(own)]
            except Exception as error:
                raised, parts = error, [_ERROR + pickle.dumps(RemoteError(error, self.rank))]
        for members in self._groups:
            parts = [part for data in self._up(members, pickle.dumps(parts), name) for part in pickle.loads(data)]
        if self.rank == 0 and (failure := next((part for part in parts if part[:1] == _ERROR), None)):
            parts = [failure] * self.size
        elif self.rank == 0:
            with self.busy():
                try:
                    answers = answers_to([part[1:] for part in parts])
                    tagged = {id(answer): _VALUE + answer for answer in {id(x): x for x in answers}.values()}
                    parts = [tagged[id(answer)] for answer in answers]  # A pickle holds equal ones only once.
                except Exception as error:
                    raised, parts = error, [_ERROR + pickle.dumps(RemoteError(error, self.rank))] * self.size
        for level, members in reversed(list(enumerate(self._groups))):
            below = topology.FAN**level
            shares = [pickle.dumps(parts[at * below : (at + 1) * below]) for at in range(len(members))]
            parts = pickle.loads(self._down(members, shares, name))
        if parts[0][:1] == _ERROR:
            raise raised or pickle.loads(parts[0][1:]).rebuild()
        return own, parts[0][1:]

    def _up(self, members: Members, data: bytes, name: str) -> list[bytes]:
        """Every member's data, on the first."""
        data = self._signed(data)
        sizes = array("q", self._run("all_gather", members, array("q", [len(data)]).tobytes(), name)).tolist()
        sizes, others = sizes if self.rank == members[0] else [], [0] * (len(members) - 1)
        joined = self._run("all_to_all", members, data, name, [len(data), *others, *(sizes or [0, *others])])
        return [self._verified(joined[start:end], name) for start, end in pairwise(accumulate(sizes, initial=0))]

    def _down(self, members: Members, shares: list[bytes], name: str) -> bytes:
        """This member's, of the first member's shares."""
        shares = [self._signed(share) for share in shares]
        sizes = array("q", self._run("broadcast", members, array("q", map(len, shares)).tobytes(), name)).tolist()
        own, others, leads = sizes[members.index(self.rank)], [0] * (len(members) - 1), self.rank == members[0]
        splits = [*(sizes if leads else [0, *others]), own, *others]
        return self._verified(self._run("all_to_all", members, b"".join(shares * leads), name, splits), name)

    def _signed(self, data: bytes) -> bytes:
        if self._signing_key is None:
            return data
        return hmac.digest(self._signing_key, data, "sha256") + data

    def _verified(self, message: bytes, name: str) -> bytes:
        """The data of a message that `_signed` made."""
        if self._signing_key is None:
            return message
        data = message[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(message, self._signed(data)):
            self.watchdog.fail(
                f"rank {self.rank} got a message in {name} that no rank of this job signed, and did not read it. "
                "Another process may have connected to gloo's sockets. Restart the job on a network that you trust."
            )
        return data

    def _everyones(self, entry: bytes, what: str) -> bytes:
        """The path of every call. The members of the top group need nothing sent back, so a small job has one round."""
        data, text, total = entry, f"the check of {what} at {user_line()}", len(entry) * self.size
        for level, members in enumerate(self._groups):
            data = self._agreement("all_gather", members, data.ljust(len(entry) * topology.FAN**level), text)
        is_at_top = topology.FAN ** len(self._groups) >= self.size
        for members in reversed(self._groups[: len(self._groups) - is_at_top]):
            data = self._agreement("broadcast", members, data[:total].ljust(total), text)
        return data[:total]

    def _agreement(self, kind: str, members: Members, data: bytes, text: str) -> bytes:
        # Taken out meanwhile, since a transfer that does not finish goes on owning its buffers.
        prepared = self._agreements.pop(key := (kind, members, text), None)
        if prepared is None:
            prepared = self._prepared(kind, members, len(data), _AGREEMENT)
            prepared[0].text = text
        result = self._moved(prepared, data)
        self._agreements[key] = prepared
        return result

    def _run(self, kind: str, members: Members, data: bytes, name: str, splits: Sequence[int] = ()) -> bytes:
        with outside_tracing():
            return self._moved(self._prepared(kind, members, len(data), name, splits), data)

    def _prepared(self, kind: str, members: Members, length: int, name: str, splits: Sequence[int] = ()) -> _Prepared:
        spec = Spec(kind, (members,), "sum", user_line(), 0, (), name)
        call = CollectiveCall(spec, self.rank, [(length,)], [torch.uint8], splits)
        lengths = length, prod(call.result_shapes[0])
        given, got = (memoryview(bytearray(count or 1)) for count in lengths)  # torch takes no empty buffer.
        buffers = [torch.frombuffer(x, dtype=torch.uint8)[:n] for x, n in zip((given, got), lengths, strict=True)]
        return call, buffers, given[:length], got[: lengths[1]]

    def _moved(self, prepared: _Prepared, data: bytes) -> bytes:
        call, buffers, given, got = prepared
        if self.watchdog.failure is not None:
            self.watchdog.refuse(call.text)
        if len(call.members) == 1:
            return data
        given[:] = data
        self._transport.wait(call, self._transport.start(call, buffers))
        return bytes(got)


def token_of(*parts: object) -> bytes:
    """For `Job.agree`. The parts must have the same `repr` in every process."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=TOKEN_BYTES).digest()


def _differences(what: str, descriptions: Sequence[dict[str, str]]) -> str:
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
