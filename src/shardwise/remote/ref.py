"""`sw.remote.Ref`, the driver's reference to a value on a worker."""

import concurrent.futures
from collections.abc import Generator, Sequence
from typing import Any

from torch import Tensor

from shardwise.remote.futures import Future, join_futures
from shardwise.remote.payload import RefSlot
from shardwise.remote.session import Claim
from shardwise.runtime.arguments.remote import RemoteArgument


class Ref(RefSlot, RemoteArgument):
    """A reference to the result of a call, which may not exist yet. The value stays on its worker, its *owner*.

    Anywhere in a later call's function or arguments, a Ref stands for its value: the object itself on its owner, and a
    copy on any other worker. The value is freed when its last Ref is.
    """

    __slots__ = ("__weakref__", "_claims", "_joint")

    def __init__(self, claims: Sequence[Claim], joint: bool) -> None:
        self._claims, self._joint = claims, joint

    @property
    def owner(self) -> int | None:
        """The rank of the worker that holds the value, or None if each holds one, as after `cluster.submit`."""
        return None if self._joint else self._claims[0].owner

    def fetch(self) -> "concurrent.futures.Future[Any]":
        """Return a future of a copy of the value, as it is after the calls submitted so far.

        The copy has no autograd history. For a result of `cluster.submit`, it is a list of each worker's value.
        """
        if not self._joint:
            return self._claims[0].fetch()
        return join_futures([claim.fetch() for claim in self._claims], Future("the value on each worker"))

    def get(self, timeout: float | None = None) -> Any:
        """Wait for a copy of the value, and return it. This is `fetch().result(timeout)`.

        It raises the call's exception, if there was one. After a `TimeoutError` the call still goes on.
        """
        return self.fetch().result(timeout)

    def __await__(self) -> Generator[Any, None, Any]:
        return self.fetch().__await__()  # type: ignore[attr-defined]

    def call(self, method: str, /, *args: object, **kwargs: object) -> "Ref":
        """Submit `value.method(*args, **kwargs)` to the owner, and return a Ref to the result."""
        if not isinstance(method, str):
            raise TypeError(f"call takes the name of a method first, not {method!r}")
        return self._submit(_call_method, self, method, *args, **kwargs)

    def __call__(self, /, *args: object, **kwargs: object) -> "Ref":
        """Submit `value(*args, **kwargs)` to the owner, and return a Ref to the result."""
        return self.call("__call__", *args, **kwargs)

    def backward(self, gradient: Tensor | None = None, retain_graph: bool = False) -> "concurrent.futures.Future[None]":
        """Start a backward pass from this tensor, and return a future that is done when the pass is.

        Gradients accumulate in `.grad`, in whichever process holds each leaf. Later calls on the workers see them
        without any wait. Leaves on the driver have theirs once the future is done.
        """
        return self._claims[0].session.backward(self._claims, gradient, retain_graph)

    def on(self, rank: int) -> "Ref":
        """Return a Ref to one worker's part of the result of `cluster.submit`."""
        if not self._joint:
            raise TypeError(f"on(rank) is for results of cluster.submit, and this one is only on worker {self.owner}")
        if not isinstance(rank, int) or not -len(self._claims) <= rank < len(self._claims):
            raise IndexError(f"there is no worker {rank!r}: this cluster has workers 0 to {len(self._claims) - 1}")
        return Ref([self._claims[rank]], False)

    def _submit(self, fn: object, /, *args: object, **kwargs: object) -> "Ref":
        ranks = [claim.owner for claim in self._claims]
        return Ref(self._claims[0].session.submit(ranks, self._joint, fn, args, kwargs), self._joint)

    def _call_unless(self, veto: Future | None, method: str, /, *args: object) -> "Ref":
        """Do what `call` does, once `veto` is done. If that gives an error's text, the call fails instead."""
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
