"""CPU tensors over gloo, as tagged messages between pairs of ranks.

gloo aborts or returns garbage when ranks disagree about a collective. Here a message's tag is a hash of its call,
its size and its place in the pair's order, so messages of different calls never meet; a wait that lasts then asks the
peer which call it is in. A group is connected in the background at its first call, so a rank has sockets only to
those that it exchanges with.
"""

import hashlib
import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from math import prod
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import Work

from shardwise._torch.distributed import new_gloo_backend
from shardwise.comm.call import CollectiveCall, Round, Span
from shardwise.comm.rendezvous import GroupStore, Rendezvous
from shardwise.comm.settings import stall_seconds
from shardwise.comm.topology import FAN
from shardwise.comm.transports.packing import deliver, flatten, pack_into, packed_bytes, pieces
from shardwise.comm.watchdog import SLICE_SECONDS, Watchdog

# The watchdog decides when a wait has lasted too long: gloo's own timeout would close every connection.
_FOREVER = timedelta(days=3650)
_TAGS = 2**31 - 1
_TAG_NEVER_SENT = _TAGS
_SECONDS_TO_LEARN_WHY = 1.0
_MOST_SECONDS_BETWEEN_QUESTIONS = 2.0
# A tensor this large is cheaper to send as a message of its own than to copy into one with others.
_ALONE_BYTES = 512 * 1024


class _Posted(NamedTuple):
    parcel: Round
    works: list[tuple[int, Work]]  # With the peer of each.
    messages: dict[int, Tensor]  # Those that `deliver` has to read, by member.


@dataclass(eq=False)
class _Transfer:
    call: CollectiveCall
    flat: list[Tensor]
    turns: dict[int, int]  # For each peer, how many calls this rank has started with it before.
    done: threading.Event = field(default_factory=threading.Event)
    posted: list[_Posted] = field(default_factory=list)
    awaited: int = -1
    present: set[int] = field(default_factory=set)  # The peers that have said that they started it.
    began: float = field(default_factory=time.monotonic)
    next_question: float = 0.0


@dataclass(eq=False)
class _Group:
    """With a thread of its own, so that a late rank holds up only its own groups."""

    ranks: tuple[int, ...]
    queue: "SimpleQueue[_Transfer | None]" = field(default_factory=SimpleQueue)
    backend: Any = None
    thread: threading.Thread | None = None


class GlooTransport:
    """Two transports of different `name` keep separate orders of calls."""

    def __init__(self, rendezvous: Rendezvous, address: str, watchdog: Watchdog, name: str = "gloo") -> None:
        self._rendezvous, self._address, self._watchdog, self._name = rendezvous, address, watchdog, name
        self._turns = [0] * rendezvous.size
        self._starting = threading.Lock()
        self._open: dict[_Transfer, None] = {}
        self._groups: dict[frozenset[int], _Group] = {}
        self._broken: tuple[int, Exception, float] | None = None
        self._is_closed = False
        watchdog.answerers[name] = self._call_at_turn

    def start(self, call: CollectiveCall, buffers: list[Tensor]) -> _Transfer:
        with self._starting:
            turns = {peer: self._turns[peer] for peer in call.members if peer != self._watchdog.rank}
            transfer, group = _Transfer(call, flatten(buffers), turns), self._group_of(call.members)
            transfer.awaited = next(iter(turns))
            self._open[transfer] = None
            for peer in turns:
                self._turns[peer] += 1
            try:
                if group.backend is not None:
                    self._post(transfer, 0, group)
            except RuntimeError as error:
                self._note_broken(transfer, error)
            else:
                group.queue.put(transfer)
        return transfer

    def wait(self, call: CollectiveCall, transfer: _Transfer) -> None:
        # Spinning here takes a core from gloo's threads, and measured 8% slower across a link.
        if not transfer.done.wait(SLICE_SECONDS):
            self._watchdog.watch(call.text, lambda: self._advance(transfer))

    def ends_within(self, transfer: _Transfer, seconds: float) -> bool:
        return transfer.done.wait(seconds)

    def drain(self) -> None:
        for transfer in list(self._open):
            self.wait(transfer.call, transfer)

    def close(self) -> None:
        self._is_closed = True
        for group in self._groups.values():
            # A timeout makes gloo fail everything pending, the only way to get our threads out of it.
            for place, peer in enumerate(group.ranks if self._open and group.backend is not None else ()):
                if peer != self._watchdog.rank:
                    with suppress(RuntimeError):
                        nothing = torch.empty(1, device="cpu")
                        group.backend.recv([nothing], place, _TAG_NEVER_SENT).wait(timedelta(milliseconds=1))
            group.queue.put(None)
        for thread in filter(None, (group.thread for group in self._groups.values())):
            thread.join(5)
        self._open.clear()
        self._groups.clear()

    def _post(self, transfer: _Transfer, round_index: int, group: _Group) -> None:
        """Hand one round to gloo, whose own thread moves the bytes. Every pair exchanges at least one byte."""
        call, flat = transfer.call, transfer.flat
        peers = [(member, peer) for member, peer in enumerate(call.members) if member != call.own]
        if call.prepared is None:
            call.prepared = [(_hashes(call, step), _parcels(call, step)) for step in call.rounds]
        hashes, parcels = call.prepared[round_index]
        transfer.posted = [_Posted(parcel, [], {}) for parcel in parcels]

        def post(
            operation: Callable[[list[Tensor], int, int], Work], message: Tensor, peer: int, code: int, index: int
        ) -> None:
            transfer.awaited = peer
            tag = (code + (2 * transfer.turns[peer] + round_index) * len(parcels) + index) % _TAGS
            transfer.posted[index].works.append((peer, operation([message], bisect_left(group.ranks, peer), tag)))

        # Receives go first: gloo sends nothing until it has heard that the peer is ready.
        for index, (parcel, _, messages) in enumerate(transfer.posted):
            for member, peer in peers:
                parts = pieces(flat, parcel.receives[member])
                # The first operand of a reduction can arrive in the result, as a plain copy does.
                in_place = len(parts) == 1 and (parcel.op is None or member == peers[0][0])
                message = parts[0].view(torch.uint8) if in_place else _message_for(parts)
                if not in_place or parcel.op is not None:
                    messages[member] = message
                post(group.backend.recv, message, peer, hashes[member][1], index)
        for index, parcel in enumerate(parcels):
            packed = {spans: _packed(pieces(flat, spans)) for spans in {parcel.sends[member] for member, _ in peers}}
            for member, peer in peers:
                post(group.backend.send, packed[parcel.sends[member]], peer, hashes[member][0], index)

    def _group_of(self, members: tuple[int, ...]) -> _Group:
        if (group := self._groups.get(key := frozenset(members))) is None:
            group = self._groups[key] = _Group(tuple(sorted(members)))
            group.thread = threading.Thread(target=self._serve, args=(group,), name="shardwise-gloo", daemon=True)
            group.thread.start()
        return group

    def _serve(self, group: _Group) -> None:
        name = f"{self._name}/{hashlib.blake2b(repr(group.ranks).encode(), digest_size=8).hexdigest()}"
        # gloo calls back into the store, but does not keep its Python half alive.
        store = GroupStore(self._rendezvous, name, lambda: not self._is_closed)
        own, timeout = group.ranks.index(self._watchdog.rank), timedelta(seconds=max(stall_seconds(), 60))
        with torch.inference_mode():  # Results may have been allocated in that mode.
            while (transfer := group.queue.get()) is not None and not self._is_closed:
                try:
                    if group.backend is None:
                        group.backend = new_gloo_backend(store, own, len(group.ranks), self._address, timeout)
                    if not self._is_closed:
                        self._finish(transfer, group)
                except Exception as error:
                    self._note_broken(transfer, error)
                del transfer

    def _finish(self, transfer: _Transfer, group: _Group) -> None:
        for index in range(len(transfer.call.rounds)):
            if index or not transfer.posted:
                self._post(transfer, index, group)
            for parcel, works, messages in transfer.posted:
                for peer, work in works:
                    transfer.awaited = peer
                    work.wait(_FOREVER)
                deliver(transfer.flat, parcel, transfer.call.own, messages)
        transfer.flat, transfer.posted = [], []
        self._open.pop(transfer, None)
        transfer.done.set()

    def _note_broken(self, transfer: _Transfer, error: Exception) -> None:
        self._broken = self._broken or (transfer.awaited, error, time.monotonic())

    def _advance(self, transfer: _Transfer) -> Sequence[int] | None:
        if transfer.done.wait(SLICE_SECONDS):
            return None
        watchdog = self._watchdog
        oldest = next((other for other in list(self._open) if other.call.members == transfer.call.members), transfer)
        absent = self._absent_peers(oldest)
        if transfer.done.is_set():
            return None
        if self._broken is not None:
            peer, error, when = self._broken
            if time.monotonic() - when > _SECONDS_TO_LEARN_WHY:
                watchdog.fail(f"rank {watchdog.rank} lost rank {peer} in {transfer.call.text}: {error}")
            return [peer, *(other for other in absent if other not in watchdog.finished or not oldest.posted)]
        # The last bytes of a rank that finished and left may still be on the wire; gloo reports it if they are not.
        return [peer for peer in absent or [oldest.awaited] if peer not in watchdog.finished or not oldest.posted]

    def _absent_peers(self, transfer: _Transfer) -> list[int]:
        """Those not known to have started this transfer. A few are asked, ever more seldom, and may disagree."""
        call, watchdog, now = transfer.call, self._watchdog, time.monotonic()
        if now >= transfer.next_question:
            transfer.next_question = now + min((now - transfer.began) / 4, _MOST_SECONDS_BETWEEN_QUESTIONS)
            absent = [peer for peer in transfer.turns if peer not in transfer.present]
            asked = sorted(absent, key=lambda peer: (peer != transfer.awaited, abs(peer - watchdog.rank)))[:FAN]
            turns = {str(peer): transfer.turns[peer] for peer in asked}
            for peer, answer in watchdog.ask(
                asked, self._name, turns, seconds=SLICE_SECONDS + min(now - transfer.began, 1) / 4
            ).items():
                if isinstance(answer, list):
                    sent, expected, text = answer
                    if (expected, sent) != _hashes(call, call.rounds[0])[call.members.index(peer)]:
                        watchdog.fail_disagreement(call.text, peer, text)
                transfer.present.update([peer] * bool(answer))
        return [peer for peer in transfer.turns if peer not in transfer.present]

    def _call_at_turn(self, asker: int, turns: dict[str, int]) -> list[Any] | bool:
        """The hashes and text of the call that the asker means, if it is open here; else whether it is over."""
        turn = turns[str(self._watchdog.rank)]
        for transfer in list(self._open):
            if transfer.turns.get(asker) == turn:
                call = transfer.call
                return [*_hashes(call, call.rounds[0])[call.members.index(asker)], call.text]
        return turn < self._turns[asker]


def _hashes(call: CollectiveCall, step: Round) -> list[tuple[int, int]]:
    """For each member, a hash of the call and the bytes sent to it, and of the call and the bytes expected of it."""

    def code(size: int) -> int:
        return int.from_bytes(hashlib.blake2b(call.digest + b"%d" % size, digest_size=8).digest(), "little")

    return [
        (code(call.message_bytes(sent)), code(call.message_bytes(received)))
        for sent, received in zip(step.sends, step.receives, strict=True)
    ]


def _parcels(call: CollectiveCall, step: Round) -> list[Round]:
    """The round, cut by tensor into the parts that travel as one message. It depends only on what the digest covers."""
    sizes = [prod(shape) * dtype.itemsize for shape, dtype in zip(call.shapes, call.wire_dtypes, strict=True)]
    large = [index for index, size in enumerate(sizes) if size >= _ALONE_BYTES and not call.splits]
    small = [index for index in range(len(sizes)) if index not in large]
    chosen = [[index] for index in large] + ([small] if small or not large else [])

    def select(messages: Sequence[Sequence[Span]], indices: list[int]) -> tuple[tuple[Span, ...], ...]:
        return tuple(tuple(spans[index] for index in indices) for spans in messages)

    return [Round(select(step.sends, indices), select(step.receives, indices), step.op) for indices in chosen]


def _packed(parts: Sequence[Tensor]) -> Tensor:
    return parts[0].view(torch.uint8) if len(parts) == 1 else pack_into(_message_for(parts), parts)


def _message_for(parts: Sequence[Tensor]) -> Tensor:
    size = parts[0].nbytes if len(parts) == 1 else packed_bytes(parts)
    allocate = torch.empty if size else torch.zeros
    return allocate(max(size, 1), dtype=torch.uint8, device="cpu")
