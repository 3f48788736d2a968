"""Finds out why a wait for other ranks does not end: one of them has died, left, stalled or failed.

Each rank has a socket to each of its neighbours (see `topology.py`), and one thread that reads them. The sockets are
silent while all is well, so healthy steps pay nothing. A message is a line of JSON, of one of these kinds:

- "gone": some ranks have left or died.
- "failed": the job's communication has failed, for the given reason.
- "busy": some rank is doing long work, so a wait for it is not a stall.
- "for": a question or an answer for one rank, which is passed from neighbour to neighbour.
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
DIED = "died (it was killed, crashed or lost its connection)"
_BEAT_SECONDS = 0.2
_ANSWER_SECONDS = 0.5
_GRADIENT_ADVICE = (
    " For a backward pass, every rank's loss must use the same results, and the ranks must wait for those in one order."
)


class Watchdog:
    """Watches this rank's waits for other ranks, and turns one that cannot end into a `RankError` that says why.

    `links` has the socket to each neighbour.
    """

    def __init__(self, rank: int, size: int, links: dict[int, socket.socket]) -> None:
        self.rank, self._size = rank, size
        self.failure: str | None = None  # Why the job has failed. Once it has, the ranks' calls no longer pair up.
        self.gone: dict[int, str] = {}  # What became of each rank that is no longer there.
        self.finished: set[int] = set()  # Those of them that completed all they had started.
        # For each kind of question, the function that answers it. It gets the asking rank and the arguments of `ask`.
        self.answerers: dict[str, Callable[..., Any]] = {"where": lambda _: (_main_thread_line(), self._awaited[:FAN])}
        self._links = links
        self._sending = threading.Lock()
        self._busy = Counter[int]()  # For each thread, how many `busy` blocks it is in.
        self._waits = Counter[int]()  # For each thread, how many calls of `watch` it is in.
        self._awaited: Sequence[int] = ()
        self._max_hops = 1 if len(links) == size - 1 else size.bit_length()  # No rank is further away than this.
        self._news: dict[int, tuple[str, bool]] = {}  # Ranks that have gone, which the neighbours have yet to hear of.
        self._busy_hops = 0  # How many more hops to pass on the news that some rank is busy.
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
        """Call `advance` until it returns None. Raise `RankError` if the job fails, or an awaited rank has gone or
        stalls.

        `advance` blocks for about `SLICE_SECONDS`, and returns the ranks that it is still waiting for. `call` describes
        the collective, for messages.
        """
        self._waits[threading.get_ident()] += 1
        try:
            self._watch(call, advance)
        finally:
            self._waits[threading.get_ident()] -= 1
            self._awaited = ()

    def _watch(self, call: str, advance: Callable[[], Sequence[int] | None]) -> None:
        began = time.monotonic()
        while True:
            # These are read before `advance`, so that what a rank sent before it left has a chance to arrive.
            gone, failure = dict(self.gone), self.failure
            if (awaited := advance()) is None:
                return
            self._awaited = awaited
            if failure is not None:
                self.refuse(call)
            for peer in awaited:
                if peer in gone:
                    self.fail(
                        f"rank {peer} {gone[peer]}, while rank {self.rank} waits for it in {_with_user_line(call)}"
                    )
            interrupts.deliver_if_overdue(began)
            if time.monotonic() - max(began, self.last_busy) > stall_seconds():
                self._fail_stalled(call, awaited)

    def fail(self, message: str) -> NoReturn:
        """Mark the job as failed, tell every rank why, and raise `RankError`."""
        if self.failure is None:
            self.failure = message
            self._send(self._links, "failed", message)
        raise RankError(message) from None

    def fail_disagreement(self, own_call: str, peer: int, peer_call: str) -> NoReturn:
        """Fail the job because this rank and `peer` are in different collectives, which the two texts describe."""
        calls = sorted([(self.rank, _with_user_line(own_call)), (peer, peer_call)])
        self.fail(
            "ranks disagree about a collective:\n"
            + "".join(f"  rank {rank} is in {call}\n" for rank, call in calls)
            + "Every rank must make the same calls in the same order, with matching shapes, dtypes and row counts. "
            "If one ran out of batches early, give every rank the same number."
            + (_GRADIENT_ADVICE if "gradient" in own_call + peer_call else "")
        )

    def refuse(self, call: str) -> NoReturn:
        """Raise the error for a collective that cannot complete because the job has failed already."""
        raise RankError(f"{self.failure}\nSo rank {self.rank} cannot complete {_with_user_line(call)}") from None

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
        """Ask these peers a question that one of their `answerers` knows, and return the answers that come in time."""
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

    def stay_until_all_have_gone(self, reason: str, seconds: float = math.inf) -> bool:
        """Announce that this rank has finished, and wait until all others have gone too, or the job has failed.

        The others hear of it at once, so none waits for this rank in a collective. Returns False if `seconds` run out.
        """
        self._send(self._links, "gone", {self.rank: (reason, True)})
        return wait_until(lambda: bool(self.failure) or len(self.gone.keys() - {self.rank}) == self._size - 1, seconds)

    def close(self, reason: str, finished: bool) -> None:
        """Tell the neighbours why this rank leaves, and whether it `finished` all that it started. Then disconnect."""
        self._send(self._links, "gone", {**self._news, self.rank: (reason, finished)})
        self._closing = True
        for link in self._links.values():
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
        if self._links:
            self._thread.join()
        self.drop_links()

    def drop_links(self) -> None:
        """Close the sockets. A forked child must do so too, since its copies of them would hide its parent's death."""
        for link in self._links.values():
            link.close()

    def _fail_stalled(self, call: str, awaited: Sequence[int]) -> NoReturn:
        """Fail the job with a report of which ranks hold it up, and where they are.

        The awaited ranks may be waiting too, so this follows the chain to ranks that wait for nobody.
        """
        # Each rank's current line and the ranks that it waits for; or None, if it did not answer.
        answers: dict[int, tuple[str, list[int]] | None] = {}
        asked = [peer for peer in awaited or self._links if peer not in self.gone][:FAN]
        while asked and len(answers) < FAN * self._size.bit_length():
            replies = self.ask(asked, "where")
            for peer in asked:
                answers[peer] = replies.get(peer)
            further = {peer for answer in answers.values() if answer for peer in answer[1]}
            asked = sorted(further - {*answers, self.rank})[:FAN]
        late = [peer for peer, answer in answers.items() if not (answer and answer[1])] or list(awaited[:FAN])
        who = name_ranks(late) if awaited else "a transfer"
        report = [f"{who} stalled: rank {self.rank} has waited {stall_seconds():g} s in {_with_user_line(call)}"]
        for peer in late[:FAN]:
            answer = answers.get(peer)
            if answer and answer[0]:
                report.append(f"  rank {peer} is running, at {answer[0]}")
        if silent := [peer for peer, answer in answers.items() if answer is None]:
            report.append(f"  no answer from {name_ranks(silent)}: stopped, frozen or cut off")
        self.fail("\n".join([*report, "If a wait this long is expected, raise SHARDWISE_TIMEOUT."]))

    def _route(self, sender: int, target: int, *message: object) -> None:
        """Pass a message to the neighbour that is nearest to `target`. If none is nearer than this rank, drop it."""
        present = [self.rank, *(peer for peer in self._links if peer not in self.gone)]
        if (hop := min(present, key=lambda rank: distance(rank, target, self._size))) != self.rank:
            self._send([hop], "for", sender, target, *message)

    def _send(self, peers: Iterable[int], *message: object) -> None:
        line = json.dumps(message).encode() + b"\n"
        with self._sending:
            for peer in peers:
                with suppress(OSError):  # The listening thread learns of a broken link too, and records it.
                    self._links[peer].sendall(line, getattr(socket, "MSG_NOSIGNAL", 0))

    def _listen(self) -> None:
        """Handle the neighbours' messages, and pass news on at intervals. This runs in the watchdog's thread."""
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
                        self._note_gone(peer, DIED, False)
                if time.monotonic() - last_beat >= _BEAT_SECONDS and self._send_news():
                    last_beat = time.monotonic()

    def _send_news(self) -> bool:
        """Tell the neighbours if a rank is busy, and which ranks have gone. Return whether there was any news.

        All the ranks that have gone are named in one message, however many they are.
        """
        # A thread that waits does not count as busy. Otherwise two ranks that wait for a third would never time out.
        is_busy = any(depth and not self._waits[thread] for thread, depth in list(self._busy.items()))
        hops = self._max_hops if is_busy else self._busy_hops
        news = self._news
        if hops:
            self._send(self._links, "busy", hops - 1)
        if news:
            self._send(self._links, "gone", news)
        self._busy_hops, self._news = 0, {}
        return bool(hops or news)

    def _note_gone(self, rank: int, fate: str, finished: bool) -> None:
        if rank not in self.gone:
            if finished:
                self.finished.add(rank)
            self.gone[rank] = fate
            if self._max_hops > 1:
                self._news = self._news | {rank: (fate, finished)}  # A new dict, since `close` may be reading the old.

    def _receive(self, kind: str, *body: Any) -> None:
        if kind == "busy":
            self.last_busy = time.monotonic()
            self._busy_hops = max(self._busy_hops, body[0])
        elif kind == "failed" and self.failure is None:
            self.failure = body[0]
            if self._max_hops > 1:
                self._send(self._links, kind, *body)
        elif kind == "gone":
            for rank, (fate, finished) in body[0].items():
                self._note_gone(int(rank), fate, finished)
        elif kind == "for":
            self._receive_routed(*body)

    def _receive_routed(self, sender: int, target: int, kind: str, *body: Any) -> None:
        """Pass on a message that is for another rank, answer a question, or record an answer."""
        if target != self.rank:
            self._route(sender, target, kind, *body)
        elif kind == "question":
            number, question, args = body
            answerer = self.answerers.get(question)
            self._route(self.rank, sender, "answer", number, answerer(sender, *args) if answerer else None)
        else:
            number, answer = body
            with self._answered:
                self._answers.get(number, {})[sender] = answer
                self._answered.notify_all()


def _with_user_line(call: str) -> str:
    """Add the user's line that waits for a call to the call's text, unless that is the line that started it."""
    line = user_line()
    if not line or call.endswith(line):
        return call
    return f"{call} (reached from {line})" if " at " in call else f"{call} at {line}"


def _main_thread_line() -> str:
    """Return the innermost line of the user's code that the main thread is running, or an empty string."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno} (pid {os.getpid()})" if frame else ""
