"""The bound on the disk cache, and `shardwise cache`."""

import os

import pytest
import torch

import shardwise as sw
from shardwise import cache
from shardwise.cli.main import main
from shardwise.comm.job import Job
from shardwise.measurements import Subject, checked_timings


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path))
    monkeypatch.setenv("SHARDWISE_CACHE_LIMIT", "10kB")
    return tmp_path


def store(kind, key, used_at=None):
    cache.read_or_make(path := cache.entry(kind, key), lambda: bytes(984), 1)
    if used_at is not None:
        os.utime(path, (used_at, used_at))
    return path


def size():
    return sum(entry.size for entry in cache.entries())


def test_what_was_used_least_recently_goes_first():
    measurement = store("hardware", 0, used_at=0)
    paths = [store("kernels", index, used_at=index + 1) for index in range(9)]
    assert size() == 10_000 and cache.read(paths[0]) is not None
    newest = store("plans", 0)
    assert {entry.path for entry in cache.entries()} == {measurement, paths[0], *paths[3:], newest}
    for index in range(100):
        store("libraries", index)
        assert size() <= 10_000


def test_an_entry_beyond_the_limit_is_made_but_not_kept():
    small = store("plans", 0)
    assert cache.read_or_make(cache.entry("kernels", 0), lambda: bytes(20_000), 1) == bytes(20_000)
    assert [entry.path for entry in cache.entries()] == [small]


def test_a_step_runs_though_nothing_can_be_kept(monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE_LIMIT", "1")
    step = sw.compile(lambda x: x.sum(), 2, backend="simulator", hardware="a100")
    assert step(torch.ones(4)) == 4 and cache.entries() == []


def test_only_our_own_files_are_ever_deleted(folder):
    store("plans", 0)
    theirs = [folder / "notes.txt", folder / "plans" / "mine.json", folder / ("0" * 32), folder / "plans" / "a.lock"]
    for path in theirs:
        path.write_bytes(bytes(20_000))
        os.utime(path, (0, 0))
    (abandoned := folder / "plans" / ".shardwise-x").mkdir()
    (abandoned / "new").touch()
    os.utime(abandoned, (0, 0))
    for index in range(20):
        store("plans", index)
    main(["cache", "--clear"])
    assert {path for path in folder.rglob("*") if path.is_file()} == set(theirs)


def test_the_command_prints_the_folder_its_size_and_the_measurements(folder, capsys):
    store("plans", 0), store("plans", 1)
    main(["cache"])
    assert capsys.readouterr().out.splitlines() == [
        f"Folder: {folder}",
        "Size: 2.0 KiB in 2 entries, of at most 9.8 KiB",
        "Measurements: none",
    ]
    cache.write(cache.entry("hardware", "of an earlier release"), b'{"flops": 1e9}')
    subject = Subject("key", lambda rounds: {"product": 2.0}, lambda *_: False, lambda seconds: f"it takes {seconds}")
    checked_timings(subject, Job(alone=True))
    main(["cache"])
    assert capsys.readouterr().out.endswith("a rank: it takes {'product': 2.0}\n")
    main(["cache", "--clear"])
    assert "Size: 0 B in 0 entries" in capsys.readouterr().out


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE_LIMIT", "plenty")
    with pytest.raises(SystemExit, match=r"SHARDWISE_CACHE_LIMIT: 'plenty' is not an amount of memory.*8GiB"):
        main(["cache"])
    with pytest.raises(ValueError, match="SHARDWISE_CACHE_LIMIT"):
        store("plans", 0)


def test_others_cannot_write_to_a_new_cache_whatever_the_umask(folder, monkeypatch):
    monkeypatch.setenv("SHARDWISE_CACHE", str(folder / "new"))
    umask = os.umask(0)
    try:
        path = store("kernels", 0)
    finally:
        os.umask(umask)
    assert [each.stat().st_mode & 0o022 for each in (path, path.parent, path.parent.parent)] == [0, 0, 0]


def test_processes_that_measure_a_new_machine_at_once_all_take_the_first_timings():
    def subject(time):
        return Subject("key", time, lambda *_: False, str)

    def slower(rounds):
        checked_timings(subject(lambda rounds: {"product": 1.0}), Job(alone=True))
        return {"product": 2.0}

    assert checked_timings(subject(slower), Job(alone=True)) == {"product": 1.0}
