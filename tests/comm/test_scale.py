"""What the job's own exchanges cost a rank in a large job. Threads stand in for the ranks."""

import json
import socket
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from queue import SimpleQueue
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from plans import is_split
from torch.testing import assert_close
from toys import assert_same_state, batch, eager_ranks, mlp, regression_step

import shardwise as sw
from shardwise.comm import rendezvous, topology
from shardwise.comm.call import CollectiveCall
from shardwise.comm.exchanges import Exchanges
from shardwise.comm.job import current_job, leave_job
from shardwise.comm.spec import collective_spec, parse_spec
from shardwise.comm.transports.device import DeviceTransport, _host_checks
from shardwise.comm.watchdog import Watchdog

MANY = 1024
MOST_PARTNERS = (topology.FAN - 1) * len(topology.tree_groups(0, MANY))  # 28


def on_threads(size, run):
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size), timeout=200))


class CountingTransport:
    """As the real ones do, it sends every other member a message."""

    def __init__(self, rank, queues):
        self.rank, self._queues = rank, queues
        self.sent, self.received_bytes, self.partners = 0, 0, set()

    def start(self, call, buffers):
        buffers = [buffer.numpy() for buffer in buffers]
        for member, ((index, start, length),) in zip(call.members, call.direct_round.sends, strict=True):
            self._queues[self.rank, member].put((call.digest, buffers[index][start : start + length].copy()))
        self.sent += len(call.members) - 1
        self.partners.update(set(call.members) - {self.rank})
        return buffers

    def wait(self, call, buffers):
        for member, ((index, start, length),) in zip(call.members, call.direct_round.receives, strict=True):
            digest, buffers[index][start : start + length] = self._queues[member, self.rank].get(timeout=100)
            assert digest == call.digest
            self.received_bytes += length


def fake_inputs(size):
    groups = {group for rank in range(size) for group in topology.tree_groups(rank, size)}
    queues = {(first, second): SimpleQueue() for group in groups for first in group for second in group}
    transports = [CountingTransport(rank, queues) for rank in range(size)]
    return [Exchanges(rank, size, Watchdog(rank, size, {}), transports[rank]) for rank in range(size)], transports


@pytest.mark.full
def test_an_agreement_and_a_report_cost_each_of_1024_ranks_few_messages():
    ranks, transports = fake_inputs(MANY)

    def run(rank):
        assert ranks[rank].agree(bytes(16), dict, "step", rank) == list(range(MANY))
        agreeing, before = transports[rank].sent, transports[rank].received_bytes
        assert ranks[rank].decide(lambda: bytes(1000), lambda reports: range(len(reports))) == rank
        return agreeing, transports[rank].sent - agreeing, transports[rank].received_bytes - before

    agreeing, reporting, received = zip(*on_threads(MANY, run), strict=True)
    assert max(agreeing) == 43 and max(reporting) == 88 and max(len(each.partners) for each in transports) == 22
    assert max(received[1 :: topology.FAN]) < 200  # No rank's report reaches the leaves.


@pytest.mark.parametrize("size", [2, 9, 17, 65])
def test_exchanges_are_right_in_trees_that_are_not_full(size):
    ranks, _ = fake_inputs(size)

    def run(rank):
        own = ranks[rank]
        assert own.agree(bytes(16), dict, "step", -rank) == [-other for other in range(size)]
        assert own.collect(lambda: "x" * rank) == ["x" * other for other in range(size)]
        assert own.share(lambda: rank, src=size - 1) == size - 1
        with pytest.raises(ZeroDivisionError):
            own.collect(lambda: 1 / (size - 1 - rank))
        with pytest.raises(ZeroDivisionError):
            own.decide(int, lambda zeros: [1 / zero for zero in zeros])
        with pytest.raises(sw.RankError, match=f"odd on rank {size - 1}"):
            own.agree(bytes([rank == size - 1] * 16), lambda: {"x": "odd" * (rank == size - 1)}, "step")

    on_threads(size, run)


def test_1024_ranks_meet_with_few_reads_of_the_store():
    values, reads, arrived, guard = {}, Counter(), defaultdict(threading.Event), threading.Lock()

    class CountingStore:
        """`check` waits a while, so that a thousand threads need not poll."""

        def __init__(self, prefix="", _=None):
            self._prefix = prefix and f"{prefix}/"

        def set(self, key, value):
            values[self._prefix + key] = value.encode()
            self._event(key).set()

        def get(self, key):
            reads[threading.get_ident()] += 1
            return values[self._prefix + key]

        def check(self, keys):
            return all(self._event(key).wait(0 if "/here/" in key else 100) for key in keys)

        def _event(self, key):
            with guard:
                return arrived[self._prefix + key]

    def run(rank):
        meeting = rendezvous.Rendezvous(CountingStore, rank, MANY)
        before = reads[threading.get_ident()]
        assert meeting.exchange("rank", rank) == list(range(MANY))
        between, peers = reads[threading.get_ident()], topology.neighbours_of(rank, MANY)
        assert meeting.exchange_with(peers, "neighbour", -rank) == {peer: -peer for peer in peers}
        return between - before, reads[threading.get_ident()] - between

    with mock.patch.object(dist, "PrefixStore", CountingStore):
        with_all, with_neighbours = zip(*on_threads(MANY, run), strict=True)
    assert max(with_all) == 23 and max(with_neighbours) <= 24


def test_1024_ranks_have_few_sockets_and_compare_a_device_call_with_few_others():
    neighbours = [topology.neighbours_of(rank, MANY) for rank in range(MANY)]
    assert max(map(len, neighbours)) <= 24
    assert all(rank in neighbours[other] for rank in range(MANY) for other in neighbours[rank])
    call = CollectiveCall(
        parse_spec(collective_spec("all_reduce", (tuple(range(MANY)),), name="by hand")), 0, [(4,)], [torch.float32]
    )
    assert sum(len(twin.members) - 1 for twin in _host_checks(call)) <= MOST_PARTNERS


@pytest.mark.parametrize("size", [2, 11])
def test_a_device_all_to_all_compares_row_counts_in_a_group_of_any_size(size):
    spec, last = parse_spec(collective_spec("all_to_all", (tuple(range(size)),), name="all_to_all")), size - 1
    queues = {(first, second): SimpleQueue() for first in range(size) for second in range(size)}

    def run(rank):
        host = CountingTransport(rank, queues)
        device, errors = DeviceTransport(Watchdog(rank, size, {}), lambda _: host), []
        send, recv = [rank + 2 * other for other in range(size)], [other + 2 * rank for other in range(size)]
        for mistake in (0, 1):
            recv[last] += mistake if rank == 0 else 0
            call = CollectiveCall(spec, rank, [(sum(send),)], [torch.float32], send + recv)
            try:
                device.wait(call, device.start(call, []))
            except sw.RankError as error:
                errors.append((mistake, "ranks disagree" in str(error)))
        return errors

    with (
        mock.patch.object(dist, "get_world_size", lambda: size),
        mock.patch("shardwise.comm.transports.device._launch_all_to_all", lambda *_: []),
    ):
        assert on_threads(size, run) == [[(1, True)], *[[]] * (size - 2), [(1, True)]]


@pytest.fixture
def watchdogs():
    """So many that most are not neighbours."""
    size, links = 40, defaultdict(dict)
    for rank in range(size):
        for other in topology.neighbours_of(rank, size):
            if rank < other:
                links[rank][other], links[other][rank] = socket.socketpair()
    dogs = [Watchdog(rank, size, links[rank]) for rank in range(size)]
    yield dogs
    for dog in dogs:
        dog.close("has finished", True)


def eventually(holds):
    assert rendezvous.wait_until(holds, 60)


def test_news_and_questions_reach_ranks_that_are_not_neighbours(watchdogs):
    assert 19 not in topology.neighbours_of(0, len(watchdogs))
    watchdogs[19].answerers["double"] = lambda asker, number: [asker, 2 * number]
    with mock.patch.object(json, "dumps", wraps=json.dumps) as messages:
        assert watchdogs[0].ask([19], "double", 4, seconds=60) == {19: [0, 8]}
    assert messages.call_count <= 6
    with watchdogs[19].busy():
        eventually(lambda: watchdogs[0].last_busy > 0)
    eventually(lambda: time.monotonic() - watchdogs[0].last_busy > 0.5)  # It does not echo for ever.
    for link in watchdogs[19]._links.values():
        link.shutdown(socket.SHUT_RDWR)
    eventually(lambda: all("died" in dog.gone.get(19, "") for dog in watchdogs if dog.rank != 19))
    with pytest.raises(sw.RankError):
        watchdogs[3].fail("the cause")
    eventually(lambda: [dog.rank for dog in watchdogs if dog.failure != "the cause"] == [19])


def test_a_stall_is_followed_to_the_rank_that_waits_for_nobody(watchdogs, monkeypatch):
    monkeypatch.setenv("SHARDWISE_TIMEOUT", "0.1")
    monkeypatch.setitem(Watchdog.ask.__kwdefaults__, "seconds", 60)
    watchdogs[8]._awaited, watchdogs[32]._awaited = [32], [35]
    with pytest.raises(sw.RankError, match="rank 35 stalled: rank 9 has waited"):
        watchdogs[9].watch("a step", lambda: time.sleep(0.01) or [8])


@pytest.mark.full
def test_real_ranks_train_and_save_through_a_deep_tree(ranks, transport, tmp_path):
    def run():
        leave_job()
        with mock.patch.object(topology, "FAN", 2):
            ours, theirs = ((model, torch.optim.Adam(model.parameters())) for model in (mlp(), mlp()))
            step, x = eager_ranks(regression_step, sw.Mesh(2, 2), pins={"model.0.weight": "R,S0"}), batch(0)
            for _ in range(2):
                assert_close(step(*ours, sw.from_local(x.chunk(4)[dist.get_rank()])), regression_step(*theirs, x))
            sw.save(tmp_path, model=ours[0], rank=dist.get_rank())
            assert sw.load(tmp_path, model=ours[0])["rank"] == dist.get_rank()
            current_job().calls.clear()
            assert_same_state(ours, theirs)
            gathered_among = {call.members for call, _ in current_job().calls.values()}
            found = is_split(step.plan(*ours, sw.from_local(x[:2]))), min(map(len, gathered_among))
            leave_job()
        return found

    assert ranks(4, run) == [(True, 2)] * 4


def test_ranks_that_lower_one_trace_differently_are_stopped(ranks):
    def run():
        model, step = mlp(), eager_ranks(lambda model, x: model(x).sum(), pins={"model.0.weight": "S0"})
        otherwise = mock.patch("shardwise.compiler.spmd.lower.checksum", lambda x: x.long().sum())
        with otherwise if dist.get_rank() else nullcontext(), pytest.raises(sw.RankError, match="the lowered program"):
            step(model, batch(0))

    ranks(2, run)
