"""The record of the shards that this rank serves to the others, and the sections in which the ranks may change them.

Each rank serves its shards from a background thread, so that one rank can read a sharded tensor alone, as when rank 0
saves or logs. Such a read must never see a mix of two steps. Three terms describe how that is ensured.

A *section* is code that all ranks are known to run, such as a compiled call or an optimizer's step. Ranks enter it
together, so none is still reading. It may write to shards freely, and at its end they are *published*: served under a
key that is the same on all ranks. A rank that reads alone asks for the state after the last section that it has
finished, and waits for a peer that is still in that section.

Outside a section, published shards never change. Before an operator writes to one, a copy of it is put aside to be
served. The operator's result gets a recipe (see `recipes.py`), since the other ranks may never run it, and is called
*pending*. At the next section, the ranks compare their pending tensors. What they have all made is published. Any other
becomes a plain tensor, on every rank that has it (see `private.py`).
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
from shardwise.tensor.recipes import ConstantRecipe, Key, Unknown, ValueRecipe, digest_of, digest_of_values

_TOKEN = token_of("a section")


@dataclass(eq=False, slots=True)
class ShardEntry:
    """The ledger's record of one shard, which several sharded tensors may share."""

    local: "weakref.ref[Tensor]"
    key: Key | None = None  # If it has been published.
    recipe: ValueRecipe | None = None  # If its value is not the published one.
    published: ValueRecipe | None = None  # What it was before the write that made it pending.
    holders: "list[weakref.ref[Any]]" = field(default_factory=list)  # Of a pending one: sharded tensors that hold it.

    @property
    def identity(self) -> tuple[Key, bytes]:
        """What the ranks compare of a pending entry: its key, if it has one, and the digest of its recipe."""
        assert self.recipe is not None
        return self.key or (-1, -1), self.recipe.digest


class Ledger:
    """Tracks this process's published and pending shards, and its sections. There is one instance, `ledger`."""

    # Modules that import this one set these two.
    make_plain: Callable[[list[ShardEntry]], None]  # Reads the entries' sharded tensors alone, and replaces them.
    before_section: Callable[[], None]  # Ends the loans of whole copies.

    def __init__(self) -> None:
        self.job: Job | None = None
        self.has_replicas = False  # Whether each rank has its own data and random numbers, as under DDP.
        self.finished = 0  # How many sections have ended.
        self.copied_bytes = 0  # Of the plain tensors that recipes have copied since the last section.
        self.wholes: dict[bytes, Tensor] = {}  # Whole copies that are kept until the next section, by recipe digest.
        self.viewed: dict[object, Tensor] = {}  # Likewise, of the last tensor whose view was read.
        self._entries: dict[int, ShardEntry] = {}  # These two are by the id of the shard.
        self._pending: dict[int, ShardEntry] = {}
        self._served: dict[Key, Tensor] = {}  # What the other ranks get when they ask for a key.
        self._dropped: list[Key] = []  # Freed since the last section. Served until all ranks have freed them.
        self._drop_counts = Counter[Key]()  # How many ranks have freed each.
        self._created: list[weakref.ref[Tensor]] = []  # The shards that the open section has made, in order.
        self._created_by_id: dict[int, weakref.ref[Tensor]] = {}
        self._last_count = 0  # How many shards the last section made.
        self._unknown_count = 0  # Numbers the tensors that were made without a recipe since the last section.
        self._depth = 0  # How many nested sections are open.
        self._owner: int | None = None  # The thread that is entering or running a section.
        self._readers = Counter[int]()  # How many `between_sections` blocks each thread is in.
        # The sections that last to the end of a backward pass, by the number of that pass.
        self._passes: weakref.WeakValueDictionary[int | None, Section] = weakref.WeakValueDictionary()
        self._condition = threading.Condition(threading.RLock())
        self._written: dict[torch.device, Any] = {}  # For each GPU, an event that follows the last section's work.

    @property
    def in_section(self) -> bool:
        """Whether this thread is running a section. A GPU's backward pass counts, though it has its own thread."""
        return bool(self._depth) and (threading.get_ident() == self._owner or autograd.backward_pass() is not None)

    @property
    def is_serving(self) -> bool:
        """Whether shards can be read alone. After a job has ended, only all ranks of a later job can gather them."""
        return self.job is not None and self.job.server is not None

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    @property
    def has_overwritten(self) -> bool:
        """Whether eager code has written to a published tensor since the last section."""
        return any(entry.key is not None for entry in list(self._pending.values()))

    def pending_digest(self) -> bytes:
        """Return a digest that is equal on ranks that have the same pending tensors."""
        return digest_of(sorted(entry.identity for entry in list(self._pending.values())))

    def note(self, holder: Any, local: Tensor) -> None:
        """Record that the sharded tensor `holder` has been made around the shard `local`.

        A new shard is published at the end of the open section. Outside a section it becomes pending.
        """
        if id(local) in self._entries:
            return
        if self.in_section:
            earlier = self._created_by_id.get(id(local))
            if earlier is None or earlier() is not local:  # A freed shard may have had the same id.
                reference = weakref.ref(local)
                self._created.append(reference)
                self._created_by_id[id(local)] = reference
        elif not local.is_meta:
            self._unknown_count += 1
            self.set_recipe(holder, Unknown(self.finished, self._unknown_count, local.shape, local.dtype))

    def entry_of(self, local: Tensor) -> ShardEntry | None:
        return self._entries.get(id(local))

    def set_recipe(self, holder: Any, recipe: ValueRecipe) -> None:
        """Make a sharded tensor pending, with this recipe, after an operator outside a section made or wrote it."""
        entry = self._entries.get(id(holder.local)) or self._add(holder.local)
        alive = [held for held in entry.holders if held() is not None]
        entry.recipe = recipe
        entry.holders = [*alive, weakref.ref(holder)]
        self._pending[id(holder.local)] = entry

    @contextmanager
    def making_known_tensors(self) -> Iterator[None]:
        """Leave the tensors that this block makes out of the count of unknown ones. The caller gives them recipes.

        The ranks match unknown tensors by that count, so only code that all of them run may add to it.
        """
        count = self._unknown_count
        try:
            yield
        finally:
            self._unknown_count = count

    def keep_published(self, local: Tensor, published: ValueRecipe) -> None:
        """Before a write outside a section, copy a published shard, so that other ranks still get its old values."""
        entry = self._entries.get(id(local))
        if entry is not None and entry.key is not None and entry.recipe is None:
            with self._condition:
                self._served[entry.key] = local.detach().clone()
                entry.published = published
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
        """Keep other threads from beginning a section during the block. If one is in a section, wait for its end."""
        thread = threading.get_ident()
        with self._condition:
            if not self._condition.wait_for(lambda: self._owner in (None, thread) or self.in_section, stall_seconds()):
                raise Error(
                    f"a thread has waited {stall_seconds():g} s at {user_line()} to use a sharded tensor, since "
                    "another thread's step has not ended. Do not make a step wait for a thread that uses such tensors."
                )
            self._readers[thread] += 1
        try:
            yield
        finally:
            with self._condition:
                self._readers -= Counter([thread])
                self._condition.notify_all()

    def enter(self, job: Job, what: str, agree: Callable[[int], list[int]] | None = None) -> "Section":
        """Begin a section, which every rank must do. `what` names it in errors.

        The ranks exchange one number to compare their pending tensors. A caller that has an exchange to make anyway
        passes it as `agree`, which takes this rank's number and returns every rank's.
        """
        if job.size == 1 or self.in_section:
            if agree is not None:
                agree(0)
            return Section(self if job.size > 1 else None)
        self.before_section()
        thread = threading.get_ident()
        with self._condition:
            self._condition.wait_for(lambda: self._owner in (None, thread) and self._readers.keys() <= {thread})
            self._owner = thread
        try:
            if agree is None:
                agree = partial(job.agree, _TOKEN, lambda: {"this is": what}, what)
            common, is_alike = self._compare_ranks(job, agree)
        except BaseException:
            self._release_ownership()
            raise
        self.wholes.clear()
        self.viewed.clear()
        self.copied_bytes = 0
        section = Section(self)
        self._unknown_count = 0
        self._owner = thread
        section.found_differences = not is_alike
        for entry in sorted(common, key=lambda entry: entry.identity):
            if (local := entry.local()) is not None:
                self._clear_pending(entry, local)
            if entry.key is None:
                self._created.append(entry.local)
        return section

    def enter_for_backward(self, job: Job, what: str, agree: Callable[[int], list[int]] | None = None) -> None:
        """Begin a section that lasts to the end of this backward pass, in which autograd adds to sharded gradients."""
        section = self.enter(job, what, agree)
        if job.size == 1 or autograd.backward_pass() in self._passes:
            section.close()
        else:
            self._passes[autograd.backward_pass()] = section
            autograd.after_backward_pass(section.close)  # If the pass fails it drops this, which closes it too.

    def _compare_ranks(self, job: Job, agree: Callable[[int], list[int]]) -> tuple[list[ShardEntry], bool]:
        """Return the pending entries that all ranks have, and whether all did the same since the last section."""
        if job is not self.job:
            self._start_job(job)
        pending = list(self._pending.values())
        dropped = self._dropped.copy()
        identities = sorted(entry.identity for entry in pending)
        digest = digest_of(identities, sorted(dropped), self._last_count) if pending or dropped else b""
        summary = int.from_bytes(digest[:7], "little") or self._last_count
        is_alike = len(set(agree(summary))) == 1
        del self._dropped[: len(dropped)]
        if not is_alike:
            return self._reconcile(job, pending, dropped), False
        for key in dropped:
            del self._served[key]
        return pending, True

    def _leave(self, may_communicate: bool) -> None:
        """End a section. At the end of the outermost one, publish the shards that it has made."""
        if self._depth > 1:
            self._depth -= 1
            return
        created = self._created
        self._created, self._created_by_id = [], {}
        # With the count in each key, ranks that have made different tensors cannot take one for another.
        for number, reference in enumerate(created, len(created) << 32):
            if (local := reference()) is not None and not local.is_meta:
                entry = self._entries.get(id(local)) or self._add(local)
                entry.key = self.finished, number
                self._served[entry.key] = local.detach()
                self._written.setdefault(local.device, None)
        for device in self._written:
            self._mark_written(device)
        self._depth = 0
        self._last_count = len(created)
        self.finished += 1
        self._release_ownership()
        if self.job is not None and self.job.server is None and may_communicate and (created or self._served):
            self.start_serving()

    def start_serving(self) -> None:
        """Start the thread that serves shards. Every rank calls this, once a section has begun in the job."""
        assert self.job is not None
        self.job.start_serving(self._serve)

    def join(self, job: Job) -> None:
        """Record that each rank of the job has its own data and random numbers, as under DDP."""
        if job is not self.job:  # No section has set it if the job has only one rank.
            self._start_job(job)
        self.has_replicas = True

    def _release_ownership(self) -> None:
        with self._condition:
            self._owner = None
            self._condition.notify_all()

    def _clear_pending(self, entry: ShardEntry, local: Tensor) -> None:
        """Accept a pending entry's memory as the value that all ranks have, and serve that if the entry has a key."""
        if entry.key is not None:
            self._served[entry.key] = local.detach()
        entry.recipe, entry.published, entry.holders = None, None, []
        del self._pending[id(local)]

    def _reconcile(self, job: Job, pending: list[ShardEntry], dropped: list[Key]) -> list[ShardEntry]:
        """Handle ranks that did different things since the last section. Return the pending entries that all have."""
        counts = Counter(entry.identity for entry in pending)
        reports = job.collect(lambda: (counts, dropped, self._last_count))
        all_counts, all_dropped, all_last_counts = zip(*reports, strict=True)
        common = {identity for identity, count in counts.items() if all(x[identity] == count for x in all_counts)}
        own = [entry for entry in pending if entry.identity not in common]
        shared = [entry for entry in pending if entry.identity in common]
        if any(other != all_counts[0] for other in all_counts):
            self._resolve_differences(job, own)
        self._drop_counts.update(key for keys in all_dropped for key in keys)
        for key in [key for key, count in self._drop_counts.items() if count == job.size]:
            del self._served[key], self._drop_counts[key]
        if len(set(all_last_counts)) > 1:
            self._withdraw_last_section()
        return shared

    def _resolve_differences(self, job: Job, own: list[ShardEntry]) -> None:
        """Deal with `own`, the pending entries that not all ranks have.

        New tensors become plain. So do published tensors that were written to, unless their values turn out to be equal
        on all ranks.
        """
        # Ranks may come to one value in different ways, as when one swaps other weights in and then out again.
        values = job.collect(
            lambda: {entry.key: self._compare_with_published(entry) for entry in own if entry.key is not None}
        )
        differing = set()
        for key in {key for each in values for key in each}:
            found = [each.get(key) for each in values]
            # None is from a rank that has no readable write to it.
            is_unchanged = all(value is None or value[1] for value in found)
            if not is_unchanged and (None in found or len(set(found)) > 1):
                differing.add(key)
        private = [entry for entry in own if entry.key is None]
        if differing:
            private += [entry for entry in list(self._entries.values()) if entry.key in differing]
        job.collect(lambda: self.make_private(private))  # Until all have finished, they may read what changes below.
        for entry in own:
            if entry.key is not None and (local := entry.local()) is not None:
                self._clear_pending(entry, local)

    def make_private(self, entries: list[ShardEntry]) -> None:
        """Replace the entries' sharded tensors with plain ones, on this rank alone."""
        held = [(entry, local) for entry in dict.fromkeys(entries) if (local := entry.local()) is not None]
        if not held:
            return
        self.make_plain([entry for entry, _ in held if entry.recipe is None or entry.recipe.is_readable])
        for entry, local in held:
            self._pending.pop(id(local), None)
            if entry.key is not None:
                self._dropped.append(entry.key)
            entry.key, entry.published = None, None
            if type(entry.recipe) is not ConstantRecipe:
                entry.recipe = Unknown("only on some ranks")

    def _withdraw_last_section(self) -> None:
        """Stop serving the last section's shards. The ranks made different tensors in it, so its keys do not match.

        After this, only all ranks together can read those tensors.
        """
        for key in [key for key in self._served if key[0] == self.finished - 1]:
            del self._served[key], self._drop_counts[key]
        self._dropped[:] = [key for key in self._dropped if key in self._served]
        for entry in list(self._entries.values()):
            if entry.key is not None and entry.key not in self._served:
                entry.key, entry.recipe = None, Unknown("made by some ranks")

    def _compare_with_published(self, entry: ShardEntry) -> tuple[bytes, bool] | None:
        """Return the digest of a written tensor's values and whether they are the published ones, if it is readable."""
        assert entry.recipe is not None and entry.published is not None
        if not entry.recipe.is_readable:
            return None
        digest = digest_of_values(entry.recipe.whole(self.read))
        return digest, digest == digest_of_values(entry.published.whole(self.read))

    def _start_job(self, job: Job) -> None:
        """Begin to work for another job. Earlier tensors become pending, to be published if all ranks have them."""
        self.job = job
        self.finished = self._last_count = 0
        self.has_replicas = False
        for identity, entry in list(self._entries.items()):
            digest = None if entry.recipe is None else entry.recipe.digest
            entry.recipe = Unknown(entry.key, digest)
            entry.key = entry.published = None
            self._pending[identity] = entry
        self._served, self._dropped, self._drop_counts = {}, [], Counter()

    def _add(self, local: Tensor) -> ShardEntry:
        entry = self._entries[id(local)] = ShardEntry(weakref.ref(local, partial(self._forget, id(local))))
        return entry

    def _forget(self, identity: int, _: object) -> None:
        """Drop the entry of a shard that has been freed."""
        self._pending.pop(identity, None)
        if (key := self._entries.pop(identity).key) is not None:
            self._dropped.append(key)

    def _mark_written(self, device: torch.device) -> None:
        """On a GPU, record an event after the work so far, which the server waits for before it reads a shard."""
        if device.type != "cpu":
            self._written[device] = torch.accelerator.current_stream(device).record_event()

    def _serve(self, request: Request) -> Tensor:
        """Answer another rank's request for a shard. This runs in the server's thread.

        It returns a copy, so that a later write cannot mix into an answer that is being sent.
        """
        with self._condition:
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
        """End the section. After an error, pass False, since the other ranks may not come to a collective."""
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
    """Begin a section, for a `with` block that every rank runs and that may write to sharded tensors or make some."""
    return ledger.enter(job or current_job(), what)
