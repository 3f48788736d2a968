"""torchrun keeps one store when it restarts a job."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

import shardwise as sw
from shardwise.comm.rendezvous import Rendezvous


def test_restarted_ranks_never_see_the_keys_of_an_earlier_start():
    store = dist.HashStore()

    def start(rank, late):
        time.sleep(0.1 * (rank == late))
        return store.add(Rendezvous(lambda: store, rank, 3).prefix, 1)

    for late in (0, 1, 0, 2):
        with ThreadPoolExecutor(3) as pool:
            assert sorted(pool.map(start, range(3), [late] * 3)) == [1, 2, 3]
    for rank, absent in [(1, "rank 0"), (0, "ranks 1, 2")]:
        with pytest.raises(sw.RankError, match=f"{absent} did not join"):
            Rendezvous(lambda: store, rank, 3, 0.05)
