"""Which GPU is this rank's."""

import threading
from collections import Counter

import torch
import torch.distributed as dist

from shardwise.comm.job import Job
from shardwise.comm.launch import export_variables, launch, visible_cards
from shardwise.comm.rendezvous import name_ranks
from shardwise.errors import Error

_thread = threading.local()  # Each has a current GPU of its own.


def device() -> torch.device:
    """This rank's GPU, which it also makes the current one, or else the CPU. A GPU that you have chosen is kept."""
    if (found := launch()) is not None:
        export_variables(found)
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if (index := _own_index()) is not None and not getattr(_thread, "has_chosen", False):
        torch.cuda.set_device(torch.cuda.current_device() or index % torch.cuda.device_count())
        _thread.has_chosen = True
    return torch.device("cuda", torch.cuda.current_device())


def _own_index() -> int | None:
    bound = getattr(dist.group.WORLD, "bound_device_id", None)
    found, in_group = launch(), dist.get_rank() if dist.is_initialized() else None
    guesses = [bound and bound.index, found and found.local_rank, found and found.rank, in_group]
    return next((guess for guess in guesses if isinstance(guess, int)), None)


def device_sharers(job: Job, used: torch.device) -> int:
    """The most ranks that use one device. If they share a GPU while another stands idle, that is an error on all."""
    if used.type != "cuda":
        return len(job.machine_ranks)

    def count(reports: list[tuple[int, str, list[str]]]) -> list[int]:
        users, ranks = Counter(report[:2] for report in reports), Counter(machine for machine, _, _ in reports)
        cards = Counter(machine for machine, _ in {(at, card) for at, _, visible in reports for card in visible})
        for (machine, card), sharers in users.items():
            if sharers > 1 and cards[machine] >= ranks[machine]:
                sharing = [rank for rank, report in enumerate(reports) if report[:2] == (machine, card)]
                raise Error(
                    f"{name_ranks(sharing)} all have their tensors on the same GPU, though their machine has one for "
                    "each. Move the model and the data with .to(sw.device()), in place of .cuda(). To share a GPU on "
                    "purpose, hide the others with CUDA_VISIBLE_DEVICES."
                )
        return [max(users.values())] * len(reports)

    cards = visible_cards()
    return job.decide(
        lambda: (job.machine_ranks[0], cards[torch.cuda.current_device() if used.index is None else used.index], cards),
        count,
    )
