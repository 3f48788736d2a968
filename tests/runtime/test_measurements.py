"""Stored measurements and the default budget. The clock is imitated, so nothing here depends on the machine's load."""

import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise import measurements
from shardwise.backends.cpu import choice
from shardwise.comm.job import current_job
from shardwise.runtime import budget, measure

GIB = 2**30


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path / "cache"))


@contextmanager
def new_job(seconds, core_share=1.0):
    """As in a new process, in which an action takes `seconds(name, rounds)`. Yields each sampling's rounds."""
    sampled = []

    def sample(actions, rounds, before=None):
        sampled.append(rounds)
        return {name: [seconds(name, rounds)] * rounds for name in actions}

    def forget():
        measure._checked.clear()
        choice._fastest_kernels.cache_clear()

    with (
        mock.patch.object(measure, "sample", sample),
        mock.patch.object(choice, "sample", sample),
        mock.patch.object(measurements, "_core_share", lambda: core_share),
    ):
        forget()
        try:
            yield sampled
        finally:
            forget()


def hardware_of_a_call():
    step, x = sw.compile(lambda x: x.sum(), backend="eager"), torch.ones(4)
    step(x)
    return step.plan(x).hardware


def hardware_when(slowdown=1.0, core_share=1.0, only=""):
    def seconds(name, rounds):
        usual = 1e-5 if name.endswith("latency") else 1e-3
        return usual * slowdown if name.startswith(only) else usual

    with new_job(seconds, core_share):
        return hardware_of_a_call()


def test_a_job_checks_the_stored_measurement_briefly_and_keeps_it_to_the_bit():
    first = hardware_when()
    for noise in (0.6, 1.8):
        assert hardware_when(noise) == first
    with new_job(lambda name, rounds: 1e-5 if name.endswith("latency") else 1.1e-3) as sampled:
        assert hardware_of_a_call() == hardware_of_a_call() == first
    assert sampled == [measurements._CHECK_ROUNDS] * 2  # The kernels, and the latency.


@pytest.mark.parametrize(("slowdown", "core_share"), [(1.4, 0.5), (3, 1.0)], ids=["for its cores", "for its memory"])
def test_a_measurement_from_a_machine_with_other_demand_is_replaced(slowdown, core_share):
    busy, quiet = hardware_when(slowdown, core_share), hardware_when()
    assert quiet.flops == pytest.approx(slowdown * busy.flops)
    assert hardware_when(1.4) == quiet


def test_a_job_with_more_ranks_than_cores_keeps_its_measurement():
    assert hardware_when(core_share=0.6) == hardware_when(1.5, core_share=0.67)


def test_other_load_does_not_replace_a_good_measurement_but_a_slower_machine_does():
    quiet = hardware_when()
    assert hardware_when(5, core_share=0.3) == quiet
    assert hardware_when(3, only="stream").memory_bandwidth == pytest.approx(quiet.memory_bandwidth / 3)


def test_a_check_that_a_burst_of_load_spoils_changes_nothing():
    quiet = hardware_when()

    def seconds(name, rounds):
        usual = 1e-5 if name.endswith("latency") else 1e-3
        return usual * (10 if rounds == measurements._CHECK_ROUNDS else 1.1)

    with new_job(seconds):
        assert hardware_of_a_call() == quiet


def test_most_samples_may_be_interrupted():
    assert measurements.undisturbed_median([1.0, 1.1, 1.3, *[5.0, 9.0, 4.0] * 10]) == 1.1


def test_ranks_notice_together_that_their_link_has_changed(ranks):
    def run():
        noisy = 1 + dist.get_rank() / 10
        only_the_last = 8 if dist.get_rank() else 1
        return [hardware_when(), hardware_when(noisy), hardware_when(only_the_last, only="link"), hardware_when()]

    zero, one = ranks(2, run)
    first, noisy, slow, mended = zero
    assert zero == one and first == noisy == mended
    assert (slow.flops, slow.link_bandwidth) == (first.flops, pytest.approx(first.link_bandwidth / 8))


def test_real_ranks_measure_their_machine(ranks):
    def run():
        measure._checked.clear()
        with torch.autocast("cpu"):
            return measure.job_hardware(current_job(), torch.device("cpu"), 2)

    zero, one = ranks(2, run)
    (stored,) = measurements.stored_measurements()
    assert zero == one and zero.flops == 2 * 512**3 / stored.seconds["product"]
    assert "each of 2 ranks on cpu, over shm" in stored.summary and 0 < stored.core_share <= 1


def test_the_choice_of_kernels_stays_until_another_is_clearly_faster():
    def chosen(core_share=1.0, **changed):
        timings = {"aten": 2, "onednn": 2, "tiled": 1, "tiled attention": 1, "aten attention": 2}
        timings |= {name.replace("_", " "): seconds for name, seconds in changed.items()}
        with new_job(lambda name, rounds: timings[name], core_share):
            return choice.fastest_kernels()

    assert chosen(0.3, tiled=3, tiled_attention=3) == ("aten", False)
    assert chosen() == ("tiled", True)
    assert chosen(aten=0.92, aten_attention=0.95) == ("tiled", True)
    assert chosen(0.3, tiled=9, tiled_attention=9) == ("tiled", True)
    assert chosen(aten_attention=0.5) == ("tiled", False)


@contextmanager
def control_groups(root, own, limits):
    """`own` is the text of /proc/self/cgroup, and `limits` are files under /sys/fs/cgroup."""
    for name, limit in limits.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{limit}\n")
    (listing := root / f"of-{os.getpid()}").write_text(own)
    with mock.patch.multiple(budget, _OWN_GROUPS=listing, _GROUPS_ROOT=root):
        yield


@pytest.mark.parametrize(
    ("own", "limits"),
    [
        ("0::/\n", {"memory.max": GIB, "memory.high": "max"}),
        ("0::/pod/job\n", {"pod/memory.max": GIB, "pod/job/memory.max": "max"}),
        ("0::/job\n", {"job/memory.max": 2 * GIB, "job/memory.high": GIB}),
        ("5:cpu:/\n4:memory:/docker/1f\n0::/\n", {"memory/memory.limit_in_bytes": GIB}),
        ("4:memory:/job\n", {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/job/memory.limit_in_bytes": GIB}),
    ],
)
def test_the_default_budget_obeys_a_containers_limit(tmp_path, own, limits):
    with control_groups(tmp_path, own, limits):
        assert hardware_when().memory == int(0.85 * GIB)
    with control_groups(tmp_path, "", {}):
        assert hardware_when().memory == os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def test_a_limit_is_divided_among_the_ranks_that_it_covers(ranks, tmp_path):
    def run():
        rank, found = dist.get_rank(), []
        for own in ("/both", f"/task{rank}"):
            with control_groups(tmp_path, f"0::{own}\n", {}):
                found.append(hardware_when().memory)
        return found

    limits = {"both/memory.max": GIB, "task0/memory.max": 2 * GIB, "task1/memory.max": GIB}
    with control_groups(tmp_path, "", limits):
        assert ranks(2, run) == [[int(0.85 * GIB) // 2, int(0.85 * GIB)]] * 2
