"""Packs a message's spans into one tensor of bytes, and unpacks them, for transports built on torch.distributed."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardwise.comm.call import Round, Span

# Each span starts at a multiple of the widest element, so it can be viewed in its own dtype.
_ALIGNMENT = 16
_COMBINE: dict[str, Callable[..., Tensor]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


def flatten(buffers: Sequence[Tensor]) -> list[Tensor]:
    """Return a one-dimensional view of each contiguous buffer."""
    # Unlike view(-1), this also gives a tensor of one element the stride that a view as bytes needs.
    return [buffer.detach().as_strided((buffer.numel(),), (1,)) for buffer in buffers]


def pieces(flat: Sequence[Tensor], spans: Sequence[Span]) -> list[Tensor]:
    """Return a view of the flat buffers for each span that is not empty."""
    return [flat[buffer][start : start + length] for buffer, start, length in spans if length]


def packed_bytes(parts: Sequence[Tensor]) -> int:
    """Return the size of a message that holds these parts."""
    return sum(_aligned(part.nbytes) for part in parts)


def pack_into(message: Tensor, parts: Sequence[Tensor]) -> Tensor:
    """Copy the parts into the message, and return it."""
    for slot, part in zip(unpack(message, parts), parts, strict=True):
        slot.view(torch.uint8).copy_(part.view(torch.uint8))
    return message


def unpack(message: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Return views of the parts of a message, which have the lengths and dtypes of `like`."""
    slots, start = [], 0
    for part in like:
        slots.append(message[start : start + part.nbytes].view(part.dtype))
        start += _aligned(part.nbytes)
    return slots


def deliver(flat: Sequence[Tensor], step: Round, own: int, messages: dict[int, Tensor]) -> None:
    """Write the results of a round, from this rank's own part and the messages of other members."""
    arrived = {member: unpack(message, pieces(flat, step.receives[member])) for member, message in messages.items()}
    arrived[own] = pieces(flat, step.sends[own])
    if step.op is None:
        for member, parts in arrived.items():
            for result, part in zip(pieces(flat, step.receives[member]), parts, strict=True):
                result.view(torch.uint8).copy_(part.view(torch.uint8))
        return
    for index, result in enumerate(pieces(flat, step.receives[own])):
        _reduce(step.op, [arrived[member][index] for member in sorted(arrived)], result)


def _reduce(op: str, parts: list[Tensor], result: Tensor) -> None:
    """Combine the parts in the members' order, so that every rank rounds alike. Half precision is rounded only once."""
    accumulates_in_float = len(parts) > 2 and result.dtype in (torch.float16, torch.bfloat16)
    total = parts[0].float() if accumulates_in_float else parts[0]
    for part in parts[1:]:
        total = _COMBINE[op](total, part, out=total if accumulates_in_float else result)
    if total is not result:
        result.copy_(total)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
