"""The lock that lets only one thread of a process make a compiled call at a time.

Tracing temporarily puts fake tensors into the user's model, which no other call may see. And all ranks must issue their
collectives in the same order, which concurrent calls would upset.
"""

import os
import threading

one_at_a_time = threading.RLock()

os.register_at_fork(after_in_child=one_at_a_time._at_fork_reinit)  # type: ignore[attr-defined]
