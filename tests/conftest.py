import os
import sys
from pathlib import Path

import pytest
from rank_pool import RankPools

# Lets ranks import test modules under the names that pytest gives them.
sys.path.append(str(Path(__file__).parent.parent))


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["SHARDWISE_CACHE"] = str(tmp_path_factory.mktemp("shardwise-cache"))


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n, fn, *args)` runs `fn(*args)` on n reused ranks and returns their results."""
    pools = RankPools()
    yield pools
    pools.close()


@pytest.fixture(params=["auto", "c10d"], ids=["shm", "gloo"])
def transport(request, monkeypatch):
    """Runs a test over shared memory and over gloo."""
    monkeypatch.setenv("SHARDWISE_TRANSPORT", request.param)
    return request.param
