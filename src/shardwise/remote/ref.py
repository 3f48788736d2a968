"""A reference to a value on a worker."""

import concurrent.futures
from collections.abc import Generator, Sequence
from typing import Any

from torch import Tensor

from shardwise.remote.futures import Future, joined
from shardwise.remote.payload import Slot
from shardwise.remote.session import Claim
from shardwise.runtime.arguments.remote import RemoteArgument


class Ref(Slot, RemoteArgument):
    """The result of a call, which may not exist yet. It stays on its worker until its last Ref goes.

    Anywhere in a later call's function or arguments, a Ref stands for its value: the object itself on its owner, and a
    copy elsewhere.
    """

    __slots__ = ("__weakref__", "_claims", "_joint")

    def __init__(self, claims: Sequence[Claim], joint: bool) -> None:
        self._claims, self._joint = claims, joint

    @property
    def owner(self) -> int | None:
        """The rank of the worker that holds the value, or None if each holds one, as after `cluster.submit`."""
        return None if self._joint else self._claims[0].owner

    def fetch(self) -> "concurrent.futures.Future[Any]":
        """A future of a copy of the value, as it is after the calls submitted so far. It has no autograd history."""
        if not self._joint:
            return self._claims[0].fetch()
        return joined([claim.fetch() for claim in self._claims], Future("the value on each worker"))

    def get(self, timeout: float | None = None) -> Any:
        """Wait for `fetch`. Raises the call's exception, or `TimeoutError`, after which the call still goes on."""
        return self.fetch().result(timeout)

    def __await__(self) -> Generator[Any, None, Any]:
        return self.fetch().__await__()  # type: ignore[attr-defined]

    def call(self, method: str, /, *args: object, **kwargs: object) -> "Ref":
        """Submit `value.method(*args, **kwargs)` to the owner."""
        if not isinstance(method, str):
            raise TypeError(f"call takes the name of a method first, not {method!r}")
        return self._submit(_call_method, self, method, *args, **kwargs)

    def __call__(self, /, *args: object, **kwargs: object) -> "Ref":
        """Submit `value(*args, **kwargs)` to the owner."""
        return self.call("__call__", *args, **kwargs)

    def backward(self, gradient: Tensor | None = None, retain_graph: bool = False) -> "concurrent.futures.Future[None]":
        """Start backward from this tensor. Gradients accumulate in `.grad`, in whichever process holds each leaf.

        Later calls on the workers see them. Leaves on the driver have theirs once the future is done.
        """
        return self._claims[0].session.backward(self._claims, gradient, retain_graph)

    def on(self, rank: int) -> "Ref":
        """One worker's part of the result of `cluster.submit`."""
        if not self._joint:
            raise TypeError(f"on(rank) is for results of cluster.submit, and this one is only on worker {self.owner}")
        if not isinstance(rank, int) or not -len(self._claims) <= rank < len(self._claims):
            raise IndexError(f"there is no worker {rank!r}: this cluster has workers 0 to {len(self._claims) - 1}")
        return Ref([self._claims[rank]], False)

    def _submit(self, fn: object, /, *args: object, **kwargs: object) -> "Ref":
        ranks = [claim.owner for claim in self._claims]
        return Ref(self._claims[0].session.submit(ranks, self._joint, fn, args, kwargs), self._joint)

    def _call_unless(self, veto: Future | None, method: str, /, *args: object) -> "Ref":
        """As `call`, but it first waits for `veto`, and fails if that gives an error's text."""
        ranks, session = [claim.owner for claim in self._claims], self._claims[0].session
        return Ref(session.submit(ranks, self._joint, _call_method, (self, method, *args), {}, veto), self._joint)

    def __copy__(self) -> "Ref":
        return self

    def __deepcopy__(self, memo: object) -> "Ref":
        return self

    def __reduce__(self) -> Any:
        raise TypeError("a Ref can be passed to its own cluster's calls, but not saved. Save its get() instead.")

    def __repr__(self) -> str:
        return f"Ref({self._claims[0].name} on {'every worker' if self._joint else f'worker {self.owner}'})"


def _call_method(value: object, method: str, /, *args: object, **kwargs: object) -> Any:
    return getattr(value, method)(*args, **kwargs)
