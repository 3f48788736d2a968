"""Running a loop: cutting its operands for each pass, and putting its results together."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.compiler.rules.shard import extreme
from shardwise.ir.graph import Node, TensorType
from shardwise.ir.layout.layout import Split
from shardwise.ir.layout.sizes import Sizes, at

_ALIGNMENT = 16  # Inductor's code for GPUs takes it for granted.


class Passes(NamedTuple):
    """What a run needs to know of a `Loop`, besides its body."""

    count: int  # type: ignore[assignment]
    takes: Sequence[Split | None]
    gives: Sequence[Split | str]
    types: Sequence[TensorType]  # Of the results.
    devices: Sequence[torch.device]

    @staticmethod
    def of(node: Node) -> "Passes":
        loop = node.op
        return Passes(loop.count, loop.takes, loop.gives, [value.type for value in node.values], loop.body.devices)

    def run(
        self, body: Callable[[list[Tensor], Sizes], Sequence[Tensor]], operands: list[Tensor], sizes: Sizes
    ) -> list[Tensor]:
        run = Run(self, operands, sizes)
        for index in range(run.count):
            run.keep(index, body(run.inputs(index), sizes))
        return run.results


class Run:
    def __init__(self, passes: Passes, operands: list[Tensor], sizes: Sizes) -> None:
        self._operands, self._devices = operands, passes.devices
        self._takes, self._gives, types = at((passes.takes, passes.gives, passes.types), sizes)
        self.results = [_blank(type, how) for type, how in zip(types, self._gives, strict=True)]
        self._totals = [total for total, how in zip(self.results, self._gives, strict=True) if isinstance(how, str)]
        cut = zip([*operands, *self.results], [*self._takes, *self._gives], strict=True)
        needed = (-(-split.period(x.shape) // max(split.inner, 1)) for x, split in cut if isinstance(split, Split))
        self.count = max(next(needed, passes.count), 1)  # At a small size, the last passes would be all padding.

    def inputs(self, index: int) -> list[Tensor]:
        pieces = [
            x if split is None else _piece(x, split, index)
            for x, split in zip(self._operands, self._takes, strict=True)
        ]
        return [*pieces, *self._totals, *(torch.full((), index, device=device) for device in self._devices)]

    def keep(self, index: int, outputs: Sequence[Tensor]) -> None:
        for result, split, piece in zip(self.results, self._gives, outputs, strict=True):
            if isinstance(split, Split):
                place = _place(result, split, index)
                place.copy_(
                    piece.unflatten(split.dim, (split.outer, split.inner)).narrow(
                        split.dim + 1, 0, place.shape[split.dim + 1]
                    )
                )


def _blank(type: TensorType, how: Split | str) -> Tensor:
    shape, dtype, device = type
    if isinstance(how, Split) or how == "same":
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.full(shape, 0 if how == "sum" else extreme(dtype, lowest=how == "max"), dtype=dtype, device=device)


def _place(whole: Tensor, split: Split, index: int) -> Tensor:
    period, first = split.period(whole.shape), index * split.inner
    blocks = whole.unflatten(split.dim, (split.outer, period))
    return blocks.narrow(split.dim + 1, first, min(split.inner, period - first))


def _piece(whole: Tensor, split: Split, index: int) -> Tensor:
    piece = _place(whole, split, index)
    if padding := split.inner - piece.shape[split.dim + 1]:
        piece = torch.constant_pad_nd(piece, [0, 0] * (whole.ndim - split.dim - 1) + [0, padding])
    piece = piece.flatten(split.dim, split.dim + 1).contiguous()
    return piece.clone() if piece.storage_offset() * piece.element_size() % _ALIGNMENT else piece
