"""The operators for a mixture of experts: matrix products in which each row is multiplied by its own expert's weight.

The routed operators take rows in any order, with an expert's id for each. The search sees these. The grouped operators
take rows that are sorted by expert, with the offset at which each expert's rows end. Lowering turns the first into the
second. Of each pair, `_mm` is the product and `_outer` gives the weights' gradient.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

_FEWEST_ROWS = 2  # Compiled code assumes that a symbolic size is at least this.


def _expert_slices(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """Yield each expert that has rows, with the slice of the sorted rows that are its own."""
    bounds = enumerate(itertools.pairwise([0, *ends.tolist()]))
    return ((expert, slice(start, stop)) for expert, (start, stop) in bounds if stop > start)


def _has_native_kernel(a: Tensor, b: Tensor) -> bool:
    is_aligned = all(size % 8 == 0 for size in (a.shape[1], b.shape[-1])) and len(a) > 0
    return (
        a.is_cuda and a.dtype == torch.bfloat16 and is_aligned and torch.cuda.get_device_capability(a.device) >= (8, 0)
    )


def _grouped_mm(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiply sorted rows by their experts' weights. Rows after the last of `ends` may give anything."""
    if _has_native_kernel(rows, weights):
        weights = weights if weights.mT.is_contiguous() else weights.contiguous()
        return torch.ops.aten._grouped_mm(rows.contiguous(), weights, ends).contiguous()
    out = rows.new_empty(len(rows), weights.shape[2])
    for expert, run in _expert_slices(ends):
        torch.mm(rows[run], weights[expert], out=out[run])
    return out


def _grouped_outer(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """For each expert, sum the outer products of its rows of `a` and of `b`."""
    if _has_native_kernel(a, b):
        return torch.ops.aten._grouped_mm(a.contiguous().T, b.contiguous(), ends).contiguous()
    out = a.new_empty(len(ends), a.shape[1], b.shape[1])
    runs = dict(_expert_slices(ends))
    for expert, total in enumerate(out):
        run = runs.get(expert, slice(0))
        torch.mm(a[run].T, b[run], out=total)
    return out


def sorted_by_expert(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the order that sorts rows by expert, its inverse, whether each row has an expert, and each expert's count.

    Rows whose id is no expert's come last.
    """
    has_expert = (ids >= 0) & (ids < experts)
    keys = torch.where(has_expert, ids, experts).long()
    order = keys.argsort(stable=True)
    inverse = torch.zeros_like(order).scatter(0, order, torch.arange(ids.shape[0], device=ids.device))
    counts = keys.new_zeros(experts + 1).scatter_add(0, keys, torch.ones_like(keys))[:-1]
    return order, inverse, has_expert, counts


def ends_of(counts: Tensor) -> Tensor:
    """Turn the experts' counts of rows into the offsets that a grouped product takes."""
    return counts.cumsum(0).int()


def unsorted(rows: Tensor, inverse: Tensor, has_expert: Tensor) -> Tensor:
    """Put sorted rows back in their first order, with zeros for those that have no expert."""
    return torch.where(has_expert[:, None], rows.index_select(0, inverse), 0)


def _routed_mm(rows: Tensor, weights: Tensor, ids: Tensor, axes: list[int]) -> Tensor:
    order, inverse, has_expert, counts = sorted_by_expert(ids, len(weights))
    return unsorted(_grouped_mm(rows[order], weights, ends_of(counts)), inverse, has_expert)


def _routed_outer(a: Tensor, b: Tensor, ids: Tensor, experts: int, axes: list[int]) -> Tensor:
    order, *_, counts = sorted_by_expert(ids, experts)
    return _grouped_outer(a[order], b[order], ends_of(counts))


def arranged(sent: Tensor, coming: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Work out how to handle the rows that other ranks will send to this rank's experts. This waits for the device.

    `sent` and `coming` are [ranks, experts] counts of the rows that go to each rank and come from each. The results are
    the order that sorts the incoming rows by expert, its inverse, the experts' ends, and a [2, ranks] table on the CPU
    with the number of rows to each rank and from each.
    """
    table = torch.stack([sent.sum(1), coming.sum(1)]).cpu()
    ranks, experts = coming.shape
    total = int(table[1].sum())
    padding = max(_FEWEST_ROWS - total, 0)
    ids = torch.arange(experts, device=coming.device).repeat(ranks)
    ids = ids.repeat_interleave(coming.flatten(), output_size=total)
    order, inverse, _, counts = sorted_by_expert(torch.constant_pad_nd(ids, (0, padding), -1), experts)
    return order, inverse, ends_of(counts), table


def _fake_product(rows: Tensor, weights: Tensor, *_: object) -> Tensor:
    return rows.new_empty(rows.shape[0], weights.shape[2])


_library = torch.library.Library("shardwise", "FRAGMENT")
# For a routed operator, a row whose id is no expert's counts as zeros. `axes` is empty until lowering, which sets it to
# the mesh axes along which other ranks hold further experts, so that rows must be sent to them.
for _schema, _kernel, _fake in (
    ("routed_mm(Tensor rows, Tensor weights, Tensor ids, int[] axes) -> Tensor", _routed_mm, _fake_product),
    (
        "routed_outer(Tensor a, Tensor b, Tensor ids, SymInt experts, int[] axes) -> Tensor",
        _routed_outer,
        lambda a, b, ids, experts, axes: a.new_empty(experts, a.shape[1], b.shape[1]),
    ),
    ("grouped_mm(Tensor rows, Tensor weights, Tensor ends) -> Tensor", _grouped_mm, _fake_product),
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
