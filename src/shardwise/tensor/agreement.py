"""Checks that every rank is about to work on the same state."""

from shardwise.comm.exchanges import token_of
from shardwise.comm.job import Job
from shardwise.errors import RankError


def agree_on(facts: dict[str, str], what: str, job: Job) -> None:
    """Raise `RankError` on every rank, with the entries that differ, unless all have these facts in this order."""
    job.agree(token_of(facts), lambda: facts, what)


def agree_on_the_step(job: Job) -> None:
    """Raise `RankError` on every rank unless all are about to save, and all are at the end of the same update."""
    progress = job.progress
    count = -1 if progress.is_midway else progress.updates
    counts = job.agree(token_of("save"), lambda: {"this is": "sw.save"}, "sw.save", count, saves=True)
    if len(set(counts)) > 1 or counts[0] < 0:
        descriptions = job.collect(lambda: str(progress))
        places = "; ".join(f"rank {rank} is {text}" for rank, text in enumerate(descriptions[:8]))
        raise RankError(
            f"sw.save has written nothing, since the state is not from one whole step: {places}. An exception, such as "
            "Ctrl-C during an eager optimizer's step, left it so. Go on from the last checkpoint."
        )
