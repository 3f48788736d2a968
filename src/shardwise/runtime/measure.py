"""Measuring the speeds of this machine and of this job's links, which the planner's cost model needs.

Timings are stored between jobs (see `measurements.py`). Each job checks them once, and keeps them unless they are far
off, since other timings could lead to another plan.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch

from shardwise.backends.cpu.choice import library_products
from shardwise.backends.cpu.products import MULTIPLY
from shardwise.comm import ops
from shardwise.comm.job import Job, joined_job
from shardwise.compiler.search.hardware import Hardware
from shardwise.ir.layout.route import traffic
from shardwise.measurements import Seconds, Subject, checked_timings, sample, undisturbed_median
from shardwise.runtime.budget import default_budget, gpu_budget
from shardwise.stages import stage

Groups = tuple[tuple[int, ...], ...]

_GPU_SCALE = 8  # How many times the CPU's sizes it takes to keep a GPU busy.
_PRODUCT_SIDE = 512
_STREAMED_BYTES = 2**27
_CPU_PIECES = 8  # A CPU streams one piece in each sample, which is then shorter than the scheduler's time slice.
_SMALL_MESSAGE_BYTES, _LARGE_MESSAGE_BYTES = 64, 2**20
_EVICTING_BYTES = 2**23
_GUESSED_LATENCY = 20e-6
# How many times too long or too short a stored timing may be. On an idle virtual machine, kernels vary by up to 1.9
# times from one job to the next, collectives by 2.7 and latencies by 4.6. None of that should change a run's plan.
_KERNEL_TOLERANCE, _BANDWIDTH_TOLERANCE, _LATENCY_TOLERANCE = 2, 3, 8
_SUSPECT_TOLERANCE = 1.25  # For all timings that were taken under load, once the machine is quiet.

_checked: WeakKeyDictionary[Job, dict[object, Hardware]] = WeakKeyDictionary()


def job_hardware(job: Job, device: torch.device, sharers: int) -> Hardware:
    """Return the job's speeds and default budget. Every rank must call this. `sharers` ranks use the device."""
    hardware = _speeds(job if job.size > 1 else _alone(), device)
    hardware = replace(hardware, memory=default_budget(job, device, sharers))
    _checked.setdefault(job, {})[_settings(device)] = hardware
    return hardware


def local_hardware(device: torch.device) -> Hardware:
    """Return speeds without communicating: what this job has measured, or else one rank's, with guessed links."""
    job = joined_job()
    if job is not None and job.size > 1 and _settings(device) in _checked.get(job, {}):
        return _checked[job][_settings(device)]
    return replace(_speeds(_alone(), device), memory=gpu_budget(device, 1) if device.type == "cuda" else None)


@functools.cache
def _alone() -> Job:
    return Job(alone=True)


def _settings(device: torch.device) -> tuple[object, ...]:
    """Return the settings that the speeds depend on, besides the processor."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device), torch.backends.cuda.matmul.fp32_precision
    return device.type, *library_products(), torch.get_num_threads()


def _speeds(job: Job, device: torch.device) -> Hardware:
    """Return the speeds, checking the stored timings if this job has not done so yet.

    The ranks measure at the same time, since they will also share caches and memory when they work.
    """
    checked, settings = _checked.setdefault(job, {}), _settings(device)
    if all(job.collect(lambda: settings in checked)):
        return checked[settings]
    machines = tuple(dict.fromkeys(job.collect(lambda: job.machine_ranks)))
    benchmark = _Benchmark(job, device, machines)
    key = settings, job.transport_name(device), machines
    with stage("measuring the machine"), torch.no_grad(), torch.autocast(device.type, enabled=False):
        seconds = checked_timings(Subject(key, benchmark.time, _is_off, benchmark.summary), job)
    checked[settings] = benchmark.hardware(seconds)
    return checked[settings]


def _is_off(stored: Seconds, fresh: Seconds, is_suspect: bool) -> bool:
    """Whether a stored timing is too far from the fresh one. `is_suspect` says that it was taken under load."""
    for name, seconds in fresh.items():
        if is_suspect:
            tolerance = _SUSPECT_TOLERANCE
        elif name.endswith("latency"):
            tolerance = _LATENCY_TOLERANCE
        elif name in ("link", "network"):
            tolerance = _BANDWIDTH_TOLERANCE
        else:
            tolerance = _KERNEL_TOLERANCE
        if not stored[name] / tolerance <= seconds <= stored[name] * tolerance:
            return True
    return False


class _Benchmark:
    """Times a few kernels and collectives, and turns the timings into a `Hardware`."""

    def __init__(self, job: Job, device: torch.device, machines: Groups) -> None:
        self._job, self._device, self._machines = job, device, machines
        self._on_cpu = device.type == "cpu"
        scale = 1 if self._on_cpu else _GPU_SCALE
        self._side, self._streamed_bytes = _PRODUCT_SIDE * scale, _STREAMED_BYTES * scale
        self._pieces = _CPU_PIECES if self._on_cpu else 1
        self._message_bytes = _LARGE_MESSAGE_BYTES * (2 if self._on_cpu else 4 * scale)
        # The groups to time. With several nodes, "link" is within a node and "network" is across them.
        self._links: dict[str, Groups] = {}
        if _are_equal_nodes(machines):
            self._links = {"link": machines, "network": (job.everyone,)}
        elif job.size > 1:
            self._links = {"link": (job.everyone,)}

    def time(self, rounds: int) -> Seconds:
        """Return the slowest rank's timings. As in a step, each operation begins with other data in the caches."""
        evict = torch.ones(_EVICTING_BYTES // 4, dtype=torch.float32, device="cpu").sum
        by_rank = self._job.collect(lambda: self._time_kernels(rounds, evict))
        seconds = {name: max(own[name] for own in by_rank) for name in by_rank[0]}
        for name, groups in self._links.items():
            seconds |= self._time_collectives(name, groups, rounds, evict)
        return seconds

    def hardware(self, seconds: Seconds) -> Hardware:
        """Turn timings into speeds. A lone rank has no links, so theirs are guessed from its memory's."""
        flops = 2 * self._side**3
        bandwidth = self._streamed_bytes / self._pieces / seconds["stream"]
        if self._links:
            link = self._link(seconds, "link")
        else:
            link = bandwidth / (4 if self._on_cpu else 16), _GUESSED_LATENCY
        hardware = Hardware(
            flops / seconds["product"],
            bandwidth,
            *link,
            device=self._device.type,
            overlaps=not self._on_cpu or len(self._machines) > 1,
            launch_latency=seconds["launch latency"],
            float32_flops=None if self._on_cpu else flops / seconds["float32 product"],
        )
        if "network" not in self._links:
            return hardware
        per_node = len(self._machines[0])
        pooled, latency = self._link(seconds, "network")
        return replace(hardware, ranks_per_node=per_node, network_bandwidth=pooled / per_node, network_latency=latency)

    def summary(self, seconds: Seconds) -> str:
        """Describe the speeds in one line, for the user."""
        hardware = self.hardware(seconds)
        text = f"{hardware.flops / 1e9:,.0f} GFLOP/s, memory {hardware.memory_bandwidth / 1e9:,.1f} GB/s"
        for name in self._links:
            bandwidth, latency = self._link(seconds, name)
            text += f", {name} {bandwidth / 1e9:,.2f} GB/s and {latency * 1e6:,.0f} us"
        device = torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else self._device.type
        if not self._links:
            return f"one rank on {device} has {text}"
        return f"each of {self._job.size} ranks on {device}, over {self._job.transport_name(self._device)}, has {text}"

    def _link(self, seconds: Seconds, name: str) -> tuple[float, float]:
        """Return a link's bandwidth and latency, as the planner's `Costs` uses them."""
        ranks = len(self._links[name][0])
        small, large = seconds[f"{name} latency"], seconds[name]
        bandwidth = traffic("all_reduce", self._message_bytes, ranks) / max(large - small, large / 2)
        return bandwidth, small / max(ranks.bit_length() - 1, 1)

    def _time_kernels(self, rounds: int, evict: Callable[[], object]) -> Seconds:
        """Time a matrix product, a pass over memory and a kernel's launch. `evict` flushes the caches."""

        def product(multiply: Callable[..., object], side: int, dtype: torch.dtype) -> Callable[[], object]:
            matrix = torch.ones(side, side, dtype=dtype, device=self._device)
            return lambda: multiply(matrix, matrix)

        stream = torch.ones(self._streamed_bytes // 4, dtype=torch.float32, device=self._device)
        pieces = itertools.cycle(stream.chunk(self._pieces))
        dtype = torch.float32 if self._on_cpu else torch.bfloat16
        libraries = library_products() if self._on_cpu else ["aten"]
        actions = {name: product(MULTIPLY[name], self._side, dtype) for name in libraries}
        actions["stream"] = lambda: next(pieces).sum()
        if not self._on_cpu:
            actions["float32 product"] = product(torch.mm, self._side, torch.float32)
        samples = self._sample(actions, rounds, evict)
        samples |= self._sample({"launch latency": product(torch.matmul, 2, dtype)}, rounds, evict)
        seconds = {name: undisturbed_median(times) for name, times in samples.items()}
        seconds["product"] = min(seconds.pop(name) for name in libraries)
        return seconds

    def _time_collectives(self, name: str, groups: Groups, rounds: int, evict: Callable[[], object]) -> Seconds:
        """Time a large and a small all-reduce within each of the groups."""
        self._job.prepare(groups, self._device)
        spec = ops.collective_spec("all_reduce", groups, name="the measuring of links")

        def all_reduce(nbytes: int) -> Callable[[], object]:
            tensors = [torch.zeros(nbytes // 4, dtype=torch.float32, device=self._device)]
            return lambda: ops.wait(ops.start(tensors, spec), tensors, spec)

        def slowest(by_rank: list[dict[str, list[float]]]) -> list[Seconds]:
            # A rank that comes late finds the others' data waiting, so only the longest time of a round is a true one.
            longest = {key: list(map(max, *(own[key] for own in by_rank))) for key in by_rank[0]}
            return [{key: undisturbed_median(times) for key, times in longest.items()}] * len(by_rank)

        # A large message may take a slow link tens of milliseconds, so there are fewer of those.
        samples = self._sample({name: all_reduce(self._message_bytes)}, rounds // 6 + 2, evict)
        samples |= self._sample({f"{name} latency": all_reduce(_SMALL_MESSAGE_BYTES)}, rounds, evict)
        return self._job.decide(lambda: samples, slowest)

    def _sample(
        self, actions: dict[str, Callable[[], object]], rounds: int, evict: Callable[[], object]
    ) -> dict[str, list[float]]:
        """Time each action `rounds` times, until the device has finished it."""

        def run_to_completion(action: Callable[[], object]) -> None:
            action()
            if not self._on_cpu:
                torch.accelerator.synchronize(self._device)

        return sample(
            {name: functools.partial(run_to_completion, action) for name, action in actions.items()}, rounds, evict
        )


def _are_equal_nodes(machines: Groups) -> bool:
    """Whether there are several machines, each with the same number of consecutive ranks, and more than one."""
    ranks = [rank for machine in machines for rank in machine]
    sizes = {len(machine) for machine in machines}
    return len(machines) > 1 and len(sizes) == 1 and sizes != {1} and ranks == sorted(ranks)
