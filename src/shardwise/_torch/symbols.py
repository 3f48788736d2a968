"""Converting between our symbolic sizes and torch's `SymInt`s, and collecting what torch has assumed about them.

Our graphs use polynomials of our own (`ir/layout/sizes.py`). Torch's symbols are used only while torch computes shapes,
in a trace or in Inductor. Each guard that torch adds meanwhile comes back as a `Condition`.
"""

import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, reduce
from typing import Any

import torch

from shardwise._torch.patching import patch_for_process
from shardwise.ir.layout.conditions import Condition, distinct, equated
from shardwise.ir.layout.sizes import INFIX, Applied, Atom, Size, applied, map_sizes, seen
from shardwise.source import is_user_file

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_TRACED: dict[str, Callable[..., Any]] = INFIX | {
    **{"max": torch.sym_max, "min": torch.sym_min, "float": torch.sym_float, "sqrt": torch.sym_sqrt, "abs": abs},
    **{"round": round, "floor": math.floor, "ceil": math.ceil, "trunc": math.trunc},
}
# By the name of sympy's class.
_OURS = {
    **{"FloorDiv": "//", "CleanDiv": "//", "IntTrueDiv": "/", "FloatTrueDiv": "/", "FloatPow": "**"},
    **{"Max": "max", "Min": "min", "Abs": "abs", "ToFloat": "float", "OpaqueUnaryFn_sqrt": "sqrt"},
    **{"RoundToInt": "round", "FloorToInt": "floor", "CeilToInt": "ceil", "TruncToInt": "trunc"},
    **{"Equality": "==", "Unequality": "!=", "StrictLessThan": "<", "LessThan": "<=", "Or": "either", "And": "both"},
}
_MIRRORED = {"StrictGreaterThan": "<", "GreaterThan": "<="}

_current: ContextVar["Symbols"] = ContextVar("symbols")


class Symbols:
    """The torch symbols of one trace, with their `ShapeEnv`. `source` returns the line to blame for a condition.

    The length of a rank's piece of a variable dimension is a symbol of its own, with a value somewhat larger than the
    true one. So the trace always sees padding, and code that is right for any amount of padding is right for none.
    """

    def __init__(self, source: Callable[[], str] = str, for_inductor: bool = False) -> None:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        from shardwise._torch.sym_nodes import NodeTable

        self.env = ShapeEnv(allow_scalar_outputs=for_inductor, allow_dynamic_output_shape_ops=for_inductor)
        self.env.guards = self._guards = _GuardList(source)
        self._slack = 1 if for_inductor else 101  # Inductor tunes its kernels for the sizes that it is shown.
        self._nodes = NodeTable()
        self._theirs: dict[Size, Any] = {}
        self._ours: dict[object, Any] = {}
        self._dimensions: dict[object, Any] = {}
        self._assumed: list[Condition] = []

    def traced(self, tree: Any) -> Any:
        """Replace our sizes in a nested value with torch's symbolic numbers."""
        return map_sizes(tree, self._traced)

    def untraced(self, tree: Any) -> Any:
        """Replace torch's symbolic numbers in a nested value with our sizes.

        A number that we cannot express is specialised to its value.
        """
        return map_sizes(tree, self._untraced, SYMBOLIC)

    def dimension(self, size: Any) -> Any:
        """Return our size for a symbolic dimension, and guard that it is at least 2.

        A dimension that is smaller becomes a constant, since sizes of 0 and 1 behave differently.
        """
        expression = size.node.expr
        if expression not in self._dimensions:
            is_variable = hint_of(size) >= 2 and size >= 2
            self._dimensions[expression] = self._untraced(size) if is_variable else int(size)
        return self._dimensions[expression]

    def conditions(self, only_for_values: bool = False) -> list[Condition]:
        """Return all that torch has assumed about the sizes so far.

        Pass `only_for_values` for code that is right at every size. Torch asks whether two sizes differ, or whether
        there is padding, only to take a shortcut if not. Such answers are then left out, unless it was the user's code
        that asked.
        """
        found = []
        for guard, (source, is_users) in zip(self._guards, self._guards.origins, strict=True):
            for condition in self._conditions(guard.expr, source):
                function, sides = condition.relation
                if is_users or not only_for_values:
                    found.append(condition)
                elif function == "<" and any(map(is_piece, condition.test.atoms)):
                    found.append(Condition(applied("<=", *sides), source))
                elif not _is_inequality(condition.test):
                    found.append(condition)
        for asserted in (entry for entries in self.env.deferred_runtime_asserts.values() for entry in entries):
            found += self._conditions(asserted.expr, "")
        for symbol, value in self.env.replacements.items():
            found += equated(self._size(symbol), self._size(value), "")
        found = [condition for condition in [*self._assumed, *found] if not _is_always_true(condition)]
        for condition in found:
            if not condition.test.seen:
                raise ValueError(f"{condition.source or 'an operator'} needs {condition.test}")
        return distinct(found)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make these the symbols that the function `traced` uses."""
        _choose_convolutions_quietly()
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def _traced(self, size: Size) -> Any:
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        if size in self._theirs:
            return self._theirs[size]
        for unknown in unknowns_in([size]):
            if unknown not in self._theirs:
                hint = unknown.seen
                if is_piece(unknown.atoms[0]):
                    hint += self._slack
                source = ConstantSource(f"size{len(self._theirs)}")
                symbol = self.env.create_symbol(hint, source, dynamic_dim=DimDynamic.DYNAMIC)
                self._theirs[unknown] = self.env.create_symintnode(symbol, hint=hint, source=source)
                self._ours[symbol] = unknown
                if isinstance(number := self._theirs[unknown], torch.SymInt):
                    number.node = self._nodes.share(number.node)
        if size not in self._theirs:
            self._theirs[size] = traced_from(size, self._theirs)
        return self._theirs[size]

    def _untraced(self, number: Any) -> Any:
        if type(number) is torch.SymBool:
            return bool(number)
        try:
            size = self._size(number.node.expr)
        except KeyError:
            return int(number) if type(number) is torch.SymInt else float(number)
        return applied("float", size) if type(number) is torch.SymFloat and type(seen(size)) is not float else size

    def _conditions(self, expression: Any, source: str) -> list[Condition]:
        """Convert one of torch's guards. If we cannot express it, its symbols are fixed at their values."""
        expression = expression.to_nnf(simplify=False)
        if type(expression).__name__ == "And":
            return [condition for part in expression.args for condition in self._conditions(part, source)]
        try:
            tests = [self._size(expression)]
        except KeyError:
            tests = [
                applied("==", size, size.seen) for size in map(self._size, sorted(expression.free_symbols, key=str))
            ]
        return [Condition(test, source) for test in tests if type(test) is Size]

    def _size(self, expression: Any) -> Any:
        """Convert a sympy expression to a size or number of ours, or raise KeyError if there is no such form."""
        if expression not in self._ours:
            kind = type(expression).__name__
            if expression.is_Integer or expression.is_Float:  # Not kept: 2 and 2.0 may be one key.
                return int(expression) if expression.is_Integer else float(expression)
            parts = list(map(self._size, expression.args))
            if kind in ("Add", "Mul"):
                size = reduce(operator.add if kind == "Add" else operator.mul, parts)
            elif kind == "Max" and parts[:1] == [1] and len(parts) == 2 and seen(parts[1]) >= 1:  # As in every stride.
                size = parts[1]
                self._assumed.append(Condition(applied("<=", 1, size)))
            elif kind in ("Mod", "PythonMod"):
                size = parts[0] % parts[1]
            elif kind in ("Pow", "PowByNatural") and type(parts[1]) is int and parts[1] >= 0:
                size = parts[0] ** parts[1]
            else:
                size = applied(_MIRRORED[kind], *parts[::-1]) if kind in _MIRRORED else applied(_OURS[kind], *parts)
            self._ours[expression] = size
        return self._ours[expression]


def traced(tree: Any) -> Any:
    """Replace our sizes in a nested value with the running trace's symbols, for use with its tensors."""
    return map_sizes(tree, lambda size: _current.get().traced(size))


def is_piece(atom: Atom) -> bool:
    """Whether an atom is the length of a rank's piece of a dimension."""
    return type(atom) is Applied and atom.function == "piece"


def hint_of(number: Any) -> Any:
    """Return a symbolic number's value in the traced call, without adding a guard."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def always_holds(test: Any) -> bool:
    """Whether a comparison of sizes is known to be true. It adds no guard."""
    if type(test) is bool:
        return test
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(test)


def unknowns_in(sizes: Iterable[Size]) -> list[Size]:
    """Return the parts of these sizes that are symbols to torch. Compiled code takes their values as inputs."""
    atoms = dict.fromkeys(atom for size in sizes for atom in size.atoms)
    return [Size.of(atom) for atom in atoms if type(atom) is not Applied or is_piece(atom)]


def traced_from(size: Size, unknowns: Mapping[Size, Any]) -> Any:
    """Compute a size from torch's symbols. `unknowns` has the symbol for each of its `unknowns_in`."""

    def value_of(atom: Atom) -> Any:
        if type(atom) is not Applied or is_piece(atom):
            return unknowns[Size.of(atom)]
        if type(atom.operands[0]) is str:
            return float(atom.operands[0].strip("'"))
        return _TRACED[atom.function](*map_sizes(atom.operands, lambda operand: operand.mapped(value_of)))

    return size.mapped(value_of)


@cache
def _choose_convolutions_quietly() -> None:
    """Keep a fake convolution's choice of kernel from adding guards while we trace.

    It asks which kernel would run only to copy that one's memory format, but the answer depends on every size.
    """
    select = torch._C._select_conv_backend

    def quietly(*args: Any, **kwargs: Any) -> Any:
        symbols = _current.get(None)
        if symbols is None:
            return select(*args, **kwargs)
        with symbols.env.suppress_guards():
            return select(*args, **kwargs)

    patch_for_process(torch._C, "_select_conv_backend", quietly)


def _is_always_true(condition: Condition) -> bool:
    function, sides = condition.relation
    return function in ("==", "<=") and sides[0] == sides[1]


def _is_inequality(test: Size) -> bool:
    """Whether a test says that some sizes differ."""
    function, operands = Condition(test).relation
    return function == "!=" or (function == "either" and any(_is_inequality(x) for x in operands if type(x) is Size))


class _GuardList(list[Any]):
    """A `ShapeEnv`'s list of guards. It notes each one's source line, and whether the user's own code made it."""

    def __init__(self, source: Callable[[], str]) -> None:
        self._source, self.origins = source, list[tuple[str, bool]]()

    def append(self, guard: object) -> None:
        frame: Any = sys._getframe(1)
        while frame is not None and frame.f_code not in _TRUTH_TESTS:
            frame = frame.f_back
        while frame is not None and frame.f_code in _TRUTH_TESTS:
            frame = frame.f_back
        super().append(guard)
        self.origins.append((self._source(), frame is not None and is_user_file(frame.f_code.co_filename)))


_TRUTH_TESTS = {kind.__bool__.__code__ for kind in SYMBOLIC}
PLAIN_TYPES: dict[type, type] = dict(zip(SYMBOLIC, (int, float, bool), strict=True))
