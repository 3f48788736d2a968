"""What is particular to our own sockets. The `transport` fixture runs the other tests over them too."""

import socket
import time

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise import comm
from shardwise.comm import ops
from shardwise.comm.job import current_job, leave_job

pytestmark = pytest.mark.parametrize("transport", ["tcp"], indirect=True)


def test_a_rank_connects_only_to_those_that_it_exchanges_with(ranks, transport):
    def run():
        leave_job()
        rank = dist.get_rank()
        total = comm.all_reduce(torch.tensor(rank), group=[rank % 2, rank % 2 + 2]).wait()
        return total.item(), list(current_job()._network._links)

    assert ranks(4, run) == [(2, [2]), (4, [3]), (2, [0]), (4, [1])]


def test_a_bucket_of_more_tensors_than_one_send_takes(ranks, transport):
    def run():
        spec = ops.collective_spec("all_reduce", ((0, 1, 2),))
        given = [torch.arange(length**2, dtype=torch.float64) for length in range(150)]
        results = ops.wait(ops.start(given, spec), given, spec)
        return all(torch.equal(result, 3 * x) for result, x in zip(results, given, strict=True))

    assert ranks(3, run) == [True] * 3


def test_a_broken_connection_between_living_ranks_is_an_error(ranks, transport):
    def run():
        comm.all_reduce(torch.ones(())).wait()
        dist.barrier()
        if dist.get_rank():
            current_job()._network._links[0].shutdown(socket.SHUT_RDWR)
        with pytest.raises(sw.RankError, match="lost its connection to rank"):
            comm.all_reduce(torch.ones(2**20)).wait()
        dist.barrier()

    ranks(2, run)


def test_what_a_rank_sent_before_it_left_still_arrives(ranks, transport):
    def run():
        leave_job()
        pending = comm.broadcast(torch.full((2**22,), float(dist.get_rank())), src=1)
        if dist.get_rank() == 0:
            time.sleep(0.3)
        total = pending.wait().sum().item()
        leave_job()
        return total

    assert ranks(2, run) == [2**22] * 2
