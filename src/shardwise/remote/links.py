"""Lets autograd continue from a copy of a tensor to its original in another process.

The sender attaches a *gate* to the original: an autograd node whose backward waits for a gradient from another process.
Each gate has a *key*, an integer that also says which process owns it. The receiver gives the copy a node whose
backward sends the gradient to that gate.

The copy's node knows its gate's key and all the keys upstream of it, so the owner of a loss can name every gate that
its backward reaches. Each process then runs autograd once, starting from its own gates. Autograd runs the newest node
first, which is the reverse of the order in which the copies were made, so no two processes wait for each other.
"""

from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import count
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from shardwise._torch.autograd import is_node_of
from shardwise._torch.node_order import next_sequence_number, raise_sequence_number
from shardwise.errors import Error
from shardwise.remote.payload import Packed, Payload, unpack_one
from shardwise.remote.wire import Message
from shardwise.runtime.arguments.in_flight import COPIED, summing_copies
from shardwise.trees import map_tree

GateKeys = Collection[int]
Post = Callable[[int, Message], None]  # Queues a message for a process.

_PROCESS_BITS = 20  # The low bits of a key hold its owner's number plus one, since the driver's number is -1.
# Entries in an autograd node's metadata:
_UPSTREAM = "shardwise.remote.upstream"  # The keys of all gates that a backward from this node reaches.
_NEWEST_COPY = "shardwise.remote.newest_copy"  # The sequence number at which the newest copy behind a node arrived.
_REENTRANT_ERROR = (
    "a reentrant checkpoint would hide a copy of another process's tensor from backward. Pass use_reentrant=False to "
    "torch.utils.checkpoint."
)


def owner_of(key: int) -> int:
    """Return the process that has the gate with this key."""
    return key % 2**_PROCESS_BITS - 1


class AutogradLinks:
    """One process's gates, and the links from its copies to other processes' gates."""

    def __init__(self, process: int, post: Post, flush: Callable[[], None] = lambda: None) -> None:
        self.process, self.post, self._flush = process, post, flush
        self.gates: dict[int, tuple[int, Tensor]] = {}  # By key: the process that has the copy, and the gate's output.
        self._links: WeakSet[GateLink] = WeakSet()
        self._numbers = count()
        # During `run`: the pass's number, the keys that we have not sent a gradient to, and its `gradient_of`.
        self._running: tuple[int, set[int], Callable[[int], Payload]] | None = None

    def export(self, tensors: Sequence[Tensor], receiver: int, to_job: bool = False) -> list[GateKeys]:
        """Attach a gate to each tensor, whose copy is about to go to `receiver`.

        Returns, for each tensor, the new gate's key followed by the keys upstream of it. `to_job` says that the copies
        are for a call that all workers run as one job.
        """
        exported: list[GateKeys] = []
        for tensor in tensors:
            key = (next(self._numbers) << _PROCESS_BITS) + self.process + 1
            exported.append(array("q", [key]) + self.upstream(tensor))
            self.gates[key] = receiver, _new_gate(tensor, self, key)
            if to_job:
                _node_of(tensor).metadata[COPIED] = True
        return exported

    def accept(self, exported: Sequence[GateKeys]) -> list["GateLink"]:
        """Make a link for each entry that another process's `export` returned.

        When a link is freed, its gate is released, whether or not the link was ever attached to a copy.
        """
        links = [GateLink(self, keys) for keys in exported]
        self._links.update(links)
        return links

    def release(self, key: int) -> None:
        """Drop a gate, and with it the autograd graph that it kept alive."""
        self.gates.pop(key, None)

    def forget(self, process: int) -> None:
        """Release the gates of all copies that went to a process that is lost."""
        for key, (receiver, _) in list(self.gates.items()):
            if receiver == process:
                self.release(key)

    def upstream(self, tensor: Tensor) -> "array[int]":
        """Return the keys of all gates, in any process, that a backward from this tensor reaches."""
        if not self._links:
            return array("q")
        first = _node_of(tensor)
        found = _order_after_copies(first)
        keys: array[int] = found[0] if len(found) == 1 else array("q", set().union(*found))
        first.metadata[_UPSTREAM] = keys  # Later walks stop here.
        return keys

    def run(
        self,
        number: int,
        keys: GateKeys,
        starts: Sequence[tuple[Tensor, Tensor | None]],
        gradient_of: Callable[[int], Payload],
        retain_graph: bool,
    ) -> None:
        """Run this process's part of backward pass `number`, which reaches the gates in `keys`.

        `starts` has this process's losses and gates, each with its initial gradient or None. `gradient_of` waits for
        the gradient that arrives for a gate's key.
        """
        self._running = number, set(keys), gradient_of
        summing = summing_copies.set(True)
        try:
            with torch.autograd.set_multithreading_enabled(False):  # One thread keeps one order, on any devices.
                torch.autograd.backward([start for start, _ in starts], [given for _, given in starts], retain_graph)
        finally:
            summing_copies.reset(summing)
            self._running = None

    def gradient_at(self, key: int) -> Tensor | None:
        """Wait for the gradient that arrives for one of this process's gates."""
        assert self._running is not None
        _, _, gradient_of = self._running
        gradient: Tensor | None = unpack_one(gradient_of(key))
        return gradient

    def pass_back(self, key: int, gradient: Tensor | None) -> bool:
        """Send a copy's gradient to its gate. Outside `run`, no process expects one, so this only returns False."""
        if self._running is None:
            return False
        number, unsent, _ = self._running
        if key not in unsent:
            raise Error(_REENTRANT_ERROR)
        unsent.remove(key)
        self.post(owner_of(key), ("gradient", number, key, Packed((gradient,)).payload))
        self._flush()
        return True


class GateLink:
    """Ties a copy to the gate of its original. It lives as long as the copy's node, and then releases the gate."""

    def __init__(self, links: AutogradLinks, keys: GateKeys) -> None:
        self._links = links
        self._keys = keys
        self._key = next(iter(keys))  # The gate's own key comes before those upstream.

    def __del__(self) -> None:
        self._links.post(owner_of(self._key), ("release", self._key))

    def attach(self, copy: Tensor) -> Any:
        """Make the copy send its gradient to the gate, and return the copy's autograd node.

        The node of a leaf lasts only while a graph, or the caller, holds it.
        """
        arrival = next_sequence_number()
        if copy.requires_grad:
            node = _node_of(copy)
            node.register_prehook(self._on_leaf_gradient)
        else:
            node = _CopyFunction.apply(copy, torch.empty((), requires_grad=True, device="cpu"), self).grad_fn
        node.metadata[_UPSTREAM], node.metadata[_NEWEST_COPY] = self._keys, arrival
        return node

    def _on_leaf_gradient(self, gradients: Sequence[Tensor | None]) -> None:
        self._links.pass_back(self._key, gradients[0])

    def on_gradient(self, gradient: Tensor | None) -> None:
        if not self._links.pass_back(self._key, gradient):
            raise Error(
                "backward() inside a call reached a tensor whose history is in another process. Return the loss and "
                "call backward() on its Ref, or detach() the tensor."
            )


def held_leaves(value: object, linked: Sequence[tuple[Tensor, Any]]) -> list[Any]:
    """Return the nodes of the linked leaves that a call's result holds, itself or in its lists, tuples and dicts.

    The caller keeps those nodes alive, so that the leaves stay linked. `linked` has each copy that the call received,
    with its node. This also refuses a result that comes from a reentrant checkpoint, if a parameter was among them.
    """
    seen: dict[int, object] = {}
    map_tree(value, lambda _, leaf: seen.setdefault(id(leaf), leaf), shares=True)
    if any(isinstance(copy, torch.nn.Parameter) for copy, _ in linked):
        ends = [item.grad_fn for item in seen.values() if isinstance(item, Tensor) and item.grad_fn]
        if any(is_node_of(node, CheckpointFunction) for node in _nodes_behind(ends)):
            raise Error(_REENTRANT_ERROR)
    return [node for copy, node in linked if id(copy) in seen and copy.is_leaf]


def _order_after_copies(end: Any) -> list[Any]:
    """Make each node behind `end` count as newer than the copies that it depends on. Return the sets of keys found.

    Autograd numbers nodes separately in each thread, so a node that another thread made may count as older. Backward
    would then first wait at a gate, for a gradient that cannot come until that node has run.
    """
    found = []
    newest_copy = {None: 0}  # For each visited node, the sequence number of the newest copy behind it, or 0.
    waiting = [end]
    while waiting:
        node = waiting.pop()
        if node in newest_copy:
            continue
        if _UPSTREAM in (metadata := node.metadata):
            newest_copy[node] = metadata[_NEWEST_COPY]
            if metadata[_UPSTREAM]:
                found.append(metadata[_UPSTREAM])
            continue
        inputs = [earlier for earlier, _ in node.next_functions]
        if unvisited := [earlier for earlier in inputs if earlier not in newest_copy]:
            waiting += [node, *unvisited]
            continue
        newest_copy[node] = newest = max(map(newest_copy.__getitem__, inputs), default=0)
        if newest:
            raise_sequence_number(node, newest)
    end.metadata[_NEWEST_COPY] = newest_copy[end]
    return found


def _nodes_behind(ends: list[Any]) -> Iterator[Any]:
    """Yield these nodes and their history, going no further back than nodes whose upstream keys are known."""
    waiting = ends
    seen = {*ends, None}
    while waiting:
        node = waiting.pop()
        yield node
        if _UPSTREAM in node.metadata:
            continue
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)


class _GateFunction(torch.autograd.Function):
    """A gate. Its backward ignores the gradient that autograd gives it, and returns the one from the copy."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, links: AutogradLinks | None, key: int) -> Tensor:
        ctx.links, ctx.key, ctx.device = links, key, tensor.device
        return torch.empty((), device="cpu")

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, None, None]:
        gradient = ctx.links.gradient_at(ctx.key)
        return None if gradient is None else gradient.to(ctx.device), None, None


class _CopyFunction(torch.autograd.Function):
    """The node of a copy whose original is not a leaf. Its backward sends the gradient to the original's gate.

    It works in place, since the copy is already inside whatever object it was unpickled with.
    """

    @staticmethod
    def forward(ctx: Any, copy: Tensor, anchor: Tensor, link: GateLink) -> Tensor:
        ctx.link = link
        ctx.mark_dirty(copy)
        ctx.set_materialize_grads(False)
        return copy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, None, None]:
        ctx.link.on_gradient(gradient)
        return None, None, None


def _new_gate(tensor: Tensor, links: AutogradLinks | None, key: int) -> Any:
    """Return the output of a new gate: a scalar that keeps the tensor's graph alive, but not its memory."""
    with torch.enable_grad():
        return _GateFunction.apply(tensor, links, key)


def _node_of(tensor: Tensor) -> Any:
    """Return the tensor's autograd node. For a leaf, that is the node that accumulates its gradient."""
    if tensor.grad_fn is not None:
        return tensor.grad_fn
    gate = _new_gate(tensor, None, 0)
    return gate.grad_fn.next_functions[0][0]
