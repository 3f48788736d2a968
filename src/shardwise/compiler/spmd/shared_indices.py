"""Making each mask of padding and each vector of positions once, although every operator that needs one adds it."""

from collections.abc import Hashable
from typing import Any

import torch

from shardwise._torch.tracing import OpOverload
from shardwise.ir.builder import Builder
from shardwise.ir.graph import TensorType, Value, freeze
from shardwise.trees import instances_in


class IndexSharingBuilder(Builder):
    """A builder that merges equal calls whose results are small and depend on no input but the rank.

    Merging larger ones would keep them in memory from their first use to their last.
    """

    def __init__(self) -> None:
        super().__init__()
        self._fixed: set[Value] = set()  # The values that are the same at every run with the same sizes.
        self._calls: dict[Hashable, list[Value | None]] = {}

    def new_rank(self, device: torch.device) -> Value:
        """Add an input that holds the rank."""
        rank = self.new_input(TensorType((), torch.int64, device))
        self._fixed.add(rank)
        return rank

    def add(self, op: Any, args: Any, kwargs: dict[str, Any], types: list[TensorType | None]) -> list[Value | None]:
        operands = instances_in((args, kwargs), Value)
        if not (self._fixed.issuperset(operands) and _is_pure(op) and len(types) == 1 and _is_an_index(types[0])):
            return super().add(op, args, kwargs, types)
        key = op, freeze((args, kwargs)), types[0], *operands
        if key not in self._calls:
            self._calls[key] = super().add(op, args, kwargs, types)
            self._fixed.update(filter(None, self._calls[key]))
        return self._calls[key]


def _is_pure(op: object) -> bool:
    return isinstance(op, OpOverload) and op.namespace == "aten" and torch.Tag.nondeterministic_seeded not in op.tags


def _is_an_index(type: TensorType | None) -> bool:
    """Whether it is a number or a vector of integers or booleans, perhaps with further dimensions of size 1."""
    return type is not None and type.dtype in (torch.int64, torch.bool) and sum(size != 1 for size in type.shape) <= 1
