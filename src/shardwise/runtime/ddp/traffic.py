"""Gathering weights and averaging gradients, for ranks that each run code of their own.

Before a rank runs a program, or a layer as Python, it goes to a *meeting*: an exchange that tells all ranks whether all
have come, and that never waits for ever. It brings a *script*: the buckets of weights that it will fetch, and of
gradients that it will give, in order.

If the ranks' scripts differ, they all follow a joint one that holds every step, and a rank gives zeros in a step that
is not its own. If some rank does not come, this one reads the weights from its peers' servers, and keeps its gradients
until the end of backward.
"""

import difflib
import math
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.comm import ops
from shardwise.comm.job import Job
from shardwise.comm.meetings import MeetingOutcome
from shardwise.errors import RankError
from shardwise.frontend.guards.kinds import grad_dtype_of
from shardwise.ir.ops import Supplier
from shardwise.source import user_line
from shardwise.tensor import alone, loans
from shardwise.tensor.ledger import ledger, section
from shardwise.tensor.recipes import digest_of
from shardwise.tensor.sharded import ShardedTensor
from shardwise.tensor.shards import join_shards, stack_shards

# How long a rank waits for the others before it goes on alone.
FORWARD_SECONDS = 5.0
EVALUATION_SECONDS = 0.5
BACKWARD_SECONDS = 30.0  # Going on alone costs memory here, since the rank must keep whole gradients.

_BUCKET_BYTES, _BUCKET_BYTES_WITHOUT_OVERLAP = 2**24, 2**19
_MOST_IN_FLIGHT = 2  # How many buckets of gradients may be travelling at once.


class Weight(Supplier):
    """A parameter of a wrapped module, as the ranks' own programs see it.

    A program takes its `ticket` as an input in place of the parameter. Through that, it fetches the whole weight
    (`supply`) and hands over the gradient (`receive`). `serial` identifies the parameter on all ranks.
    """

    reduce_dtype: torch.dtype | None = None
    has_room_for_wholes = False  # Whether a rank could hold all of the module's weights.

    def __init__(self, parameter: Tensor, traffic: "Traffic") -> None:
        super().__init__()
        self._parameter, self.traffic = weakref.ref(parameter), traffic
        self.serial = next(traffic.job.serials)
        # This rank's part of the ranks' mean gradient, in the backward that is running.
        self.mean: Tensor | None = None
        traffic.weights[self.serial] = self

    @property
    def parameter(self) -> Any:
        return self._parameter()

    @property
    def is_split(self) -> bool:
        return type(self.parameter) is ShardedTensor

    def add_mean(self, term: Tensor) -> None:
        self.mean = term if self.mean is None else self.mean.add_(term)

    def supply(self, index: int) -> Tensor:
        return self.traffic.session.fetch(self)

    def receive(self, tensor: Tensor) -> None:
        self.traffic.session.give(self, tensor)


class TrafficStep(NamedTuple):
    """One collective of a script, for one bucket of weights."""

    gives: bool  # Whether it averages their gradients. Otherwise it fetches the weights.
    serials: tuple[int, ...]


Script = tuple[TrafficStep, ...]
_Bucket = list[tuple[int, Weight]]  # Each weight with the time of its event.


class Traffic:
    """Arranges the collectives of all wrapped modules of one job. `session` is the script that is being followed."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.weights = weakref.WeakValueDictionary[int, Weight]()
        self.session = ScriptSession(self, (), (), keeps_wholes=False)

    def overlaps(self, device: torch.device) -> bool:
        """Whether collectives for that device make progress while the rank computes."""
        return device.type != "cpu" or self.job.overlaps_on_the_host

    def bucket_bytes(self, device: torch.device) -> int:
        return _BUCKET_BYTES if self.overlaps(device) else _BUCKET_BYTES_WITHOUT_OVERLAP

    def script_for(self, events: Iterable[tuple[bool, Weight]]) -> Script:
        """Put a program's events into buckets, and order those by when they should start.

        An event is `(True, weight)` if it gives that weight's gradient, and `(False, weight)` if it fetches it.
        """
        fetched: list[_Bucket] = []
        given: list[_Bucket] = []
        for time, (gives, weight) in enumerate(events):
            buckets = given if gives else fetched
            if not buckets or not self._has_room(buckets[-1], weight):
                buckets.append([])
            buckets[-1].append((time, weight))
        # A bucket of gradients starts when its last one exists.
        timed = [(float(bucket[-1][0]), True, bucket) for bucket in given]
        for place, bucket in enumerate(fetched):
            first_use, weight = bucket[0]
            if place > 0 and self.overlaps(weight.parameter.device):  # It travels while the bucket before it is in use.
                previous_first_use, _ = fetched[place - 1][0]
                timed.append((previous_first_use + 0.5, False, bucket))
            else:
                timed.append((first_use, False, bucket))
        timed.sort(key=lambda entry: entry[0])
        return tuple(TrafficStep(gives, tuple(weight.serial for _, weight in bucket)) for _, gives, bucket in timed)

    def _has_room(self, bucket: _Bucket, weight: Weight) -> bool:
        """Whether the weight can join the bucket, which holds each weight once and has one device."""
        members, device = [member for _, member in bucket], weight.parameter.device
        nbytes = sum(member.parameter.nbytes for member in members) + weight.parameter.nbytes
        return nbytes <= self.bucket_bytes(device) and weight not in members and members[0].parameter.device == device

    @contextmanager
    def running(
        self, script: Script, site: Hashable, seconds: float, keeps_wholes: bool = False
    ) -> Iterator["ScriptSession"]:
        """Meet the other ranks, and then run the block, whose code follows `script`.

        The rank waits up to `seconds`, and less at a `site` where it has waited in vain before. If it goes on alone and
        `keeps_wholes`, it keeps the weights that it reads, and so reads each only once.
        """
        joint: Script = ()
        may_meet = bool(script)
        if may_meet and seconds == EVALUATION_SECONDS and ledger.has_overwritten:
            # One rank may have swapped other weights in to evaluate them. Syncing those would make them whole for good.
            may_meet = alone.all_ranks_are_here(("an evaluation after writes", ledger.pending_digest()), 0)
        raised = {alone.SCRIPT} if seconds == EVALUATION_SECONDS else {alone.SCRIPT, alone.TRAINS_APART}
        while may_meet and (outcome := self._attend(script, raised, site, seconds)) is not None:
            if not _some_rank_leaves(outcome):
                joint = self._joint_script(script, outcome)
                break
        earlier = self.session
        self.session = ScriptSession(self, joint, script, keeps_wholes)
        try:
            yield self.session
        finally:
            session, self.session = self.session, earlier
            session.finish()

    def wait_for_all(self, what: str, token: object) -> None:
        """Wait until all ranks have come here with the same `token`, and take part in their scripts meanwhile."""
        while self.job.meetings is not None:
            outcome = self._attend((what, token), {alone.TRAINS_APART}, None, math.inf)
            assert outcome is not None
            if _some_rank_leaves(outcome):
                continue
            if outcome.flags[alone.SCRIPT]:
                self._serve_scripts(outcome)
            elif outcome.is_unanimous:
                return
            else:
                raise RankError(
                    f"ranks disagree about {what} at {user_line()}. As under DDP, each rank's backward must reach the "
                    "same wrapped modules."
                )

    def all_ranks_run_jointly(self, token: object, site: Hashable, seconds: float) -> bool:
        """Wait up to `seconds`, and return whether all ranks have come to run the joint program that `token` names.

        It goes on waiting for a rank that reads or evaluates first. The ranks' own programs round differently, so a run
        must not change to them because rank 0 has saved a checkpoint.
        """
        while (outcome := self._attend(token, {alone.JOINT}, site, seconds)) is not None:
            if outcome.flags[alone.EAGER]:
                continue
            if outcome.flags[alone.TRAINS_APART] or not outcome.flags[alone.SCRIPT]:
                return outcome.is_unanimous
            self._serve_scripts(outcome)
        return False

    def _attend(self, token: object, raised: set[int], site: Hashable, seconds: float) -> MeetingOutcome | None:
        """Go to one meeting, with the flags in `raised`. Returns None if some rank has not come in time."""
        job = self.job
        if job.meetings is None or not (job.is_current or seconds == math.inf):
            return None
        if not loans.is_lending():
            loans.end_loans()
        if ledger.has_pending:
            raised = raised | {alone.HAS_PENDING_TENSORS}
        insists = alone.JOINT in raised or seconds >= BACKWARD_SECONDS
        return job.meetings.attend(digest_of(token), raised, site, seconds, insists)

    def _serve_scripts(self, outcome: MeetingOutcome) -> None:
        """Take part in the scripts that other ranks have brought to a meeting."""
        ScriptSession(self, self._joint_script((), outcome), (), keeps_wholes=False).finish()

    def _joint_script(self, script: Script, outcome: MeetingOutcome) -> Script:
        """After a meeting that all ranks have attended, return the script that all of them will follow."""
        if outcome.flags[alone.HAS_PENDING_TENSORS]:  # Eager code has written to weights, perhaps not on all ranks.
            section("the publishing of eager writes", self.job).close()
        if not outcome.is_unanimous:
            script = _merged(tuple(dict.fromkeys(self.job.collect(lambda: script))))
            if not all(self.job.collect(lambda: all(x in self.weights for step in script for x in step.serials))):
                return ()  # A rank has dropped that module.
        return script


def _some_rank_leaves(outcome: MeetingOutcome) -> bool:
    """Whether a rank takes no part in the scripts of this meeting, so that the others must hold another.

    One in eager code goes on alone. One that wanted the joint program comes back with a script, if others train apart.
    """
    return outcome.flags[alone.EAGER] or (outcome.flags[alone.JOINT] and outcome.flags[alone.TRAINS_APART])


@lru_cache(maxsize=256)
def _merged(scripts: tuple[Script, ...]) -> Script:
    """Return a script that holds the steps of each of these, in their order, and shares steps where it can."""
    joint = scripts[0]
    for script in scripts[1:]:
        steps: list[TrafficStep] = []
        for kind, start, end, own_start, own_end in difflib.SequenceMatcher(None, joint, script, False).get_opcodes():
            steps += joint[start:end]
            if kind != "equal":
                steps += script[own_start:own_end]
        joint = tuple(steps)
    return joint


class ScriptSession:
    """One rank's progress through a joint script. Whatever its code asks for beyond its own script, it does alone."""

    def __init__(self, traffic: Traffic, joint: Script, own: Script, keeps_wholes: bool) -> None:
        self._traffic, self._keeps_wholes = traffic, keeps_wholes
        self._steps: deque[tuple[TrafficStep, bool]] = (
            deque()
        )  # Those not yet started, each with whether it is this rank's.
        wanted = deque(own)
        for step in joint:
            is_own = bool(wanted) and wanted[0] == step
            self._steps.append((step, is_own))
            if is_own:
                wanted.popleft()
        # The collectives in flight, each with its weights.
        self._fetching: deque[tuple[list[Weight], Any]] = deque()
        self._reducing: deque[tuple[list[Weight], Any]] = deque()
        self._arrived: dict[Weight, Tensor] = {}
        self._given: dict[Weight, Tensor] = {}  # Gradients, cut into all ranks' shards, until their step starts.
        self.kept: dict[Weight, Tensor] = {}  # Gradients that were not averaged, for autograd to accumulate.

    def fetch(self, weight: Weight) -> Tensor:
        """Return the whole weight, and start to fetch the next bucket if that can overlap."""
        is_coming = weight in self._arrived or any(weight in weights for weights, _ in self._fetching)
        if not is_coming and (step := self._own_step(False, weight)) is not None:
            self._start_through(step)
        while weight not in self._arrived and self._fetching:
            self._finish_fetch()
        if self._steps and not self._fetching:
            upcoming, _ = self._steps[0]
            if not upcoming.gives and self._traffic.overlaps(weight.parameter.device):
                self._start_through(upcoming)
        return self._arrived.pop(weight) if weight in self._arrived else self._read_alone(weight)

    def give(self, weight: Weight, gradient: Tensor) -> None:
        """Take a weight's whole gradient, and start to average its bucket if that is now complete.

        The caller may reuse the gradient's memory once this has returned.
        """
        step = self._own_step(True, weight) if weight.is_split and weight not in self._given else None
        if step is None:
            self.kept[weight] = self.kept[weight] + gradient if weight in self.kept else gradient.clone()
            return
        stacked = stack_shards(gradient.to(weight.reduce_dtype or gradient.dtype), weight.parameter.placement)
        is_last = all(x == weight.serial or self._traffic.weights[x] in self._given for x in step.serials)
        waits = is_last and not self._traffic.overlaps(gradient.device)
        is_borrowed = stacked.data_ptr() == gradient.data_ptr()
        self._given[weight] = stacked.clone() if is_borrowed and not waits else stacked
        if is_last:
            self._start_through(step)
        most_in_flight = 0 if waits else _MOST_IN_FLIGHT
        while len(self._reducing) > most_in_flight:
            self._finish_reduction()

    def finish(self) -> None:
        """Take part in the remaining steps, which other ranks may need, and wait for all collectives."""
        while self._steps:
            self._start_next()
        while self._fetching:
            self._finish_fetch()
        while self._reducing:
            self._finish_reduction()
        self._arrived.clear()

    def _own_step(self, gives: bool, weight: Weight) -> TrafficStep | None:
        """Return this rank's next step that gives or fetches the weight, if there is one."""
        own = (step for step, is_own in self._steps if is_own and step.gives == gives)
        return next((step for step in own if weight.serial in step.serials), None)

    def _start_through(self, last: TrafficStep) -> None:
        """Start all steps up to and including `last`, since every rank must start them in the same order."""
        while self._start_next() is not last:
            pass

    def _start_next(self) -> TrafficStep:
        (step, is_own), job = self._steps.popleft(), self._traffic.job
        weights = [weight for serial in step.serials if (weight := self._traffic.weights[serial]).is_split]
        if not weights:
            return step
        if step.gives:
            stacks = [self._given.pop(x) if is_own and x in self._given else _zeros_for(x, job) for x in weights]
            stacks = [x / job.size if x.dtype == torch.float16 else x for x in stacks]  # Their sum could overflow.
            spec = ops.collective_spec("reduce_scatter", (job.everyone,), name="the averaging of gradients")
            self._reducing.append((weights, ops.begin(stacks, spec)))
            while len(self._reducing) > _MOST_IN_FLIGHT:
                self._finish_reduction()
        else:
            spec = ops.collective_spec("all_gather", (job.everyone,), name="the gathering of weights")
            collective = ops.begin([weight.parameter.local for weight in weights], spec)
            if is_own:
                self._fetching.append((weights, collective))
            else:
                ops.finish(collective)
        return step

    def _finish_fetch(self) -> None:
        weights, collective = self._fetching.popleft()
        for weight, stacked in zip(weights, ops.finish(collective), strict=True):
            self._arrived[weight] = join_shards(stacked, tuple(weight.parameter.shape), weight.parameter.placement)

    def _finish_reduction(self) -> None:
        weights, collective = self._reducing.popleft()
        for weight, total in zip(weights, ops.finish(collective), strict=True):
            mean = total if total.dtype == torch.float16 else total.div_(self._traffic.job.size)
            weight.add_mean(mean.to(grad_dtype_of(weight.parameter)))

    def _read_alone(self, weight: Weight) -> Tensor:
        """Read a whole weight from the other ranks' servers, with no collective."""
        parameter = weight.parameter
        if not weight.is_split:
            return parameter.detach().clone(memory_format=torch.contiguous_format)
        with ledger.between_sections():
            whole, digest = alone.read_whole(parameter).contiguous(), alone.recipe_of(parameter).digest
            if self._keeps_wholes and digest not in ledger.wholes:
                ledger.wholes[digest] = whole.clone()
        return whole


def _zeros_for(weight: Weight, job: Job) -> Tensor:
    local = weight.parameter.local
    return local.new_zeros((job.size, *local.shape), dtype=weight.reduce_dtype or grad_dtype_of(weight.parameter))
