"""Checking this rank's batch, and working out what it asks of each shard."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.embedding.jagged import Jagged
from shardwise.embedding.kernels import Bags, stable_sort
from shardwise.embedding.wiring import Feature, Wiring

MOST_IDS = 2**29  # In one rank's batch, so that the length of any message fits in 32 bits.
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32, torch.uint64)


class Route(NamedTuple):
    """One feature's business with one shard."""

    request: Bags
    places: Tensor | None = None  # The rows of the feature's window that the answers are added to; else all, in order.
    picked: Tensor | None = None  # Which of the feature's ids are in the request; else all, in order.


class Routed(NamedTuple):
    """One feature of this rank's batch."""

    whole: Route
    routes: dict[int, Route]  # By rank.
    rows: slice  # Its window in the result, seen as a matrix.
    divisors: Tensor | None


def checked(batch: object, wiring: Wiring, device: torch.device) -> list[tuple[Jagged, bool]]:
    """Each feature on `device`, and whether all its bags have one id."""
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"a batch is a dict of sw.embedding.Jagged, not {type(batch).__name__}. Jagged.from_keyed makes one from "
            "the parts of a KeyedJaggedTensor."
        )
    given = [_well_formed(batch, feature, device) for feature in wiring.features]
    if sum(jagged.ids.numel() + jagged.lengths.numel() for jagged in given) > MOST_IDS:
        raise ValueError(f"a rank's batch may have {MOST_IDS:,} ids and bags in all. Split it.")
    zero = torch.zeros((), dtype=torch.int64, device=device)

    def extremes(values: Tensor) -> tuple[Tensor, ...]:
        return tuple(values.aminmax()) if values.numel() else (zero, zero)

    figures = [x for each in given for x in (*extremes(each.ids), *extremes(each.lengths), each.lengths.sum())]
    by_feature = torch.stack(figures).view(-1, 5).tolist()  # The one wait for an accelerator.
    samples = given[0].lengths.numel()
    for feature, jagged, (low, high, shortest, longest, total) in zip(wiring.features, given, by_feature, strict=True):
        if jagged.lengths.numel() != samples:
            raise ValueError(
                f"{feature} has {jagged.lengths.numel()} samples, but {wiring.features[0]} has {samples}. Give a "
                "sample that lacks a feature a bag of length 0."
            )
        if shortest < 0 or longest > MOST_IDS:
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
    return [(jagged, figures[2] == figures[3] == 1) for jagged, figures in zip(given, by_feature, strict=True)]


def _well_formed(batch: Mapping[str, Any], feature: Feature, device: torch.device) -> Jagged:
    if feature.key not in batch:
        raise ValueError(f"the batch has nothing for {feature}, only {', '.join(map(repr, batch)) or 'no keys'}")
    if not isinstance(jagged := batch[feature.key], Jagged):
        raise TypeError(f"{feature} takes a sw.embedding.Jagged(ids, lengths), not {type(jagged).__name__}")
    for name, values in (("ids", jagged.ids), ("lengths", jagged.lengths)):
        if values.dtype not in _INTEGERS:
            raise TypeError(f"the {name} for {feature} must be integers, not {values.dtype}")
        if values.dim() != 1:
            raise ValueError(f"the {name} for {feature} must have one dimension, not shape {list(values.shape)}")
    if (weights := jagged.weights) is not None and (weights.shape != jagged.ids.shape or weights.is_complex()):
        raise ValueError(
            f"{feature} needs a real weight for each of its {jagged.ids.numel()} ids, not {weights.dtype} of shape "
            f"{list(weights.shape)}"
        )
    return Jagged(jagged.ids.to(device, torch.int64), jagged.lengths.to(device, torch.int64), weights)


def routed(
    given: list[tuple[Jagged, bool]], wiring: Wiring, integer: torch.dtype, real: torch.dtype
) -> tuple[list[Routed], tuple[int, ...]]:
    """With the shape of the result. Everything is copied, so the caller may reuse the batch's memory."""
    found, samples, first_row = [], given[0][0].lengths.numel(), 0
    for index, (feature, (jagged, all_single)) in enumerate(zip(wiring.features, given, strict=True)):
        ids, weights = jagged.ids.to(integer, copy=True), jagged.weights
        bags = Bags(
            ids,
            None if all_single or not wiring.pooled else jagged.lengths.to(integer, copy=True),
            None if weights is None else weights.detach().to(ids.device, real, copy=True),
            weights is not None and weights.requires_grad,
        )
        whole, rows, divisors = Route(bags), slice(None), None
        if wiring.length is not None:
            firsts = (torch.arange(samples, device=ids.device) * len(given) + index) * wiring.length
            shifts = firsts - (jagged.lengths.cumsum(0) - jagged.lengths)
            places = shifts.repeat_interleave(jagged.lengths, output_size=len(ids))
            whole = Route(bags, places + torch.arange(len(ids), device=ids.device))
        elif not wiring.pooled:
            rows = slice(first_row, first_row := first_row + len(ids))
        elif feature.table.pooling == "mean" and not all_single:
            divisors = jagged.lengths.clamp(min=1)[:, None].to(real)
        found.append(Routed(whole, _routes(feature, whole), rows, divisors))
    if wiring.length is not None:
        return found, (samples, len(given), wiring.length, wiring.width)
    return found, (samples if wiring.pooled else first_row, wiring.width)


def _routes(feature: Feature, whole: Route) -> dict[int, Route]:
    ranks, bags = feature.placed.ranks, whole.request
    if feature.is_replicated:  # Each rank answers itself. The others need only know which rows will get a gradient.
        return dict.fromkeys(ranks, Route(Bags(stable_sort(bags.ids)[0].unique_consecutive().to(bags.ids.dtype))))
    if feature.placed.sharding != "row" or len(ranks) == 1:
        return dict.fromkeys(ranks, whole)
    starts = [shard.rows.start for shard in feature.placed.shards]
    owners, order = stable_sort(torch.bucketize(bags.ids, bags.ids.new_tensor(starts[1:]), right=True, out_int32=True))
    counts, bag_of_id = torch.bincount(owners, minlength=len(ranks)).tolist(), bags.bag_of_each_id()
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
