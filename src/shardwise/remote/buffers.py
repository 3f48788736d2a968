"""Memory for large tensors on their way. Filling fresh pages takes longer than the transfer, so freed ones are kept."""

import weakref
from collections import deque
from contextlib import suppress

import numpy as np

_LEAST_KEPT, _MOST_KEPT_BYTES = 2**20, 2**28
# A finalizer may run in any thread, and in the middle of the code below. So there is no lock, only atomic steps.
_freed: deque[np.ndarray] = deque()


def new_buffer(nbytes: int) -> memoryview:
    if not _LEAST_KEPT <= nbytes <= _MOST_KEPT_BYTES:
        return np.empty(nbytes, np.uint8).data
    block = _kept(nbytes)
    lent = np.frombuffer(block.data, np.uint8)
    weakref.finalize(lent, _keep, block).atexit = False
    return lent.data


def _kept(nbytes: int) -> np.ndarray:
    with suppress(IndexError):
        for _ in range(len(_freed)):
            if len(block := _freed.pop()) == nbytes:
                return block
            _freed.appendleft(block)
    return np.empty(nbytes, np.uint8)  # NumPy asks for huge pages, which fill several times faster.


def _keep(block: np.ndarray) -> None:
    _freed.append(block)
    with suppress(IndexError):
        while sum(map(len, _freed.copy())) > _MOST_KEPT_BYTES:
            _freed.popleft()
