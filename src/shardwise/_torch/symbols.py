"""Our symbolic sizes as torch's, for tracing, and back; and the conditions that torch's reasoning on them assumed."""

import math
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, reduce
from itertools import product
from typing import Any

import numpy as np
import torch

from shardwise.ir.layout.conditions import Condition, distinct, equated
from shardwise.ir.layout.sizes import INFIX, Applied, Atom, Size, applied, map_sizes, seen
from shardwise.source import is_standard_file, is_user_file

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
    """The symbolic sizes of one trace. `source` gives the line to blame for a condition.

    The length of a rank's piece is a symbol of its own, somewhat more than it truly is. So there is always padding in
    the trace, and what is right for any amount of padding is right for none.
    """

    def __init__(self, source: Callable[[], str] = str, for_inductor: bool = False) -> None:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self.env = ShapeEnv(allow_scalar_outputs=for_inductor, allow_dynamic_output_shape_ops=for_inductor)
        self.env.guards = self._guards = _Guards(source)
        self._slack = 1 if for_inductor else 101  # Inductor tunes its kernels for the sizes that it is shown.
        self._theirs: dict[Size, Any] = {}
        self._ours: dict[object, Any] = {}
        self._assumed: list[Condition] = []

    def traced(self, tree: Any) -> Any:
        return map_sizes(tree, self._traced)

    def untraced(self, tree: Any) -> Any:
        """A number that has no form of ours is fixed at its value."""
        return map_sizes(tree, self._untraced, SYMBOLIC)

    def conditions(self, only_for_values: bool = False) -> list[Condition]:
        """`only_for_values` is for code that is right at every size.

        Torch asks whether sizes differ, or there is any padding, only to take a shortcut if not. So such answers are
        then left out, unless it was the user's code that asked.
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
        _choose_convolutions_quietly()
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def _traced(self, size: Size) -> Any:
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        for unknown in () if size in self._theirs else unknowns_in([size]):
            if unknown not in self._theirs:
                hint = unknown.seen + self._slack * is_piece(unknown.atoms[0])
                source = ConstantSource(f"size{len(self._theirs)}")
                symbol = self.env.create_symbol(hint, source, dynamic_dim=DimDynamic.DYNAMIC)
                self._theirs[unknown] = self.env.create_symintnode(symbol, hint=hint, source=source)
                self._ours[symbol] = unknown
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
        """Raises KeyError for what has no form of ours."""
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
    """Sizes as the running trace has them, for use with its tensors."""
    return map_sizes(tree, lambda size: _current.get().traced(size))


def is_piece(atom: Atom) -> bool:
    return type(atom) is Applied and atom.function == "piece"


def hint_of(number: Any) -> Any:
    """Its value in the traced call, with no condition on it."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def always_holds(test: Any) -> bool:
    """Whether a comparison of sizes is known to be true, with no condition on them."""
    if type(test) is bool:
        return test
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(test)


def unknowns_in(sizes: Iterable[Size]) -> list[Size]:
    """Those that are symbols to torch. Compiled code takes their values."""
    atoms = dict.fromkeys(atom for size in sizes for atom in size.atoms)
    return [Size.of(atom) for atom in atoms if type(atom) is not Applied or is_piece(atom)]


def traced_from(size: Size, unknowns: Mapping[Size, Any]) -> Any:
    """`unknowns` gives torch's symbol for each."""

    def value_of(atom: Atom) -> Any:
        if type(atom) is not Applied or is_piece(atom):
            return unknowns[Size.of(atom)]
        if type(atom.operands[0]) is str:
            return float(atom.operands[0].strip("'"))
        return _TRACED[atom.function](*map_sizes(atom.operands, lambda operand: operand.mapped(value_of)))

    return size.mapped(value_of)


@cache
def _choose_convolutions_quietly() -> None:
    """A fake convolution asks which kernel would run, only to copy its memory format. That depends on every size."""
    select = torch._C._select_conv_backend

    def quietly(*args: Any, **kwargs: Any) -> Any:
        with symbols.env.suppress_guards() if (symbols := _current.get(None)) else nullcontext():
            return select(*args, **kwargs)

    torch._C._select_conv_backend = quietly


def _is_always_true(condition: Condition) -> bool:
    function, sides = condition.relation
    return function in ("==", "<=") and sides[0] == sides[1]


def _is_inequality(test: Size) -> bool:
    function, operands = Condition(test).relation
    return function == "!=" or (function == "either" and any(_is_inequality(x) for x in operands if type(x) is Size))


class _Guards(list[Any]):
    """Notes for each its line, and whether the user's own code made the comparison."""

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


def _may_fail(name: str, first: Any, second: Any) -> bool:
    """Whether Python's operator of that name could raise, or give a complex number. The trace depends on the answer."""
    if name == "pow":
        return not (type(second) is int and second >= 0) and bool(first <= 0)
    return bool(second == 0)


@contextmanager
def passing_for_numbers() -> Iterator[None]:
    """To this thread's code outside torch, a symbolic number is a plain one. What needs its value fixes that.

    Otherwise `isinstance(n, int)` and `f"{n}"` would silently give other results than in eager.
    """
    thread, own_hash = threading.get_ident(), {kind: kind.__hash__ for kind in SYMBOLIC}

    def is_asked_by_the_step() -> bool:
        frame: Any = sys._getframe(2)
        while is_standard_file(frame.f_code.co_filename) and frame.f_back:  # As for `isinstance(n, numbers.Integral)`.
            frame = frame.f_back
        return threading.get_ident() == thread and is_user_file(frame.f_code.co_filename)

    def plain(number: Any) -> Any:
        return PLAIN_TYPES[type(number)](number)

    def attribute(number: Any, name: str) -> Any:
        kind = PLAIN_TYPES[type(number)]
        if name == "__class__" and is_asked_by_the_step():
            return kind
        if name[0] != "_" and hasattr(kind, name) and is_asked_by_the_step():
            return getattr(plain(number), name)
        return object.__getattribute__(number, name)

    def text(number: Any) -> str:
        return repr(plain(number)) if is_asked_by_the_step() else str(number.node.expr)

    def formatted(number: Any, spec: str) -> str:
        return format(plain(number), spec) if spec or is_asked_by_the_step() else str(number.node.expr)

    def hashed(number: Any) -> int:
        return hash(plain(number)) if is_asked_by_the_step() else own_hash[type(number)](number)

    def array(number: Any, *args: Any, **kwargs: Any) -> Any:
        return np.array(plain(number), *args, **kwargs)

    methods = {"__getattribute__": attribute, "__repr__": text, "__format__": formatted, "__hash__": hashed}
    methods["__array__"] = array

    def checked(kind: type, name: str, is_reflected: bool) -> Callable[[Any, Any], Any]:
        """Torch's own operator would never raise, at this size or at a later one."""
        unchecked, function = getattr(kind, f"__{'r' * is_reflected}{name}__"), getattr(operator, name)

        def method(number: Any, other: Any) -> Any:
            operands = (other, number) if is_reflected else (number, other)
            if type(other) in (int, float, *SYMBOLIC) and is_asked_by_the_step() and _may_fail(name, *operands):
                return function(*(plain(x) if type(x) in SYMBOLIC else x for x in operands))
            return unchecked(number, other)

        return method

    patches: dict[tuple[type, str], Any] = {(kind, name): methods[name] for kind in SYMBOLIC for name in methods}
    for kind, name, is_reflected in product(SYMBOLIC[:2], ("truediv", "floordiv", "mod", "pow"), (False, True)):
        if hasattr(kind, special := f"__{'r' * is_reflected}{name}__"):
            patches[kind, special] = checked(kind, name, is_reflected)
    before = {(kind, name): vars(kind).get(name) for kind, name in patches}
    try:
        for (kind, name), method in patches.items():
            setattr(kind, name, method)
        yield
    finally:
        for (kind, name), method in before.items():
            delattr(kind, name) if method is None else setattr(kind, name, method)
