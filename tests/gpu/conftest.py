from unittest import mock

import pytest

from shardwise.comm import spawn
from shardwise.comm.pickling import pickle_task


@pytest.fixture(scope="session")
def gpu_ranks(_private_cache):
    """`gpu_ranks(fn, *args)` runs on two reused ranks, which each see four imitated GPUs."""
    bootstrap, started = spawn._BOOTSTRAP.replace("from shardwise", "import hostcuda\nfrom shardwise"), []

    def run(fn, *args):
        with mock.patch.object(spawn, "_BOOTSTRAP", bootstrap):
            started[:] = started or [spawn.LocalRanks(2)]
        try:
            return started[0].run(pickle_task(fn, args), timeout=240)
        except BaseException:
            started.pop().close()
            raise

    yield run
    for ranks in started:
        ranks.close()
