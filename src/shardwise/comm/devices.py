"""Choosing this rank's GPU, and finding out how many ranks share one."""

import threading
from collections import Counter

import torch
import torch.distributed as dist

from shardwise.comm.job import Job
from shardwise.comm.launch import export_variables, launch, visible_cards
from shardwise.comm.rendezvous import name_ranks
from shardwise.errors import Error

_GpuReport = tuple[int, str, list[str]]  # The first rank of a rank's machine, the GPU it uses, and the GPUs it sees.

_thread = threading.local()  # CUDA's current device is set for each thread, so `device` chooses once in each.


def device() -> torch.device:
    """Return the device that this rank should use: its own GPU, or the CPU if there is no GPU.

    That GPU also becomes the current CUDA device. If you have already made a GPU other than the first one current, your
    choice is kept.
    """
    if (found := launch()) is not None:
        export_variables(found)
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if (index := _own_gpu_index()) is not None and not getattr(_thread, "has_chosen", False):
        torch.cuda.set_device(torch.cuda.current_device() or index % torch.cuda.device_count())
        _thread.has_chosen = True
    return torch.device("cuda", torch.cuda.current_device())


def _own_gpu_index() -> int | None:
    """Return the first that is known of: the process group's device, the local rank, and the rank."""
    bound = getattr(dist.group.WORLD, "bound_device_id", None)
    found = launch()
    candidates: list[object] = []
    if bound is not None:
        candidates.append(bound.index)
    if found is not None:
        candidates += [found.local_rank, found.rank]
    if dist.is_initialized():
        candidates.append(dist.get_rank())
    return next((index for index in candidates if isinstance(index, int)), None)


def device_sharers(job: Job, used: torch.device) -> int:
    """Return how many ranks share a device: this machine's ranks for the CPU, or the most that use any one GPU.

    Every rank must call this. If ranks share a GPU although their machine has one for each, all ranks raise an error.
    """
    if used.type != "cuda":
        return len(job.machine_ranks)
    cards = visible_cards()

    def report() -> _GpuReport:
        index = torch.cuda.current_device() if used.index is None else used.index
        return job.machine_ranks[0], cards[index], cards

    return job.decide(report, _count_gpu_sharers)


def _count_gpu_sharers(reports: list[_GpuReport]) -> list[int]:
    """Return the answer of `device_sharers` for each rank. This runs on rank 0."""
    ranks_on_gpu = Counter((machine, card) for machine, card, _ in reports)
    ranks_on_machine = Counter(machine for machine, _, _ in reports)
    all_gpus = {(machine, card) for machine, _, visible in reports for card in visible}
    gpus_on_machine = Counter(machine for machine, _ in all_gpus)
    for (machine, card), sharers in ranks_on_gpu.items():
        if sharers > 1 and gpus_on_machine[machine] >= ranks_on_machine[machine]:
            sharing = [rank for rank, report in enumerate(reports) if report[:2] == (machine, card)]
            raise Error(
                f"{name_ranks(sharing)} all have their tensors on the same GPU, though their machine has one for "
                "each. Move the model and the data with .to(sw.device()), in place of .cuda(). To share a GPU on "
                "purpose, hide the others with CUDA_VISIBLE_DEVICES."
            )
    return [max(ranks_on_gpu.values())] * len(reports)
