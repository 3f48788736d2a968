"""The values that a worker owns, and the sending of copies of them to other processes."""

import sys
import threading
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shardwise._torch.ownership import owns_its_memory
from shardwise.comm.remote_error import RemoteError
from shardwise.remote.failures import InheritedError, record_error
from shardwise.remote.functions import CONSTANTS
from shardwise.remote.links import AutogradLinks
from shardwise.remote.mailbox import WorkerMailbox
from shardwise.remote.payload import Packed
from shardwise.remote.wire import CALL_BYTES, DRIVER, MAX_WAITING_BYTES

_MAX_PARTS, _MAX_DEPTH = 64, 2


class CopyOrder:
    """The driver's order to send copies of some values to `receiver`, for its call or fetch with this `number`.

    To *fill* the order is to send them. `linked` says that their gradients come back, and `joint` that they are for a
    call that all workers run as one job.
    """

    __slots__ = ("is_filled", "joint", "linked", "names", "number", "receiver")

    def __init__(self, number: int, receiver: int, names: Sequence[int], linked: bool, joint: bool) -> None:
        self.number = number
        self.receiver = receiver
        self.names = tuple(names)
        self.linked = linked
        self.joint = joint
        self.is_filled = False


class OwnedValues:
    """The results and errors of this worker's calls. Each is named by the number of the call that made it.

    A copy shows a value as it is at the order's place in the worker's queue. The copy leaves sooner if no task before
    it can change the value, so that a finished result does not wait for unrelated work.
    """

    def __init__(self, mailbox: WorkerMailbox, links: AutogradLinks) -> None:
        self._mailbox, self._links = mailbox, links
        self._values: dict[int, Any] = {}
        self._errors: dict[int, RemoteError] = {}
        self._unseen: set[int] = set()  # Errors that nothing has asked for yet.
        self._nodes: dict[int, list[Any]] = {}  # They keep leaves in a value linked to their originals.
        self._last_use: dict[int, int] = {}  # For each value, the last call so far that takes it.
        self._finished = -1  # The number of the last call that has finished.
        self._orders_after_call: dict[int, list[CopyOrder]] = {}  # Orders that might be filled once that call ends.
        self._for_main_thread: dict[CopyOrder, None] = {}  # Orders that the helper thread must not fill.
        # For each receiver, the size of each large copy that it has not used yet, by the number of its call.
        self._untaken: dict[int, dict[int, int]] = {}
        mailbox.handlers["taken"] = self._on_taken

    def __len__(self) -> int:
        return len(self._values) + len(self._errors)

    def __getitem__(self, name: int) -> Any:
        if name in self._errors:
            self._unseen.discard(name)
            raise InheritedError(self._errors[name])
        return self._values[name]

    def store(self, name: int, value: object, nodes: list[Any]) -> None:
        """Keep a call's result, and the autograd nodes that must live as long as it does."""
        self._values[name] = value
        if nodes:
            self._nodes[name] = nodes

    def store_error(self, name: int, error: RemoteError) -> None:
        self._errors[name] = error
        self._unseen.add(name)

    def free(self, name: int) -> None:
        """Drop a value. If it is an error that nothing has asked for, send that to the driver to be logged."""
        if name in self._unseen:
            self._unseen.remove(name)
            self._mailbox.send(DRIVER, ("unseen", self._errors[name]))
        for table in (self._values, self._errors, self._nodes, self._last_use):
            table.pop(name, None)

    def free_errors(self) -> None:
        for name in list(self._errors):
            self.free(name)

    def lend(self, name: int, call: int) -> None:
        """Note that a queued call takes this value as an argument, and so may change it."""
        self._last_use[name] = call

    def expect(self, order: CopyOrder) -> None:
        """Note an order as it arrives, so that it can be filled ahead of the tasks before it, if that is safe."""
        # A value that no call has taken was last used by the call that makes it, whose number is its name.
        last_use = max(map(self._last_use.get, order.names, order.names))
        if last_use > self._finished:
            self._orders_after_call.setdefault(last_use, []).append(order)
        elif order.linked and threading.current_thread() is not threading.main_thread():
            self._for_main_thread[order] = None  # Autograd orders nodes by a count that each thread keeps.
        else:
            self._fill_early(order)

    def finish(self, call: int) -> None:
        """Note that a call has finished, and fill the orders that were waiting for it, where that is safe."""
        with self._mailbox.lock:
            self._finished = call
            if not (self._for_main_thread or self._orders_after_call):
                return
            orders, self._for_main_thread = self._for_main_thread, {}
            for order in (*orders, *self._orders_after_call.pop(call, ())):
                self._fill_early(order)

    def fill(self, order: CopyOrder) -> None:
        """Fill an order that has reached the front of the queue, unless it was filled early."""
        with self._mailbox.lock:
            if not order.is_filled:
                if not self._has_room(order):
                    self._mailbox.wait_until(lambda: self._has_room(order))
                self._fill(order)

    def _fill_early(self, order: CopyOrder) -> None:
        """Fill an order ahead of its place in the queue, if the receiver has room and the values cannot change."""
        if order.is_filled or not self._has_room(order):
            return
        for name in order.names:
            if name not in self._errors and not _cannot_change(self._values, name):
                return
        self._fill(order)

    def _fill(self, order: CopyOrder) -> None:
        order.is_filled = True
        receiver, rank = order.receiver, self._mailbox.rank
        self._for_main_thread.pop(order, None)
        if receiver in self._mailbox.lost:
            return
        try:
            # The values are packed together, so that what they share stays shared.
            packed = Packed(tuple(map(self.__getitem__, order.names)), to_driver=receiver == DRIVER)
            exported = self._links.export(packed.differentiable, receiver, order.joint) if order.linked else ()
        except BaseException as error:
            self._mailbox.send(receiver, ("copy", order.number, rank, record_error(error, rank)))
            return
        is_counted = packed.nbytes > CALL_BYTES
        if is_counted:
            self._untaken.setdefault(receiver, {})[order.number] = packed.nbytes
        self._mailbox.send(receiver, ("copy", order.number, rank, (packed.payload, exported, is_counted)))

    def _has_room(self, order: CopyOrder) -> bool:
        """Return whether the receiver has few enough unused copies to be sent this one.

        Only copies for earlier calls count, since the receiver can use those without this one.
        """
        if not (untaken := self._untaken.get(order.receiver)) or order.receiver in self._mailbox.lost:
            return True
        return sum(nbytes for number, nbytes in untaken.items() if number < order.number) < MAX_WAITING_BYTES

    def _on_taken(self, number: int, receiver: int) -> None:
        del self._untaken[receiver][number]


def _cannot_change(holder: Any, key: Any, is_holder_private: bool = True, depth: int = 0) -> bool:
    """Return whether `holder[key]` is immutable, or can be reached only through its holder.

    The latter is read from its reference count, so no caller may hold the value itself.
    """
    kind = type(holder[key])
    if kind in CONSTANTS:
        return True
    is_private = is_holder_private and sys.getrefcount(holder[key]) == 2  # The holder's, and the argument's.
    value = holder[key]
    if kind is Tensor:
        may_have_grad = value.requires_grad and value.is_leaf
        return is_private and not may_have_grad and not vars(value) and owns_its_memory(value)
    if not (kind is tuple or (kind in (list, dict) and is_private)) or len(value) > _MAX_PARTS or depth > _MAX_DEPTH:
        return False
    keys = value if kind is dict else range(len(value))
    return all(type(part) in CONSTANTS and _cannot_change(value, part, is_private, depth + 1) for part in keys)
