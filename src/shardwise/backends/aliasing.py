"""Making sure that each result of a run has memory of its own, since callers and updates write to results in place.

A graph does not show where results share memory. Inductor folds `x * 1` to `x` and merges equal results, and some
operators return an operand although their schema says that they do not. So we look at the tensors themselves.
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from shardwise._torch.tracing import OpOverload
from shardwise.ir.layout.sizes import FIXED, SLOT_PREFIX, Sizes
from shardwise.trees import leaves, map_leaves

_REMEMBERED_SIZES = 4096


class Runner(Protocol):
    """Runs a graph on its inputs followed by its constants. It may empty the list, to free each tensor when it can."""

    def __call__(self, inputs: list[Tensor], sizes: Sizes = FIXED, /) -> Sequence[Tensor]: ...


def indices_to_copy(results: Sequence[Tensor], held: Iterable[UntypedStorage]) -> list[int]:
    """Find the results that are not contiguous, or share memory with an earlier result or a `held` storage."""
    taken = {storage.data_ptr() for storage in held}
    indices = []
    for index, result in enumerate(results):
        storage = result.untyped_storage()
        # A storage that cannot be resized is borrowed, as the constants inside a package's library are.
        if result.numel() and (storage.data_ptr() in taken or not storage.resizable() or not result.is_contiguous()):
            indices.append(index)
        taken.add(storage.data_ptr())
    return indices


def without_sharing(results: Sequence[Tensor], held: Iterable[UntypedStorage]) -> list[Tensor]:
    """Return the results, with a copy in place of each that shares memory."""
    return _copy_at(results, indices_to_copy(results, held))


def weak_storages(tensors: Iterable[Tensor]) -> Iterator[UntypedStorage]:
    """Return a lazy iterator over the tensors' storages that are still alive, so that a run can free its inputs."""
    references = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    return (storage for reference in references if (storage := reference()) is not None)


def separating(run: Runner, constants: Collection[Tensor] = ()) -> Runner:
    """Wrap compiled code so that its results share no memory.

    Such code shares the same results at every call with the same sizes, so only the first of these calls looks.
    """
    by_sizes: dict[tuple[int, ...], list[int]] = {}

    def run_without_sharing(inputs: list[Tensor], sizes: Sizes = FIXED) -> Sequence[Tensor]:
        key = tuple([size for name, size in sizes.items() if name[0] != SLOT_PREFIX])
        indices = by_sizes.get(key)
        if indices is not None:
            return _copy_at(run(inputs, sizes), indices) if indices else run(inputs, sizes)
        held = weak_storages([*inputs, *constants])
        results = run(inputs, sizes)
        if len(by_sizes) == _REMEMBERED_SIZES:
            by_sizes.clear()
        by_sizes[key] = indices = indices_to_copy(results, held)
        return _copy_at(results, indices)

    return run_without_sharing


def is_custom(op: OpOverload) -> bool:
    """Whether the operator comes from the user or from a library, and not from torch or from us."""
    return op.namespace not in ("aten", "prims", "shardwise")


def with_own_results(op: OpOverload) -> Callable[..., Any]:
    """Wrap a custom operator so that its results share no memory with its operands or with each other.

    Compiled code trusts the schema, and reuses the memory of both.
    """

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


def _copy_at(results: Sequence[Tensor], indices: list[int]) -> list[Tensor]:
    copies = list(results)
    for index in indices:
        copies[index] = copies[index].clone(memory_format=torch.contiguous_format)
    return copies
