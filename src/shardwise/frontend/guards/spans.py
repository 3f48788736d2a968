"""Which parts of a walk's lists came from which attribute."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Extent(NamedTuple):
    """How long a walk's lists were at one moment."""

    guards: int
    namespaces: int
    objects: int
    tensors: int
    unopened: int
    state: int  # Modules and optimizers.


@dataclass(eq=False)
class AttributeSpan:
    """What a walk found in one attribute of a module or another object. A step that never reads it can ignore that."""

    owner: str
    name: str
    place: tuple[int, object]  # The id of the owner's `__dict__`, and the key in it.
    parent: "AttributeSpan | None"
    start: Extent
    end: Extent


def innermost(spans: list[AttributeSpan], field: str, length: int) -> list[AttributeSpan | None]:
    """For each item of one of a walk's lists, the innermost span that it lies in."""
    around: list[AttributeSpan | None] = [None] * length
    for span in spans:  # Outer ones come first.
        start, end = getattr(span.start, field), getattr(span.end, field)
        around[start:end] = [span] * (end - start)
    return around


def outside(items: Sequence[T], spans: list[AttributeSpan], field: str) -> list[T]:
    """The items of one of a walk's lists that lie in none of these spans."""
    kept: list[T] = []
    position = 0
    for span in spans:
        kept += items[position : getattr(span.start, field)]
        position = getattr(span.end, field)
    return [*kept, *items[position:]]
