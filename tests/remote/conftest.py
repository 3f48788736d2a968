import gc

import pytest

import shardwise as sw


@pytest.fixture(scope="session")
def _cluster(_templates):
    with _templates.forking():
        cluster = sw.remote.Cluster(3)
    with cluster:
        yield cluster


@pytest.fixture
def cluster(_cluster):
    """Three workers that all tests share. Each test starts with no value on them."""
    if _cluster.live_refs(60):
        gc.collect()  # An earlier test's exceptions hold its frames.
    return _cluster


class Latch:
    """Holds a call until the test lets it go, so that no test depends on time."""

    def __init__(self, path):
        self.path = path

    def wait(self, value=None):
        import time

        while not self.path.exists():
            time.sleep(0.005)
        return value

    def open(self):
        self.path.touch()


@pytest.fixture
def latch(tmp_path):
    latch = Latch(tmp_path / "latch")
    yield latch
    latch.open()
