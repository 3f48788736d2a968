"""Reading the user's pins, and listing the meshes that the search tries.

A pin fixes the layout of the inputs whose names match a pattern, as in `{"model.*.weight": "S0"}`.
"""

import difflib
import fnmatch
import math
from collections.abc import Iterator, Mapping

from shardwise.compiler.search.task import Task
from shardwise.errors import PlanError
from shardwise.ir.layout.layout import Layout
from shardwise.ir.layout.mesh import Mesh
from shardwise.ir.layout.text import layout_entries, parse_layout
from shardwise.ir.roles import Role


def pinned_axes(pins: Mapping[str, str]) -> int | None:
    """Check that the pins can be read, and return how many mesh axes they describe, or None if there are no pins."""
    counts: dict[int, str] = {}
    for pattern, text in pins.items():
        if not isinstance(pattern, str) or not isinstance(text, str):
            raise PlanError(f'the pin {pattern!r}: {text!r} must be two strings, such as "model.*.weight": "S0"')
        try:
            counts.setdefault(len(layout_entries(text)), pattern)
        except ValueError as error:
            raise PlanError(f"the pin {pattern!r}: {text!r} cannot be read: {error}") from None
    if len(counts) > 1:
        found = " and ".join(f"{pattern!r} has {count}" for count, pattern in counts.items())
        raise PlanError(f"every pin needs one entry for each mesh axis, but {found}. Write R for an unsplit axis.")
    return next(iter(counts), None)


def pinned_layouts(task: Task, mesh: Mesh) -> dict[int, Layout]:
    """Return the layout of each pinned input, by index. The last pin that matches any name of an input decides."""
    names = {
        name: index
        for index, input in enumerate(task.inputs)
        if input.role not in (Role.NUMBER, Role.RANDOM_KEY) and input.gradient_of is None
        for name in (input.name, *input.aliases)
    }
    chosen: dict[int, str] = {}
    for pattern in task.pins:
        matches = [pattern] if pattern in names else [name for name in names if fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            nearest = difflib.get_close_matches(pattern, names, n=4, cutoff=0) or ["(there are none)"]
            raise PlanError(f"the pin {pattern!r} matches no tensor. The nearest names are {', '.join(nearest)}.")
        # A glob that was meant for a parameter also fits the names of its gradient and state, which follow it anyway.
        own = [name for name in matches if task.inputs[names[name]].role is not Role.COMPANION]
        chosen.update({names[name]: pattern for name in own or matches})
    layouts = {}
    for index, pattern in chosen.items():
        try:
            layouts[index] = parse_layout(task.pins[pattern], task.graph.inputs[index].shape, mesh)
        except ValueError as error:
            pin = f"{pattern!r}: {task.pins[pattern]!r}"
            raise PlanError(f"the pin {pin} does not fit {task.inputs[index].name}: {error}") from None
    return layouts


def candidate_meshes(ranks: int, axes: int | None) -> list[Mesh]:
    """List the meshes to try for so many ranks: those with `axes` axes, or with one or two if that is None."""
    if axes is None:
        return [Mesh(ranks), *(Mesh(*shape) for shape in _factorings(ranks, 2) if 1 not in shape)]
    shapes = list(_factorings(ranks, axes))
    fewest_unused = min(shape.count(1) for shape in shapes)
    return [Mesh(*shape) for shape in shapes if shape.count(1) == fewest_unused]


def _factorings(number: int, count: int) -> Iterator[tuple[int, ...]]:
    """Yield every way to write `number` as a product of `count` factors, with the largest first factor first."""
    if count == 1:
        yield (number,)
        return
    small = [first for first in range(1, math.isqrt(number) + 1) if number % first == 0]
    for first in sorted({*small, *(number // first for first in small)}, reverse=True):
        for rest in _factorings(number // first, count - 1):
            yield (first, *rest)
