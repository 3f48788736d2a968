"""Symbolic sizes, for shapes that vary from call to call: polynomials with integer coefficients, in one normal form.

A polynomial's variables are *atoms*. An atom is a `Symbol`, or an `Applied` function of other sizes, such as a floor
division. A size has two values besides that of each call: the one *seen* in the call that was traced, and the *planned*
one, at which plans are priced.

Two sizes are equal, and one divides another, only if that is so for all values of the symbols. Ordering is by the
planned values, so it may guide a choice but proves nothing. A `Size` is not an int on purpose: code that needs its
value fails, and does not silently get that of one call. Most functions here take plain numbers too.
"""

import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache, reduce
from types import CodeType, MappingProxyType
from typing import Any, NamedTuple

from shardwise.trees import leaves, maker_of

Sizes = Mapping[str, int]  # One call's value of each symbol, by name.
FIXED: Sizes = MappingProxyType({})  # For a graph that has no symbols.
SLOT_PREFIX = "n"  # Begins the name of a symbol that is no size, but a slot of a cache in code that layers share.

# The operators and functions that an `Applied` may name.
INFIX: dict[str, Callable[..., Any]] = {
    "//": operator.floordiv,
    "/": operator.truediv,
    "**": operator.pow,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (max, min, abs, float, round, math.floor, math.ceil, math.trunc)},
    "piece": lambda size, ranks: -(-size // ranks),
    "sqrt": math.sqrt,
    "either": lambda *conditions: any(conditions),
    "both": lambda *conditions: all(conditions),
}
_SCOPE = {"__builtins__": {}, **FUNCTIONS}


class Symbol(NamedTuple):
    """A size or stride that varies from call to call."""

    name: str  # "s21" is the size of dimension 1 of a call's tensor 2, and "t21" its stride. "r1" is unbacked.
    seen: int  # In the call that was traced.
    planned: int  # Its bound, or else a large value that was seen.

    @property
    def dim(self) -> int:
        """The dimension of its tensor that it belongs to."""
        return int(self.name[-1])

    @property
    def is_late(self) -> bool:
        """Whether it is an unbacked size, which only the run finds, such as the rows for this rank's experts."""
        return self.name[0] == "r"

    def __str__(self) -> str:
        return self.name


class Applied(NamedTuple):
    """A function of sizes that is not a polynomial. Arithmetic on sizes treats it as one more variable."""

    function: str
    operands: tuple[Any, ...]

    def __str__(self) -> str:
        if self.function not in INFIX:
            return f"{self.function}({', '.join(map(str, self.operands))})"
        operands = [text if text.isalnum() else f"({text})" for text in map(str, self.operands)]
        return "(" + f" {self.function} ".join(operands) + ")"


Atom = Symbol | Applied
Terms = dict[tuple[Atom, ...], int]  # The coefficient of each product of atoms.


class Size:
    """A polynomial in atoms, with Python's arithmetic operators.

    Equal sizes are one object, so `==` and `hash` go by identity. A result that is constant is a plain number instead.
    """

    terms: Terms

    @staticmethod
    def of(atom: Atom) -> "Size":
        """Return the size that consists of this one atom."""
        size: Size = _sum({(atom,): 1})
        return size

    def mapped(self, value_of: Callable[[Any], Any]) -> Any:
        """Evaluate the polynomial with `value_of(atom)` for each atom. The values may be anything with + and *."""

        def product(atoms: tuple[Atom, ...], coefficient: int) -> Any:
            factors = [value_of(atom) for atom in atoms]
            if coefficient != 1 or not atoms:
                factors.append(coefficient)
            return reduce(operator.mul, factors)

        return reduce(operator.add, itertools.starmap(product, self.terms.items()))

    def at(self, sizes: Sizes) -> Any:
        """Return the value for one call's sizes."""
        return eval(self._code, _SCOPE, sizes)  # The text is always made by `__repr__`, never read from a file.

    @cached_property
    def atoms(self) -> tuple[Atom, ...]:
        """Its atoms, each once, including those inside the operands of others."""
        own = [atom for atoms in self.terms for atom in atoms]
        inner = [x for atom in own if type(atom) is Applied for x in atom.operands if type(x) is Size]
        return tuple(dict.fromkeys([*own, *(atom for size in inner for atom in size.atoms)]))

    @cached_property
    def symbols(self) -> list[Symbol]:
        return [atom for atom in self.atoms if type(atom) is Symbol]

    @cached_property
    def seen(self) -> Any:
        return self.at({symbol.name: symbol.seen for symbol in self.symbols})

    @cached_property
    def planned(self) -> Any:
        return self.at({symbol.name: symbol.planned for symbol in self.symbols})

    @cached_property
    def _code(self) -> CodeType:
        return compile(repr(self), "<a size>", "eval")

    @cached_property
    def _text(self) -> str:
        terms = []
        for atoms, coefficient in self.terms.items():
            factors = [str(atom) for atom in atoms]
            if coefficient != 1 or not atoms:
                factors.insert(0, str(coefficient))
            terms.append("*".join(factors))
        return " + ".join(terms).replace("+ -", "- ").replace("- 1*", "- ")

    def __repr__(self) -> str:
        return self._text

    def __reduce__(self) -> Any:
        return _sum, (self.terms,)

    def __add__(self, other: object) -> Any:
        return _added(self, other) if type(other) in _NUMBERS else NotImplemented

    def __mul__(self, other: object) -> Any:
        return _multiplied(self, other) if type(other) in _NUMBERS else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: object) -> Any:
        return -self + other

    def __floordiv__(self, other: object) -> Any:
        return _floor_divided(self, other) if type(other) in (int, Size) else NotImplemented

    def __rfloordiv__(self, other: object) -> Any:
        return _floor_divided(other, self) if type(other) is int else NotImplemented

    def __mod__(self, other: object) -> Any:
        return self - self // other * other

    def __rmod__(self, other: object) -> Any:
        return other - other // self * self

    def __truediv__(self, other: object) -> Any:
        return applied("/", self, other)

    def __rtruediv__(self, other: object) -> Any:
        return applied("/", other, self)

    def __pow__(self, other: object) -> Any:
        return math.prod([self] * other) if type(other) is int and other >= 0 else applied("**", self, other)

    # Ties go by the text, so that every rank sorts alike.
    def __lt__(self, other: object) -> bool:
        return (self.planned, repr(self)) < (planned(other), repr(other))

    def __gt__(self, other: object) -> bool:
        return (self.planned, repr(self)) > (planned(other), repr(other))

    def __le__(self, other: object) -> bool:
        return bool(self.planned <= planned(other))

    def __ge__(self, other: object) -> bool:
        return bool(self.planned >= planned(other))


_NUMBERS = (int, bool, float, Size)
_known: weakref.WeakValueDictionary[object, Size] = weakref.WeakValueDictionary()  # The one object for each polynomial.
_remembered = lru_cache(maxsize=1 << 14, typed=True)


def planned(size: Any) -> Any:
    """Return the value at which plans are priced."""
    return size.planned if type(size) is Size else size


def seen(size: Any) -> Any:
    """Return the value that the size had in the traced call."""
    return size.seen if type(size) is Size else size


def elements(shape: tuple[int, ...]) -> int:
    """Return the number of elements in a shape, at the planned values of its symbols."""
    count = math.prod(shape)
    return count if type(count) is int else max(planned(count), 0)


def applied(function: str, *operands: Any) -> Any:
    """Apply the function that `INFIX` or `FUNCTIONS` has under this name. The result is symbolic if an operand is."""
    if Size not in map(type, operands):
        return (INFIX.get(function) or FUNCTIONS[function])(*operands)
    if function == "//":
        return operands[0] // operands[1]
    if function == "piece" and (exact := quotient(*operands)) is not None:
        return exact
    if function in ("min", "max"):  # The order of their operands must not make two sizes differ.
        operands = tuple(sorted(operands, key=str))
    return Size.of(Applied(function, tuple(_sum(_terms(operand)) for operand in operands)))


def piece(size: int, ranks: int) -> int:
    """Divide a size among `ranks`, rounding up. This is the length that each rank holds, padding included."""
    length: int = applied("piece", size, ranks)
    return length


@_remembered
def quotient(dividend: Any, divisor: Any) -> Any:
    """Divide two sizes by polynomial long division. Return None unless there is no remainder."""
    if divisor == 0:
        return None
    leading, factor = next(iter(_terms(divisor).items()))
    found = 0
    while dividend != 0:
        atoms, count = next(iter(_terms(dividend).items()))
        if count % factor or any(atoms.count(atom) < leading.count(atom) for atom in leading):
            return None
        rest = list(atoms)
        for atom in leading:
            rest.remove(atom)
        term = _sum({tuple(rest): count // factor})
        found += term
        dividend -= term * divisor
    return found


def gcd(*sizes: int) -> int:
    """Return the greatest common divisor. For symbolic sizes it is a common divisor, and nearly always the greatest."""
    return reduce(_gcd, sizes) if Size in map(type, sizes) else math.gcd(*sizes)


def common_factor(size: Any) -> Any:
    """Return the largest product of a number and atoms that divides every term of the size."""
    terms = _terms(size)
    shared: list[Atom] = []
    for atom in dict.fromkeys(next(iter(terms))):
        power = min(term.count(atom) for term in terms)
        shared += [atom] * power
    return _sum({tuple(shared): math.gcd(*terms.values())})


def map_sizes(tree: Any, convert: Callable[[Any], Any], kinds: type | tuple[type, ...] = Size) -> Any:
    """Apply `convert` to each `Size`, or each instance of `kinds`, in nested lists, dicts and tuples, named ones too.

    The tree may be a shape, a type, a layout or a call's arguments. A list or tuple with no change is not copied.
    """
    if isinstance(tree, kinds):
        return convert(tree)
    if isinstance(tree, (list, tuple)):
        items = [item if type(item) is int else map_sizes(item, convert, kinds) for item in tree]
        if all(map(operator.is_, items, tree)):
            return tree
        if hasattr(tree, "_fields") or type(tree) is list:
            return maker_of(type(tree))(items)
        return tuple(items)  # Also for a `torch.Size`, which could not hold every result.
    if type(tree) is dict:
        return {key: map_sizes(item, convert, kinds) for key, item in tree.items()}
    return tree


def at(tree: Any, sizes: Sizes) -> Any:
    """Return the tree with one call's numbers in place of its symbolic sizes."""
    return map_sizes(tree, lambda size: size.at(sizes)) if sizes else tree


def sizes_in(tree: object) -> Iterator[Size]:
    return (leaf for leaf in leaves(tree) if type(leaf) is Size)


@_remembered
def _gcd(first: Any, second: Any) -> Any:
    """Return a common divisor of two sizes, with the sign that makes it positive in the traced call."""
    if first == 0 or second == 0:
        found = first + second
        return found if seen(found) > 0 else -found
    # Each size is a single product times a rest. A rest counts only if it divides the other rest.
    factors = common_factor(first), common_factor(second)
    rests = [quotient(size, factor) for size, factor in zip((first, second), factors, strict=True)]
    rest = next((a for a, b in (rests, rests[::-1]) if quotient(b, a) is not None), 1)
    (own, count), (other, other_count) = (next(iter(_terms(factor).items())) for factor in factors)
    shared: list[Atom] = []
    for atom in dict.fromkeys(own):
        shared += [atom] * min(own.count(atom), other.count(atom))
    return _gcd(_sum({tuple(shared): math.gcd(count, other_count)}) * rest, 0)


@_remembered
def _floor_divided(dividend: Any, divisor: Any) -> Any:
    """Return `dividend // divisor`, simplified so that equal quotients tend to get one form."""
    if (exact := quotient(dividend, divisor)) is not None:
        return exact
    if type(divisor) is not int or divisor <= 0:
        return Size.of(Applied("//", (dividend, divisor)))
    # Take out the multiples of the divisor: (5*s + 3) // 2 is 2*s + 1 + (s + 1) // 2.
    whole = _sum({atoms: count // divisor for atoms, count in dividend.terms.items()})
    rest = dividend - whole * divisor
    if type(rest) is int:
        return whole
    # Cancel a factor of the divisor and of all terms that vary: (2*s + 1) // 4 is s // 2.
    varying = {atoms: count for atoms, count in rest.terms.items() if atoms}
    shared = math.gcd(divisor, *varying.values())
    if shared > 1:
        return whole + _sum({atoms: count // shared for atoms, count in rest.terms.items()}) // (divisor // shared)
    # Merge nested divisions: (s // 2 + t) // 3 is (s + 2*t) // 6.
    for (inner, *others), count in varying.items():
        is_division = type(inner) is Applied and inner.function == "//" and type(inner.operands[1]) is int
        if is_division and count == 1 and not others and inner.operands[1] > 0:
            above, below = inner.operands
            return whole + (above + (rest - Size.of(inner)) * below) // (below * divisor)
    return whole + Size.of(Applied("//", (rest, divisor)))


@_remembered
def _added(first: Size, second: Any) -> Any:
    terms = dict(first.terms)
    for atoms, count in _terms(second).items():
        terms[atoms] = terms.get(atoms, 0) + count
    return _sum(terms)


@_remembered
def _multiplied(first: Size, second: Any) -> Any:
    terms: Terms = {}
    for own, count in first.terms.items():
        for other, other_count in _terms(second).items():
            atoms = tuple(sorted(own + other, key=str))
            terms[atoms] = terms.get(atoms, 0) + count * other_count
    return _sum(terms)


def _terms(size: Any) -> Terms:
    """Return the terms of a size or a number. A float becomes an atom, since coefficients are ints."""
    if type(size) is Size:
        return size.terms
    if type(size) is float:
        constant = Applied("float", (repr(repr(size)),))  # It prints as, say, float('0.5').
        return {(constant,): 1}
    return {(): int(size)}


def _sum(terms: Terms) -> Any:
    """Return the one `Size` with these terms, or an int if they are constant. Pickles name this function.

    The terms are kept with the highest degree first, an order that long division needs.
    """
    ordered = sorted((term for term in terms.items() if term[1]), key=lambda t: (-len(t[0]), list(map(str, t[0]))))
    if not ordered or not ordered[0][0]:
        return terms.get((), 0)
    made = Size()
    made.terms = dict(ordered)
    return _known.setdefault(tuple(ordered), made)
