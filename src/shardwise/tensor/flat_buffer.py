"""What a flat buffer becomes when the parameters that were views of it are split."""

from typing import Any

import torch
from torch import Tensor

from shardwise._torch.subclass import new_wrapper
from shardwise.tensor.geometry import Geometry
from shardwise.tensor.sharded import Root, Sharded

Piece = tuple[Geometry, Tensor]  # Where it lay in the buffer, and the plain or sharded tensor that holds it now.


class FlatBuffer(Root):
    """The buffer's bytes, which now lie in several tensors. The user's tensors are `ShardedView`s of it."""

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
        """Inside `sw.gathered` no piece is split, and one rank may use the buffer alone."""
        split = [piece for _, piece in self.pieces if isinstance(piece, Sharded)]
        return split[0].root.from_rank_0(tensor, purpose) if split else tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FlatBuffer({self.numel()} bytes in {len(self.pieces)} tensors)"
