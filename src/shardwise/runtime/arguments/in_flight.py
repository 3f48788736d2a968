"""Arguments whose collective has not been waited for yet."""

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
from shardwise.frontend.guards.walk import TensorLike
from shardwise.tensor.dtensors import is_dtensor

TensorLike.register(Pending)

# Marks the node of a tensor that all ranks got from one source. While their gradients for it are being summed, as in a
# remote backward pass, it is as if a collective had brought it.
COPIED = "shardwise.copied"
summing_copies = ContextVar("summing_copies", default=False)


def is_in_flight(tensor: object) -> bool:
    if is_dtensor(tensor):
        return is_async_tensor(local_part(tensor))
    return isinstance(tensor, Pending) or is_async_tensor(tensor)


def waited(tensor: Any) -> Tensor:
    if is_async_tensor(tensor):
        with torch.enable_grad():
            tensor = adopt(tensor)
    return tensor.wait() if isinstance(tensor, Pending) else tensor


def earlier_waits(arguments: Iterable[Any]) -> list[Node]:
    """The autograd nodes of the waits that this rank has made already for arguments that are a `Pending`."""
    done = (argument.wait() for argument in arguments if isinstance(argument, Pending) and argument._waited)
    return [node for tensor in done if (node := collective_behind(tensor)) is not None]


def collective_behind(tensor: Tensor) -> Node | None:
    """Where the tensor's eager history passes through `sw.comm` or one of torch's differentiable collectives."""
    sums = summing_copies.get() and tensor.requires_grad and type(tensor) in (Tensor, torch.nn.Parameter)
    waiting: list[Any] = [get_gradient_edge(tensor).node if sums else tensor.grad_fn]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if is_wait(node) or is_collective_node(node) or (sums and COPIED in node.metadata):
                return node
            waiting += [earlier for earlier, _ in node.next_functions]
    return None
