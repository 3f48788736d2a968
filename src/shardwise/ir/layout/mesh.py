"""The mesh, a grid in which a job's ranks are arranged, and the groups of ranks along its axes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

Axes = tuple[int, ...]


@dataclass(frozen=True, init=False, repr=False)
class Mesh:
    """A grid of ranks in row-major order: `Mesh(4)`, `Mesh(2, 4)` or `Mesh(data=2, model=4)`."""

    shape: tuple[int, ...]
    names: tuple[str, ...] | None

    def __init__(self, *sizes: int, **named_sizes: int) -> None:
        if sizes and named_sizes:
            raise ValueError("name all axes of a Mesh or none: Mesh(2, 4) or Mesh(data=2, model=4)")
        shape = sizes or tuple(named_sizes.values())
        if not shape or any(type(size) is not int or size < 1 for size in shape):
            raise ValueError(f"a Mesh takes one positive int for each axis, such as Mesh(2, 4); got {shape}")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "names", tuple(named_sizes) or None)

    @property
    def size(self) -> int:
        """The number of ranks."""
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def __repr__(self) -> str:
        if self.names is None:
            return f"Mesh({', '.join(map(str, self.shape))})"
        return f"Mesh({', '.join(f'{name}={size}' for name, size in zip(self.names, self.shape, strict=True))})"


def wide_axes(mesh: Mesh) -> Axes:
    """Return the axes that have more than one rank. The others can split nothing."""
    return tuple(axis for axis, size in enumerate(mesh.shape) if size > 1)


def ranks_along(mesh: Mesh, axes: Iterable[int]) -> int:
    """Return the number of ranks in a group that spans these axes."""
    return math.prod(mesh.shape[axis] for axis in axes)


def position(mesh: Mesh, axes: Axes, rank: Any) -> Any:
    """Return a rank's index among the ranks that differ from it only along `axes`. `rank` is an int or a tensor."""
    place = 0
    for axis in axes:
        place = place * mesh.shape[axis] + rank // math.prod(mesh.shape[axis + 1 :]) % mesh.shape[axis]
    return place


def rank_groups(mesh: Mesh, axes: Axes) -> tuple[tuple[int, ...], ...]:
    """Return the groups of ranks that take part together in a collective along `axes`."""
    others = tuple(axis for axis in range(mesh.ndim) if axis not in axes)
    groups: dict[int, list[int]] = {}
    for rank in range(mesh.size):
        groups.setdefault(position(mesh, others, rank), []).append(rank)
    return tuple(tuple(group) for group in groups.values())
