"""A backward pass, as each worker and the driver take part in it."""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from shardwise.comm.remote_error import RemoteError
from shardwise.remote.failures import Inherited, recorded
from shardwise.remote.joint_job import JointJob
from shardwise.remote.links import Keys, Links, owner_of
from shardwise.remote.mailbox import Mailbox
from shardwise.remote.payload import Payload, unpack_one
from shardwise.remote.wire import DRIVER


class Pass:
    """What one process has heard of a pass so far."""

    def __init__(self, links: Links) -> None:
        self._links = links
        self.planners: set[int] = set()  # The owners of losses that have named the gates behind them.
        self.keys: set[int] = set()
        self.members: set[int] = set()
        self.gates: dict[int, Tensor] = {}  # Held here, since a copy may be released as soon as it has its gradient.
        self.gradients: dict[int, Payload] = {}
        self.error: RemoteError | None = None

    def on_plan(self, rank: int, keys: Keys) -> None:
        self.planners.add(rank)
        self.keys.update(keys)
        self.members.update([rank], map(owner_of, keys))
        for key in keys:
            self._hold(key)

    def on_gradient(self, key: int, gradient: Payload) -> None:
        self.gradients[key] = gradient
        self._hold(key)

    def on_abort(self, error: RemoteError) -> None:
        self.error = self.error or error

    def own_keys(self) -> list[int]:
        return sorted(key for key in self.keys if owner_of(key) == self._links.process)

    def _hold(self, key: int) -> None:
        if (gate := self._links.gates.get(key)) is not None:
            self.gates[key] = gate[1]


class Passes:
    """A worker's side. A pass has its place in the order of every worker that it might reach."""

    def __init__(self, mailbox: Mailbox, links: Links, joint_job: JointJob, value_of: Callable[[int], Any]) -> None:
        self._mailbox, self._links, self._joint_job, self._value_of = mailbox, links, joint_job, value_of
        self._heard: dict[int, Pass] = {}
        self._last = -1
        for kind, handler in {"plan": Pass.on_plan, "gradient": Pass.on_gradient, "abort": Pass.on_abort}.items():
            mailbox.handlers[kind] = self._handler_for(handler)

    def run(
        self,
        number: int,
        roots: dict[int, int],
        reach: list[int],
        given: Payload,
        retain_graph: bool,
        follows_job: bool,
    ) -> None:
        """`roots` names the loss on each worker that has one, and `reach` every worker that might take part."""
        mailbox = self._mailbox
        with mailbox.lock:
            state = self._heard.setdefault(number, Pass(self._links))
        try:
            if len(roots) > 1:
                self._joint_job.meet(number, None)
            starts = [self._plan(number, roots[mailbox.rank], given, reach)] if mailbox.rank in roots else []
            self._until(state, lambda: len(state.planners) == len(roots), roots)
            if mailbox.rank in state.members:
                # A gate is missing only if the pass has failed, which this worker is about to hear.
                own = state.own_keys()
                self._until(state, lambda: all(key in state.gates for key in own), state.members)
                starts += [(state.gates[key], None) for key in own]
                is_joint = follows_job and state.members.issuperset(range(mailbox.size))
                with self._joint_job.as_job() if is_joint else nullcontext():
                    self._links.run(number, state.keys, starts, lambda key: self._gradient(state, key), retain_graph)
                mailbox.send(DRIVER, ("done", number, mailbox.rank))
        except BaseException as error:
            record = recorded(error, mailbox.rank)
            for process in (DRIVER, *reach):
                mailbox.send(process, ("abort", number, record))
        finally:
            with mailbox.lock:
                self._last = number
                del self._heard[number]

    def _plan(self, number: int, root: int, given: Payload, reach: list[int]) -> tuple[Tensor, Tensor | None]:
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

    def _gradient(self, state: Pass, key: int) -> Payload:
        self._until(state, lambda: key in state.gradients, state.members)
        return state.gradients.pop(key)

    def _until(self, state: Pass, condition: Callable[[], bool], needed: Collection[int]) -> None:
        self._mailbox.until(lambda: state.error is not None or condition(), needed)
        if state.error is not None:
            raise Inherited(state.error)

    def _handler_for(self, handler: Any) -> Callable[..., None]:
        def handle(number: int, *body: Any) -> None:
            if number > self._last:
                if number not in self._heard:
                    self._heard[number] = Pass(self._links)
                handler(self._heard[number], *body)

        return handle
