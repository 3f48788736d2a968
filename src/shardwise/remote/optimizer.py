"""One optimizer for parameters on several workers."""

import concurrent.futures
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from shardwise.remote.futures import Future, joined
from shardwise.remote.ref import Ref


class Optimizer:
    """Makes `kind(parameters, **options)` on each worker that owns some of `values`.

    `values` are Refs to modules, tensors, or lists and dicts of those. Both methods return at once, and take their
    place among each worker's calls: after the backward passes started so far, and before the next forward.
    """

    def __init__(
        self, kind: Callable[..., Any], values: Ref | Iterable[Ref], /, *args: object, **options: object
    ) -> None:
        by_owner: dict[int | None, list[Ref]] = {}
        for ref in [values] if isinstance(values, Ref) else values:
            if not isinstance(ref, Ref):
                raise TypeError(
                    f"sw.remote.Optimizer takes Refs, not a {type(ref).__name__}. Give the driver's own parameters a "
                    "plain optimizer, and step it once backward's future is done."
                )
            by_owner.setdefault(ref.owner, []).append(ref)
        if not by_owner:
            raise ValueError("sw.remote.Optimizer needs at least one Ref")
        self.optimizers = [refs[0]._submit(_build, kind, refs, args, options) for refs in by_owner.values()]
        """A Ref to each owner's optimizer, for a scheduler or for `state_dict`."""

    def step(self) -> "concurrent.futures.Future[None]":
        return self._on_each("step")

    def zero_grad(self, set_to_none: bool = True) -> "concurrent.futures.Future[None]":
        return self._on_each("zero_grad", set_to_none)

    def _on_each(self, method: str, *args: object) -> Future:
        parts: list[Any] = [optimizer.call(method, *args).fetch() for optimizer in self.optimizers]
        return joined(parts, Future(f"the optimizer's {method}", must_be_seen=True), lambda _: None)


def _build(kind: Callable[..., Any], values: list[Any], args: Any, options: dict[str, Any]) -> Any:
    return kind(list(dict.fromkeys(_parameters(values))), *args, **options)


def _parameters(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _parameters(item)
    elif callable(getattr(value, "parameters", None)):
        yield from value.parameters()
    else:
        raise TypeError(f"sw.remote.Optimizer takes Refs to modules and tensors, not to a {type(value).__name__}")
