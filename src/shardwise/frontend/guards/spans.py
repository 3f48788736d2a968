"""Which parts of a walk's results came from which attribute.

A walk appends to several lists as it goes, so all that it finds in one attribute is a contiguous *span* of each list.
`unread.py` uses spans to cut out the attributes that a step never read.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class WalkPosition(NamedTuple):
    """How long each of a walk's lists was at one moment."""

    guards: int
    namespaces: int
    objects: int
    tensors: int
    unopened: int
    state: int  # Modules and optimizers.


@dataclass(eq=False)
class AttributeSpan:
    """What a walk found in one attribute of a module or another object. A step that never reads it can ignore that."""

    owner: str  # The object's name.
    name: str  # The attribute's full, dotted name.
    place: tuple[int, object]  # The id of the owner's `__dict__`, and the key in it.
    parent: "AttributeSpan | None"  # The span in which the walk found the owner.
    start: WalkPosition
    end: WalkPosition


def innermost(spans: list[AttributeSpan], field: str, length: int) -> list[AttributeSpan | None]:
    """For each item of the walk's list that `field` names, return the innermost span that it lies in."""
    around: list[AttributeSpan | None] = [None] * length
    for span in spans:  # Outer ones come first.
        start, end = getattr(span.start, field), getattr(span.end, field)
        around[start:end] = [span] * (end - start)
    return around


def outside(items: Sequence[T], spans: list[AttributeSpan], field: str) -> list[T]:
    """Return the items of the walk's list `field` that lie in none of these spans, which are disjoint and in order."""
    kept: list[T] = []
    position = 0
    for span in spans:
        kept += items[position : getattr(span.start, field)]
        position = getattr(span.end, field)
    return [*kept, *items[position:]]
