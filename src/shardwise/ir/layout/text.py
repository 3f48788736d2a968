"""Layouts as people read and write them, with one entry for each mesh axis, separated by commas.

- `R` is replicated, and `P` is a partial sum, which can be printed but not parsed.
- `S0` splits dimension 0 evenly.
- `S0/3` sees dimension 0 as 3 equal blocks, and splits each of them.
- `S0:320` gives each rank 320 elements of it, where an even split would give another number.
"""

import re

from shardwise.ir.layout.layout import Layout, Shape, even_split
from shardwise.ir.layout.mesh import Mesh, ranks_along

_SPLIT = re.compile(r"S(-?\d{1,9})(?:/([1-9]\d{0,17}))?(?::([1-9]\d{0,17}))?")


def format_layout(layout: Layout, shape: Shape, mesh: Mesh) -> str:
    entries = ["P" if axis in layout.pending else "R" for axis in range(mesh.ndim)]
    for split in layout.splits:
        text = f"S{split.dim}"
        if split.outer > 1:
            text += f"/{split.outer}"
        if split != even_split(split.dim, shape[split.dim], split.axes, mesh, split.outer):
            text += f":{split.inner}"
        for axis in split.axes:
            entries[axis] = text
    return ",".join(entries)


def layout_entries(text: str) -> list[str]:
    """Return the entry of each mesh axis, in upper case. Raise ValueError if one is malformed."""
    entries = [entry.strip().upper() for entry in text.split(",")]
    for entry in entries:
        if entry != "R" and not _SPLIT.fullmatch(entry):
            raise ValueError(f"{entry!r} is not a layout; write R, S<dim> or S<dim>/<blocks> for each mesh axis")
    return entries


def parse_layout(text: str, shape: Shape, mesh: Mesh) -> Layout:
    """Return the layout that `text` names. Raise ValueError, with the reason, if it does not fit the tensor or mesh."""
    entries = layout_entries(text)
    if len(entries) != mesh.ndim:
        raise ValueError(f"it has {len(entries)} entries, but {mesh} needs {mesh.ndim}, one for each axis")
    axes_of: dict[tuple[int, int, int], list[int]] = {}  # By (dim, outer, inner). An `inner` of 0 means an even split.
    for axis, entry in enumerate(entries):
        if match := _SPLIT.fullmatch(entry):
            dim, outer, inner = int(match[1]), int(match[2] or 1), int(match[3] or 0)
            if not -len(shape) <= dim < len(shape):
                raise ValueError(f"a tensor of shape {list(shape)} has no dimension {dim}")
            if shape[dim] % outer:
                raise ValueError(f"dimension {dim} has size {shape[dim]}, which is not {outer} equal blocks")
            if mesh.shape[axis] > 1 and 0 not in shape:
                axes_of.setdefault((dim % len(shape), outer, inner), []).append(axis)
    splits = []
    for (dim, outer, inner), axes in axes_of.items():
        split = even_split(dim, shape[dim], tuple(axes), mesh, outer)
        if inner and type(shape[dim]) is not int:
            raise ValueError(f"dimension {dim} varies, so its pieces cannot have a fixed length")
        if inner and not split.inner <= inner <= split.period(shape):
            raise ValueError(
                f"{ranks_along(mesh, axes)} pieces of {inner} do not suit a length of {split.period(shape)}"
            )
        splits.append(split._replace(inner=inner or split.inner))
    layout = Layout.of(splits)
    if not layout.nests(shape):
        raise ValueError(f"its splits of one dimension of shape {list(shape)} do not lie one within the other")
    return layout


def is_plain(layout: Layout, shape: Shape, mesh: Mesh) -> bool:
    """Whether the layout is `torch.chunk` applied axis by axis, as DTensor's Shard is."""
    return not layout.pending and all(
        split == even_split(split.dim, shape[split.dim], split.axes, mesh)
        and (len(split.axes) == 1 or not split.is_padded(shape, mesh))
        for split in layout.splits
    )
