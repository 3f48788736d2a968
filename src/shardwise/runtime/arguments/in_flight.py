"""Arguments that are *in flight*: the results of collectives that have been started, but not yet waited for.

Such an argument is a `Pending` from `sw.comm`, or one of torch's asynchronous collective tensors. A program takes it as
it is, and waits only when it first needs the values.
"""

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from shardwise._torch.distributed import is_async_tensor, is_collective_node
from shardwise._torch.subclass import local_part
from shardwise.comm import Pending, adopt
from shardwise.comm.autograd import is_wait
from shardwise.frontend.guards.kinds import TensorLike
from shardwise.tensor.dtensors import is_dtensor

TensorLike.register(Pending)

# A key in the metadata of an autograd node, which says that all ranks got its tensor from one source. While
# `summing_copies` is set, as in a remote backward pass, the ranks' gradients for such a tensor are added up. It is then
# treated as if a collective had brought it.
COPIED = "shardwise.copied"
summing_copies = ContextVar("summing_copies", default=False)


def is_in_flight(tensor: object) -> bool:
    """Whether the object stands for the result of a collective that may not have arrived."""
    if is_dtensor(tensor):
        return is_async_tensor(local_part(tensor))
    return isinstance(tensor, Pending) or is_async_tensor(tensor)


def waited(tensor: Any) -> Tensor:
    """Return the argument as an ordinary tensor, after waiting for its collective if it has one."""
    if is_async_tensor(tensor):
        with torch.enable_grad():
            tensor = adopt(tensor)
    return tensor.wait() if isinstance(tensor, Pending) else tensor


def earlier_waits(arguments: Iterable[Any]) -> list[Node]:
    """Return the autograd nodes of the waits that this rank has already made for `Pending` arguments."""
    done = (argument.wait() for argument in arguments if isinstance(argument, Pending) and argument._waited)
    return [node for tensor in done if (node := collective_behind(tensor)) is not None]


def collective_behind(tensor: Tensor) -> Node | None:
    """Return a node in the tensor's eager history that is a collective, of `sw.comm` or of torch, if there is one."""
    counts_copies = summing_copies.get() and tensor.requires_grad and type(tensor) in (Tensor, torch.nn.Parameter)
    to_visit: list[Node | None] = [get_gradient_edge(tensor).node if counts_copies else tensor.grad_fn]
    seen = set()
    while to_visit:
        node: Any = to_visit.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if is_wait(node) or is_collective_node(node) or (counts_copies and COPIED in node.metadata):
                return node
            to_visit += [earlier for earlier, _ in node.next_functions]
    return None
