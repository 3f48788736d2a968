"""When a disk is full during a compilation, the error or warning names the folder."""

import errno
import re
import tempfile
from pathlib import Path

import pytest
import torch

import shardwise as sw
from shardwise import cache, folders
from shardwise._torch import aot, kernels


@pytest.fixture
def full_folder(tmp_path, monkeypatch):
    def write(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    monkeypatch.setattr(Path, "write_bytes", write)
    return re.escape(str(tmp_path))


def failing_compiler():
    with folders.temporary_folder():
        raise RuntimeError("C++ compile error: error writing to ccIpT1.s: No space left on device")


@pytest.mark.parametrize(
    "use",
    [
        lambda: kernels.load(b""),
        lambda: aot.load(aot.Library(b"", b'{"nodes": []}'), torch.device("cpu"), lambda op: op),
        failing_compiler,
    ],
    ids=["kernels", "package", "compiler"],
)
def test_a_full_temporary_folder_is_named(full_folder, use):
    with pytest.raises(sw.Error, match=f"folder {full_folder}: No space left on device. Set TMPDIR") as raised:
        use()
    assert isinstance(raised.value, OSError) and raised.value.errno == errno.ENOSPC


def test_other_failures_are_not_blamed_on_the_folder():
    with pytest.raises(OSError, match=r"kernels\.so") as raised:
        kernels.load(b"not a library")
    assert not isinstance(raised.value, sw.Error)


def test_a_full_cache_only_warns_and_a_file_is_named(full_folder, tmp_path):
    with pytest.warns(UserWarning, match=f"No space left on device: {full_folder}.*SHARDWISE_CACHE"):
        assert cache.read_or_make(tmp_path / "kind" / "key", lambda: b"made", 1) == b"made"
    with pytest.raises(OSError, match=f"No space left on device: '{full_folder}/plan.json'"):
        folders.replace_file(tmp_path / "plan.json", b"")
