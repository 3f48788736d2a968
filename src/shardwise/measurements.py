"""Timings of this machine that are kept in the cache, and that each job checks before it relies on them.

Plans and kernels are chosen from timings, and another choice rounds differently. So a stored measurement stays as it is
while it is about right, and a resumed run repeats to the bit. It is replaced when it is clearly off.
"""

import json
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

import torch

from shardwise import cache
from shardwise.comm.job import Job

Seconds = dict[str, float]  # By the name of what was timed.

_METHOD = 7  # Changes when the measurements do, to retire stored ones.
_CHECK_ROUNDS = 8  # For the quick check of a stored measurement.
_FULL_ROUNDS = 60
_INTERRUPTED = 2  # A sample that takes this many times as long as the fastest has waited for a core.
_SPIN_SECONDS = 0.05  # How long `_core_share` keeps a core busy.
_PATIENCE = 10  # Seconds to wait for another process that is storing a measurement.
_BUSIER = 0.8  # A process that gets less than this part of its earlier share of a core is being held up by others.


class Measurement(NamedTuple):
    """The timings of one `Subject`, as the cache stores them."""

    seconds: Seconds
    core_share: float  # The part of a core that a busy process got meanwhile.
    summary: str = ""  # For people to read.
    taken: str = ""  # The date and time.


class Subject(NamedTuple):
    """Something to measure, with the functions that time it, judge its stored timings and summarise them."""

    key: object  # What the timings depend on, besides the processor and the number of threads.
    time: Callable[[int], Seconds]  # Takes the number of rounds. In a job it gives every rank the same result.
    # Whether the stored timings would mislead, given fresh ones. The flag says that other load may have spoilt them.
    is_off: Callable[[Seconds, Seconds, bool], bool]
    summary: Callable[[Seconds], str]


def checked_timings(subject: Subject, job: Job) -> Seconds:
    """Return the stored timings if a quick check bears them out, or else new ones. Every rank of `job` calls this."""
    path = cache.entry(cache.MEASUREMENTS, _METHOD, processor(), torch.get_num_threads(), subject.key)
    stored = job.share(lambda: _parse_measurement(cache.read(path)))
    if stored is None:
        fresh = Measurement(subject.time(_FULL_ROUNDS), _mean_core_share(job))
    else:
        # The stored timings are suspect if the machine was busy then, and is less so now.
        is_suspect = stored.core_share < _BUSIER and stored.core_share < _BUSIER * _mean_core_share(job)
        if not subject.is_off(stored.seconds, subject.time(_CHECK_ROUNDS), is_suspect):
            return stored.seconds
        fresh = Measurement(subject.time(_FULL_ROUNDS), _mean_core_share(job))
        if fresh.core_share < _BUSIER * stored.core_share:
            # Other load can make a timing longer, but never shorter. So take only those that are shorter.
            best = {name: min(seconds, stored.seconds[name]) for name, seconds in fresh.seconds.items()}
            fresh = Measurement(best, stored.core_share)
        if not subject.is_off(stored.seconds, fresh.seconds, is_suspect):
            return stored.seconds
    summary = f"{processor()}, {torch.get_num_threads()} thread(s) a rank: {subject.summary(fresh.seconds)}"
    record = fresh._replace(summary=summary, taken=f"{datetime.now():%Y-%m-%d %H:%M}")
    content = json.dumps(record._asdict()).encode()

    def store() -> Seconds:
        # Of processes that measure a new machine at once, all take the first one's timings, as later runs will.
        first = _parse_measurement(cache.read_or_make(path, lambda: content, _PATIENCE)) if stored is None else None
        if first is None:
            cache.write(path, content)
        return (first or fresh).seconds

    return job.share(store)


def stored_measurements() -> list[Measurement]:
    """Return all measurements in the cache, the latest first."""
    paths = [each.path for each in cache.entries() if each.path.parent.name == cache.MEASUREMENTS]
    found = [_parse_measurement(cache.read(path, counts_as_use=False)) for path in paths]
    return sorted((each for each in found if each is not None), key=lambda each: each.taken, reverse=True)


def sample(
    actions: Mapping[str, Callable[[], object]], rounds: int, before: Callable[[], object] | None = None
) -> dict[str, list[float]]:
    """Time each action once in each round, so that a burst of other load spoils no action's samples entirely."""
    samples: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(rounds + 1):
        for name, action in actions.items():
            if before is not None:
                before()
            began = time.perf_counter()
            action()
            samples[name].append(time.perf_counter() - began)
    return {name: times[1:] for name, times in samples.items()}  # The first round warms up.


def undisturbed_median(samples: Sequence[float]) -> float:
    """Return the median of the samples that nothing interrupted. Actions are short, so some escape heavy load too."""
    return statistics.median(seconds for seconds in samples if seconds <= _INTERRUPTED * min(samples))


def processor() -> str:
    """Return the name of the CPU's model, which identifies the machine in the cache.

    The host's name would not do: a job that resumes in a new container, or on an equal node, should get the same plan.
    """
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())


def _mean_core_share(job: Job) -> float:
    job.collect(lambda: None)  # The ranks begin together, so that a job with more ranks than cores always sees that.
    return statistics.mean(job.collect(_core_share))


def _core_share() -> float:
    """Spin briefly, and return the fraction of that time for which this thread had a core."""
    began, worked = time.perf_counter(), time.thread_time()
    while (elapsed := time.perf_counter() - began) < _SPIN_SECONDS:
        pass
    return min((time.thread_time() - worked) / elapsed, 1.0)


def _parse_measurement(content: bytes | None) -> Measurement | None:
    """Decode a cache entry. Return None if it is missing, or is from a release that stored other fields."""
    if content is None:
        return None
    fields = json.loads(content)
    return Measurement(**fields) if set(fields) == set(Measurement._fields) else None
