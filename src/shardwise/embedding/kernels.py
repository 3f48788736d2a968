"""The computations that a rank does on its own shard of a table: pooling rows, and gradients and updates for them.

The time and memory of each grow with the number of ids, and never with the number of rows in the table.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise._torch.inductor import has_cpp_compiler
from shardwise.backends.cpu.building import own_kernel

_MIN_KERNEL_IDS = 1024  # Fewer ids are not worth building our C++ kernel for.
_has_compiler = functools.cache(has_cpp_compiler)


class Bags(NamedTuple):
    """A request to one shard: bags of ids, each of which stands for the sum of its rows.

    The ids count from the shard's first row.
    """

    ids: Tensor
    lengths: Tensor | None = None  # None if each id is a bag of its own.
    weights: Tensor | None = None  # A factor for each id.
    learns_weights: bool = False  # Whether those factors need a gradient.

    @property
    def size(self) -> int:
        """The number of bags."""
        return (self.ids if self.lengths is None else self.lengths).shape[0]

    def bag_of_each_id(self) -> Tensor:
        """Return, for each id, the index of its bag."""
        if self.lengths is None:
            return torch.arange(self.size, dtype=self.ids.dtype, device=self.ids.device)
        return torch.repeat_interleave(self.lengths, output_size=self.ids.shape[0])


def join_bags(parts: Sequence[Bags]) -> Bags:
    """Concatenate requests. Where only some have lengths or weights, the others get ones."""
    if len(parts) == 1:
        return parts[0]

    def concatenate(values: list[Tensor | None]) -> Tensor | None:
        if (like := next((value for value in values if value is not None), None)) is None:
            return None
        pairs = zip(values, parts, strict=True)
        return torch.cat([like.new_ones(part.ids.shape) if value is None else value for value, part in pairs])

    ids = torch.cat([part.ids for part in parts])
    return Bags(ids, concatenate([part.lengths for part in parts]), concatenate([part.weights for part in parts]))


def pool(weight: Tensor, bags: Bags) -> Tensor:
    """Return the sum of each bag's rows, scaled by any weights, as a `[bags, columns]` matrix."""
    if not (bags.ids.shape[0] and weight.shape[1]):
        return weight.new_zeros(bags.size, weight.shape[1])
    if bags.lengths is None and bags.weights is None:
        return weight.index_select(0, bags.ids)
    starts = bags.bag_of_each_id() if bags.lengths is None else bags.lengths.cumsum(0).sub_(bags.lengths)
    scales = None if bags.weights is None else bags.weights.to(weight.dtype)
    return F.embedding_bag(bags.ids, weight, starts, mode="sum", per_sample_weights=scales)


def row_gradients(bags: Bags, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Given the gradient of `pool`, return the rows that were used, in ascending order, and their gradients.

    The sums have a fixed order, so the replicas of a table get the same bits.
    """
    ids, order = stable_sort(bags.ids)
    rows, counts = ids.unique_consecutive(return_counts=True)
    weights = None if bags.weights is None else bags.weights.index_select(0, order)
    # The transpose of pooling is pooling too: a row's gradient sums those of the bags that hold it.
    return rows.long(), pool(grad.contiguous(), Bags(bags.bag_of_each_id().index_select(0, order), counts, weights))


def sparse_gradient(weight: Tensor, requests: Sequence[Bags], grads: Sequence[Tensor]) -> Tensor:
    """Return a shard's gradient as a coalesced sparse tensor, given the gradient of each request's result."""
    rows, values = row_gradients(join_bags(requests), torch.cat([*grads]))
    return torch.sparse_coo_tensor(rows[None], values, weight.shape, is_coalesced=True, check_invariants=False)


def id_weight_gradients(weight: Tensor, bags: Bags, grad: Tensor) -> Tensor:
    """Given the gradient of `pool`, return the gradients of the per-id weights."""
    return torch.linalg.vecdot(weight.index_select(0, bags.ids), grad.index_select(0, bags.bag_of_each_id()))


def pool_into(targets: Sequence[Tensor], weight: Tensor, requests: Sequence[Bags]) -> None:
    """Pool each request into its target, which is a matrix with a row for each of its bags."""
    if _can_use_own_kernel(weight, requests, targets):
        for bags, target in zip(requests, targets, strict=True):
            _run_own_kernel(weight, bags, target, None)
        return
    sums = pool(weight, join_bags(requests)).split([bags.size for bags in requests])
    for target, own in zip(targets, sums, strict=True):
        target.copy_(own)


def add_to_rows(weight: Tensor, requests: Sequence[Bags], values: Sequence[Tensor], scale: float) -> None:
    """Add each bag's row of `values`, times `scale`, to the bag's rows of `weight`. This is the update of plain SGD.

    The order of the additions is fixed, and is the same with and without our kernel.
    """
    if _can_use_own_kernel(weight, requests, values):
        for bags, own in zip(requests, values, strict=True):
            _run_own_kernel(weight, bags, own, scale)
        return
    bags, scaled = join_bags(requests), torch.cat([*values]).mul_(scale)
    if weight.is_cpu and weight.dtype.itemsize >= 4 and bags.weights is None:
        weight.index_add_(0, bags.ids.long(), scaled.index_select(0, bags.bag_of_each_id()))
    else:
        weight.index_add_(0, *row_gradients(bags, scaled))


def _can_use_own_kernel(weight: Tensor, requests: Sequence[Bags], matrices: Sequence[Tensor]) -> bool:
    """Return whether our C++ kernel supports these tensors, and they are large enough to be worth it."""
    is_plain = weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous()
    are_plain = all(bags.weights is None and bags.ids.dtype == torch.int32 for bags in requests)
    is_large = sum(len(bags.ids) for bags in requests) >= _MIN_KERNEL_IDS
    return is_plain and are_plain and is_large and all(x.stride(1) == 1 for x in matrices) and _has_compiler()


def _run_own_kernel(weight: Tensor, bags: Bags, vectors: Tensor, scale: float | None) -> None:
    """Run our C++ kernel. With no `scale` it pools into `vectors`, and otherwise it adds `vectors` to the rows."""
    ids = bags.ids.contiguous()
    lengths = ids if bags.lengths is None else bags.lengths.int().contiguous()
    sizes = weight.shape[1], len(ids), bags.size, vectors.stride(0)
    modes = bags.lengths is not None, scale is not None, scale or 0.0
    own_kernel("table_rows")(weight, ids, lengths, vectors, *sizes, *modes, torch.get_num_threads())
    torch.autograd.graph.increment_version(vectors if scale is None else weight)


def stable_sort(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Sort keys that are not negative, and return them with their original indices, as `torch.sort` does.

    On the CPU, each key is packed with its index into one int64 for NumPy, whose vectorised sort is five times as fast.
    """
    if not keys.is_cpu or keys.dtype != torch.int32:
        return keys.sort(stable=True)
    packed = keys.long().bitwise_left_shift_(32).add_(torch.arange(keys.shape[0], device="cpu"))
    packed.numpy().sort()
    return packed >> 32, packed.bitwise_and_(0xFFFFFFFF)
