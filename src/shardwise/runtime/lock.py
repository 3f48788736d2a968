"""One call at a time in a process: a trace lends the model stand-ins, and collectives have one order."""

import os
import threading

one_at_a_time = threading.RLock()

os.register_at_fork(after_in_child=one_at_a_time._at_fork_reinit)  # type: ignore[attr-defined]
