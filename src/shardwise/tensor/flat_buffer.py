"""What a flat buffer becomes when the parameters that were views of it are sharded."""

from typing import Any

import torch
from torch import Tensor

from shardwise._torch.subclass import new_wrapper
from shardwise.tensor.geometry import Geometry
from shardwise.tensor.sharded import Root, Sharded

# A part of a storage: where it lay in that storage, and the plain or sharded tensor that holds its values.
Piece = tuple[Geometry, Tensor]


class FlatBuffer(Root):
    """A tensor of bytes that stands for a storage whose contents have moved into several tensors.

    The user's tensors that spanned those parts are `ShardedView`s of it, so reads and writes still reach them all.
    """

    pieces: list[Piece]  # Where two overlap, the later one counts.

    @staticmethod
    def __new__(cls: Any, pieces: list[Piece]) -> "FlatBuffer":
        like = torch.empty(0, dtype=torch.uint8, device=pieces[0][1].device)
        buffer: FlatBuffer = new_wrapper(cls, (max(geometry.end for geometry, _ in pieces),), like)
        buffer.pieces = pieces
        return buffer

    def memory_id(self) -> int:
        return id(self.pieces)

    def alias(self) -> "FlatBuffer":
        return self

    def whole(self, purpose: str) -> Tensor:
        whole = torch.empty(self.shape, dtype=torch.uint8, device=self.device)
        for geometry, piece in self.pieces:
            geometry.view_of(whole, 0).copy_(piece.whole(purpose) if isinstance(piece, Sharded) else piece)
        return whole

    def assign(self, whole: Tensor) -> None:
        for geometry, piece in self.pieces:
            piece.copy_(geometry.view_of(whole, 0))
            torch.autograd.graph.increment_version(piece)  # Inside an operator, writes are not counted.

    def from_rank_0(self, tensor: Tensor, purpose: str) -> Tensor:
        # Inside `sw.gathered` no piece is split, and one rank may use the buffer alone.
        split = [piece for _, piece in self.pieces if isinstance(piece, Sharded)]
        return split[0].root.from_rank_0(tensor, purpose) if split else tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FlatBuffer({self.numel()} bytes in {len(self.pieces)} tensors)"
