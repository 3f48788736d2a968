"""Choosing which sizes of a function's data, and which of its int arguments, are variables in a call's trace.

A size or an int starts as a constant, and becomes a variable once it has changed, unless `dynamic=` says otherwise. A
variable size is a symbol in the graph. A variable int is a traced scalar or, if the step indexes a tensor with it, a
symbol too, which is called a *position*.

The choice depends only on the shapes and ints of the calls so far, so all ranks choose alike.
"""

import difflib
import fnmatch
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch

from shardwise.frontend.guards.signature import Pattern, Signature
from shardwise.frontend.scalars.program import size_name
from shardwise.frontend.trace.tracer import TraceOptions
from shardwise.ir.roles import Role

Bounds = Mapping[str, Mapping[int, int | None]]  # Maps a glob on a name to dimensions and their largest sizes.
Dynamic = bool | Bounds | None
Shapes = dict[str, tuple[int | None, ...]]  # By the tensor's name. A size of None is a variable.

_FIRST_POSITION = 10**6  # The number of the first position's symbol. It is beyond those of tensors' sizes.
_STEADY_CALLS = 8  # Shapes that served this many calls keep their programs when others come, such as a last batch.


def checked_dynamic(dynamic: object) -> Dynamic:
    """Validate the `dynamic=` option of `sw.compile`, and return a copy of it."""
    if dynamic is None or isinstance(dynamic, bool):
        return dynamic
    example = '{"batch.*": {1: 2048}}'
    if not isinstance(dynamic, Mapping):
        raise TypeError(f"dynamic must be None, True, False or a dict such as {example}, not {dynamic!r}")
    for pattern, bounds in dynamic.items():
        if not (isinstance(pattern, str) and isinstance(bounds, Mapping) and all(type(dim) is int for dim in bounds)):
            raise TypeError(f"dynamic maps names to dimensions' largest sizes, as {example} does; got {dynamic!r}")
        for dim, bound in bounds.items():
            if bound is not None and not (type(bound) is int and bound > 0):
                raise ValueError(f"the largest size of dimension {dim} of {pattern!r} must be a positive int or None")
    return {pattern: dict(bounds) for pattern, bounds in dynamic.items()}


def variables_of(signature: Signature) -> Dynamic:
    """Return the `dynamic=` option that would give a first call the same variable sizes as this signature has."""
    dynamic = {}
    for name, (shape, _) in signature.patterns.items():
        dynamic[name] = {dim: signature.bounds.get(size) for dim, size in enumerate(shape) if isinstance(size, str)}
    return dynamic or False


def data_shapes(signature: Signature) -> Shapes:
    """Return the shape of each tensor of a call's data, by name."""
    return {name: tuple(tensor.shape) for name, tensor in _data_of(signature).items()}


class _Family(NamedTuple):
    """The calls whose data fits these shapes. A tensor's key has its number of dimensions as well as its name."""

    shapes: Shapes
    calls: int = 0  # Counted only up to `_STEADY_CALLS`.

    def widened(self, shapes: Shapes) -> Shapes:
        """Return the shapes that the family would need in order to include a call. Sizes that differ become None."""
        widened = dict(self.shapes)
        for key, shape in shapes.items():
            own = widened.setdefault(key, shape)
            if own != shape:
                widened[key] = tuple(size if size == other else None for size, other in zip(own, shape, strict=True))
        return widened


class _CallHistory(NamedTuple):
    """What the calls so far have shown."""

    families: tuple[_Family, ...]  # The widest comes last.
    integers: dict[str, int | None]  # Each int argument's value, or None once it has changed.
    largest: dict[str, torch.Size]  # The shapes of the call with most elements.


class VariableSelector:
    """Remembers the shapes and ints of one function's calls, and turns those that vary into variables."""

    def __init__(self, dynamic: Dynamic = False) -> None:
        self._dynamic = dynamic
        self._bounds = cache(self._find_bounds)
        self._has_checked_patterns = False
        self._history = _CallHistory((_Family({}),), {}, {})
        self._next_history = self._history  # Includes the last call, which `remember_call` has yet to confirm.
        # A fast path: with this history, a call with these guards has no variables and adds nothing to the history.
        self._steady_history: _CallHistory | None = None
        self._steady_guards: object = None
        self._positions: set[str] = set()

    def apply(self, signature: Signature, runs: bool, options: TraceOptions) -> Signature:
        """Return the signature with its variables in place, or the same object if it has none.

        Only a call that `runs` leads to new variables.
        """
        if self._history is self._steady_history and signature.key[1] == self._steady_guards:
            if runs:
                self._next_history = self._history
            return signature
        families, seen_integers, largest = self._history
        data = _data_of(signature)
        if isinstance(self._dynamic, Mapping):
            if not self._has_checked_patterns:
                _check_patterns(self._dynamic, data)
                self._has_checked_patterns = True
            self._check_bounds(data)
        shapes: Shapes = {}
        if options.variable_sizes:
            shapes, families = self._choose_shapes(data, families, runs)
        integers = signature.call.integers
        if runs:
            seen_integers = dict(seen_integers)
            for name, value in integers.items():
                seen_integers[name] = value if seen_integers.get(name, value) == value else None
            largest = max(largest, {name: tensor.shape for name, tensor in data.items()}, key=_count_elements)
            self._next_history = _CallHistory(families, seen_integers, largest)

        # Where sizes vary, all ints are variables: a new program is made anyway, and it should not be made once more
        # when a count changes.
        sizes_vary = bool(self._dynamic) or any(None in shape for shape in shapes.values())
        variable_ints = {}
        if options.variable_ints:
            variable_ints = {
                name: n for name, n in integers.items() if sizes_vary or seen_integers.get(name, n) is None
            }
        if sizes_vary or variable_ints:
            signature = _with_variables(signature, shapes, variable_ints, self._bounds, largest)
            if self._positions and options.variable_sizes:
                signature = _with_positions(signature, self._positions)
        elif runs and self._next_history == self._history:
            self._next_history = self._steady_history = self._history
            self._steady_guards = signature.key[1]
        return signature

    def expect_shapes(self, calls: list[Shapes]) -> None:
        """Before the first call, make a variable of each size that differs among these calls' `data_shapes`."""
        family = _Family({})
        for shapes in calls:
            family = _Family(family.widened({f"{len(shape)} {name}": shape for name, shape in shapes.items()}))
        varying = {key: shape for key, shape in family.shapes.items() if None in shape}
        self._history = self._next_history = self._history._replace(families=(_Family(varying),))

    def learn_positions(self, indices: set[str]) -> bool:
        """Make positions of those int arguments among `indices` that have changed. Return whether any is new.

        A slice needs a symbol: with a traced scalar, each value would take a trace of its own.
        """
        changed = {name for name in indices if self._next_history.integers.get(name, 0) is None} - self._positions
        self._positions |= changed
        return bool(changed)

    def remember_call(self) -> None:
        """Add the last call to the history.

        Call this once the ranks have agreed on the call. Otherwise one that failed would leave them with different
        histories.
        """
        self._history = self._next_history

    def _choose_shapes(
        self, data: dict[str, Any], families: tuple[_Family, ...], runs: bool
    ) -> tuple[Shapes, tuple[_Family, ...]]:
        """Return the shapes of the first family that the call fits, which may be new, and the updated families."""
        shapes: Shapes = {name: tuple(tensor.shape) for name, tensor in data.items()}
        if self._dynamic:
            for name, shape in shapes.items():
                declared = range(len(shape)) if self._dynamic is True else self._bounds(name, len(shape))
                shapes[name] = tuple(None if dim in declared else size for dim, size in enumerate(shape))
        keyed = {f"{len(shape)} {name}": shape for name, shape in shapes.items()}
        for place, family in enumerate(families):
            widened = family.widened(keyed)
            if widened.items() >= family.shapes.items():  # At most, the call adds tensors that the family lacked.
                family = _Family(widened, min(family.calls + 1, _STEADY_CALLS))
                families = (*families[:place], family, *families[place + 1 :])
                break
        else:
            if not runs:
                return shapes, families
            steady = [old for old in families if old.calls == _STEADY_CALLS]
            families = (*steady, _Family(widened, 1))
        return {name: widened[key] for name, key in zip(shapes, keyed, strict=True)}, families

    def _find_bounds(self, name: str, ndim: int) -> dict[int, int | None]:
        """Return the dimensions of a tensor that `dynamic=` lists, with their bounds. The last match wins."""
        found: dict[int, int | None] = {}
        if isinstance(self._dynamic, Mapping):
            for pattern, bounds in self._dynamic.items():
                if _matches(name, pattern):
                    found.update({dim % ndim: bound for dim, bound in bounds.items() if -ndim <= dim < ndim})
        return found

    def _check_bounds(self, tensors: dict[str, Any]) -> None:
        for name, tensor in tensors.items():
            for dim, bound in self._bounds(name, len(tensor.shape)).items():
                if bound is not None and tensor.shape[dim] > bound:
                    raise ValueError(
                        f"dimension {dim} of {name} has size {tensor.shape[dim]}, but dynamic= allows at most {bound}. "
                        "Shorten the data, or raise that bound. No state was changed."
                    )


def _check_patterns(dynamic: Bounds, tensors: dict[str, Any]) -> None:
    """Raise if `dynamic=` names a tensor or a dimension that the data does not have."""
    for pattern, bounds in dynamic.items():
        ndims = [len(tensor.shape) for name, tensor in tensors.items() if _matches(name, pattern)]
        if not ndims:
            nearest = difflib.get_close_matches(pattern, tensors, n=4, cutoff=0) or ["(there are none)"]
            raise ValueError(f"dynamic's {pattern!r} matches no data. The nearest names are {', '.join(nearest)}.")
        for dim in bounds:
            if not -max(ndims) <= dim < max(ndims):
                raise ValueError(f"no tensor that dynamic's {pattern!r} matches has a dimension {dim}")


def _count_elements(shapes: dict[str, torch.Size]) -> int:
    return sum(map(math.prod, shapes.values()))


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _data_of(signature: Signature) -> dict[str, Any]:
    """Return the call's data tensors by name, and their gradients, which have the same shapes."""
    roles, owners = signature.call.roles, signature.owners
    return {name: x for name, x in signature.call.tensors.items() if roles.get(owners.get(name, name)) is Role.DATA}


def _with_variables(
    signature: Signature,
    shapes: Shapes,
    integers: dict[str, int],
    bounds_of: Callable[[str, int], dict[int, int | None]],
    largest: dict[str, torch.Size],
) -> Signature:
    """Return the signature with a symbol for each None in `shapes`, and with `integers` as traced scalars.

    A symbol is numbered by its tensor's place and its dimension, so that its name does not depend on which other sizes
    are variables.
    """
    call = signature.call
    patterns: dict[str, Pattern] = {}
    sizes: dict[str, int] = {}
    bounds: dict[str, int] = {}
    planned: dict[str, int] = {}
    first_number = 0
    for name, shape in shapes.items():
        tensor, limits = call.tensors[name], bounds_of(name, len(shape))
        dims: list[int | str] = list(tensor.shape)
        for dim, size in enumerate(tensor.shape):
            if shape[dim] is None and size >= 2:  # Smaller ones broadcast, or are empty.
                dims[dim] = symbol = f"s{first_number + dim}"
                sizes[symbol] = size
                planned[symbol] = largest[name][dim] if len(largest.get(name, ())) == len(shape) else size
                if bound := limits.get(dim):
                    bounds[symbol] = bound
        if str in map(type, dims):
            patterns[name] = Pattern(tuple(dims), _stride_pattern(tensor, first_number, sizes))
        first_number += 10 * (1 + len(shape) // 10)

    # Plan for the largest call so far, since a last, short batch is a poor one to plan for. But not if this call is
    # larger in some size: two sizes that were never large together might not fit in memory.
    if any(size < sizes[symbol] for symbol, size in planned.items()):
        planned = {}

    def loosen(name: str, guard: Hashable) -> Hashable:
        if name in patterns and type(guard) is tuple and type(guard[0]) is torch.Size:
            return patterns[name], *guard[1:-1], None  # The pattern replaces the shape, and the strides at the end.
        if name in integers and guard == (int, integers[name]):
            return int
        return guard

    guards = [
        (name, loosen(name, guard) if name in patterns or name in integers else guard) for name, guard in call.guards
    ]
    call = replace(call, guards=guards, numbers=call.numbers | integers | {size_name(s): n for s, n in sizes.items()})
    key = signature.key[0], tuple(guards)
    return replace(
        signature, call=call, key=key, patterns=patterns, sizes=sizes, bounds=bounds, planned=planned | bounds
    )


def _with_positions(signature: Signature, names: set[str]) -> Signature:
    """Return the signature with a symbol for each of these int arguments. As with sizes, those below 2 get none."""
    call = signature.call
    large = [name for name in sorted(names) if call.numbers.get(name, 0) >= 2 and name in call.integers]
    positions = {name: f"s{_FIRST_POSITION + 10 * place}" for place, name in enumerate(large)}
    sizes = {symbol: call.integers[name] for name, symbol in positions.items()}
    guards = [(name, positions.get(name, guard)) for name, guard in call.guards]
    call = replace(call, guards=guards, numbers=call.numbers | {size_name(s): n for s, n in sizes.items()})
    key = signature.key[0], tuple(guards)
    return replace(signature, call=call, key=key, sizes={**signature.sizes, **sizes}, positions=positions)


def _stride_pattern(
    tensor: object, first_number: int, sizes: dict[str, int]
) -> tuple[tuple[int, int | str | None], ...]:
    """Return a tensor's `Pattern.strides`.

    Strides that leave gaps, as those of `tokens[:, :n]` do, become symbols too, and are added to `sizes`.
    """
    if not isinstance(tensor, torch.Tensor) or tensor.is_contiguous():
        return ()
    pattern: list[tuple[int, int | str | None]] = []
    dense = 1  # The stride that the next dimension has if it leaves no gap.
    for dim in sorted(range(tensor.ndim), key=lambda dim: (tensor.stride(dim), -dim)):
        stride = tensor.stride(dim)
        if stride == dense:
            pattern.append((dim, None))
        elif stride < 2:
            pattern.append((dim, stride))
        else:
            symbol = f"t{first_number + dim}"
            pattern.append((dim, symbol))
            sizes[symbol] = stride
        if stride:
            dense = stride * tensor.shape[dim]
    return tuple(pattern)
