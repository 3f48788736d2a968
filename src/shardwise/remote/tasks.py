"""A worker's main loop: the driver's tasks, one at a time and in order."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardwise.comm.remote_error import RemoteError
from shardwise.remote.failures import Inherited, recorded, root_cause
from shardwise.remote.joint_job import JointJob
from shardwise.remote.links import Keys, Link, Links, held_leaves
from shardwise.remote.mailbox import Mailbox
from shardwise.remote.passes import Passes
from shardwise.remote.payload import Packed, Payload, unpack, unpickled_once
from shardwise.remote.values import Order, Values
from shardwise.remote.wire import DRIVER, MOST_WAITING_BYTES
from shardwise.runtime.arguments.in_flight import COPIED

Copy = tuple[Payload, list[Link], bool]  # The last is whether its sender wants to hear that it was taken.
Linked = list[tuple[torch.Tensor, Any]]

_QUICK_SECONDS, _GATHERED_ANSWERS = 1e-4, 32
_REPORTED_BYTES = MOST_WAITING_BYTES // 16


class Request:
    """`slots` has an owner and a name, or a list of those, for each Ref. `owners` has the names that each sends."""

    __slots__ = ("arguments", "function", "grad", "joint", "links", "number", "owners", "slots", "weight")

    def __init__(self, body: Sequence[Any], links: list[Link]) -> None:
        self.number, self.function, self.arguments, self.slots, self.owners, self.grad, self.joint, self.weight = body
        self.links = links


class Tasks:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox, self._rank = mailbox, mailbox.rank
        self._links = Links(mailbox.rank, mailbox.send, mailbox.flush)
        self._values = Values(mailbox, self._links)
        self._joint_job = JointJob(mailbox)
        self._passes = Passes(mailbox, self._links, self._joint_job, self._values.__getitem__)
        self._line: deque[tuple[Callable[..., None], Sequence[Any]]] = deque()
        self._copies: dict[int, dict[int, Copy | RemoteError]] = {}  # By call, then by owner.
        self._last_taken = -1
        self._newest: tuple[int] | None = None  # The last task in line, if that is a call.
        self._quick: Any = None  # The last call's function, if that was quick.
        self._unreported = 0
        self._is_open = True
        mailbox.handlers |= {
            "call": self._on_call,
            "send": self._on_send,
            "free": self._in_line(self._values.free),
            "backward": self._on_backward,
            "count": self._in_line(self._count),
            "stop": self._in_line(self._stop),
            "copy": self._on_copy,
            "release": self._links.release,
            "lost": self._on_lost,
        }

    def run(self) -> None:
        """Returns when the driver says so."""
        while self._is_open:
            if not self._line:
                self._mailbox.until(self._line.__len__)
            self._run_next()

    def _run_next(self) -> None:
        task, arguments = self._line.popleft()
        task(*arguments)

    def _in_line(self, task: Callable[..., None]) -> Callable[..., None]:
        return lambda *arguments: self._line.append((task, arguments))

    def _on_call(self, exported: Sequence[Keys], own: Sequence[int], *body: object) -> None:
        call = Request(body, self._links.accept(exported) if exported else [])
        for name in own:
            self._values.lend(name, call.number)
        self._line.append((self._call, (call,)))
        self._newest = (call.number,)

    def _on_send(self, *body: Any) -> None:
        order = Order(*body)
        if order.names != self._newest or not self._line:  # Else it is right behind the call that makes its value.
            self._values.expect(order)
        if not order.is_filled:
            self._line.append((self._values.fill, (order,)))

    def _on_backward(self, *body: object) -> None:
        self._line.append((self._backward, body))
        self._newest = None

    def _on_copy(self, number: int, owner: int, copy: Any) -> None:
        if not isinstance(copy, RemoteError):
            copy = copy[0], self._links.accept(copy[1]), copy[2]
        self._copies.setdefault(number, {})[owner] = copy
        if number <= self._last_taken:  # Its call has failed for lack of another.
            self._acknowledge(number)

    def _acknowledge(self, number: int) -> None:
        for owner, copy in self._copies.pop(number).items():
            if not isinstance(copy, RemoteError) and copy[2]:
                self._mailbox.send(owner, ("taken", number, self._rank))

    def _on_lost(self, rank: int, reason: str) -> None:
        self._mailbox.lost[rank] = reason
        self._links.forget(rank)
        self._joint_job.lose(rank)

    def _call(self, call: Request) -> None:
        try:
            self._values.store(call.number, *self._result(call))
        except BaseException as error:
            self._values.store_error(call.number, recorded(error, self._rank))
        self._values.finish(call.number)
        self._report(call.weight)

    def _result(self, call: Request) -> tuple[Any, list[Any]]:
        linked: Linked = []
        try:
            function, args, kwargs = self._inputs(call, linked)
        except BaseException as error:
            if call.joint:
                self._joint_job.meet(call.number, recorded(error, self._rank))
            raise
        # Answers may gather during a run of quick calls. If this one is slow, the mailbox's helper sends them.
        self._mailbox.flush(_GATHERED_ANSWERS if function is self._quick else 0)
        if not call.grad:
            torch.set_grad_enabled(False)
        began = time.perf_counter()
        try:
            if call.joint:
                for _, node in linked:
                    node.metadata[COPIED] = True
                self._joint_job.meet(call.number, None)
                with self._joint_job.as_job():
                    value = function(*args, **kwargs)
            else:
                value = function(*args, **kwargs)
        finally:
            self._quick = function if call.function and time.perf_counter() - began < _QUICK_SECONDS else None
            if not torch.is_grad_enabled():
                torch.set_grad_enabled(True)
        return value, held_leaves(value, linked) if linked else []

    def _inputs(self, call: Request, linked: Linked) -> tuple[Any, Any, Any]:
        """Adds to `linked` each copy of a tensor that sends its gradient back, with its node."""
        slots: Sequence[Any] = ()
        if call.slots:
            values: dict[int, Any] = {self._rank: self._values}
            for owner, (payload, links, _) in self._take_copies(call).items() if call.owners else ():
                values[owner] = dict(zip(call.owners[owner], _arrived(payload, links, linked), strict=True))
            slots = [
                [values[owner][name] for owner, name in slot] if type(slot) is list else values[slot[0]][slot[1]]
                for slot in call.slots
            ]
        function, kwargs, *args = _arrived(call.arguments, call.links, linked, slots)
        return unpickled_once(call.function) if call.function else function, args, kwargs or {}

    def _take_copies(self, call: Request) -> dict[int, Any]:
        mailbox, number = self._mailbox, call.number
        with mailbox.lock:
            copies = self._copies.setdefault(number, {})
            try:
                mailbox.until(lambda: len(copies) == len(call.owners), call.owners)
            finally:
                self._last_taken = number
                self._acknowledge(number)
        if errors := [copy for _, copy in sorted(copies.items()) if isinstance(copy, RemoteError)]:
            raise Inherited(root_cause(errors))
        return copies

    def _backward(self, weight: int, *body: Any) -> None:
        self._mailbox.flush()
        self._passes.run(*body)
        self._report(weight)

    def _count(self, number: int) -> None:
        self._mailbox.send(DRIVER, ("copy", number, self._rank, (Packed((len(self._values),)).payload, (), False)))

    def _stop(self) -> None:
        self._values.free_errors()
        self._mailbox.send(DRIVER, ("stopped", self._rank))
        self._is_open = False

    def _report(self, weight: int) -> None:
        """Tell the driver, now and then, that it may send more."""
        self._unreported += weight
        if self._unreported >= _REPORTED_BYTES:
            self._mailbox.send(DRIVER, ("room", self._rank, self._unreported))
            self._unreported = 0


def _arrived(payload: Payload, links: list[Link], linked: Linked, slots: Sequence[Any] = ()) -> Sequence[Any]:
    values, copies = unpack(payload, slots)
    if links:
        linked.extend((copy, link.attach(copy)) for link, copy in zip(links, copies, strict=True))
    return values
