"""Making sure that every rank is about to work on the same state."""

import hashlib

from shardwise.comm.job import TOKEN_BYTES, Job


def agree_on(facts: dict[str, str], what: str, job: Job) -> None:
    """Raise `RankError` on every rank, with the entries that differ, unless all have these facts in this order."""
    job.agree(hashlib.blake2b(repr(facts).encode(), digest_size=TOKEN_BYTES).digest(), lambda: facts, what)
