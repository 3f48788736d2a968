"""Keeping results apart. Callers and updates write to them in place, so each must have memory of its own.

A graph does not show where that fails: Inductor folds `x * 1` to `x` and merges equal results, and some operators
return an operand although their schema says not. So we look at the tensors themselves.
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from shardwise._torch.tracing import OpOverload
from shardwise.ir.layout.sizes import FIXED, Sizes
from shardwise.trees import leaves, map_leaves

_REMEMBERED_SIZES = 4096


class Runner(Protocol):
    def __call__(self, inputs: list[Tensor], sizes: Sizes = FIXED, /) -> Sequence[Tensor]: ...


def shared_places(results: Sequence[Tensor], held: Iterable[UntypedStorage]) -> list[int]:
    """Which results to copy, so that none overlaps itself, an earlier one, or memory that others hold."""
    taken, places = {storage.data_ptr() for storage in held}, []
    for place, result in enumerate(results):
        storage = result.untyped_storage()
        # A storage that cannot be resized is borrowed, as the constants inside a package's library are.
        if result.numel() and (storage.data_ptr() in taken or not storage.resizable() or not result.is_contiguous()):
            places.append(place)
        taken.add(storage.data_ptr())
    return places


def separated(results: Sequence[Tensor], held: Iterable[UntypedStorage]) -> list[Tensor]:
    return _copied(results, shared_places(results, held))


def weakly_held(tensors: Iterable[Tensor]) -> Iterator[UntypedStorage]:
    """Those of their storages that are still there when this is read. A run may free its inputs."""
    references = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    return (storage for reference in references if (storage := reference()) is not None)


def separating(run: Runner, constants: Collection[Tensor] = ()) -> Runner:
    """For compiled code, which shares the same results at every call of one size: the first finds out which."""
    by_sizes: dict[tuple[int, ...], list[int]] = {}

    def run_apart(inputs: list[Tensor], sizes: Sizes = FIXED) -> Sequence[Tensor]:
        if (places := by_sizes.get(key := tuple(sizes.values()))) is not None:
            return _copied(run(inputs, sizes), places) if places else run(inputs, sizes)
        held = weakly_held([*inputs, *constants])
        results = run(inputs, sizes)
        if len(by_sizes) == _REMEMBERED_SIZES:
            by_sizes.clear()
        by_sizes[key] = places = shared_places(results, held)
        return _copied(results, places)

    return run_apart


def is_custom(op: OpOverload) -> bool:
    return op.namespace not in ("aten", "prims", "shardwise")


def with_own_results(op: OpOverload) -> Callable[..., Any]:
    """A custom operator for compiled code to call, which trusts the schema and reuses the memory on both sides."""

    def run(*args: object, **kwargs: object) -> Any:
        taken = {x.untyped_storage().data_ptr() for x in leaves((args, kwargs)) if isinstance(x, Tensor)}

        def own(result: Tensor) -> Tensor:
            address = result.untyped_storage().data_ptr()
            if address in taken:
                return result.clone()
            taken.add(address)
            return result

        return map_leaves(op(*args, **kwargs), Tensor, own)

    return run


def _copied(results: Sequence[Tensor], places: list[int]) -> list[Tensor]:
    copies = list(results)
    for place in places:
        copies[place] = copies[place].clone(memory_format=torch.contiguous_format)
    return copies
