"""The conditions that a graph assumes of its symbolic sizes, and a solver for the equations among them.

A condition is a guard: the graph is valid only for calls whose sizes meet it. Solving the equations lets sizes that
must be equal, such as the batch sizes of two arguments, be written in one form. The terms are those of `sizes.py`.
"""

import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from shardwise.ir.layout.sizes import Applied, Atom, Size, Sizes, Symbol, applied, common_factor, quotient, seen


class Condition(NamedTuple):
    """A comparison of symbolic sizes that must be true for a graph to be valid."""

    test: Size  # A comparison.
    source: str = ""  # The line, or the stage, that assumes it.

    @property
    def relation(self) -> Applied:
        """The comparison's operator and its two sides."""
        relation = self.test.atoms[0]
        assert type(relation) is Applied
        return relation

    def holds(self, sizes: Sizes) -> bool:
        """Whether it is true for one call's sizes. It is not if it cannot be evaluated, as after a division by zero."""
        try:
            return bool(self.test.at(sizes))
        except (ArithmeticError, ValueError):
            return False


def broken(conditions: Iterable[Condition], sizes: Sizes) -> Condition | None:
    """Return the first condition that does not hold for these sizes, or None."""
    return next((condition for condition in conditions if not condition.holds(sizes)), None)


def distinct(conditions: Iterable[Condition]) -> list[Condition]:
    """Return the conditions without repeats. Of those with the same test, the first is kept."""
    first: dict[Size, Condition] = {}
    for condition in conditions:
        first.setdefault(condition.test, condition)
    return list(first.values())


def equated(first: Any, second: Any, source: str) -> list[Condition]:
    """Return the condition that two sizes are equal, in a list.

    The list is empty if they have the same form already, or if they were not equal in the traced call.
    """
    if first != second and seen(first) == seen(second):
        return [Condition(applied("==", first, second), source)]
    return []


def replaced(size: Any, replacements: Mapping[Atom, Any]) -> Any:
    """Substitute other sizes for some atoms of a size, at any depth. A plain number is returned as it is."""

    def value_of(atom: Atom) -> Any:
        if atom in replacements or type(atom) is not Applied:
            return replacements.get(atom, Size.of(atom))
        if isinstance(atom.operands[0], str):  # A float constant.
            return float(atom.operands[0].strip("'"))
        return applied(atom.function, *(replaced(operand, replacements) for operand in atom.operands))

    if type(size) is not Size or replacements.keys().isdisjoint(size.atoms):
        return size
    return size.mapped(value_of)


def renamed(size: Size, symbols: Mapping[str, Symbol]) -> Any:
    """Replace each symbol of the size with the one that `symbols` has under its name, if any."""
    return replaced(size, {old: Size.of(symbols.get(old.name, old)) for old in size.symbols})


def sharing_bounds(symbols: Mapping[str, Symbol], conditions: Iterable[Condition]) -> dict[str, Symbol]:
    """Give symbols that the conditions equate the largest of their planned values.

    A graph keeps only one of several equal symbols, and must be planned for a bound on any of them.
    """
    shared = dict(symbols)
    equal = [condition.relation.operands for condition in conditions if condition.relation.function == "=="]
    for sides in equal * 2:  # Twice, for chains of them.
        if all(str(side) in shared for side in sides):
            most = max(shared[str(side)].planned for side in sides)
            shared |= {str(side): shared[str(side)]._replace(planned=most) for side in sides}
    return shared


class Equations:
    """Solves the equations among some conditions, by expressing atoms in terms of others.

    Call it with a size to get that size's canonical form, which is the same for sizes that the equations make equal.
    """

    def __init__(self) -> None:
        self.conditions: list[Condition] = []  # All that were given, and what solving them assumed besides.
        self._solved: list[tuple[Atom, Any]] = []  # Each eliminated atom with its value, to be substituted in order.

    def __call__(self, size: Any) -> Any:
        for atom, value in self._solved:
            size = replaced(size, {atom: value})
        return size

    def assume(self, conditions: Iterable[Condition], must_solve: bool = False) -> bool:
        """Add the conditions and solve their equations. Return whether that changed the form of any size.

        With `must_solve`, an equation that has no general solution is met by assuming more: that symbols which were
        equal in the traced call always are, or that a symbol always has its traced value.
        """
        count = len(self._solved)
        for condition in conditions:
            self.conditions.append(condition)
            function, sides = condition.relation
            while function == "==" and type(difference := self(sides[0] - sides[1])) is Size:
                solution = _exact_solution(difference) or _likely_solution(difference, must_solve)
                if solution is None:
                    break
                self._solved.append(solution)
                atom, value = solution
                self.conditions += equated(Size.of(atom), value, condition.source)
        self.conditions = distinct(self.conditions)
        return len(self._solved) > count


def fixes_a_size(conditions: Collection[Condition]) -> bool:
    """Whether the conditions leave some symbol only one possible value."""
    equations = Equations()
    equations.assume(conditions)
    return any(type(equations(Size.of(s))) is int for condition in conditions for s in condition.test.symbols)


def _exact_solution(difference: Size) -> tuple[Atom, Any] | None:
    """Solve `difference == 0` for one atom, and return the atom with its value. Return None if none can be isolated."""
    if type(seen(difference)) is not int:
        return None
    factor = common_factor(difference)
    if seen(factor):
        difference = quotient(difference, factor)
    for atom in [*sorted(difference.symbols, key=_staying_power), *difference.atoms]:
        coefficient = difference.terms.get((atom,), 0)
        if abs(coefficient) == 1 and sum(atom in term for term in difference.terms) == 1:
            value = Size.of(atom) - difference * coefficient
            # The value may contain the atom only if substituting it again changes nothing, as in s = 2 * (s // 2).
            if type(value) is int or atom not in value.atoms or replaced(value, {atom: value}) is value:
                return atom, value
    return None


def _likely_solution(difference: Size, must_solve: bool) -> tuple[Atom, Any] | None:
    """Choose a stronger assumption that held in the traced call, as an atom and its value.

    The best is that the same dimension of two tensors has one size. Without `must_solve`, only that is tried, and only
    if such assumptions solve the equation.
    """
    symbols = sorted(difference.symbols, key=_staying_power)
    equal = [(symbol, other) for symbol, other in itertools.combinations(symbols, 2) if symbol.seen == other.seen]
    alike: dict[Atom, Size] = {symbol: Size.of(other) for symbol, other in equal if symbol.dim == other.dim}
    if alike and (must_solve or replaced(difference, alike) == 0):
        return next(iter(alike.items()))
    if not must_solve:
        return None
    if equal:
        symbol, other = equal[0]
        return symbol, Size.of(other)
    return symbols[0], symbols[0].seen


def _staying_power(symbol: Symbol) -> tuple[bool, int]:
    """A sort key that puts first the symbols to eliminate: strides before sizes, and later ones before earlier."""
    return symbol.name[0] == "s", -int(symbol.name[1:])
