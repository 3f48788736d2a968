import os
from unittest import mock

import pytest


@pytest.fixture(scope="module", autouse=True)
def _leaving_no_traces(ranks):
    """The frameworks set variables and signal handlers, in this process and on the ranks."""
    with mock.patch.dict(os.environ):
        yield
    ranks.close()
