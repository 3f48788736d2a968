"""The search's problem as arrays, and ways to make it smaller. Nothing here knows of tensors.

The task is to pick one choice for each variable. A choice has a cost of its own, and links add costs that depend on two
variables. A link stands for a value, with one maker and some readers. Each of those is in a state, in practice a
layout, that its variable's choice decides. Arrays are compared by identity, since equal layers share them.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np


class Endpoint(NamedTuple):
    """The maker or one reader of a link."""

    variable: int
    states: np.ndarray  # For each choice of the variable, the maker's row or the reader's column of the matrix.


class CostLink(NamedTuple):
    """A link between the maker of a value and its readers. Readers that ask for the same column pay for it once."""

    maker: Endpoint
    readers: tuple[Endpoint, ...]
    matrix: np.ndarray  # The cost of going from each state of the maker to each of a reader. It may be infinite.
    weight: float = 1  # How many equal links this one stands for.

    def pairs(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each reader, return the rows and the columns of the finite entries at which it and the maker can meet."""
        found = []
        for reader in self.readers:
            meets = np.zeros(self.matrix.shape, dtype=bool)
            if reader.variable == self.maker.variable:
                meets[self.maker.states, reader.states] = True
            else:
                meets[self.maker.states[:, None], reader.states] = True
            rows, columns = np.nonzero(meets & np.isfinite(self.matrix))
            found.append((rows, columns))
        return found


class Problem(NamedTuple):
    """The costs of all variables' choices. Picking choice 0 for every variable always has a finite cost."""

    own: list[np.ndarray]  # For each variable, the cost of each of its choices.
    links: list[CostLink]

    def cost(self, choices: Sequence[int]) -> float:
        """Return the total cost of picking these choices, one for each variable."""
        total = sum(float(costs[choice]) for costs, choice in zip(self.own, choices, strict=True))
        for maker, readers, matrix, weight in self.links:
            row = matrix[maker.states[choices[maker.variable]]]
            total += weight * sum(row[column] for column in {r.states[choices[r.variable]] for r in readers})
        return total

    @property
    def size(self) -> int:
        """About how many columns its linear program has."""
        return sum(len(link.matrix) * len(set(reader.states)) for link in self.links for reader in link.readers)


def simplify(problem: Problem) -> Problem:
    """Return an equivalent problem without readers that cost nothing, links within one variable, or repeated links."""
    own = [costs.copy() for costs in problem.own]
    merged: dict[Hashable, CostLink] = {}
    for link in problem.links:
        maker, readers, matrix, weight = link
        distinct = {(reader.variable, id(reader.states)): reader for reader in readers}
        readers = tuple(reader for reader in distinct.values() if not _is_free(link, reader))
        varying = {end.variable for end in (maker, *readers) if len(end.states) > 1}
        if not readers:
            continue
        if len(varying) < 2:  # The cost depends on one variable at most, so it becomes part of that one's own.
            variable = varying.pop() if varying else maker.variable
            asked = np.zeros((len(own[variable]), matrix.shape[1]), dtype=bool)
            for reader in readers:
                asked[np.arange(len(asked)), reader.states] = True
            own[variable] += weight * np.where(asked, matrix[maker.states], 0).sum(axis=1)
        else:
            key = (id(matrix), *((end.variable, id(end.states)) for end in (maker, *readers)))
            merged[key] = CostLink(maker, readers, matrix, weight + (merged[key].weight if key in merged else 0))
    return Problem(own, list(merged.values()))


def _is_free(link: CostLink, reader: Endpoint) -> bool:
    """Whether a reader shares the maker's variable, and costs nothing under any of its choices."""
    return reader.variable == link.maker.variable and not link.matrix[link.maker.states, reader.states].any()


def repeated_classes(problem: Problem, rounds: int, period: int) -> list[int]:
    """Give each variable a class. Those that look alike out to `rounds` links away, as in repeated layers, share one.

    With a `period` of 2, such variables fall into two classes in turn, so that a chain of equal layers can still
    alternate between two strategies.
    """
    colours = _numbered([(len(costs), np.float32(costs).tobytes()) for costs in problem.own])
    for _ in range(rounds):
        seen: list[set[Hashable]] = [set() for _ in colours]
        for maker, readers, matrix, _ in problem.links:
            for reader in readers:
                seen[maker.variable].add((0, id(reader.states), matrix.shape, colours[reader.variable]))
                seen[reader.variable].add((1, id(reader.states), matrix.shape, colours[maker.variable]))
        colours = _numbered([(colour, frozenset(near)) for colour, near in zip(colours, seen, strict=True)])
    occurrences: Counter[int] = Counter()
    turns = []
    for colour in colours:
        turns.append((colour, occurrences[colour] % period))
        occurrences[colour] += 1
    return _numbered(turns)


def fold_classes(problem: Problem, classes: list[int]) -> Problem:
    """Return the smaller problem in which all variables of a class must choose alike."""
    own: dict[int, np.ndarray] = {}
    for group, costs in zip(classes, problem.own, strict=True):
        own[group] = own.get(group, 0) + costs

    def renamed(end: Endpoint) -> Endpoint:
        return Endpoint(classes[end.variable], end.states)

    links = [
        link._replace(maker=renamed(link.maker), readers=tuple(map(renamed, link.readers))) for link in problem.links
    ]
    return simplify(Problem(list(own.values()), links))


def _numbered(keys: Sequence[Hashable]) -> list[int]:
    """Replace each key by a number, counting distinct keys in order of appearance."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]
