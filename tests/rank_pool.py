"""Real ranks that tests reuse, since starting them takes seconds."""

import os
import pickle
import warnings

from shardwise.comm.job import current_job, leave_job
from shardwise.comm.pickling import pickle_task
from shardwise.comm.spawn import LocalRanks

TIMEOUT_SECONDS = 240


class RankPools:
    """`pools(n, fn, *args)` is like `sw.spawn(fn, n, *args)`. Ranks see the caller's current SHARDWISE_* variables."""

    def __init__(self, templates):
        self._templates = templates
        self._pools = {}
        self._usable_transport = {}

    def __call__(self, n, fn, *args, timeout=TIMEOUT_SECONDS):
        settings = {name: value for name, value in os.environ.items() if name.startswith("SHARDWISE_")}
        transport = settings.get("SHARDWISE_TRANSPORT", "auto")
        task = pickle_task(fn, args)
        if n not in self._pools:
            with self._templates.forking():
                self._pools[n], self._usable_transport[n] = LocalRanks(n), transport
        rejoin = self._usable_transport[n] != transport
        try:
            outcomes = self._pools[n].run(pickle_task(_run, (task, settings, rejoin)), timeout=timeout)
        except BaseException:
            self._pools.pop(n).close()
            raise
        self._usable_transport[n] = transport if all(healthy for _, healthy in outcomes) else None
        return [result for result, _ in outcomes]

    def close(self):
        while self._pools:
            self._pools.popitem()[1].close()


def _run(task, settings, rejoin):
    for name in [name for name in os.environ if name.startswith("SHARDWISE_")]:
        del os.environ[name]
    os.environ.update(settings)
    if rejoin:
        leave_job()
    job = current_job()
    with job.busy():  # Unpickling imports modules, which is no stall.
        fn, args = pickle.loads(task)
    job.collect(lambda: None)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(sw.compile|shardwise) runs")  # No test falls back unnoticed.
        result = fn(*args)
    return result, current_job().watchdog.failure is None
