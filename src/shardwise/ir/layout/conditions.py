"""What a graph assumes of its symbolic sizes, and using the equations among that to give equal sizes one form."""

import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from shardwise.ir.layout.sizes import Applied, Atom, Size, Sizes, Symbol, applied, common_factor, quotient, seen


class Condition(NamedTuple):
    test: Size  # A comparison.
    source: str = ""  # The line, or the stage, that assumes it.

    @property
    def relation(self) -> Applied:
        relation = self.test.atoms[0]
        assert type(relation) is Applied
        return relation

    def holds(self, sizes: Sizes) -> bool:
        try:
            return bool(self.test.at(sizes))
        except (ArithmeticError, ValueError):
            return False


def broken(conditions: Iterable[Condition], sizes: Sizes) -> Condition | None:
    return next((condition for condition in conditions if not condition.holds(sizes)), None)


def distinct(conditions: Iterable[Condition]) -> list[Condition]:
    first: dict[Size, Condition] = {}
    for condition in conditions:
        first.setdefault(condition.test, condition)
    return list(first.values())


def equated(first: Any, second: Any, source: str) -> list[Condition]:
    """For sizes that must be equal, and are so in the traced call."""
    return [Condition(applied("==", first, second), source)] if first != second and seen(first) == seen(second) else []


def replaced(size: Any, replacements: Mapping[Atom, Any]) -> Any:
    def value_of(atom: Atom) -> Any:
        if atom in replacements or type(atom) is not Applied:
            return replacements.get(atom, Size.of(atom))
        if isinstance(atom.operands[0], str):  # A float constant.
            return float(atom.operands[0].strip("'"))
        return applied(atom.function, *(replaced(operand, replacements) for operand in atom.operands))

    return size.mapped(value_of) if type(size) is Size and not replacements.keys().isdisjoint(size.atoms) else size


def renamed(size: Size, symbols: Mapping[str, Symbol]) -> Any:
    """With these symbols in place of those of the same names."""
    return replaced(size, {old: Size.of(symbols.get(old.name, old)) for old in size.symbols})


def sharing_bounds(symbols: Mapping[str, Symbol], conditions: Iterable[Condition]) -> dict[str, Symbol]:
    """A graph has only one of several equal symbols, and must be planned for a bound on any of them."""
    shared = dict(symbols)
    equal = [condition.relation.operands for condition in conditions if condition.relation.function == "=="]
    for sides in equal * 2:  # Twice, for chains of them.
        if all(str(side) in shared for side in sides):
            most = max(shared[str(side)].planned for side in sides)
            shared |= {str(side): shared[str(side)]._replace(planned=most) for side in sides}
    return shared


class Equations:
    """Called with a size, it gives the form that every size has which the equations make equal to it."""

    def __init__(self) -> None:
        self.conditions: list[Condition] = []  # All that were given, and what solving them assumed besides.
        self._solved: list[tuple[Atom, Any]] = []

    def __call__(self, size: Any) -> Any:
        for atom, value in self._solved:
            size = replaced(size, {atom: value})
        return size

    def assume(self, conditions: Iterable[Condition], must_solve: bool = False) -> bool:
        """Gives whether any size has another form now. If it `must_solve` them, it may fix symbols at their values."""
        count = len(self._solved)
        for condition in conditions:
            self.conditions.append(condition)
            function, sides = condition.relation
            while function == "==" and type(difference := self(sides[0] - sides[1])) is Size:
                if not (found := _exact_solution(difference) or _likely_solution(difference, must_solve)):
                    break
                self._solved.append(found)
                self.conditions += equated(Size.of(found[0]), found[1], condition.source)
        self.conditions = distinct(self.conditions)
        return len(self._solved) > count


def fixes_a_size(conditions: Collection[Condition]) -> bool:
    equations = Equations()
    equations.assume(conditions)
    return any(type(equations(Size.of(s))) is int for condition in conditions for s in condition.test.symbols)


def _exact_solution(difference: Size) -> tuple[Atom, Any] | None:
    """An atom, and the value that it has if `difference` is zero."""
    if type(seen(difference)) is not int:
        return None
    if seen(factor := common_factor(difference)):
        difference = quotient(difference, factor)
    for atom in [*sorted(difference.symbols, key=_staying_power), *difference.atoms]:
        if abs(count := difference.terms.get((atom,), 0)) == 1 and sum(atom in t for t in difference.terms) == 1:
            value = Size.of(atom) - difference * count
            # Only a multiple may be made of the atom itself, as in s = 2 * (s // 2).
            if type(value) is int or atom not in value.atoms or replaced(value, {atom: value}) is value:
                return atom, value
    return None


def _likely_solution(difference: Size, must_solve: bool) -> tuple[Atom, Any] | None:
    """A stronger assumption that held in the trace: best, that the same dimension of two tensors is one size."""
    symbols = sorted(difference.symbols, key=_staying_power)
    equal = [(symbol, other) for symbol, other in itertools.combinations(symbols, 2) if symbol.seen == other.seen]
    alike: dict[Atom, Size] = {symbol: Size.of(other) for symbol, other in equal if symbol.dim == other.dim}
    if alike and (must_solve or replaced(difference, alike) == 0):
        return next(iter(alike.items()))
    if must_solve:
        return (equal[0][0], Size.of(equal[0][1])) if equal else (symbols[0], symbols[0].seen)
    return None


def _staying_power(symbol: Symbol) -> tuple[bool, int]:
    """Of equal symbols, the one that stays is a size and no stride, and then the first."""
    return symbol.name[0] == "s", -int(symbol.name[1:])
