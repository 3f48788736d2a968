"""Measuring this machine and this job's links, once."""

import json
import os
import platform
import socket
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from weakref import WeakKeyDictionary

import torch

from shardwise import cache
from shardwise.backends.cpu.choice import fastest_kernels
from shardwise.backends.cpu.products import MULTIPLY
from shardwise.comm import ops
from shardwise.comm.job import Job, joined_job
from shardwise.layout.route import traffic
from shardwise.planner.hardware import GPU_MEMORY_SHARE, Hardware
from shardwise.stages import stage

_METHOD = 6  # Changes when the measurements do, to retire cached ones.
_STREAMED_BYTES = 2**27
_GPU_SCALE = 8  # How many times the CPU's sizes it takes to keep a GPU busy.
_LARGE_MESSAGE_BYTES = 2**20
_EVICTING_BYTES = 2**23

_set_aside: WeakKeyDictionary[object, tuple[str, int]] = WeakKeyDictionary()


def set_aside(holder: object, device: torch.device, nbytes: int) -> None:
    """While `holder` lives, its bytes are no part of the memory that plans have by default."""
    _set_aside[holder] = device.type, nbytes


def job_hardware(job: Job, device: torch.device, sharers: int) -> Hardware:
    """Every rank must call this. `sharers` ranks use the device's memory."""
    hardware = _measured(job, device, sharers)
    taken = job.share(lambda: sum(nbytes for kind, nbytes in list(_set_aside.values()) if kind == device.type))
    return replace(hardware, memory=max(int(hardware.memory) - taken, 1)) if hardware.memory else hardware


def _measured(job: Job, device: torch.device, sharers: int) -> Hardware:
    """The ranks measure at once, since they will share caches and memory when they work."""
    if job.size == 1:
        return local_hardware(device)
    path = _job_entry(job, device)
    if (saved := job.share(lambda: cache.read(path))) is not None:
        return replace(Hardware(**json.loads(saved)), memory=job.share(lambda: _memory(device, sharers)))
    with stage("measuring the machine"), torch.no_grad():
        job.collect(lambda: device.type == "cpu" and fastest_kernels(has_compiler=False))
        speeds = job.collect(lambda: _measure_compute(device))
        machines = list(dict.fromkeys(job.collect(lambda: job.machine_ranks)))
        link = network = _measure_link(job, (job.everyone,), device)
        per_node = len(machines[0])
        in_order = [rank for machine in machines for rank in machine] == list(job.everyone)
        has_nodes = 1 < per_node < job.size and in_order and all(len(machine) == per_node for machine in machines)
        if has_nodes:
            link = _measure_link(job, tuple(machines), device)
    hardware = Hardware(
        min(speed.flops for speed in speeds),
        min(speed.memory_bandwidth for speed in speeds),
        *link,
        device=device.type,
        memory=_memory(device, sharers),
        overlaps=device.type != "cpu" or len(machines) > 1,
        launch_latency=max(speed.launch_latency for speed in speeds),
        float32_flops=min(filter(None, (speed.float32_flops for speed in speeds)), default=None),
    )
    if has_nodes:
        share = network[0] / per_node  # All ranks of a machine took part, and so pooled their bandwidth.
        hardware = replace(hardware, ranks_per_node=per_node, network_bandwidth=share, network_latency=network[1])
    hardware = job.share(lambda: hardware)
    cache.write(path, json.dumps(asdict(hardware)).encode())
    return hardware


def local_hardware(device: torch.device) -> Hardware:
    """With no communication: what this job measured before, or else one rank's speeds and a guess at its links."""
    job = joined_job()
    path = cache.entry("hardware", _machine(device))
    saved = (cache.read(_job_entry(job, device)) if job and job.size > 1 else None) or cache.read(path)
    if saved is not None:
        return Hardware(**json.loads(saved))
    hardware = _measure_compute(device)
    cache.write(path, json.dumps(asdict(hardware)).encode())
    return hardware


def _machine(device: torch.device) -> list[object]:
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    precision = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision
    return [_METHOD, socket.gethostname(), platform.machine(), os.cpu_count(), torch.get_num_threads(), card, precision]


def _job_entry(job: Job, device: torch.device) -> Path:
    return cache.entry("hardware", _machine(device), job.transport_name(device), job.peers_key)


def _memory(device: torch.device, sharers: int) -> int | None:
    if device.type == "cuda":
        return int(GPU_MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory / sharers)
    if device.type == "cpu" and hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // sharers
    return None


def _times(
    action: Callable[[], object], device: torch.device, repeats: int, before: Callable[[], object]
) -> list[float]:
    times = []
    for _ in range(repeats + 1):
        before()
        began = time.perf_counter()
        action()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - began)
    return times[1:]


def _measure_compute(device: torch.device) -> Hardware:
    """With a guess at the link. As in a step, each kernel begins with other data in the caches."""
    on_cpu = device.type == "cpu"
    scale = 1 if on_cpu else _GPU_SCALE
    multiply = MULTIPLY[fastest_kernels(has_compiler=False).product] if on_cpu else torch.mm
    stream = torch.ones(_STREAMED_BYTES // 4 * scale, dtype=torch.float32, device=device)

    def seconds(action: Callable[[], object], repeats: int) -> float:
        return statistics.median(_times(action, device, repeats, stream[: _EVICTING_BYTES // 4].sum))

    def product_seconds(side: int, dtype: torch.dtype, multiply: Callable[..., object], repeats: int) -> float:
        matrix = torch.ones(side, side, dtype=dtype, device=device)
        return seconds(lambda: multiply(matrix, matrix), repeats)

    side, dtypes = 512 * scale, [torch.float32] if on_cpu else [torch.bfloat16, torch.float32]
    flops, *wide = (2 * side**3 / product_seconds(side, dtype, multiply, 60) for dtype in dtypes)
    bandwidth = stream.nbytes / seconds(stream.sum, 15)
    return Hardware(
        flops,
        bandwidth,
        bandwidth / (4 if on_cpu else 16),
        20e-6,
        device=device.type,
        memory=None if on_cpu else _memory(device, 1),
        overlaps=not on_cpu,
        launch_latency=product_seconds(2, dtypes[0], torch.matmul, 30),
        float32_flops=wide[0] if wide else None,
    )


def _measure_link(job: Job, groups: tuple[tuple[int, ...], ...], device: torch.device) -> tuple[float, float]:
    """Bandwidth and latency, as `Costs.transfer` uses them. As in a step, work between transfers empties the caches."""
    job.prepare(groups, device)
    spec = ops.transfer_spec("all_reduce", groups, name="the measuring of links")
    ranks = len(groups[0])
    work = torch.ones(_EVICTING_BYTES // 4, dtype=torch.float32, device="cpu").sum

    def seconds(nbytes: int, repeats: int) -> float:
        tensors = [torch.zeros(nbytes // 4, dtype=torch.float32, device=device)]
        times = _times(lambda: ops.wait(ops.start(tensors, spec), tensors, spec), device, repeats, work)
        return statistics.median(times)

    nbytes = _LARGE_MESSAGE_BYTES * (2 if device.type == "cpu" else 4 * _GPU_SCALE)
    small, large = seconds(64, 30), seconds(nbytes, 9)
    return traffic("all_reduce", nbytes, ranks) / max(large - small, large / 2), small / max(ranks.bit_length() - 1, 1)
