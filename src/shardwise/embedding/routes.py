"""Checks this rank's batch, and works out what it asks of each shard and where the answers go in the result.

A feature's *window* is the part of the result that belongs to it, with the result seen as a matrix.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.embedding.jagged import Jagged
from shardwise.embedding.kernels import Bags, stable_sort
from shardwise.embedding.wiring import Feature, Wiring

MAX_IDS = 2**29  # In one rank's batch, so that the length of any message fits in 32 bits.
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32, torch.uint64)


class Route(NamedTuple):
    """What one feature asks of one shard, and where the answers go."""

    request: Bags
    places: Tensor | None = None  # The rows of the window that the answers are added to. None means all, in order.
    picked: Tensor | None = None  # The positions of the feature's ids that are in the request. None means all.


class RoutedFeature(NamedTuple):
    """One feature of this rank's batch, with its route to each shard."""

    whole: Route  # The route that it would have to a table that is not split.
    routes: dict[int, Route]  # By the rank that holds the shard.
    rows: slice  # The rows of its window in the result.
    divisors: Tensor | None  # For mean pooling, the number of ids in each bag.


def check_batch(batch: object, wiring: Wiring, device: torch.device) -> list[tuple[Jagged, bool]]:
    """Raise if the batch is invalid. Else return each feature on `device`, and whether all its bags have one id."""
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"a batch is a dict of sw.embedding.Jagged, not {type(batch).__name__}. Jagged.from_keyed makes one from "
            "the parts of a KeyedJaggedTensor."
        )
    given = [_check_feature(batch, feature, device) for feature in wiring.features]
    if sum(jagged.ids.numel() + jagged.lengths.numel() for jagged in given) > MAX_IDS:
        raise ValueError(f"a rank's batch may have {MAX_IDS:,} ids and bags in all. Split it.")
    zero = torch.zeros((), dtype=torch.int64, device=device)

    def extremes(values: Tensor) -> tuple[Tensor, ...]:
        return tuple(values.aminmax()) if values.numel() else (zero, zero)

    # The values' statistics are read all at once, so that there is only one wait for an accelerator.
    statistics: list[Tensor] = []
    for jagged in given:
        statistics += [*extremes(jagged.ids), *extremes(jagged.lengths), jagged.lengths.sum()]
    by_feature = torch.stack(statistics).view(-1, 5).tolist()
    samples = given[0].lengths.numel()
    for feature, jagged, (low, high, shortest, longest, total) in zip(wiring.features, given, by_feature, strict=True):
        if jagged.lengths.numel() != samples:
            raise ValueError(
                f"{feature} has {jagged.lengths.numel()} samples, but {wiring.features[0]} has {samples}. Give a "
                "sample that lacks a feature a bag of length 0."
            )
        if shortest < 0 or longest > MAX_IDS:
            raise ValueError(f"{feature} has a bag of length {shortest if shortest < 0 else longest}")
        if total != jagged.ids.numel():
            raise ValueError(f"the lengths for {feature} add up to {total}, but there are {jagged.ids.numel()} ids")
        if low < 0 or high >= feature.table.rows:
            raise IndexError(
                f"id {low if low < 0 else high} is out of range for {feature}, which has {feature.table.rows} rows. "
                "Hash ids into that range, or give the table more rows."
            )
        if wiring.length is not None and longest > wiring.length:
            raise ValueError(f"{feature} has a sequence of {longest} ids, but length={wiring.length}. Cut it first.")
    all_single = [shortest == longest == 1 for _, _, shortest, longest, _ in by_feature]
    return list(zip(given, all_single, strict=True))


def _check_feature(batch: Mapping[str, object], feature: Feature, device: torch.device) -> Jagged:
    """Check a feature's types and shapes, and return it with int64 ids and lengths on `device`."""
    if feature.key not in batch:
        raise ValueError(f"the batch has nothing for {feature}, only {', '.join(map(repr, batch)) or 'no keys'}")
    jagged = batch[feature.key]
    if not isinstance(jagged, Jagged):
        raise TypeError(f"{feature} takes a sw.embedding.Jagged(ids, lengths), not {type(jagged).__name__}")
    for name, values in (("ids", jagged.ids), ("lengths", jagged.lengths)):
        if values.dtype not in _INTEGERS:
            raise TypeError(f"the {name} for {feature} must be integers, not {values.dtype}")
        if values.dim() != 1:
            raise ValueError(f"the {name} for {feature} must have one dimension, not shape {list(values.shape)}")
    weights = jagged.weights
    if weights is not None and (weights.shape != jagged.ids.shape or weights.is_complex()):
        raise ValueError(
            f"{feature} needs a real weight for each of its {jagged.ids.numel()} ids, not {weights.dtype} of shape "
            f"{list(weights.shape)}"
        )
    return Jagged(jagged.ids.to(device, torch.int64), jagged.lengths.to(device, torch.int64), weights)


def route_batch(
    given: list[tuple[Jagged, bool]], wiring: Wiring, integer: torch.dtype, real: torch.dtype
) -> tuple[list[RoutedFeature], tuple[int, ...]]:
    """Return the routes of each feature from `check_batch`, and the shape of the result.

    Ids and lengths are copied to the dtype `integer`, and weights to `real`. So the caller may reuse the batch's
    memory.
    """
    found = []
    samples = given[0][0].lengths.numel()
    first_row = 0
    for index, (feature, (jagged, all_single)) in enumerate(zip(wiring.features, given, strict=True)):
        ids, weights = jagged.ids.to(integer, copy=True), jagged.weights
        bags = Bags(
            ids,
            None if all_single or not wiring.pooled else jagged.lengths.to(integer, copy=True),
            None if weights is None else weights.detach().to(ids.device, real, copy=True),
            weights is not None and weights.requires_grad,
        )
        whole, rows, divisors = Route(bags), slice(None), None
        if wiring.length is not None:  # Each sample's ids go to the start of its own block of `length` rows.
            firsts = (torch.arange(samples, device=ids.device) * len(given) + index) * wiring.length
            shifts = firsts - (jagged.lengths.cumsum(0) - jagged.lengths)
            places = shifts.repeat_interleave(jagged.lengths, output_size=len(ids))
            whole = Route(bags, places + torch.arange(len(ids), device=ids.device))
        elif not wiring.pooled:
            rows = slice(first_row, first_row + len(ids))
            first_row += len(ids)
        elif feature.table.pooling == "mean" and not all_single:
            divisors = jagged.lengths.clamp(min=1)[:, None].to(real)
        found.append(RoutedFeature(whole, _split_by_shard(feature, whole), rows, divisors))
    if wiring.length is not None:
        return found, (samples, len(given), wiring.length, wiring.width)
    return found, (samples if wiring.pooled else first_row, wiring.width)


def _split_by_shard(feature: Feature, whole: Route) -> dict[int, Route]:
    """Return the feature's route to each rank that holds a shard of its table."""
    ranks, bags = feature.placed.ranks, whole.request
    if feature.is_replicated:  # Each rank answers itself. The others need only know which rows will get a gradient.
        distinct_ids = stable_sort(bags.ids)[0].unique_consecutive().to(bags.ids.dtype)
        return dict.fromkeys(ranks, Route(Bags(distinct_ids)))
    if feature.placed.sharding != "row" or len(ranks) == 1:
        return dict.fromkeys(ranks, whole)
    starts = [shard.rows.start for shard in feature.placed.shards]
    owners, order = stable_sort(torch.bucketize(bags.ids, bags.ids.new_tensor(starts[1:]), right=True, out_int32=True))
    counts = torch.bincount(owners, minlength=len(ranks)).tolist()
    bag_of_id = bags.bag_of_each_id()
    routes = {}
    for rank, start, picked in zip(ranks, starts, order.split(counts), strict=True):
        # A bag with no id in this shard is left out, so that no zeros travel.
        used, lengths = bag_of_id.index_select(0, picked).unique_consecutive(return_counts=True)
        request = Bags(
            bags.ids.index_select(0, picked).sub_(start),
            None if len(used) == len(picked) else lengths.to(bags.ids.dtype),
            None if bags.weights is None else bags.weights.index_select(0, picked),
            bags.learns_weights,
        )
        routes[rank] = Route(request, used if whole.places is None else whole.places.index_select(0, used), picked)
    return routes
