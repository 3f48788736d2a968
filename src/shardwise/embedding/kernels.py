"""What a rank computes on its own box of a table. The time and memory of each follow the ids, never the rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_CACHED_BYTES = 2**19
_SAMPLED_IDS = 1024


class Bags(NamedTuple):
    """Sums of rows of one shard. The ids count from its first row."""

    ids: Tensor
    lengths: Tensor | None = None  # None if each id is a bag of its own.
    weights: Tensor | None = None
    learns_weights: bool = False

    @property
    def size(self) -> int:
        return (self.ids if self.lengths is None else self.lengths).shape[0]

    def bag_of_each_id(self) -> Tensor:
        if self.lengths is None:
            return torch.arange(self.size, dtype=self.ids.dtype, device=self.ids.device)
        return torch.repeat_interleave(self.lengths, output_size=self.ids.shape[0])


def joined(parts: Sequence[Bags]) -> Bags:
    if len(parts) == 1:
        return parts[0]

    def field(values: list[Tensor | None]) -> Tensor | None:
        if (like := next((value for value in values if value is not None), None)) is None:
            return None
        pairs = zip(values, parts, strict=True)
        return torch.cat([like.new_ones(part.ids.shape) if value is None else value for value, part in pairs])

    ids = torch.cat([part.ids for part in parts])
    return Bags(ids, field([part.lengths for part in parts]), field([part.weights for part in parts]))


def pool(weight: Tensor, bags: Bags) -> Tensor:
    if not bags.ids.shape[0]:
        return weight.new_zeros(bags.size, weight.shape[1])
    if bags.lengths is None and bags.weights is None:
        return weight.index_select(0, bags.ids)
    starts = bags.bag_of_each_id() if bags.lengths is None else bags.lengths.cumsum(0).sub_(bags.lengths)
    scales = None if bags.weights is None else bags.weights.to(weight.dtype)
    return F.embedding_bag(bags.ids, weight, starts, mode="sum", per_sample_weights=scales)


def row_gradients(bags: Bags, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The rows that were touched, ascending, and their gradients. The sums have a fixed order, so replicas agree."""
    ids, order = stable_sort(bags.ids)
    rows, counts = ids.unique_consecutive(return_counts=True)
    weights = None if bags.weights is None else bags.weights.index_select(0, order)
    # The transpose of pooling is pooling too: a row's gradient sums those of the bags that hold it.
    return rows.long(), pool(grad.contiguous(), Bags(bags.bag_of_each_id().index_select(0, order), counts, weights))


def sparse_gradient(weight: Tensor, bags: Bags, grad: Tensor) -> Tensor:
    rows, values = row_gradients(bags, grad)
    return torch.sparse_coo_tensor(rows[None], values, weight.shape, is_coalesced=True, check_invariants=False)


def id_weight_gradients(weight: Tensor, bags: Bags, grad: Tensor) -> Tensor:
    return torch.linalg.vecdot(weight.index_select(0, bags.ids), grad.index_select(0, bags.bag_of_each_id()))


def add_to_rows(weight: Tensor, bags: Bags, values: Tensor) -> None:
    """Add each bag's `values` to its rows, in a fixed order."""
    if not weight.is_cpu or weight.dtype.itemsize < 4 or bags.weights is not None or _repeat_often(bags.ids):
        weight.index_add_(0, *row_gradients(bags, values))
        return
    # The CPU's index_add_ stalls on each row, but its embedding_bag prefetches. So that brings a run of rows into the
    # cache first, and its sum is thrown away.
    run, one_bag = max(_CACHED_BYTES // (weight.shape[1] * weight.element_size()), 1), bags.ids.new_zeros(1).long()
    for ids, bag_of_id in zip(bags.ids.long().split(run), bags.bag_of_each_id().split(run), strict=True):
        F.embedding_bag(ids, weight, one_bag, mode="sum")
        weight.index_add_(0, ids, values.index_select(0, bag_of_id))


def _repeat_often(ids: Tensor) -> bool:
    """Then it pays to sum each row's gradients first. So too if there are no ids."""
    sample = ids[:_SAMPLED_IDS].numpy()
    return len(np.unique(sample)) <= 0.75 * len(sample)


def stable_sort(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Keys that are not negative, and their places. On the CPU, NumPy's vectorised sort is five times torch's speed."""
    if not keys.is_cpu or keys.dtype != torch.int32:
        return keys.sort(stable=True)
    packed = keys.long().bitwise_left_shift_(32).add_(torch.arange(keys.shape[0], device="cpu"))
    packed.numpy().sort()
    return packed >> 32, packed.bitwise_and_(0xFFFFFFFF)
