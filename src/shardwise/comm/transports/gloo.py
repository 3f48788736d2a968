"""Runs collectives on CPU tensors over gloo, as tagged messages between pairs of ranks.

gloo's own collectives abort or return garbage when ranks disagree about a call. Here a message's tag is a hash of its
call, its size and its *turn*, which is the number of calls that the two ranks have had together before. So messages of
different calls never match. When a wait lasts long, the watchdog asks the peer which call it is in.

A group is connected in the background at its first call, so a rank has sockets only to those that it exchanges with. A
*parcel* is the part of a round that travels as one message: one large tensor, or all the small ones.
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
_GRACE_SECONDS = 1.0  # After a connection breaks, the watchdog gets this long to learn why.
_MAX_SECONDS_BETWEEN_QUESTIONS = 2.0
# A tensor this large is cheaper to send as a message of its own than to copy into one with others.
_OWN_MESSAGE_BYTES = 512 * 1024


class _PostedParcel(NamedTuple):
    """A parcel whose sends and receives have been handed to gloo."""

    parcel: Round
    works: list[tuple[int, Work]]  # With the peer of each.
    messages: dict[int, Tensor]  # Those that `deliver` has to read, by member.


@dataclass(eq=False)
class _GlooHandle:
    """The state of one running collective."""

    call: CollectiveCall
    flat: list[Tensor]
    turns: dict[int, int]  # For each peer, how many calls this rank has started with it before.
    done: threading.Event = field(default_factory=threading.Event)
    posted: list[_PostedParcel] = field(default_factory=list)
    awaited: int = -1  # The peer that it is waiting for, or was last.
    present: set[int] = field(default_factory=set)  # The peers that have said that they started it.
    began: float = field(default_factory=time.monotonic)
    next_question: float = 0.0  # When the absent peers may next be asked which call they are in.


@dataclass(eq=False)
class _GlooGroup:
    """gloo's connections among some ranks. Each has its own thread, so a late rank holds up only its groups."""

    ranks: tuple[int, ...]
    queue: "SimpleQueue[_GlooHandle | None]" = field(default_factory=SimpleQueue)
    backend: Any = None
    thread: threading.Thread | None = None


class GlooTransport:
    """The transport for CPU tensors over gloo. Transports with different names order their calls independently."""

    def __init__(self, rendezvous: Rendezvous, address: str, watchdog: Watchdog, name: str = "gloo") -> None:
        self._rendezvous, self._address, self._watchdog, self._name = rendezvous, address, watchdog, name
        self._turns = [0] * rendezvous.size
        self._starting = threading.Lock()
        self._open: dict[_GlooHandle, None] = {}  # The running collectives, oldest first.
        self._groups: dict[frozenset[int], _GlooGroup] = {}
        self._broken: tuple[int, Exception, float] | None = None  # The peer, error and time of gloo's first failure.
        self._is_closed = False
        watchdog.answerers[name] = self._call_at_turn

    def start(self, call: CollectiveCall, buffers: list[Tensor]) -> _GlooHandle:
        with self._starting:
            turns = {peer: self._turns[peer] for peer in call.members if peer != self._watchdog.rank}
            handle = _GlooHandle(call, flatten(buffers), turns)
            group = self._group_of(call.members)
            handle.awaited = next(iter(turns))
            self._open[handle] = None
            for peer in turns:
                self._turns[peer] += 1
            try:
                if group.backend is not None:
                    self._post(handle, 0, group)
            except RuntimeError as error:
                self._note_broken(handle, error)
            else:
                group.queue.put(handle)
        return handle

    def wait(self, call: CollectiveCall, handle: _GlooHandle) -> None:
        # Spinning here takes a core from gloo's threads, and measured 8% slower across a link.
        if not handle.done.wait(SLICE_SECONDS):
            self._watchdog.watch(call.text, lambda: self._advance(handle))

    def ends_within(self, handle: _GlooHandle, seconds: float) -> bool:
        return handle.done.wait(seconds)

    def drain(self) -> None:
        """Wait for every collective that has been started."""
        for handle in list(self._open):
            self.wait(handle.call, handle)

    def close(self) -> None:
        self._is_closed = True
        for group in self._groups.values():
            if self._open and group.backend is not None:
                self._abort_pending(group)
            group.queue.put(None)
        for group in self._groups.values():
            if group.thread is not None:
                group.thread.join(5)
        self._open.clear()
        self._groups.clear()

    def _abort_pending(self, group: _GlooGroup) -> None:
        """Make gloo fail all that is pending, by letting a receive time out. Nothing else ends our thread's wait."""
        for place, peer in enumerate(group.ranks):
            if peer != self._watchdog.rank:
                with suppress(RuntimeError):
                    nothing = torch.empty(1, device="cpu")
                    group.backend.recv([nothing], place, _TAG_NEVER_SENT).wait(timedelta(milliseconds=1))

    def _post(self, handle: _GlooHandle, round_index: int, group: _GlooGroup) -> None:
        """Hand one round to gloo, whose own thread moves the bytes. Every pair exchanges at least one byte."""
        call, flat = handle.call, handle.flat
        peers = [(member, peer) for member, peer in enumerate(call.members) if member != call.own]
        if call.prepared is None:
            call.prepared = [(_hashes(call, step), _parcels(call, step)) for step in call.rounds]
        hashes, parcels = call.prepared[round_index]
        handle.posted = [_PostedParcel(parcel, [], {}) for parcel in parcels]

        def post(
            operation: Callable[[list[Tensor], int, int], Work], message: Tensor, peer: int, code: int, index: int
        ) -> None:
            handle.awaited = peer
            tag = (code + (2 * handle.turns[peer] + round_index) * len(parcels) + index) % _TAGS
            work = operation([message], bisect_left(group.ranks, peer), tag)
            handle.posted[index].works.append((peer, work))

        # Receives go first: gloo sends nothing until it has heard that the peer is ready.
        for index, (parcel, _, messages) in enumerate(handle.posted):
            for member, peer in peers:
                parts = pieces(flat, parcel.receives[member])
                # The first operand of a reduction can arrive in the result, as a plain copy does.
                in_place = len(parts) == 1 and (parcel.op is None or member == peers[0][0])
                message = parts[0].view(torch.uint8) if in_place else _allocate_message(parts)
                if not in_place or parcel.op is not None:
                    messages[member] = message
                post(group.backend.recv, message, peer, hashes[member][1], index)
        for index, parcel in enumerate(parcels):
            distinct = {parcel.sends[member] for member, _ in peers}  # A message for several peers is packed once.
            packed = {spans: _pack_message(pieces(flat, spans)) for spans in distinct}
            for member, peer in peers:
                post(group.backend.send, packed[parcel.sends[member]], peer, hashes[member][0], index)

    def _group_of(self, members: tuple[int, ...]) -> _GlooGroup:
        """Return the group of these ranks. At its first use, start its thread."""
        key = frozenset(members)
        group = self._groups.get(key)
        if group is None:
            group = self._groups[key] = _GlooGroup(tuple(sorted(members)))
            group.thread = threading.Thread(target=self._serve, args=(group,), name="shardwise-gloo", daemon=True)
            group.thread.start()
        return group

    def _serve(self, group: _GlooGroup) -> None:
        """Run a group's thread, which connects the group, and then finishes its collectives in order."""
        name = f"{self._name}/{hashlib.blake2b(repr(group.ranks).encode(), digest_size=8).hexdigest()}"
        # gloo calls back into the store, but does not keep its Python half alive.
        store = GroupStore(self._rendezvous, name, lambda: not self._is_closed)
        own = group.ranks.index(self._watchdog.rank)
        timeout = timedelta(seconds=max(stall_seconds(), 60))
        with torch.inference_mode():  # Results may have been allocated in that mode.
            while (handle := group.queue.get()) is not None and not self._is_closed:
                try:
                    if group.backend is None:
                        group.backend = new_gloo_backend(store, own, len(group.ranks), self._address, timeout)
                    if not self._is_closed:
                        self._finish(handle, group)
                except Exception as error:
                    self._note_broken(handle, error)
                del handle  # Do not keep its tensors alive while the queue is empty.

    def _finish(self, handle: _GlooHandle, group: _GlooGroup) -> None:
        """Post the rounds that `start` has not, wait for their messages, and write the results."""
        for index in range(len(handle.call.rounds)):
            if index or not handle.posted:
                self._post(handle, index, group)
            for parcel, works, messages in handle.posted:
                for peer, work in works:
                    handle.awaited = peer
                    work.wait(_FOREVER)
                deliver(handle.flat, parcel, handle.call.own, messages)
        handle.flat, handle.posted = [], []
        self._open.pop(handle, None)
        handle.done.set()

    def _note_broken(self, handle: _GlooHandle, error: Exception) -> None:
        self._broken = self._broken or (handle.awaited, error, time.monotonic())

    def _advance(self, handle: _GlooHandle) -> Sequence[int] | None:
        """Wait briefly for a collective. Return None when it is done, or else the ranks that it is waiting for."""
        if handle.done.wait(SLICE_SECONDS):
            return None
        watchdog = self._watchdog
        oldest = next((other for other in list(self._open) if other.call.members == handle.call.members), handle)
        absent = self._absent_peers(oldest)
        if handle.done.is_set():
            return None
        if self._broken is not None:
            peer, error, when = self._broken
            if time.monotonic() - when > _GRACE_SECONDS:
                watchdog.fail(f"rank {watchdog.rank} lost rank {peer} in {handle.call.text}: {error}")
            return [peer, *(other for other in absent if other not in watchdog.finished or not oldest.posted)]
        # The last bytes of a rank that finished and left may still be on the wire; gloo reports it if they are not.
        return [peer for peer in absent or [oldest.awaited] if peer not in watchdog.finished or not oldest.posted]

    def _absent_peers(self, handle: _GlooHandle) -> list[int]:
        """Return the peers that are not known to have started this collective.

        A few of them are asked which call they are in, at growing intervals. If one is in another call, the job fails.
        """
        call, watchdog, now = handle.call, self._watchdog, time.monotonic()
        if now >= handle.next_question:
            handle.next_question = now + min((now - handle.began) / 4, _MAX_SECONDS_BETWEEN_QUESTIONS)
            absent = [peer for peer in handle.turns if peer not in handle.present]
            asked = sorted(absent, key=lambda peer: (peer != handle.awaited, abs(peer - watchdog.rank)))[:FAN]
            turns = {str(peer): handle.turns[peer] for peer in asked}
            seconds = SLICE_SECONDS + min(now - handle.began, 1) / 4
            for peer, answer in watchdog.ask(asked, self._name, turns, seconds=seconds).items():
                if isinstance(answer, list):
                    sent, expected, text = answer
                    if (expected, sent) != _hashes(call, call.rounds[0])[call.members.index(peer)]:
                        watchdog.fail_disagreement(call.text, peer, text)
                if answer:
                    handle.present.add(peer)
        return [peer for peer in handle.turns if peer not in handle.present]

    def _call_at_turn(self, asker: int, turns: dict[str, int]) -> list[Any] | bool:
        """Answer a peer's question from `_absent_peers`, about our call at a given turn with that peer.

        If that call is running here, return its two hashes and its text. Otherwise return whether it is over.
        """
        turn = turns[str(self._watchdog.rank)]
        for handle in list(self._open):
            if handle.turns.get(asker) == turn:
                call = handle.call
                return [*_hashes(call, call.rounds[0])[call.members.index(asker)], call.text]
        return turn < self._turns[asker]


def _hashes(call: CollectiveCall, step: Round) -> list[tuple[int, int]]:
    """For each member, hash the call with the number of bytes sent to it, and with the number expected from it."""

    def code(size: int) -> int:
        return int.from_bytes(hashlib.blake2b(call.digest + b"%d" % size, digest_size=8).digest(), "little")

    return [
        (code(call.message_bytes(sent)), code(call.message_bytes(received)))
        for sent, received in zip(step.sends, step.receives, strict=True)
    ]


def _parcels(call: CollectiveCall, step: Round) -> list[Round]:
    """Cut a round, by tensor, into parcels. That depends only on what the digest covers, so all members cut alike."""
    sizes = [prod(shape) * dtype.itemsize for shape, dtype in zip(call.shapes, call.wire_dtypes, strict=True)]
    large = [index for index, size in enumerate(sizes) if size >= _OWN_MESSAGE_BYTES and not call.splits]
    small = [index for index in range(len(sizes)) if index not in large]
    chosen = [[index] for index in large]
    if small or not large:  # Even a call with no tensors sends a message.
        chosen.append(small)

    def select(messages: Sequence[Sequence[Span]], indices: list[int]) -> tuple[tuple[Span, ...], ...]:
        return tuple(tuple(spans[index] for index in indices) for spans in messages)

    return [Round(select(step.sends, indices), select(step.receives, indices), step.op) for indices in chosen]


def _pack_message(parts: Sequence[Tensor]) -> Tensor:
    """Return the parts as one tensor of bytes. A single part is not copied."""
    return parts[0].view(torch.uint8) if len(parts) == 1 else pack_into(_allocate_message(parts), parts)


def _allocate_message(parts: Sequence[Tensor]) -> Tensor:
    """Allocate a message that can hold these parts. It has at least one byte."""
    size = parts[0].nbytes if len(parts) == 1 else packed_bytes(parts)
    allocate = torch.empty if size else torch.zeros
    return allocate(max(size, 1), dtype=torch.uint8, device="cpu")
