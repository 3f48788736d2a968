"""Differentiable operators that start a collective and wait for it, in eager and compiled code alike.

`launch` starts a collective and returns a *ticket*: a tensor of one element that stands for the result in the autograd
graph. `arrive` waits, and exchanges the ticket for the result. The gradient of a ticket is another ticket: the backward
of `arrive` launches the reverse collective, and the backward of `launch` waits for it. Work that overlapped the
collective in forward therefore overlaps it in backward too.

The running collective (a `Delivery`) is kept as an attribute of the ticket's storage. So a compiled graph that only
waits depends on neither the collective nor its splits.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.library import keep_in_order, keep_in_place
from shardwise.comm.deliveries import Adopted, CollectiveDelivery, Delivery

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def launch(x: Tensor, spec: str = "", splits: Sequence[int] = (), reverses: Tensor | None = None) -> Tensor:
    """Start the collective `spec` on `x`, and return its ticket.

    If `reverses` is the ticket of an earlier collective, `x` is the gradient of that one's result, and is sent back.
    """
    if torch.compiler.is_compiling() or type(x) not in PLAIN_TYPES:
        ticket: Tensor = torch.ops.shardwise.launch(x, spec, list(splits), reverses)
        return ticket
    return launch_delivery(_begin(x.detach(), spec, splits, reverses), x)


def launch_adopted(x: Tensor, work: "torch.distributed.Work | None") -> Tensor:
    """Return a ticket for a collective that torch.distributed has started, and that is filling `x`."""
    return launch_delivery(Adopted(x, work), x)


def arrive(ticket: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Wait for the ticket's collective, and return its result, which has this shape and dtype."""
    result: Tensor
    if torch.compiler.is_compiling() or type(ticket) is not Tensor:
        result = torch.ops.shardwise.arrive(ticket, list(shape), dtype)
    elif ticket.requires_grad:
        result = _ArriveFunction.apply(ticket, shape, dtype)
    else:
        result = _finish(ticket, shape, dtype, must_be_fresh=False)
    return result


def launch_delivery(delivery: Delivery, x: Tensor) -> Tensor:
    """Return a ticket for a delivery that has started. In backward, its reverse gives the gradient of `x`."""
    if x.requires_grad and torch.is_grad_enabled():
        ticket: Tensor = _LaunchFunction.apply(x, delivery)
        return ticket
    return _new_ticket(delivery, x.device)


@cache
def _ticket_template(device: torch.device) -> Tensor:
    """Return a tensor that holds 1, by which `_finish` tells a copy of a ticket from a gradient of zeros."""
    return torch.ones(1, dtype=torch.float32, device=device)


def _new_ticket(delivery: Delivery, device: torch.device) -> Tensor:
    # The ticket is on the tensor's device, so that autograd runs the start and the wait on one thread and stream.
    ticket = _ticket_template(device).clone()
    ticket.untyped_storage().__dict__.update(delivery=delivery, reverse=delivery.reverser())
    return ticket


def _begin(x: Tensor, spec: str, splits: Sequence[int], reverses: Tensor | None, is_copy: bool = False) -> Delivery:
    """Start the collective that the arguments of `launch` describe."""
    if reverses is None:
        return CollectiveDelivery(x, spec, splits, is_copy)
    reverse = reverses.untyped_storage().__dict__.get("reverse")
    if reverse is None:
        raise RuntimeError(_LOST_COLLECTIVE)
    if not x.data_ptr():  # Autograd may pass zeros that have no memory.
        x = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    delivery: Delivery = reverse(x)
    return delivery


def _finish(ticket: Tensor, shape: Sequence[int], dtype: torch.dtype, must_be_fresh: bool) -> Tensor:
    """Wait for the ticket's result. With `must_be_fresh`, copy a result that someone else also holds."""
    attributes = ticket.untyped_storage().__dict__
    if "delivery" not in attributes:
        if ticket.item():
            raise RuntimeError(_LOST_COLLECTIVE)
        # A compiled backward is given zeros for a ticket whose result the loss never used.
        return torch.zeros(shape, dtype=dtype, device=ticket.device)
    delivery: Delivery = attributes["delivery"]
    result = delivery.finish()
    del attributes["delivery"]
    if must_be_fresh and not delivery.fresh:
        return result.clone(memory_format=torch.contiguous_format)
    return result


_LOST_COLLECTIVE = (
    "this Pending has lost its transfer, because it or its ticket was copied. Pass the Pending itself, and keep "
    "saved-tensor hooks that copy tensors away from compiled code that waits for one."
)


def _remember_input(ctx: Any, inputs: tuple[Any, ...], output: object = None) -> None:
    ctx.shape, ctx.dtype = inputs[0].shape, inputs[0].dtype
    ctx.other_inputs = len(inputs) - 1


def _launch_backward(ctx: Any, ticket: Tensor) -> tuple[Tensor | None, ...]:
    return arrive(ticket, ctx.shape, ctx.dtype), *[None] * ctx.other_inputs


def _remember_ticket(ctx: Any, inputs: tuple[Any, ...], output: object = None) -> None:
    ctx.shardwise_ticket = inputs[0].detach()
    ctx.other_inputs = len(inputs) - 1


def is_wait(node: object) -> bool:
    """Return whether an autograd node was made by `arrive`."""
    return hasattr(node, "shardwise_ticket")


def _arrive_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return launch(gradient, reverses=ctx.shardwise_ticket), *[None] * ctx.other_inputs


class _LaunchFunction(torch.autograd.Function):
    """`launch` for eager code. It avoids the dispatcher, which costs several times as much as a small collective."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, delivery: Delivery) -> Tensor:
        _remember_input(ctx, (x, delivery))
        return _new_ticket(delivery, x.device)

    backward = staticmethod(_launch_backward)


class _ArriveFunction(torch.autograd.Function):
    """`arrive` for eager code."""

    @staticmethod
    def forward(ctx: Any, ticket: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        _remember_ticket(ctx, (ticket, shape, dtype))
        return _finish(ticket, shape, dtype, must_be_fresh=False)

    backward = staticmethod(_arrive_backward)


def _launch_kernel(x: Tensor, spec: str, splits: Sequence[int], reverses: Tensor | None) -> Tensor:
    # If the wait is outside this graph, the compiler may reuse the memory of x before it. So send a copy.
    copy = x.detach().clone(memory_format=torch.contiguous_format)
    return _new_ticket(_begin(copy, spec, splits, reverses, is_copy=True), x.device)


def _arrive_kernel(ticket: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return _finish(ticket, shape, dtype, must_be_fresh=True)


def _fake_launch(x: Tensor, spec: str, splits: Sequence[int], reverses: Tensor | None) -> Tensor:
    keep_in_place(torch.ops.shardwise.launch.default, torch.ops.shardwise.arrive.default)
    return x.new_empty(1, dtype=torch.float32)


def _fake_arrive(ticket: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    keep_in_place(torch.ops.shardwise.launch.default, torch.ops.shardwise.arrive.default)
    return ticket.new_empty(shape, dtype=dtype)


_library = torch.library.Library("shardwise", "FRAGMENT")
_TAGS = (torch.Tag.flexible_layout, torch.Tag.cudagraph_unsafe)
_library.define("launch(Tensor x, str spec, SymInt[] splits, Tensor? reverses) -> Tensor", tags=_TAGS)
_library.define("arrive(Tensor ticket, SymInt[] shape, ScalarType dtype) -> Tensor", tags=_TAGS)
_library.impl("launch", _launch_kernel, "CompositeExplicitAutograd")
_library.impl("arrive", _arrive_kernel, "CompositeExplicitAutograd")
torch.library.register_fake("shardwise::launch", _fake_launch, lib=_library)
torch.library.register_fake("shardwise::arrive", _fake_arrive, lib=_library)
torch.library.register_autograd("shardwise::launch", _launch_backward, setup_context=_remember_input, lib=_library)
torch.library.register_autograd("shardwise::arrive", _arrive_backward, setup_context=_remember_ticket, lib=_library)
keep_in_order(_library, "shardwise::launch")
keep_in_order(_library, "shardwise::arrive")
