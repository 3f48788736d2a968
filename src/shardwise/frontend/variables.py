"""Which sizes of a function's data, and which of its int arguments, are variables in a call's trace.

It depends only on the shapes of the calls so far, so ranks choose alike.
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

Bounds = Mapping[str, Mapping[int, int | None]]  # A glob on a name, to dimensions and their largest sizes.
Dynamic = bool | Bounds | None
Shapes = dict[str, tuple[int | None, ...]]  # By name. None is a variable.

_FIRST_POSITION = 10**6  # Beyond the numbers of tensors' symbols.
_STEADY_CALLS = 8  # Shapes that served this many calls keep their programs when others come, such as a last batch.


def checked_dynamic(dynamic: Any) -> Dynamic:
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
    """The option that gives a call those variables from the start."""
    return {
        name: {dim: signature.bounds.get(size) for dim, size in enumerate(shape) if isinstance(size, str)}
        for name, (shape, _) in signature.patterns.items()
    } or False


class _Family(NamedTuple):
    """The calls whose data has these shapes. Tensors are known by their number of dimensions and their name."""

    shapes: Shapes
    calls: int = 0  # Counted only until it is steady.

    def widened(self, shapes: Shapes) -> Shapes:
        """What it would have to be to take in a call."""
        widened = dict(self.shapes)
        for key, shape in shapes.items():
            if (own := widened.setdefault(key, shape)) != shape:
                widened[key] = tuple(size if size == other else None for size, other in zip(own, shape, strict=True))
        return widened


class _History(NamedTuple):
    families: tuple[_Family, ...]  # The widest last.
    integers: dict[str, int | None]  # Each argument's value, or None once it has changed.
    largest: dict[str, torch.Size]  # The shapes of the call with most elements.


class Variables:
    def __init__(self, dynamic: Dynamic = False) -> None:
        self._dynamic, self._bounds = dynamic, cache(self._find_bounds)
        self._history = self._with_last_call = _History((_Family({}),), {}, {})
        self._steady: tuple[_History | None, object] = None, None  # A call with no variables, which changes nothing.
        self._is_checked = False
        self._positions: set[str] = set()

    def applied(self, signature: Signature, runs: bool, options: TraceOptions) -> Signature:
        """The signature with its variables left open. Only a call that `runs` leads to new ones."""
        if self._history is self._steady[0] and signature.key[1] == self._steady[1]:
            self._with_last_call = self._history if runs else self._with_last_call
            return signature
        call, (families, known, largest) = signature.call, self._history
        data = _data_of(signature)
        if isinstance(self._dynamic, Mapping):
            self._refuse_beyond_bounds(data)
        shapes, families = self._shapes(data, families, runs) if options.variable_sizes else ({}, families)
        if runs:
            known = known | {
                name: value if known.get(name, value) == value else None for name, value in call.integers.items()
            }
            largest = max(largest, {name: tensor.shape for name, tensor in data.items()}, key=_elements)
            self._with_last_call = _History(families, known, largest)
        # Where sizes vary a new program is made anyway, and it should not be made again when a count changes.
        are_all_live = bool(self._dynamic) or any(None in shape for shape in shapes.values())
        integers = {name: n for name, n in call.integers.items() if are_all_live or known.get(name, n) is None}
        integers = integers if options.variable_ints else {}
        if are_all_live or integers:
            opened = _opened(signature, shapes, integers, self._bounds, largest)
            return _with_positions(opened, self._positions) if self._positions and options.variable_sizes else opened
        if runs and self._with_last_call == self._history:
            self._with_last_call, self._steady = self._history, (self._history, signature.key[1])
        return signature

    def learns_positions(self, indices: set[str]) -> bool:
        """Whether any int argument among these has changed, and from now on is a symbol, as a slice needs."""
        changed = {name for name in indices if self._with_last_call.integers.get(name, 0) is None} - self._positions
        self._positions |= changed
        return bool(changed)

    def remember_call(self) -> None:
        """Once the ranks have agreed on it. Otherwise a call that failed would leave them with different histories."""
        self._history = self._with_last_call

    def _shapes(
        self, data: dict[str, Any], families: tuple[_Family, ...], runs: bool
    ) -> tuple[Shapes, tuple[_Family, ...]]:
        """Those of the first family that takes the call in, which may be a new one; and the families after it."""
        shapes: Shapes = {name: tuple(tensor.shape) for name, tensor in data.items()}
        for name, shape in shapes.items() if self._dynamic else ():
            declared = range(len(shape)) if self._dynamic is True else self._bounds(name, len(shape))
            shapes[name] = tuple(None if dim in declared else size for dim, size in enumerate(shape))
        keyed = {f"{len(shape)} {name}": shape for name, shape in shapes.items()}
        for place, family in enumerate(families):
            widened = family.widened(keyed)
            if widened.items() >= family.shapes.items():
                family = _Family(widened, min(family.calls + 1, _STEADY_CALLS))
                families = (*families[:place], family, *families[place + 1 :])
                break
        else:
            if not runs:
                return shapes, families
            families = (*(old for old in families if old.calls == _STEADY_CALLS), _Family(widened, 1))
        return dict(zip(shapes, map(widened.__getitem__, keyed), strict=True)), families

    def _find_bounds(self, name: str, ndim: int) -> dict[int, int | None]:
        """The last pattern that matches decides."""
        patterns = self._dynamic.items() if isinstance(self._dynamic, Mapping) else ()
        matching = [bounds for pattern, bounds in patterns if _matches(name, pattern)]
        return {dim % ndim: bound for bounds in matching for dim, bound in bounds.items() if -ndim <= dim < ndim}

    def _refuse_beyond_bounds(self, tensors: dict[str, Any]) -> None:
        assert isinstance(self._dynamic, Mapping)
        for pattern, bounds in () if self._is_checked else self._dynamic.items():
            if not (ndims := [len(tensor.shape) for name, tensor in tensors.items() if _matches(name, pattern)]):
                nearest = difflib.get_close_matches(pattern, tensors, n=4, cutoff=0) or ["(there are none)"]
                raise ValueError(f"dynamic's {pattern!r} matches no data. The nearest names are {', '.join(nearest)}.")
            if lacking := [dim for dim in bounds if not -max(ndims) <= dim < max(ndims)]:
                raise ValueError(f"no tensor that dynamic's {pattern!r} matches has a dimension {lacking[0]}")
        self._is_checked = True
        for name, tensor in tensors.items():
            for dim, bound in self._bounds(name, len(tensor.shape)).items():
                if tensor.shape[dim] > (bound or math.inf):
                    raise ValueError(
                        f"dimension {dim} of {name} has size {tensor.shape[dim]}, but dynamic= allows at most {bound}. "
                        "Shorten the data, or raise that bound. No state was changed."
                    )


def _elements(shapes: dict[str, torch.Size]) -> int:
    return sum(map(math.prod, shapes.values()))


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _data_of(signature: Signature) -> dict[str, Any]:
    """With its gradients, which have its shapes."""
    roles, owners = signature.call.roles, signature.owners
    return {name: x for name, x in signature.call.tensors.items() if roles.get(owners.get(name, name)) is Role.DATA}


def _opened(
    signature: Signature,
    shapes: Shapes,
    integers: dict[str, int],
    bounds_of: Callable[[str, int], dict[int, int | None]],
    largest: dict[str, torch.Size],
) -> Signature:
    """Symbols are numbered by place, so that a graph does not depend on which others were variables too."""
    call, patterns, sizes, bounds, count = signature.call, {}, {}, {}, 0
    planned = {}
    for name, shape in shapes.items():
        tensor, limits = call.tensors[name], bounds_of(name, len(shape))
        dims: list[int | str] = list(tensor.shape)
        for dim, size in enumerate(tensor.shape):
            if shape[dim] is None and size >= 2:  # Smaller ones broadcast, or are empty.
                dims[dim] = symbol = f"s{count + dim}"
                sizes[symbol] = size
                planned[symbol] = largest[name][dim] if len(largest.get(name, ())) == len(shape) else size
                if bound := limits.get(dim):
                    bounds[symbol] = bound
        if str in map(type, dims):
            patterns[name] = Pattern(tuple(dims), _stride_pattern(tensor, count, sizes))
        count += 10 * (1 + len(shape) // 10)

    # A last, short batch is a poor one to plan for. But two sizes that were never large together might not fit.
    planned = planned if all(size >= sizes[symbol] for symbol, size in planned.items()) else {}

    def opened(name: str, guard: Any) -> Hashable:
        if name in patterns and type(guard) is tuple and type(guard[0]) is torch.Size:
            return patterns[name], *guard[1:-1], None
        return int if name in integers and guard == (int, integers[name]) else guard

    guards = [
        (name, opened(name, guard) if name in patterns or name in integers else guard) for name, guard in call.guards
    ]
    call = replace(call, guards=guards, numbers=call.numbers | integers | {size_name(s): n for s, n in sizes.items()})
    key = signature.key[0], tuple(guards)
    return replace(
        signature, call=call, key=key, patterns=patterns, sizes=sizes, bounds=bounds, planned=planned | bounds
    )


def _with_positions(signature: Signature, names: set[str]) -> Signature:
    call = signature.call
    large = (name for name in sorted(names) if call.numbers.get(name, 0) >= 2 and name in call.integers)
    positions = {name: f"s{_FIRST_POSITION + 10 * place}" for place, name in enumerate(large)}
    sizes = {symbol: call.integers[name] for name, symbol in positions.items()}
    guards = [(name, positions.get(name, guard)) for name, guard in call.guards]
    call = replace(call, guards=guards, numbers=call.numbers | {size_name(s): n for s, n in sizes.items()})
    key = signature.key[0], tuple(guards)
    return replace(signature, call=call, key=key, sizes={**signature.sizes, **sizes}, positions=positions)


def _stride_pattern(tensor: Any, first: int, sizes: dict[str, int]) -> tuple[tuple[int, int | str | None], ...]:
    """Strides that leave gaps, as those of `tokens[:, :n]` do, are symbols too, and are added to `sizes`."""
    if not isinstance(tensor, torch.Tensor) or tensor.is_contiguous():
        return ()
    pattern, dense = list[tuple[int, int | str | None]](), 1
    for dim in sorted(range(tensor.ndim), key=lambda dim: (tensor.stride(dim), -dim)):
        stride = tensor.stride(dim)
        if stride == dense or stride < 2:
            pattern.append((dim, None if stride == dense else stride))
        else:
            pattern.append((dim, f"t{first + dim}"))
            sizes[f"t{first + dim}"] = stride
        dense = stride * tensor.shape[dim] if stride else dense
    return tuple(pattern)
