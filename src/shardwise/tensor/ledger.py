"""The shards that this rank serves to the others, and the sections in which the ranks may change them.

A *section* is code that all ranks are known to run, such as a compiled call or an optimizer's step. Ranks enter it
together, so none is still reading. It may write to shards freely, and at its end they are *published*. A rank that
reads alone asks for the state after the last section that it has finished, and waits for a peer that is still in that.

Outside a section, published shards never change. An operator there works on a copy, and leaves a recipe for its result,
since the other ranks may never run it. At the next section, the ranks compare those *pending* tensors. What they have
all made is published. Any other becomes a plain tensor, on every rank that has it.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise._torch import autograd
from shardwise.comm.exchanges import token_of
from shardwise.comm.job import Job, current_job
from shardwise.comm.serving import NotYet, Request
from shardwise.comm.settings import stall_seconds
from shardwise.errors import Error
from shardwise.source import user_line
from shardwise.tensor.recipes import Constant, Key, Recipe, Unknown, digest_of, digest_of_values

_TOKEN = token_of("a section")


@dataclass(eq=False, slots=True)
class Entry:
    """One shard's memory, which several sharded tensors may share."""

    local: "weakref.ref[Tensor]"
    key: Key | None = None  # If it has been published.
    recipe: Recipe | None = None  # If its value is not the published one.
    published: Recipe | None = None  # What it was before the write that made it pending.
    holders: "list[weakref.ref[Any]]" = field(default_factory=list)  # Of a pending one: sharded tensors that hold it.

    @property
    def identity(self) -> tuple[Key, bytes]:
        assert self.recipe is not None
        return self.key or (-1, -1), self.recipe.digest


class Ledger:
    make_plain: Callable[[list[Entry]], None]  # Reads the entries' sharded tensors alone, and replaces them.
    before_section: Callable[[], None]

    def __init__(self) -> None:
        self.job: Job | None = None
        self.has_replicas = False  # Whether each rank has its own data and random numbers, as under DDP.
        self.finished = 0  # How many sections.
        self.copied_bytes = 0  # Of the plain tensors that recipes have copied since the last.
        self.wholes: dict[bytes, Tensor] = {}  # Copies that are kept until the next section, by their recipes' digests.
        self.viewed: dict[object, Tensor] = {}  # Likewise, of the last tensor whose view was read.
        self._entries: dict[int, Entry] = {}  # These two are by the id of the shard.
        self._pending: dict[int, Entry] = {}
        self._served: dict[Key, Tensor] = {}
        self._dropped: list[Key] = []  # Since the last section. They are served until all ranks have dropped them.
        self._droppers = Counter[Key]()
        self._born: list[weakref.ref[Tensor]] = []  # In the open section, in order.
        self._latest_born: dict[int, weakref.ref[Tensor]] = {}
        self._last_count = self._unknowns = self._depth = 0
        self._owner: int | None = None  # The thread that is entering or running a section.
        self._readers = Counter[int]()  # By thread.
        self._passes: weakref.WeakValueDictionary[int | None, Section] = weakref.WeakValueDictionary()
        self._gate = threading.Condition(threading.RLock())
        self._written: dict[torch.device, Any] = {}  # For each GPU, an event that follows the last section's work.

    @property
    def in_section(self) -> bool:
        """Whether this thread runs one. A GPU's backward has a thread of its own."""
        return bool(self._depth) and (threading.get_ident() == self._owner or autograd.backward_pass() is not None)

    @property
    def is_serving(self) -> bool:
        """Not once the job has ended. In a later job, all ranks together can still gather its tensors."""
        return self.job is not None and self.job.server is not None

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    @property
    def has_overwritten(self) -> bool:
        """Whether eager code has written to a published tensor since the last section."""
        return any(entry.key is not None for entry in list(self._pending.values()))

    def pending_digest(self) -> bytes:
        return digest_of(sorted(entry.identity for entry in list(self._pending.values())))

    def note(self, holder: Any, local: Tensor) -> None:
        """A sharded tensor has been made around this shard."""
        if (entry := self._entries.get(id(local))) is None and self.in_section:
            if id(local) not in self._latest_born or self._latest_born[id(local)]() is not local:
                self._born.append(reference := weakref.ref(local))
                self._latest_born[id(local)] = reference
        elif entry is None and not local.is_meta:
            self._unknowns += 1
            self.set_recipe(holder, Unknown(self.finished, self._unknowns, local.shape, local.dtype))

    def entry_of(self, local: Tensor) -> Entry | None:
        return self._entries.get(id(local))

    def set_recipe(self, holder: Any, recipe: Recipe) -> None:
        """Outside a section, for a tensor that an operator has made or written to."""
        entry = self._entries.get(id(holder.local)) or self._add(holder.local)
        entry.recipe, entry.holders = (
            recipe,
            [*filter(lambda held: held() is not None, entry.holders), weakref.ref(holder)],
        )
        self._pending[id(holder.local)] = entry

    @contextmanager
    def making_known_tensors(self) -> Iterator[None]:
        """For an operator whose results get recipes. Only all ranks together may add to the count of unknown ones."""
        count = self._unknowns
        try:
            yield
        finally:
            self._unknowns = count

    def keep_published(self, local: Tensor, published: Recipe) -> None:
        """Before a write outside a section. The other ranks go on getting the values that it has now."""
        entry = self._entries.get(id(local))
        if entry is not None and entry.key is not None and entry.recipe is None:
            with self._gate:
                self._served[entry.key], entry.published = local.detach().clone(), published
                self._mark_written(local.device)

    def read(self, key: Key, rank: int, into: Tensor) -> None:
        """Fill a CPU tensor with one rank's published shard."""
        if self.job is None or self.job.server is None:
            raise Error(f"a sharded tensor is read at {user_line()}, after its job has ended. Gather it before that.")
        if rank == self.job.rank:
            into.copy_(self._served[key])
        else:
            self.job.server.read(rank, (self.finished, *key), into)

    @contextmanager
    def between_sections(self) -> Iterator[None]:
        """No section begins during the block. If another thread is in one, this waits for its end."""
        thread = threading.get_ident()
        with self._gate:
            if not self._gate.wait_for(lambda: self._owner in (None, thread) or self.in_section, stall_seconds()):
                raise Error(f"a thread has waited {stall_seconds():g} s at {user_line()} for a step of another to end")
            self._readers[thread] += 1
        try:
            yield
        finally:
            with self._gate:
                self._readers -= Counter([thread])
                self._gate.notify_all()

    def enter(self, job: Job, what: str, agree: Callable[[int], list[int]] | None = None) -> "Section":
        """Every rank calls this. `agree` exchanges a number, if the caller has an exchange to make anyway."""
        if job.size == 1 or self.in_section:
            if agree is not None:
                agree(0)
            return Section(self if job.size > 1 else None)
        self.before_section()
        thread = threading.get_ident()
        with self._gate:
            self._gate.wait_for(lambda: self._owner in (None, thread) and self._readers.keys() <= {thread})
            self._owner = thread
        try:
            common, is_alike = self._compare_ranks(
                job, agree or partial(job.agree, _TOKEN, lambda: {"this is": what}, what)
            )
        except BaseException:
            self._open_the_gate()
            raise
        self.wholes.clear()
        self.viewed.clear()
        self.copied_bytes = 0
        section, self._unknowns, self._owner = Section(self), 0, thread
        section.found_differences = not is_alike
        for entry in sorted(common, key=lambda entry: entry.identity):
            if (local := entry.local()) is not None:
                self._settle(entry, local)
            if entry.key is None:
                self._born.append(entry.local)
        return section

    def enter_for_backward(self, job: Job, what: str, agree: Callable[[int], list[int]] | None = None) -> None:
        """A section that lasts to the end of this backward pass, in which autograd adds to sharded gradients."""
        section = self.enter(job, what, agree)
        if job.size == 1 or autograd.backward_pass() in self._passes:
            section.close()
        else:
            self._passes[autograd.backward_pass()] = section
            autograd.after_backward_pass(section.close)  # If the pass fails it drops this, which closes it too.

    def _compare_ranks(self, job: Job, agree: Callable[[int], list[int]]) -> tuple[list[Entry], bool]:
        """The pending entries that all ranks have, and whether the ranks have done the same since the last section."""
        if job is not self.job:
            self._start_afresh(job)
        pending, dropped = list(self._pending.values()), self._dropped.copy()
        identities = sorted(entry.identity for entry in pending)
        digest = digest_of(identities, sorted(dropped), self._last_count) if pending or dropped else b""
        is_alike = len(set(agree(int.from_bytes(digest[:7], "little") or self._last_count))) == 1
        del self._dropped[: len(dropped)]
        if not is_alike:
            return self._reconcile(job, pending, dropped), False
        for key in dropped:
            del self._served[key]
        return pending, True

    def _leave(self, may_communicate: bool) -> None:
        if self._depth > 1:
            self._depth -= 1
            return
        born, self._born, self._latest_born = self._born, [], {}
        # With the count in each key, ranks that have made different tensors cannot take one for another.
        for number, reference in enumerate(born, len(born) << 32):
            if (local := reference()) is not None and not local.is_meta:
                entry = self._entries.get(id(local)) or self._add(local)
                entry.key = self.finished, number
                self._served[entry.key] = local.detach()
                self._written.setdefault(local.device, None)
        for device in self._written:
            self._mark_written(device)
        self._depth, self._last_count = 0, len(born)
        self.finished += 1
        self._open_the_gate()
        if self.job is not None and self.job.server is None and may_communicate and (born or self._served):
            self.start_serving()

    def start_serving(self) -> None:
        """Every rank calls this, once a section has begun in the job."""
        assert self.job is not None
        self.job.start_serving(self._find)

    def join(self, job: Job) -> None:
        """From now on, each rank of the job has its own data and random numbers."""
        if job is not self.job:  # A job of one rank has no sections.
            self._start_afresh(job)
        self.has_replicas = True

    def _open_the_gate(self) -> None:
        with self._gate:
            self._owner = None
            self._gate.notify_all()

    def _settle(self, entry: Entry, local: Tensor) -> None:
        """Its memory holds the value that all ranks have."""
        if entry.key is not None:
            self._served[entry.key] = local.detach()
        entry.recipe, entry.published, entry.holders = None, None, []
        del self._pending[id(local)]

    def _reconcile(self, job: Job, pending: list[Entry], dropped: list[Key]) -> list[Entry]:
        """The ranks have not done the same since the last section. Gives the pending entries that they all have."""
        counts = Counter(entry.identity for entry in pending)
        reports = job.collect(lambda: (counts, dropped, self._last_count))
        common = {identity for identity, count in counts.items() if all(x[0][identity] == count for x in reports)}
        own = [entry for entry in pending if entry.identity not in common]
        shared = [entry for entry in pending if entry.identity in common]
        if any(other != reports[0][0] for other, *_ in reports):
            self._part_ways(job, own)
        self._droppers.update(key for _, keys, _ in reports for key in keys)
        for key in [key for key, count in self._droppers.items() if count == job.size]:
            del self._served[key], self._droppers[key]
        if len({count for *_, count in reports}) > 1:
            self._withdraw_last_section()
        return shared

    def _part_ways(self, job: Job, own: list[Entry]) -> None:
        """For the pending entries that not all ranks have."""
        # Ranks may come to one value in different ways, as when one swaps other weights in and then out again.
        values = job.collect(lambda: {entry.key: self._compare(entry) for entry in own if entry.key is not None})
        differing = set()
        for key in {key for each in values for key in each}:
            found = [each.get(key) for each in values]
            is_unchanged = all(value is None or value[1] for value in found)
            if not is_unchanged and (None in found or len(set(found)) > 1):
                differing.add(key)
        private = [entry for entry in own if entry.key is None]
        private += [entry for entry in list(self._entries.values()) if entry.key in differing] if differing else []
        job.collect(lambda: self.make_private(private))  # Until all have finished, they may read what changes below.
        for entry in own:
            if entry.key is not None and (local := entry.local()) is not None:
                self._settle(entry, local)

    def make_private(self, entries: list[Entry]) -> None:
        """Replace their sharded tensors with plain ones, on this rank alone."""
        held = [(entry, local) for entry in dict.fromkeys(entries) if (local := entry.local()) is not None]
        if not held:
            return
        self.make_plain([entry for entry, _ in held if entry.recipe is None or entry.recipe.is_readable])
        for entry, local in held:
            self._pending.pop(id(local), None)
            if entry.key is not None:
                self._dropped.append(entry.key)
            entry.key, entry.published = None, None
            if type(entry.recipe) is not Constant:
                entry.recipe = Unknown("only on some ranks")

    def _withdraw_last_section(self) -> None:
        """The ranks made different tensors in it, so its keys mean nothing. Only all ranks together can read those."""
        for key in [key for key in self._served if key[0] == self.finished - 1]:
            del self._served[key], self._droppers[key]
        self._dropped[:] = [key for key in self._dropped if key in self._served]
        for entry in list(self._entries.values()):
            if entry.key is not None and entry.key not in self._served:
                entry.key, entry.recipe = None, Unknown("made by some ranks")

    def _compare(self, entry: Entry) -> tuple[bytes, bool] | None:
        """The digest of a written tensor's values, and whether they are still the published ones."""
        assert entry.recipe is not None and entry.published is not None
        if not entry.recipe.is_readable:
            return None
        digest = digest_of_values(entry.recipe.whole(self.read))
        return digest, digest == digest_of_values(entry.published.whole(self.read))

    def _start_afresh(self, job: Job) -> None:
        """Tensors of an earlier job are published again, if all ranks still have them."""
        self.job, self.finished, self._last_count, self.has_replicas = job, 0, 0, False
        for identity, entry in list(self._entries.items()):
            entry.recipe = Unknown(entry.key, entry.recipe and entry.recipe.digest)
            entry.key, entry.published, self._pending[identity] = None, None, entry
        self._served, self._dropped, self._droppers = {}, [], Counter()

    def _add(self, local: Tensor) -> Entry:
        entry = self._entries[id(local)] = Entry(weakref.ref(local, partial(self._forget, id(local))))
        return entry

    def _forget(self, identity: int, _: object) -> None:
        self._pending.pop(identity, None)
        if (key := self._entries.pop(identity).key) is not None:
            self._dropped.append(key)

    def _mark_written(self, device: torch.device) -> None:
        if device.type != "cpu":
            self._written[device] = torch.accelerator.current_stream(device).record_event()

    def _find(self, request: Request) -> Tensor:
        """In the server's thread. The copy keeps a later write from mixing into an answer that is being sent."""
        with self._gate:
            if self.finished < request[0]:
                raise NotYet
            shard = self._served[request[1:]]
            if shard.is_cpu:
                return shard.clone()
            # The main stream may be waiting for the reader, in a collective.
            with torch.Stream(shard.device) as stream:
                stream.wait_event(self._written[shard.device])
                return shard.cpu()


class Section:
    """An open section. It ends when it is closed or dropped, whichever comes first."""

    found_differences = False  # Whether the ranks came with different tensors, some of which may be plain now.

    def __init__(self, ledger: Ledger | None) -> None:
        self._ledger = ledger
        if ledger is not None:
            ledger._depth += 1

    def close(self, may_communicate: bool = True) -> None:
        ledger, self._ledger = self._ledger, None
        if ledger is not None:
            ledger._leave(may_communicate)

    def __enter__(self) -> "Section":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self.close(may_communicate=error is None)

    def __del__(self) -> None:
        self.close(may_communicate=False)


ledger = Ledger()


def section(what: str, job: Job | None = None) -> Section:
    """For a `with` block that every rank runs, and that may write to sharded tensors or make some."""
    return ledger.enter(job or current_job(), what)
