"""A worker's main loop, which runs the driver's tasks one at a time, in the order in which they were sent.

The `_on_...` methods handle messages as they arrive, in either of the mailbox's threads. They put tasks on a queue,
which only the main thread runs. `wire.py` lists the messages.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardwise.comm.remote_error import RemoteError
from shardwise.remote.failures import InheritedError, record_error, root_cause
from shardwise.remote.joint_job import JointJob
from shardwise.remote.links import AutogradLinks, GateKeys, GateLink, held_leaves
from shardwise.remote.mailbox import WorkerMailbox
from shardwise.remote.passes import WorkerPasses
from shardwise.remote.payload import Packed, Payload, cached_unpickle, unpack
from shardwise.remote.values import CopyOrder, OwnedValues
from shardwise.remote.wire import DRIVER, MAX_WAITING_BYTES
from shardwise.runtime.arguments.in_flight import COPIED

Copy = tuple[Payload, list[GateLink], bool]  # The last is whether its sender wants to hear that it was taken.
Linked = list[tuple[torch.Tensor, Any]]  # Copies that send their gradients back, each with its autograd node.

_QUICK_SECONDS, _MAX_DELAYED_ANSWERS = 1e-4, 32
_REPORTED_BYTES = MAX_WAITING_BYTES // 16


class CallRequest:
    """A call that the driver has sent.

    Attributes:
        function: The function's cached pickle, or None if the function is in `arguments`.
        arguments: The payload of the function, the keyword arguments and the positional ones.
        slots: The (owner, name) of each Ref in the payload, or a list of those for a Ref with a value on each worker.
        owners: For each other process that sends a copy for this call, the names of the values in it.
        grad: Whether the call runs in grad mode.
        joint: Whether all workers run it as one job.
        weight: The bytes that it counts for in the driver's limit on waiting tasks.
        links: A link for each of the driver's tensors in the payload that requires grad.
    """

    __slots__ = ("arguments", "function", "grad", "joint", "links", "number", "owners", "slots", "weight")

    def __init__(self, body: Sequence[Any], links: list[GateLink]) -> None:
        self.number, self.function, self.arguments, self.slots, self.owners, self.grad, self.joint, self.weight = body
        self.links = links


class Tasks:
    """A worker's queue of tasks, and its handlers for the messages that add to it."""

    def __init__(self, mailbox: WorkerMailbox) -> None:
        self._mailbox, self._rank = mailbox, mailbox.rank
        self._links = AutogradLinks(mailbox.rank, mailbox.send, mailbox.flush)
        self._values = OwnedValues(mailbox, self._links)
        self._joint_job = JointJob(mailbox)
        self._passes = WorkerPasses(mailbox, self._links, self._joint_job, self._values.__getitem__)
        self._queue: deque[tuple[Callable[..., None], Sequence[Any]]] = deque()
        self._copies: dict[int, dict[int, Copy | RemoteError]] = {}  # By call, then by owner.
        self._last_taken = -1  # The last call that has stopped waiting for its copies.
        self._newest_call: tuple[int] | None = None  # The number of the last call queued, unless a backward came later.
        self._quick_function: object = None  # The last call's function, if that call was quick.
        self._unreported_bytes = 0  # The weight of finished tasks that the driver has not been told of.
        self._is_open = True
        mailbox.handlers |= {
            "call": self._on_call,
            "send": self._on_send,
            "free": self._enqueuer(self._values.free),
            "backward": self._on_backward,
            "count": self._enqueuer(self._send_count),
            "stop": self._enqueuer(self._stop),
            "copy": self._on_copy,
            "release": self._links.release,
            "lost": self._on_lost,
        }

    def run(self) -> None:
        """Run tasks until the driver sends "stop"."""
        while self._is_open:
            if not self._queue:
                self._mailbox.wait_until(self._has_tasks)
            self._run_next()

    def _has_tasks(self) -> bool:
        return bool(self._queue)

    def _run_next(self) -> None:
        """Run one task. As a method of its own, it leaves no reference to the task behind while the worker is idle."""
        task, arguments = self._queue.popleft()
        task(*arguments)

    def _enqueuer(self, task: Callable[..., None]) -> Callable[..., None]:
        """Return a handler that queues `task` with the message's body as its arguments."""
        return lambda *arguments: self._queue.append((task, arguments))

    def _on_call(self, exported: Sequence[GateKeys], own: Sequence[int], *body: object) -> None:
        call = CallRequest(body, self._links.accept(exported) if exported else [])
        for name in own:
            self._values.lend(name, call.number)
        self._queue.append((self._run_call, (call,)))
        self._newest_call = (call.number,)

    def _on_send(self, *body: Any) -> None:
        order = CopyOrder(*body)
        # An order that comes right behind the call that makes its value could not be filled any earlier.
        if order.names != self._newest_call or not self._queue:
            self._values.expect(order)
        if not order.is_filled:
            self._queue.append((self._values.fill, (order,)))

    def _on_backward(self, *body: object) -> None:
        self._queue.append((self._run_backward, body))
        self._newest_call = None

    def _on_copy(self, number: int, owner: int, copy: Any) -> None:
        if not isinstance(copy, RemoteError):
            copy = copy[0], self._links.accept(copy[1]), copy[2]
        self._copies.setdefault(number, {})[owner] = copy
        if number <= self._last_taken:  # Its call has already failed, because the owner of another copy was lost.
            self._acknowledge(number)

    def _acknowledge(self, number: int) -> None:
        """Take a call's copies off the waiting list, and tell the senders of large ones that they may send more."""
        for owner, copy in self._copies.pop(number).items():
            if not isinstance(copy, RemoteError) and copy[2]:
                self._mailbox.send(owner, ("taken", number, self._rank))

    def _on_lost(self, rank: int, reason: str) -> None:
        self._mailbox.lost[rank] = reason
        self._links.forget(rank)
        self._joint_job.lose(rank)

    def _run_call(self, call: CallRequest) -> None:
        """Run a call, and store its result or its error under the call's number."""
        try:
            self._values.store(call.number, *self._compute(call))
        except BaseException as error:
            self._values.store_error(call.number, record_error(error, self._rank))
        self._values.finish(call.number)
        self._report_room(call.weight)

    def _compute(self, call: CallRequest) -> tuple[Any, list[Any]]:
        """Run a call's function. Return its result, and the autograd nodes that must live as long as that."""
        linked: Linked = []
        try:
            function, args, kwargs = self._unpack_inputs(call, linked)
        except BaseException as error:
            if call.joint:
                self._joint_job.meet(call.number, record_error(error, self._rank))
            raise
        # During a run of quick calls, answers wait to be sent in a batch. If this one is slow, the helper sends them.
        self._mailbox.flush(_MAX_DELAYED_ANSWERS if function is self._quick_function else 0)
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
            was_quick = call.function and time.perf_counter() - began < _QUICK_SECONDS
            self._quick_function = function if was_quick else None
            if not torch.is_grad_enabled():
                torch.set_grad_enabled(True)
        return value, held_leaves(value, linked) if linked else []

    def _unpack_inputs(self, call: CallRequest, linked: Linked) -> tuple[Any, Any, Any]:
        """Wait for a call's copies, and return its function, args and kwargs. Adds the linked copies to `linked`."""
        slots: Sequence[Any] = ()
        if call.slots:
            values: dict[int, Any] = {self._rank: self._values}
            if call.owners:
                for owner, (payload, links, _) in self._take_copies(call).items():
                    copies = _unpack_and_link(payload, links, linked)
                    values[owner] = dict(zip(call.owners[owner], copies, strict=True))
            slots = [
                [values[owner][name] for owner, name in slot] if type(slot) is list else values[slot[0]][slot[1]]
                for slot in call.slots
            ]
        function, kwargs, *args = _unpack_and_link(call.arguments, call.links, linked, slots)
        if call.function:
            function = cached_unpickle(call.function)
        return function, args, kwargs or {}

    def _take_copies(self, call: CallRequest) -> dict[int, Any]:
        """Wait for the copies that other processes send for this call, and return them by owner."""
        mailbox, number = self._mailbox, call.number
        with mailbox.lock:
            copies = self._copies.setdefault(number, {})
            try:
                mailbox.wait_until(lambda: len(copies) == len(call.owners), call.owners)
            finally:
                self._last_taken = number
                self._acknowledge(number)
        if errors := [copy for _, copy in sorted(copies.items()) if isinstance(copy, RemoteError)]:
            raise InheritedError(root_cause(errors))
        return copies

    def _run_backward(self, weight: int, *body: Any) -> None:
        self._mailbox.flush()
        self._passes.run(*body)
        self._report_room(weight)

    def _send_count(self, number: int) -> None:
        self._mailbox.send(DRIVER, ("copy", number, self._rank, (Packed((len(self._values),)).payload, (), False)))

    def _stop(self) -> None:
        self._values.free_errors()
        self._mailbox.send(DRIVER, ("stopped", self._rank))
        self._is_open = False

    def _report_room(self, weight: int) -> None:
        """Count a finished task's weight. Once enough has added up, tell the driver that it may send more."""
        self._unreported_bytes += weight
        if self._unreported_bytes >= _REPORTED_BYTES:
            self._mailbox.send(DRIVER, ("room", self._rank, self._unreported_bytes))
            self._unreported_bytes = 0


def _unpack_and_link(
    payload: Payload, links: list[GateLink], linked: Linked, slots: Sequence[Any] = ()
) -> Sequence[Any]:
    """Return a payload's values. Attach the links to its differentiable tensors, and add those to `linked`."""
    values, copies = unpack(payload, slots)
    if links:
        linked.extend((copy, link.attach(copy)) for link, copy in zip(links, copies, strict=True))
    return values
