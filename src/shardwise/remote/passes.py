"""Runs a backward pass that crosses processes. `links.py` explains gates and their keys.

1. The driver sends "backward" to every worker that the pass might reach.
2. The owner of each loss sends a "plan" to those workers and to the driver: the keys of the gates behind its loss.
3. Each worker that owns a loss or one of those gates runs autograd. It sends a "gradient" for each copy that it
   reaches, and finally tells the driver that it is "done".
4. The driver runs its own part last (see `session.py`).

A worker that fails sends "abort" to all the others.
"""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from shardwise.comm.remote_error import RemoteError
from shardwise.remote.failures import InheritedError, record_error
from shardwise.remote.joint_job import JointJob
from shardwise.remote.links import AutogradLinks, GateKeys, owner_of
from shardwise.remote.mailbox import WorkerMailbox
from shardwise.remote.payload import Payload, unpack_one
from shardwise.remote.wire import DRIVER


class PassState:
    """What one process has heard so far about a backward pass."""

    def __init__(self, links: AutogradLinks) -> None:
        self._links = links
        self.planners: set[int] = set()  # The owners of losses that have named the gates behind them.
        self.keys: set[int] = set()  # The gates that the pass reaches, in all processes.
        self.members: set[int] = set()  # The processes that take part.
        self.gates: dict[int, Tensor] = {}  # Held here, since a copy may be released as soon as it has its gradient.
        self.gradients: dict[int, Payload] = {}
        self.error: RemoteError | None = None

    def on_plan(self, rank: int, keys: GateKeys) -> None:
        self.planners.add(rank)
        self.keys.update(keys)
        self.members.update([rank], map(owner_of, keys))
        for key in keys:
            self._hold_gate(key)

    def on_gradient(self, key: int, gradient: Payload) -> None:
        self.gradients[key] = gradient
        self._hold_gate(key)

    def on_abort(self, error: RemoteError) -> None:
        self.error = self.error or error

    def own_keys(self) -> list[int]:
        return sorted(key for key in self.keys if owner_of(key) == self._links.process)

    def _hold_gate(self, key: int) -> None:
        if (gate := self._links.gates.get(key)) is not None:
            self.gates[key] = gate[1]


class WorkerPasses:
    """A worker's side of backward passes. A pass is a task in the queue of every worker that it might reach."""

    def __init__(
        self, mailbox: WorkerMailbox, links: AutogradLinks, joint_job: JointJob, value_of: Callable[[int], Any]
    ) -> None:
        self._mailbox, self._links, self._joint_job, self._value_of = mailbox, links, joint_job, value_of
        self._states: dict[int, PassState] = {}
        self._last = -1
        mailbox.handlers["plan"] = self._handler_for(PassState.on_plan)
        mailbox.handlers["gradient"] = self._handler_for(PassState.on_gradient)
        mailbox.handlers["abort"] = self._handler_for(PassState.on_abort)

    def run(
        self,
        number: int,
        roots: dict[int, int],
        reach: list[int],
        given: Payload,
        retain_graph: bool,
        follows_job: bool,
    ) -> None:
        """Run this worker's part of pass `number`, if it has one.

        Args:
            roots: For each worker that has a loss, the name of that value.
            reach: Every worker that might take part.
            given: The gradient of the loss that the user passed, or a packed None.
            follows_job: Whether the loss's history may contain collectives, which need the workers to be one job.
        """
        mailbox = self._mailbox
        with mailbox.lock:
            state = self._states.setdefault(number, PassState(self._links))
        try:
            if len(roots) > 1:
                self._joint_job.meet(number, None)
            starts = []
            if mailbox.rank in roots:
                starts.append(self._announce_plan(number, roots[mailbox.rank], given, reach))
            self._wait_until(state, lambda: len(state.planners) == len(roots), roots)
            if mailbox.rank in state.members:
                # A gate is missing only if the pass has failed, which this worker is about to hear.
                own = state.own_keys()
                self._wait_until(state, lambda: all(key in state.gates for key in own), state.members)
                starts += [(state.gates[key], None) for key in own]
                is_joint = follows_job and state.members.issuperset(range(mailbox.size))
                with self._joint_job.as_job() if is_joint else nullcontext():
                    self._links.run(
                        number, state.keys, starts, lambda key: self._wait_for_gradient(state, key), retain_graph
                    )
                mailbox.send(DRIVER, ("done", number, mailbox.rank))
        except BaseException as error:
            record = record_error(error, mailbox.rank)
            for process in (DRIVER, *reach):
                mailbox.send(process, ("abort", number, record))
        finally:
            with mailbox.lock:
                self._last = number
                del self._states[number]

    def _announce_plan(self, number: int, root: int, given: Payload, reach: list[int]) -> tuple[Tensor, Tensor | None]:
        """Tell the other processes which gates are behind this worker's loss. Return the loss and its gradient."""
        loss, gradient = self._value_of(root), unpack_one(given)
        if not isinstance(loss, Tensor):
            raise TypeError(f"backward() needs a Ref to a tensor, but this one holds a {type(loss).__name__}")
        if not loss.requires_grad:
            raise RuntimeError(
                "backward() needs a tensor that requires grad, and this one does not. Was it, or an input of it, "
                "submitted under torch.no_grad()?"
            )
        keys = self._links.upstream(loss)
        for process in (DRIVER, *reach):
            self._mailbox.send(process, ("plan", number, self._mailbox.rank, keys))
        self._mailbox.flush()
        return loss, None if gradient is None else gradient.to(loss.device)

    def _wait_for_gradient(self, state: PassState, key: int) -> Payload:
        self._wait_until(state, lambda: key in state.gradients, state.members)
        return state.gradients.pop(key)

    def _wait_until(self, state: PassState, condition: Callable[[], bool], needed: Collection[int]) -> None:
        """Handle messages until the condition holds. Raise if the pass is aborted, or a `needed` worker is lost."""
        self._mailbox.wait_until(lambda: state.error is not None or condition(), needed)
        if state.error is not None:
            raise InheritedError(state.error)

    def _handler_for(self, handler: Callable[..., None]) -> Callable[..., None]:
        """Turn a method of `PassState` into a handler of messages. It ignores those for a pass that is over."""

        def handle(number: int, *body: Any) -> None:
            if number > self._last:
                if number not in self._states:
                    self._states[number] = PassState(self._links)
                handler(self._states[number], *body)

        return handle
