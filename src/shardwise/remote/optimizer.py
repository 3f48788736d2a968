"""`sw.remote.Optimizer`, which steps parameters that are on several workers."""

import concurrent.futures
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from shardwise.remote.futures import Future, join_futures
from shardwise.remote.ref import Ref


class Optimizer:
    """An optimizer for parameters that are on workers.

    It makes `kind(parameters, *args, **options)` on each worker that owns some of `values`. Those are Refs to modules,
    to tensors, or to lists and dicts of them.

    `step` and `zero_grad` return a future at once. They take their place among each worker's calls: after the backward
    passes started so far, and before the next forward.

    Attributes:
        optimizers: A Ref to each owner's optimizer, for a scheduler or for `state_dict`.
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
        self.optimizers = [refs[0]._submit(_build_optimizer, kind, refs, args, options) for refs in by_owner.values()]
        self._outcomes = self.optimizers[0]._claims[0].session.outcomes
        self._last_pass = self._outcomes.last  # The next step depends on the backward passes after this one.

    def step(self) -> "concurrent.futures.Future[None]":
        """Queue a step on every owner, and return a future that is done when all have stepped.

        If a backward pass since the last `step` or `zero_grad` fails, no worker steps, and the future raises. In one
        process, that exception would have prevented the step too. For the same reason, a failure that you have already
        got from the pass's future does not count.
        """
        return self._call_on_each(self._outcomes.first_error_after(self._last_pass), "step")

    def zero_grad(self, set_to_none: bool = True) -> "concurrent.futures.Future[None]":
        """Queue `zero_grad` on every owner, and return a future that is done when all have run it."""
        return self._call_on_each(None, "zero_grad", set_to_none)

    def _call_on_each(self, veto: Future | None, method: str, *args: object) -> Future:
        self._last_pass = self._outcomes.last
        parts: list[Any] = [optimizer._call_unless(veto, method, *args).fetch() for optimizer in self.optimizers]
        return join_futures(parts, Future(f"the optimizer's {method}", must_be_seen=True), lambda _: None)


def _build_optimizer(kind: Callable[..., Any], values: list[Any], args: Any, options: dict[str, Any]) -> Any:
    return kind(list(dict.fromkeys(_parameters_in(values))), *args, **options)


def _parameters_in(value: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors of a tensor, a module, or a nest of lists, tuples and dicts of those."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            yield from _parameters_in(item)
    elif callable(getattr(value, "parameters", None)):
        yield from value.parameters()
    else:
        raise TypeError(f"sw.remote.Optimizer takes Refs to modules and tensors, not to a {type(value).__name__}")
