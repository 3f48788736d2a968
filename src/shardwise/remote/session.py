"""Turns the user's calls, fetches and backward passes into tasks for the workers.

A value is known by its owner and its *name*, which is the number of the call that made it. `wire.py` lists the
messages.
"""

import pickle
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from shardwise.comm.remote_error import RemoteError
from shardwise.errors import Error
from shardwise.remote.driver import Driver
from shardwise.remote.futures import Future
from shardwise.remote.outcomes import PassOutcomes
from shardwise.remote.passes import PassState
from shardwise.remote.payload import Packed, cached_pickle
from shardwise.remote.wire import CALL_BYTES, DRIVER, Message


class Claim:
    """Keeps a value alive on its owner. When the claim is freed, it tells the owner to free the value."""

    __slots__ = ("_free", "follows_job", "name", "owner", "session")
    # This finalizer runs no Python code. A Ctrl-C that arrived during such code would be swallowed.
    __del__ = property(attrgetter("_free"))

    def __init__(self, session: "DriverSession", owner: int, name: int, follows_job: bool) -> None:
        self.session, self.owner, self.name = session, owner, name
        self.follows_job = follows_job  # Whether its history may hold a job's collectives.
        self._free = partial(session.driver.send_all, [(owner, ("free", name))])

    def fetch(self) -> Future:
        """Ask the owner for a copy of the value, with no link to its autograd history."""
        what = f"the value on worker {self.owner}"
        return self.session.driver.ask(self.owner, what, "send", DRIVER, (self.name,), False, False)


class DriverSession:
    """Submits one cluster's calls and backward passes."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.outcomes = PassOutcomes()
        self._passes = _DriverPasses(driver, self.outcomes)
        # For each worker, those that have sent it copies in grad mode, and that its backward may therefore reach.
        self._suppliers: list[set[int]] = [set() for _ in range(driver.size)]

    def submit(
        self, ranks: Sequence[int], joint: bool, fn: Any, args: Any, kwargs: Any, veto: Future | None = None
    ) -> list[Claim]:
        """Queue a call on these workers, and return a claim on each one's result. With `joint`, they run it as one job.

        The owners of the Refs in the call are told to send their values straight to those workers.

        A call that has a Ref may be given a `veto`. It then waits for that future, and fails unless the result is None.
        """
        if not callable(fn):
            raise TypeError(f"submit(fn, *args) needs a function first, not {fn!r}. To place a value, use put.")
        try:
            function = cached_pickle(fn)
            packed = Packed((None if function else fn, kwargs or None, *args), from_driver=True)
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise TypeError(
                f"the function and its arguments must be picklable to reach a worker: {error}. "
                "Create that object on the worker, with another submit."
            ) from error
        follows_job = joint
        for ref in packed.slots:
            follows_job = follows_job or ref._claims[0].follows_job
            if ref._claims[0].session is not self:
                raise ValueError("a Ref of another cluster cannot be passed to this one. Pass its get() instead.")
        driver = self.driver
        grad = torch.is_grad_enabled()
        weight = CALL_BYTES + packed.nbytes
        messages: list[tuple[int, Message]] = []
        with driver.lock:
            driver.wait_for_room(ranks)
            number = next(driver.numbers)
            calls: list[tuple[int, Message]] = []
            for rank in ranks:
                if rank in driver.lost:
                    continue
                slots, names = _locate(packed.slots, rank if joint else None)
                own = names.pop(rank, ())
                if names:
                    messages += [(owner, ("send", number, rank, held, grad, joint)) for owner, held in names.items()]
                    if grad:
                        self._suppliers[rank].update(names)
                if veto is not None:
                    names[DRIVER] = []  # The worker waits for the driver's verdict as it does for a copy.
                exported = driver.links.export(packed.differentiable, rank) if grad and packed.differentiable else ()
                call = number, function, packed.payload, slots, names, grad, joint, weight
                calls.append((rank, ("call", exported, own, *call)))
            claims = [Claim(self, rank, number, follows_job) for rank in ranks]
            # The "send" messages go first, so that in a job an owner sends its copies before it waits for the others'.
            driver.send_all(messages + calls)
            for rank in ranks:
                driver.charge(rank, weight)
        if veto is not None:
            veto.add_done_callback(partial(self._send_veto, number, ranks))
        return claims

    def _send_veto(self, number: int, ranks: Sequence[int], veto: Any) -> None:
        """Send the workers the verdict that a call is waiting for: an empty copy to go ahead, or an error."""
        verdict: object = Packed(()).payload, (), False
        if (cause := veto.result()) is not None:
            reason = (
                f"the step was skipped, because a backward pass before it failed with {cause}\nThe gradients may be "
                "incomplete. Call zero_grad() before the next pass."
            )
            verdict = RemoteError(Error(reason), ranks[0])
        self.driver.send_all([(rank, ("copy", number, DRIVER, verdict)) for rank in ranks])

    def backward(self, claims: Sequence[Claim], gradient: object, retain_graph: bool) -> Future:
        """Start a backward pass from the losses that these claims name, and return its future."""
        if gradient is not None and not isinstance(gradient, torch.Tensor):
            raise TypeError(f"the gradient must be a tensor or None, not {type(gradient).__name__}")
        driver = self.driver
        given = Packed((None if gradient is None else gradient.detach(),))
        roots = {claim.owner: claim.name for claim in claims}
        weight = CALL_BYTES + given.nbytes
        with driver.lock:
            driver.wait_for_room(self._upstream_workers(roots))
            reach = self._upstream_workers(roots)  # Again, since the wait lets other threads submit calls.
            number = next(driver.numbers)
            future = self._passes.begin(number, set(roots), retain_graph)
            message = "backward", weight, number, roots, reach, given.payload, bool(retain_graph), claims[0].follows_job
            driver.send_all([(rank, message) for rank in reach])
            for rank in reach:
                driver.charge(rank, weight)
        self._passes.check_progress(number)
        return future

    def _upstream_workers(self, ranks: Iterable[int]) -> list[int]:
        """Return these workers, and every worker from which a tensor could have come to them, directly or not."""
        reach = list(ranks)
        for rank in reach:  # The list grows as it is read.
            reach += self._suppliers[rank].difference(reach)
        return reach


def _locate(refs: Sequence[Any], member: int | None) -> tuple[list[Any], dict[int, list[int]]]:
    """Return the (owner, name) of each Ref's value, and the names that are needed from each owner.

    A Ref from `cluster.submit` has a value on every worker. In a call that runs as a job, the worker `member` takes
    only its own. In any other call, `member` is None, and that Ref's entry is a list of all of them.
    """
    slots: list[Any] = []
    names: dict[int, list[int]] = {}
    for ref in refs:
        claims = [ref._claims[member]] if ref._joint and member is not None else ref._claims
        places = [(claim.owner, claim.name) for claim in claims]
        slots.append(places if ref._joint and member is None else places[0])
        for owner, name in places:
            names.setdefault(owner, []).append(name)
    return slots, names


class _DriverPassState(PassState):
    """What the driver has heard about a backward pass, which includes the workers that are done with it."""

    def __init__(self, driver: Driver, roots: set[int], retain_graph: bool) -> None:
        super().__init__(driver.links)
        self.roots, self.retain_graph = roots, retain_graph
        self.done = {DRIVER}
        self.future = Future("the backward pass", must_be_seen=True)

    def on_done(self, rank: int) -> None:
        self.done.add(rank)


class _DriverPasses:
    """The driver's side of backward passes. Its own tensors are upstream of all others, so its part comes last."""

    def __init__(self, driver: Driver, outcomes: PassOutcomes) -> None:
        self._driver, self._outcomes = driver, outcomes
        self._open: dict[int, _DriverPassState] = {}
        self._thread = ThreadPoolExecutor(1, "shardwise-backward")
        for kind in ("plan", "gradient", "abort", "done"):
            driver.handlers[kind] = self._handler_for(getattr(_DriverPassState, f"on_{kind}"))
        driver.on_failure = self._check_all

    def begin(self, number: int, roots: set[int], retain_graph: bool) -> Future:
        """Start tracking a pass whose losses are on the workers `roots`, and return its future."""
        state = self._open[number] = _DriverPassState(self._driver, roots, retain_graph)
        self._outcomes.watch(number, state.future)
        return state.future

    def check_progress(self, number: int) -> None:
        """If the pass has failed, or all workers are done with it, start the driver's part or complete its future."""
        with self._driver.lock:
            if (state := self._open.get(number)) is None:
                return
            needed = (state.roots | state.members) - state.done
            error: RemoteError | Exception | None = state.error
            if error is None and needed:
                error = self._driver.failure_of(needed)
            if needed and error is None:
                return
            del self._open[number]
        failure = error.rebuild() if isinstance(error, RemoteError) else error
        self._outcomes.record_outcome(number, failure)
        if failure is not None:
            state.future.fail(failure)
        elif DRIVER in state.members:
            with suppress(RuntimeError):  # Python is exiting.
                self._thread.submit(self._run_own_part, number, state)
        else:
            state.future.succeed(None)

    def _run_own_part(self, number: int, state: _DriverPassState) -> None:
        """Run autograd from the driver's gates, whose gradients have all arrived. This runs in its own thread."""
        try:
            starts = [(state.gates.pop(key), None) for key in state.own_keys()]
            self._driver.links.run(number, (), starts, state.gradients.pop, state.retain_graph)
        except BaseException as error:
            state.future.fail(error)
        else:
            state.future.succeed(None)

    def _check_all(self) -> None:
        for number in list(self._open):
            self.check_progress(number)

    def _handler_for(self, handler: Callable[..., None]) -> Callable[..., None]:
        """Turn a method of `_DriverPassState` into a handler of messages."""

        def handle(number: int, *body: object) -> None:
            with self._driver.lock:
                if (state := self._open.get(number)) is not None:
                    handler(state, *body)
            self.check_progress(number)

        return handle
