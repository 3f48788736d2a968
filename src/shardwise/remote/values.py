"""The values that a worker owns, and the one way in which copies of them leave it."""

import sys
import threading
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shardwise._torch.ownership import owns_its_memory
from shardwise.comm.remote_error import RemoteError
from shardwise.remote.failures import Inherited, recorded
from shardwise.remote.functions import CONSTANTS
from shardwise.remote.links import Links
from shardwise.remote.mailbox import Mailbox
from shardwise.remote.payload import Packed
from shardwise.remote.wire import CALL_BYTES, DRIVER, MOST_WAITING_BYTES

_MOST_PARTS, _DEEPEST = 64, 2


class Order:
    """An order to copy some values to a process, for its call or fetch of this number."""

    __slots__ = ("is_filled", "joint", "linked", "names", "number", "receiver")

    def __init__(self, number: int, receiver: int, names: Sequence[int], linked: bool, joint: bool) -> None:
        self.number, self.receiver, self.names, self.linked = number, receiver, tuple(names), linked
        self.joint, self.is_filled = joint, False


class Values:
    """A value is named by the number of the call that made it.

    A copy shows the value at the order's place among the worker's tasks. It leaves sooner if no task before it can
    change the value, so that a finished result does not wait for unrelated work.
    """

    def __init__(self, mailbox: Mailbox, links: Links) -> None:
        self._mailbox, self._links = mailbox, links
        self._values: dict[int, Any] = {}
        self._errors: dict[int, RemoteError] = {}
        self._unseen: set[int] = set()  # Errors that nothing has asked for yet.
        self._nodes: dict[int, list[Any]] = {}  # They keep leaves in a value linked to their originals.
        self._lent: dict[int, int] = {}  # For each value, the last call so far that takes it.
        self._finished = -1
        self._early: dict[int, list[Order]] = {}  # Orders to look at again after this call.
        self._for_main_thread: dict[Order, None] = {}
        self._untaken: dict[int, dict[int, int]] = {}  # For each process, the bytes of large copies that wait there.
        mailbox.handlers["taken"] = self._on_taken

    def __len__(self) -> int:
        return len(self._values) + len(self._errors)

    def __getitem__(self, name: int) -> Any:
        if name in self._errors:
            self._unseen.discard(name)
            raise Inherited(self._errors[name])
        return self._values[name]

    def store(self, name: int, value: object, nodes: list[Any]) -> None:
        self._values[name] = value
        if nodes:
            self._nodes[name] = nodes

    def store_error(self, name: int, error: RemoteError) -> None:
        self._errors[name] = error
        self._unseen.add(name)

    def free(self, name: int) -> None:
        if name in self._unseen:
            self._unseen.remove(name)
            self._mailbox.send(DRIVER, ("unseen", self._errors[name]))
        for table in (self._values, self._errors, self._nodes, self._lent):
            table.pop(name, None)

    def free_errors(self) -> None:
        for name in list(self._errors):
            self.free(name)

    def lend(self, name: int, call: int) -> None:
        self._lent[name] = call

    def expect(self, order: Order) -> None:
        """On its arrival, if other tasks come before it."""
        last_use = max(map(self._lent.get, order.names, order.names))
        if last_use > self._finished:
            self._early.setdefault(last_use, []).append(order)
        elif order.linked and threading.current_thread() is not threading.main_thread():
            self._for_main_thread[order] = None  # Autograd orders nodes by a count that each thread keeps.
        else:
            self._fill_early(order)

    def finish(self, call: int) -> None:
        with self._mailbox.lock:
            self._finished = call
            if not (self._for_main_thread or self._early):
                return
            orders, self._for_main_thread = self._for_main_thread, {}
            for order in (*orders, *self._early.pop(call, ())):
                self._fill_early(order)

    def fill(self, order: Order) -> None:
        """At its place in line."""
        with self._mailbox.lock:
            if not order.is_filled:
                if not self._has_room(order):
                    self._mailbox.until(lambda: self._has_room(order))
                self._fill(order)

    def _fill_early(self, order: Order) -> None:
        if order.is_filled or not self._has_room(order):
            return
        for name in order.names:
            if name not in self._errors and not _cannot_change(self._values, name):
                return
        self._fill(order)

    def _fill(self, order: Order) -> None:
        order.is_filled, receiver, rank = True, order.receiver, self._mailbox.rank
        self._for_main_thread.pop(order, None)
        if receiver in self._mailbox.lost:
            return
        try:
            # Together, so that what they share stays shared.
            packed = Packed(tuple(map(self.__getitem__, order.names)), to_driver=receiver == DRIVER)
            exported = self._links.export(packed.differentiable, receiver, order.joint) if order.linked else ()
        except BaseException as error:
            self._mailbox.send(receiver, ("copy", order.number, rank, recorded(error, rank)))
            return
        is_counted = packed.nbytes > CALL_BYTES
        if is_counted:
            self._untaken.setdefault(receiver, {})[order.number] = packed.nbytes
        self._mailbox.send(receiver, ("copy", order.number, rank, (packed.payload, exported, is_counted)))

    def _has_room(self, order: Order) -> bool:
        """Only copies for earlier calls count, since the receiver can take those without this one."""
        if not (untaken := self._untaken.get(order.receiver)) or order.receiver in self._mailbox.lost:
            return True
        return sum(nbytes for number, nbytes in untaken.items() if number < order.number) < MOST_WAITING_BYTES

    def _on_taken(self, number: int, receiver: int) -> None:
        del self._untaken[receiver][number]


def _cannot_change(holder: Any, key: Any, is_holder_private: bool = True, depth: int = 0) -> bool:
    """Whether `holder[key]` is immutable, or out of reach except through its holder."""
    kind = type(holder[key])
    if kind in CONSTANTS:
        return True
    is_private = is_holder_private and sys.getrefcount(holder[key]) == 2  # The holder's, and the argument's.
    value = holder[key]
    if kind is Tensor:
        may_have_grad = value.requires_grad and value.is_leaf
        return is_private and not may_have_grad and not vars(value) and owns_its_memory(value)
    if not (kind is tuple or (kind in (list, dict) and is_private)) or len(value) > _MOST_PARTS or depth > _DEEPEST:
        return False
    keys = value if kind is dict else range(len(value))
    return all(type(part) in CONSTANTS and _cannot_change(value, part, is_private, depth + 1) for part in keys)
