"""All-to-alls of flat tensors: `send` for sizes that both ends know, and `Mailbox` for those that only one does."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from shardwise.comm import ops
from shardwise.comm.job import current_job
from shardwise.source import user_line

Arrival = Callable[[], Sequence[Tensor]]  # Waits for an all-to-all, and returns what each rank sent.

_ENVELOPE = 2  # The numbers before a message: its length, and whether any message of its sender did not fit.
_MIN_ROOM = 256


def send(flat: Tensor, sent: Sequence[int], expected: Sequence[int], name: str) -> Arrival:
    """Start sending the next `sent[i]` elements to rank i, and receiving `expected[i]` elements from it.

    `name` identifies the collective in error messages, and the ranks must agree on it.
    """
    in_flight = ops.begin([flat], _spec(current_job().everyone, name, user_line()), [*sent, *expected])
    return lambda: ops.finish(in_flight)[0].split(list(expected))


def send_pieces(pieces: Sequence[Sequence[Tensor]], expected: Sequence[int], like: Tensor, name: str) -> Arrival:
    """Start sending the tensors `pieces[i]`, one after another, to rank i. They may have any shape and strides.

    They travel in the dtype of `like`. `expected` and `name` are as for `send`.
    """
    sent = [sum(piece.numel() for piece in each) for each in pieces]
    flat = like.new_empty(sum(sent))
    listed = [piece for each in pieces for piece in each]
    for slot, piece in zip(split_into_shapes(flat, [piece.shape for piece in listed]), listed, strict=True):
        slot.copy_(piece)
    return send(flat, sent, expected, name)


def split_into_shapes(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Return consecutive views of a flat tensor, with these shapes."""
    pieces = flat.split([torch.Size(shape).numel() for shape in shapes])
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


@lru_cache(maxsize=256)
def _spec(ranks: tuple[int, ...], name: str, line: str) -> str:
    return ops.collective_spec("all_to_all", (ranks,), source=line, name=name)


class Mailbox:
    """An all-to-all of integer messages of any length, which needs no earlier exchange of the lengths.

    Each pair of ranks sets aside a little more *room* than its recent messages took, which both ends can work out.
    Whatever does not fit is sent in a second all-to-all, at the wait.
    """

    def __init__(self, name: str, rank: int, ranks: int) -> None:
        self._name, self._rank = name, rank
        self._room_to = self._room_from = self._room_for([0] * ranks, [0] * ranks)

    def post(self, messages: Sequence[Tensor]) -> Arrival:
        """Start sending `messages[i]` to rank i. The message to this rank itself must be empty."""
        room_to, room_from = self._room_to, self._room_from
        lengths = [len(message) for message in messages]
        remainders = [message[room:].clone() for message, room in zip(messages, room_to, strict=True)]
        overflows = any(map(len, remainders))
        sent = [_ENVELOPE + room for room in room_to]
        flat = messages[0].new_zeros(sum(sent))
        for slot, message, room in zip(flat.split(sent), messages, room_to, strict=True):
            slot[:_ENVELOPE] = torch.tensor([len(message), overflows], device="cpu")
            slot[_ENVELOPE : _ENVELOPE + len(message)] = message[:room]
        arrival = send(flat, sent, [_ENVELOPE + room for room in room_from], self._name)

        def wait() -> list[Tensor]:
            slots = arrival()
            sizes, overflowed = torch.stack([slot[:_ENVELOPE] for slot in slots], 1).tolist()
            self._room_to = self._room_for(lengths, self._room_to)
            self._room_from = self._room_for(sizes, self._room_from)
            arrived = [slot[_ENVELOPE : _ENVELOPE + size] for slot, size in zip(slots, sizes, strict=True)]
            if not any(overflowed):
                return arrived
            lacking = [size - len(start) for size, start in zip(sizes, arrived, strict=True)]
            ends = send_pieces(
                [[remainder] for remainder in remainders], lacking, remainders[0], f"{self._name} (the rest)"
            )()
            return [torch.cat(halves) for halves in zip(arrived, ends, strict=True)]

        return wait

    def _room_for(self, lengths: Sequence[int], before: Sequence[int]) -> list[int]:
        """Return the room for the next messages: a little more than the last lengths. It shrinks only slowly."""
        return [
            0 if rank == self._rank else max(length + length // 16 + _MIN_ROOM, room - room // 32)
            for rank, (length, room) in enumerate(zip(lengths, before, strict=True))
        ]
