"""Running a `Loop` node: cutting its operands into a piece for each iteration, and putting its results together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.compiler.rules.shard import extreme_value
from shardwise.ir.graph import Node, TensorType
from shardwise.ir.layout.layout import Split
from shardwise.ir.layout.sizes import Sizes, at

_ALIGNMENT = 16  # In bytes. Inductor's code for GPUs assumes it of its inputs.


class LoopSpec(NamedTuple):
    """What is needed to run a `Loop`, besides its body. A package stores this. See `Loop` for the fields."""

    count: int  # type: ignore[assignment]
    takes: Sequence[Split | None]
    gives: Sequence[Split | str]
    types: Sequence[TensorType]  # Of the results.
    devices: Sequence[torch.device]

    @staticmethod
    def of(node: Node) -> LoopSpec:
        loop = node.op
        return LoopSpec(loop.count, loop.takes, loop.gives, [value.type for value in node.values], loop.body.devices)

    def run(
        self, body: Callable[[list[Tensor], Sizes], Sequence[Tensor]], operands: list[Tensor], sizes: Sizes
    ) -> list[Tensor]:
        """Run `body` once for each iteration, and return the loop's results."""
        run = LoopState(self, operands, sizes)
        for index in range(run.count):
            run.store(index, body(run.inputs(index), sizes))
        return run.results


class LoopState:
    """One run of a loop. For each of `count` iterations, run the body on `inputs`, and `store` what it returns."""

    def __init__(self, loop: LoopSpec, operands: list[Tensor], sizes: Sizes) -> None:
        self._operands = operands
        self._devices = loop.devices
        self._takes, self._gives, types = at((loop.takes, loop.gives, loop.types), sizes)
        self.results = [_initial_result(type, how) for type, how in zip(types, self._gives, strict=True)]
        self._totals = [total for total, how in zip(self.results, self._gives, strict=True) if isinstance(how, str)]

        # At a small size the last iterations would be all padding, so they are left out.
        count = loop.count
        for tensor, split in zip([*operands, *self.results], [*self._takes, *self._gives], strict=True):
            if isinstance(split, Split):
                count = -(-split.period(tensor.shape) // max(split.inner, 1))
                break
        self.count = max(count, 1)

    def inputs(self, index: int) -> list[Tensor]:
        """The body's inputs: the operands or their pieces, the running totals, and `index` on each device."""
        pieces = [
            operand if split is None else _padded_piece(operand, split, index)
            for operand, split in zip(self._operands, self._takes, strict=True)
        ]
        return [*pieces, *self._totals, *(torch.full((), index, device=device) for device in self._devices)]

    def store(self, index: int, outputs: Sequence[Tensor]) -> None:
        """Copy the body's pieces into the results, less their padding. The body itself has updated the totals."""
        for result, split, piece in zip(self.results, self._gives, outputs, strict=True):
            if isinstance(split, Split):
                target = _piece_view(result, split, index)
                blocks = piece.unflatten(split.dim, (split.outer, split.inner))
                target.copy_(blocks.narrow(split.dim + 1, 0, target.shape[split.dim + 1]))


def _initial_result(type: TensorType, how: Split | str) -> Tensor:
    """Allocate a result. A total starts at the identity of its reduction."""
    shape, dtype, device = type
    if isinstance(how, Split) or how == "same":
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.full(
        shape, 0 if how == "sum" else extreme_value(dtype, lowest=how == "max"), dtype=dtype, device=device
    )


def _piece_view(whole: Tensor, split: Split, index: int) -> Tensor:
    """A view of piece `index`, with the split dimension as two: its blocks, and the piece's part of each block."""
    period, first = split.period(whole.shape), index * split.inner
    blocks = whole.unflatten(split.dim, (split.outer, period))
    return blocks.narrow(split.dim + 1, first, min(split.inner, period - first))


def _padded_piece(whole: Tensor, split: Split, index: int) -> Tensor:
    """Piece `index` as the body takes it: padded to the full length, contiguous and aligned."""
    piece = _piece_view(whole, split, index)
    if padding := split.inner - piece.shape[split.dim + 1]:
        piece = torch.constant_pad_nd(piece, [0, 0] * (whole.ndim - split.dim - 1) + [0, padding])
    piece = piece.flatten(split.dim, split.dim + 1).contiguous()
    return piece.clone() if piece.storage_offset() * piece.element_size() % _ALIGNMENT else piece
