"""All-to-alls of flat tensors: of sizes that both ends know, and of sizes that only the sender knows."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from shardwise.comm import ops
from shardwise.comm.job import current_job
from shardwise.source import user_line

Arrival = Callable[[], Sequence[Tensor]]  # Waits, and gives what each rank sent.

_ENVELOPE = 2  # A message's length, and whether any message of its sender did not fit.
_LEAST_ROOM = 256


def send(flat: Tensor, sent: Sequence[int], expected: Sequence[int], name: str) -> Arrival:
    """Start sending the next `sent[i]` elements to rank i."""
    in_flight = ops.begin([flat], _spec(current_job().everyone, name, user_line()), [*sent, *expected])
    return lambda: ops.finish(in_flight)[0].split(list(expected))


def send_pieces(pieces: Sequence[Sequence[Tensor]], expected: Sequence[int], like: Tensor, name: str) -> Arrival:
    """Start sending `pieces[i]`, one after another, to rank i. They may have any shape and strides."""
    sent = [sum(piece.numel() for piece in each) for each in pieces]
    flat, listed = like.new_empty(sum(sent)), [piece for each in pieces for piece in each]
    for slot, piece in zip(cut(flat, [piece.shape for piece in listed]), listed, strict=True):
        slot.copy_(piece)
    return send(flat, sent, expected, name)


def cut(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    pieces = flat.split([torch.Size(shape).numel() for shape in shapes])
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


@lru_cache(maxsize=256)
def _spec(ranks: tuple[int, ...], name: str, line: str) -> str:
    return ops.transfer_spec("all_to_all", (ranks,), source=line, name=name)


class Mailbox:
    """Sends integer messages of any length without first waiting for the lengths.

    Each pair of ranks sets aside a little more room than its recent messages took, which both ends can work out. What
    does not fit follows at the wait.
    """

    def __init__(self, name: str, rank: int, ranks: int) -> None:
        self._name, self._rank = name, rank
        self._room_to = self._room_from = self._room_for([0] * ranks, [0] * ranks)

    def post(self, messages: Sequence[Tensor]) -> Arrival:
        """The message to this rank itself must be empty."""
        room_to, room_from, lengths = self._room_to, self._room_from, [len(message) for message in messages]
        rests = [message[room:].clone() for message, room in zip(messages, room_to, strict=True)]
        overflows, sent = any(map(len, rests)), [_ENVELOPE + room for room in room_to]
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
            ends = send_pieces([[rest] for rest in rests], lacking, rests[0], f"{self._name} (the rest)")()
            return [torch.cat(halves) for halves in zip(arrived, ends, strict=True)]

        return wait

    def _room_for(self, lengths: Sequence[int], before: Sequence[int]) -> list[int]:
        return [
            0 if rank == self._rank else max(length + length // 16 + _LEAST_ROOM, room - room // 32)
            for rank, (length, room) in enumerate(zip(lengths, before, strict=True))
        ]
