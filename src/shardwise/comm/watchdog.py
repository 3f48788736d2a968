"""Knowing why a wait does not end: a rank died, left, stalled or failed.

A rank has a socket to each of its neighbours, which pass on news and questions. One thread reads them. They are silent
while all is well, so healthy steps pay nothing.
"""

import json
import math
import os
import selectors
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, NoReturn

from shardwise.comm import interrupts
from shardwise.comm.rendezvous import name_ranks, wait_until
from shardwise.comm.settings import stall_seconds
from shardwise.comm.topology import FAN, distance
from shardwise.errors import RankError
from shardwise.source import is_user_file, user_line

# A wait blocks this long at a time, and looks for Ctrl-C and for faults in between.
SLICE_SECONDS = 0.05
_BEAT_SECONDS = 0.2
_ANSWER_SECONDS = 0.5
_GRADIENT_ADVICE = (
    " For a backward pass, every rank's loss must use the same results, and the ranks must wait for those in one order."
)


class Watchdog:
    def __init__(self, rank: int, size: int, links: dict[int, socket.socket]) -> None:
        self.rank, self._size = rank, size
        self.failure: str | None = None  # Once set, the ranks' calls can no longer be paired.
        self.gone: dict[int, str] = {}  # What became of each rank that is no longer there.
        self.finished: set[int] = set()  # Those of them that completed all they had started.
        self.answerers: dict[str, Callable[..., Any]] = {"where": lambda _: (_main_thread_line(), self._awaited[:FAN])}
        self._links = links
        self._sending = threading.Lock()
        self._busy, self._waits = Counter[int](), Counter[int]()  # How deep each thread is in them.
        self._awaited: Sequence[int] = ()
        self._reach = 1 if len(links) == size - 1 else size.bit_length()  # No rank is more hops away.
        self._news: dict[int, tuple[str, bool]] = {}  # Of ranks that have gone, yet to be passed on.
        self._busy_hops = 0  # How much further to pass on that some rank is busy.
        self.last_read = 0.0  # When another rank last read this one's shards.
        self.last_busy = 0.0  # When another rank was last known to be busy.
        self._question_numbers = count()
        self._answers: dict[int, dict[int, Any]] = {}
        self._answered = threading.Condition()
        self._closing = False
        self._thread = threading.Thread(target=self._listen, name="shardwise-watchdog", daemon=True)
        for link in links.values():
            link.settimeout(1)
        if links:
            self._thread.start()

    def watch(self, call: str, advance: Callable[[], Sequence[int] | None]) -> None:
        """Repeat `advance` until it returns None. It blocks for a slice, and returns the ranks that hold it up."""
        self._waits[threading.get_ident()] += 1
        try:
            self._watch(call, advance)
        finally:
            self._waits[threading.get_ident()] -= 1
            self._awaited = ()

    def _watch(self, call: str, advance: Callable[[], Sequence[int] | None]) -> None:
        began = time.monotonic()
        while True:
            # Read first: what a rank sent before it went must get its chance to arrive.
            gone, failure = dict(self.gone), self.failure
            if (awaited := advance()) is None:
                return
            self._awaited = awaited
            if failure is not None:
                self.refuse(call)
            for peer in awaited:
                if peer in gone:
                    self.fail(f"rank {peer} {gone[peer]}, while rank {self.rank} waits for it in {_located(call)}")
            interrupts.deliver_if_overdue(began)
            if time.monotonic() - max(began, self.last_busy) > stall_seconds():
                self._fail_stalled(call, awaited)

    def fail(self, message: str) -> NoReturn:
        """End the job's communication, and tell every rank why."""
        if self.failure is None:
            self.failure = message
            self._tell(self._links, "failed", message)
        raise RankError(message) from None

    def fail_disagreement(self, own_call: str, peer: int, peer_call: str) -> NoReturn:
        calls = sorted([(self.rank, _located(own_call)), (peer, peer_call)])
        self.fail(
            "ranks disagree about a collective:\n"
            + "".join(f"  rank {rank} is in {call}\n" for rank, call in calls)
            + "Every rank must make the same calls in the same order, with matching shapes, dtypes and row counts. "
            "If one ran out of batches early, give every rank the same number."
            + (_GRADIENT_ADVICE if "gradient" in own_call + peer_call else "")
        )

    def refuse(self, call: str) -> NoReturn:
        raise RankError(f"{self.failure}\nSo rank {self.rank} cannot complete {_located(call)}") from None

    @contextmanager
    def busy(self) -> Iterator[None]:
        """While this rank's process runs inside this block, no rank counts a wait as a stall."""
        self._busy[threading.get_ident()] += 1
        try:
            yield
        finally:
            self._busy[threading.get_ident()] -= 1

    def ask(
        self, peers: Sequence[int], question: str, *args: object, seconds: float = _ANSWER_SECONDS
    ) -> dict[int, Any]:
        """The answers, from `answerers`, of those peers that give one in time."""
        number = next(self._question_numbers)
        answers = self._answers[number] = {}
        try:
            for peer in peers:
                self._route(self.rank, peer, "question", number, question, args)
            with self._answered:
                self._answered.wait_for(lambda: all(peer in answers or peer in self.gone for peer in peers), seconds)
            return dict(answers)
        finally:
            del self._answers[number]

    def stay_until_all_have_gone(self, farewell: str, seconds: float = math.inf) -> bool:
        """After this rank has finished. The others know that at once, so none waits for it in a collective."""
        self._tell(self._links, "gone", {self.rank: (farewell, True)})
        return wait_until(lambda: bool(self.failure) or len(self.gone.keys() - {self.rank}) == self._size - 1, seconds)

    def close(self, farewell: str, finished: bool) -> None:
        self._tell(self._links, "gone", {**self._news, self.rank: (farewell, finished)})
        self._closing = True
        for link in self._links.values():
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
        if self._links:
            self._thread.join()
        self.drop_links()

    def drop_links(self) -> None:
        """Also for a forked child, whose copies of the sockets would hide its parent's death."""
        for link in self._links.values():
            link.close()

    def _fail_stalled(self, call: str, awaited: Sequence[int]) -> NoReturn:
        """Those that it waits for may be waiting too, so it follows them to the ranks that are not."""
        answers: dict[int, tuple[str, list[int]] | None] = {}
        asked = [peer for peer in awaited or self._links if peer not in self.gone][:FAN]
        while asked and len(answers) < FAN * self._size.bit_length():
            answers |= dict.fromkeys(asked) | self.ask(asked, "where")
            further = {peer for answer in answers.values() if answer for peer in answer[1]}
            asked = sorted(further - {*answers, self.rank})[:FAN]
        late = [peer for peer, answer in answers.items() if not (answer and answer[1])] or list(awaited[:FAN])
        report = [
            f"{name_ranks(late) if awaited else 'a transfer'} stalled: rank {self.rank} has waited "
            f"{stall_seconds():g} s in {_located(call)}",
            *(f"  rank {peer} is running, at {x[0]}" for peer in late[:FAN] if (x := answers.get(peer)) and x[0]),
        ]
        if silent := [peer for peer, answer in answers.items() if answer is None]:
            report.append(f"  no answer from {name_ranks(silent)}: stopped, frozen or cut off")
        self.fail("\n".join([*report, "If a wait this long is expected, raise SHARDWISE_TIMEOUT."]))

    def _route(self, sender: int, target: int, *message: object) -> None:
        """By the neighbour that is nearest to the target, if that is nearer than this rank."""
        present = [self.rank, *(peer for peer in self._links if peer not in self.gone)]
        if (hop := min(present, key=lambda rank: distance(rank, target, self._size))) != self.rank:
            self._tell([hop], "for", sender, target, *message)

    def _tell(self, peers: Iterable[int], *message: object) -> None:
        line = json.dumps(message).encode() + b"\n"
        with self._sending:
            for peer in peers:
                with suppress(OSError):  # The listening thread learns of a broken link too, and records it.
                    self._links[peer].sendall(line, getattr(socket, "MSG_NOSIGNAL", 0))

    def _listen(self) -> None:
        unread = dict.fromkeys(self._links, b"")
        last_beat = 0.0
        with selectors.DefaultSelector() as selector:
            for peer, link in self._links.items():
                selector.register(link, selectors.EVENT_READ, peer)
            while selector.get_map() and not self._closing:
                for key, _ in selector.select(_BEAT_SECONDS):
                    peer, data = key.data, b""
                    with suppress(OSError):
                        data = self._links[peer].recv(65536)
                    *lines, unread[peer] = (unread[peer] + data).split(b"\n")
                    for line in lines:
                        self._receive(*json.loads(line))
                    if not data:
                        selector.unregister(key.fileobj)
                        self._note_gone(peer, "died (it was killed, crashed or lost its connection)", False)
                if time.monotonic() - last_beat >= _BEAT_SECONDS and self._beat():
                    last_beat = time.monotonic()

    def _beat(self) -> bool:
        """All news in one message, however many ranks it is about. Says whether there was any."""
        # A rank that waits is not working: two of those must not keep each other waiting for a third.
        is_busy = any(depth and not self._waits[thread] for thread, depth in list(self._busy.items()))
        hops, news = self._reach if is_busy else self._busy_hops, self._news
        if hops:
            self._tell(self._links, "busy", hops - 1)
        if news:
            self._tell(self._links, "gone", news)
        self._busy_hops, self._news = 0, {}
        return bool(hops or news)

    def _note_gone(self, rank: int, fate: str, finished: bool) -> None:
        if rank not in self.gone:
            self.finished.update([rank] * finished)
            self.gone[rank] = fate
            if self._reach > 1:
                self._news = self._news | {rank: (fate, finished)}

    def _receive(self, kind: str, *body: Any) -> None:
        if kind == "busy":
            self.last_busy, self._busy_hops = time.monotonic(), max(self._busy_hops, body[0])
        elif kind == "failed" and self.failure is None:
            self.failure = body[0]
            self._tell(self._links if self._reach > 1 else (), kind, *body)
        elif kind == "gone":
            for rank, (fate, finished) in body[0].items():
                self._note_gone(int(rank), fate, finished)
        elif kind == "for" and body[1] != self.rank:
            self._route(*body)
        elif kind == "for" and body[2] == "question":
            asker, _, _, number, question, args = body
            answerer = self.answerers.get(question)
            self._route(self.rank, asker, "answer", number, answerer(asker, *args) if answerer else None)
        elif kind == "for":
            peer, _, _, number, answer = body
            with self._answered:
                self._answers.get(number, {})[peer] = answer
                self._answered.notify_all()


def _located(call: str) -> str:
    """The call's text, with the line that now waits for it unless that is the line that started it."""
    line = user_line()
    if not line or call.endswith(line):
        return call
    return f"{call} (reached from {line})" if " at " in call else f"{call} at {line}"


def _main_thread_line() -> str:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno} (pid {os.getpid()})" if frame else ""
