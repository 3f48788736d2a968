"""The search as arrays, and ways to make it smaller. Nothing here knows of tensors."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Reader(NamedTuple):
    variable: int
    states: np.ndarray  # For each choice of the variable, a row or column of a link's matrix.


class Link(NamedTuple):
    """A value with one maker and some readers. Each distinct column that the readers ask for is paid for once."""

    maker: Reader
    readers: tuple[Reader, ...]
    matrix: np.ndarray
    weight: float = 1

    def pairs(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each reader, the rows and columns of the matrix that it and the maker can meet at."""
        found = []
        for reader in self.readers:
            meets = np.zeros(self.matrix.shape, dtype=bool)
            same = reader.variable == self.maker.variable
            meets[self.maker.states if same else self.maker.states[:, None], reader.states] = True
            rows, columns = np.nonzero(meets & np.isfinite(self.matrix))
            found.append((rows, columns))
        return found


class Problem(NamedTuple):
    """Pick one choice for each variable. Choice 0 for all of them is always allowed."""

    own: list[np.ndarray]
    links: list[Link]

    def cost(self, choices: Sequence[int]) -> float:
        total = sum(float(costs[choice]) for costs, choice in zip(self.own, choices, strict=True))
        for maker, readers, matrix, weight in self.links:
            row = matrix[maker.states[choices[maker.variable]]]
            total += weight * sum(row[column] for column in {r.states[choices[r.variable]] for r in readers})
        return total

    @property
    def size(self) -> int:
        """About how many columns its linear program has."""
        return sum(len(link.matrix) * len(set(reader.states)) for link in self.links for reader in link.readers)


def simplified(problem: Problem) -> Problem:
    """The same problem without readers that cost nothing, links within one variable, or repeated links."""
    own = [costs.copy() for costs in problem.own]
    merged: dict[Any, Link] = {}
    for link in problem.links:
        maker, readers, matrix, weight = link
        distinct = {(reader.variable, id(reader.states)): reader for reader in readers}
        readers = tuple(reader for reader in distinct.values() if not _is_free(link, reader))
        varying = {end.variable for end in (maker, *readers) if len(end.states) > 1}
        if readers and len(varying) < 2:
            variable = varying.pop() if varying else maker.variable
            asked = np.zeros((len(own[variable]), matrix.shape[1]), dtype=bool)
            for reader in readers:
                asked[np.arange(len(asked)), reader.states] = True
            own[variable] += weight * np.where(asked, matrix[maker.states], 0).sum(axis=1)
        elif readers:
            key = (id(matrix), *((end.variable, id(end.states)) for end in (maker, *readers)))
            merged[key] = Link(maker, readers, matrix, weight + (merged[key].weight if key in merged else 0))
    return Problem(own, list(merged.values()))


def _is_free(link: Link, reader: Reader) -> bool:
    return reader.variable == link.maker.variable and not link.matrix[link.maker.states, reader.states].any()


def repeated_classes(problem: Problem, rounds: int, period: int) -> list[int]:
    """A class for each variable. Those that look alike out to `rounds` links away, as in repeated layers, share one.

    With a period of 2, every other one of them does, so that a chain of equal layers can still alternate.
    """
    colours = _numbered([(len(costs), np.float32(costs).tobytes()) for costs in problem.own])
    for _ in range(rounds):
        seen: list[set[Any]] = [set() for _ in colours]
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


def folded(problem: Problem, classes: list[int]) -> Problem:
    """The problem in which all variables of a class must choose alike."""
    own: dict[int, np.ndarray] = {}
    for group, costs in zip(classes, problem.own, strict=True):
        own[group] = own.get(group, 0) + costs

    def renamed(end: Reader) -> Reader:
        return Reader(classes[end.variable], end.states)

    links = [
        link._replace(maker=renamed(link.maker), readers=tuple(map(renamed, link.readers))) for link in problem.links
    ]
    return simplified(Problem(list(own.values()), links))


def _numbered(keys: list[Any]) -> list[int]:
    numbers: dict[Any, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]
