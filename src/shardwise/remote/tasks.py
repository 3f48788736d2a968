"""A worker's main loop: the driver's tasks, one at a time and in order."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardwise.comm.remote_error import RemoteError
from shardwise.remote.failures import Inherited, recorded, root_cause
from shardwise.remote.links import Keys, Link, Links, held_leaves
from shardwise.remote.passes import Passes
from shardwise.remote.payload import Packed, Payload, unpack
from shardwise.remote.post import Post
from shardwise.remote.together import Together
from shardwise.remote.values import Order, Values
from shardwise.remote.wire import DRIVER, MOST_WAITING_BYTES

Copy = tuple[Payload, list[Link], bool]  # The last is whether its sender wants to hear that it was taken.

_REPORTED_BYTES = MOST_WAITING_BYTES // 16


class Call:
    """For each Ref in the arguments, `slots` has an owner and a name, or a list of those. `owners` send copies."""

    __slots__ = ("arguments", "function", "grad", "joint", "links", "number", "owners", "slots", "weight")

    def __init__(self, body: Sequence[Any], links: list[Link]) -> None:
        self.number, self.function, self.arguments, self.slots, self.owners, self.grad, self.joint, self.weight = body
        self.links = links


class Tasks:
    def __init__(self, post: Post) -> None:
        self._post, self._rank = post, post.rank
        self._links = Links(post.rank, post.send)
        self._values = Values(post, self._links)
        self._together = Together(post)
        self._passes = Passes(post, self._links, self._together, self._values.__getitem__)
        self._line: deque[tuple[Callable[..., None], Sequence[Any]]] = deque()
        self._copies: dict[int, dict[int, Copy | RemoteError]] = {}  # By call, then by owner.
        self._unreported = 0
        self._is_open = True
        post.handlers |= {
            "call": self._on_call,
            "send": self._on_send,
            "free": self._in_line(self._values.free),
            "backward": self._in_line(self._backward),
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
                self._post.until(self._line.__len__)
            self._run_next()

    def _run_next(self) -> None:
        task, arguments = self._line.popleft()
        task(*arguments)

    def _in_line(self, task: Callable[..., None]) -> Callable[..., None]:
        return lambda *arguments: self._line.append((task, arguments))

    def _on_call(self, exported: Sequence[Keys], own: Sequence[int], *body: Any) -> None:
        call = Call(body, self._links.accept(exported) if exported else [])
        for name in own:
            self._values.lend(name, call.number)
        self._line.append((self._call, (call,)))

    def _on_send(self, *body: Any) -> None:
        order = Order(*body)
        self._values.expect(order)
        if not order.is_filled:
            self._line.append((self._values.fill, (order,)))

    def _on_copy(self, number: int, owner: int, copy: Any) -> None:
        if owner not in self._post.lost:
            if not isinstance(copy, RemoteError):
                copy = copy[0], self._links.accept(copy[1]), copy[2]
            self._copies.setdefault(number, {})[owner] = copy

    def _on_lost(self, rank: int, reason: str) -> None:
        self._post.lost[rank] = reason
        self._links.forget(rank)
        self._together.lose(rank)

    def _call(self, call: Call) -> None:
        try:
            self._values.store(call.number, *self._result(call))
        except BaseException as error:
            self._values.store_error(call.number, recorded(error, self._rank))
        self._values.finish(call.number)
        self._report(call.weight)

    def _result(self, call: Call) -> tuple[Any, list[Any]]:
        linked: list[tuple[torch.Tensor, Any]] = []
        try:
            function, args, kwargs = self._inputs(call, linked)
        except BaseException as error:
            if call.joint:
                self._together.meet(call.number, recorded(error, self._rank))
            raise
        self._post.flush()
        torch.set_grad_enabled(call.grad)
        try:
            if call.joint:
                self._together.meet(call.number, None)
                with self._together.as_job():
                    value = function(*args, **kwargs)
            else:
                value = function(*args, **kwargs)
        finally:
            torch.set_grad_enabled(True)
        return value, held_leaves(value, linked) if linked else []

    def _inputs(self, call: Call, linked: list[tuple[torch.Tensor, Any]]) -> tuple[Any, Any, Any]:
        """Adds to `linked` each copy of a tensor that sends its gradient back, with its node."""

        def arrived(payload: Payload, links: list[Link], slots: Sequence[Any] = ()) -> Any:
            value, copies = unpack(payload, slots)
            if links:
                linked.extend((copy, link.attach(copy)) for link, copy in zip(links, copies, strict=True))
            return value

        values: dict[int, Any] = {self._rank: self._values}
        if call.owners:
            values.update({owner: arrived(*copy[:2]) for owner, copy in self._take_copies(call).items()})
        slots = [
            [values[owner][name] for owner, name in slot] if type(slot) is list else values[slot[0]][slot[1]]
            for slot in call.slots
        ]
        function, args, kwargs = arrived(call.arguments, call.links, slots)
        return function if call.function is None else unpack(call.function)[0], args, kwargs

    def _take_copies(self, call: Call) -> dict[int, Any]:
        post, number = self._post, call.number
        with post.lock:
            copies = self._copies.setdefault(number, {})
            post.until(lambda: all(owner in copies or owner in post.lost for owner in call.owners))
            del self._copies[number]
        for owner, copy in copies.items():
            if not isinstance(copy, RemoteError) and copy[2]:
                post.send(owner, ("taken", number, self._rank))
        post.until(lambda: len(copies) == len(call.owners), [owner for owner in call.owners if owner not in copies])
        if errors := [copy for _, copy in sorted(copies.items()) if isinstance(copy, RemoteError)]:
            raise Inherited(root_cause(errors))
        return copies

    def _backward(self, weight: int, *body: Any) -> None:
        self._post.flush()
        self._passes.run(*body)
        self._report(weight)

    def _count(self, number: int) -> None:
        self._post.send(DRIVER, ("copy", number, self._rank, (Packed(len(self._values)).payload,)))

    def _stop(self) -> None:
        self._values.free_errors()
        self._post.send(DRIVER, ("stopped", self._rank))
        self._is_open = False

    def _report(self, weight: int) -> None:
        """Tell the driver, now and then, that it may send more."""
        self._unreported += weight
        if self._unreported >= _REPORTED_BYTES:
            self._post.send(DRIVER, ("room", self._rank, self._unreported))
            self._unreported = 0
