"""`sw.should_stop`, by which all ranks learn at the same step that the job is about to be preempted."""

import torch

from shardwise.comm import notices
from shardwise.comm.exchanges import token_of
from shardwise.comm.job import current_job
from shardwise.errors import Error


def should_stop() -> bool:
    """Return whether any rank has received SIGTERM or SIGUSR1, which means that it is time to save and exit.

    Every rank must call it, between steps, and all get the same answer. The first call installs the signal handlers, so
    from then on those signals no longer end the process.
    """
    if torch.compiler.is_compiling():
        raise Error("sw.should_stop() would be asked only once, while the step is traced. Call it between steps.")
    notices.listen()
    answers = current_job().agree(
        token_of("stop"), lambda: {"this is": "sw.should_stop"}, "sw.should_stop", notices.count()
    )
    return any(answers)
