"""Products in which each row has its own expert's weight."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

_FEWEST_ROWS = 2  # Compiled code assumes so of a variable size.


def _runs(ends: Tensor) -> Iterator[tuple[int, slice]]:
    bounds = enumerate(itertools.pairwise([0, *ends.tolist()]))
    return ((expert, slice(start, stop)) for expert, (start, stop) in bounds if stop > start)


def _has_native_kernel(a: Tensor, b: Tensor) -> bool:
    is_aligned = all(size % 8 == 0 for size in (a.shape[1], b.shape[-1])) and len(a) > 0
    return (
        a.is_cuda and a.dtype == torch.bfloat16 and is_aligned and torch.cuda.get_device_capability(a.device) >= (8, 0)
    )


def _grouped_mm(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """The rows are sorted by expert. Those after the last of the `ends` have none, and may give anything."""
    if _has_native_kernel(rows, weights):
        weights = weights if weights.mT.is_contiguous() else weights.contiguous()
        return torch.ops.aten._grouped_mm(rows.contiguous(), weights, ends).contiguous()
    out = rows.new_empty(len(rows), weights.shape[2])
    for expert, run in _runs(ends):
        torch.mm(rows[run], weights[expert], out=out[run])
    return out


def _grouped_outer(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """For each expert, the sum over its rows of their outer products."""
    if _has_native_kernel(a, b):
        return torch.ops.aten._grouped_mm(a.contiguous().T, b.contiguous(), ends).contiguous()
    out, runs = a.new_empty(len(ends), a.shape[1], b.shape[1]), dict(_runs(ends))
    for expert, total in enumerate(out):
        run = runs.get(expert, slice(0))
        torch.mm(a[run].T, b[run], out=total)
    return out


def sorted_by_expert(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The order that sorts the rows, its inverse, whether each row has an expert, and each expert's count of rows."""
    has_one = (ids >= 0) & (ids < experts)
    keys = torch.where(has_one, ids, experts).long()
    order = keys.argsort(stable=True)
    inverse = torch.zeros_like(order).scatter(0, order, torch.arange(ids.shape[0], device=ids.device))
    return order, inverse, has_one, keys.new_zeros(experts + 1).scatter_add(0, keys, torch.ones_like(keys))[:-1]


def ends_of(counts: Tensor) -> Tensor:
    return counts.cumsum(0).int()


def unsorted(rows: Tensor, inverse: Tensor, has_one: Tensor) -> Tensor:
    return torch.where(has_one[:, None], rows.index_select(0, inverse), 0)


def _routed_mm(rows: Tensor, weights: Tensor, ids: Tensor, axes: list[int]) -> Tensor:
    order, inverse, has_one, counts = sorted_by_expert(ids, len(weights))
    return unsorted(_grouped_mm(rows[order], weights, ends_of(counts)), inverse, has_one)


def _routed_outer(a: Tensor, b: Tensor, ids: Tensor, experts: int, axes: list[int]) -> Tensor:
    order, *_, counts = sorted_by_expert(ids, experts)
    return _grouped_outer(a[order], b[order], ends_of(counts))


def arranged(sent: Tensor, coming: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """From the rows that go to, and come from, each rank for each expert. This waits for the device.

    It gives the order that sorts by expert the rows that come, its inverse, the experts' ends, and on the CPU the rows
    for each rank and from each.
    """
    table = torch.stack([sent.sum(1), coming.sum(1)]).cpu()
    (ranks, experts), total = coming.shape, int(table[1].sum())
    padding = max(_FEWEST_ROWS - total, 0)
    ids = (
        torch.arange(experts, device=coming.device).repeat(ranks).repeat_interleave(coming.flatten(), output_size=total)
    )
    order, inverse, _, counts = sorted_by_expert(torch.constant_pad_nd(ids, (0, padding), -1), experts)
    return order, inverse, ends_of(counts), table


def _blank_rows(rows: Tensor, weights: Tensor, *_: object) -> Tensor:
    return rows.new_empty(rows.shape[0], weights.shape[2])


_library = torch.library.Library("shardwise", "FRAGMENT")
# The routed ones take the rows in any order, and one whose id is no expert's counts as zeros. In a lowered graph,
# `axes` are those along which other ranks hold the further experts.
for _schema, _kernel, _fake in (
    ("routed_mm(Tensor rows, Tensor weights, Tensor ids, int[] axes) -> Tensor", _routed_mm, _blank_rows),
    (
        "routed_outer(Tensor a, Tensor b, Tensor ids, SymInt experts, int[] axes) -> Tensor",
        _routed_outer,
        lambda a, b, ids, experts, axes: a.new_empty(experts, a.shape[1], b.shape[1]),
    ),
    ("grouped_mm(Tensor rows, Tensor weights, Tensor ends) -> Tensor", _grouped_mm, _blank_rows),
    (
        "grouped_outer(Tensor a, Tensor b, Tensor ends) -> Tensor",
        _grouped_outer,
        lambda a, b, ends: a.new_empty(ends.shape[0], a.shape[1], b.shape[1]),
    ),
    ("arrange(Tensor sent, Tensor coming) -> (Tensor, Tensor, Tensor, Tensor)", arranged, None),
):
    _name = _library.define(_schema, tags=(torch.Tag.flexible_layout,))
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    if _fake is not None:
        torch.library.register_fake(f"shardwise::{_name}", _fake, lib=_library)

routed_mm, routed_outer = torch.ops.shardwise.routed_mm.default, torch.ops.shardwise.routed_outer.default
grouped_mm, grouped_outer = torch.ops.shardwise.grouped_mm.default, torch.ops.shardwise.grouped_outer.default
arrange = torch.ops.shardwise.arrange.default
ROUTED = routed_mm, routed_outer
