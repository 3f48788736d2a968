"""A pool of memory for large tensors in transit, since filling fresh pages takes longer than sending them."""

import weakref
from collections import deque
from contextlib import suppress

import numpy as np

_MIN_BLOCK_BYTES, _MAX_KEPT_BYTES = 2**20, 2**28
# A finalizer may run in any thread, and in the middle of the code below. So there is no lock, only atomic steps.
_freed: deque[np.ndarray] = deque()


def new_buffer(nbytes: int) -> memoryview:
    """Return uninitialised memory. If it is large, it goes back to the pool when nothing refers to it any more."""
    if not _MIN_BLOCK_BYTES <= nbytes <= _MAX_KEPT_BYTES:
        return np.empty(nbytes, np.uint8).data
    block = _take_block(nbytes)
    lent = np.frombuffer(block.data, np.uint8)
    weakref.finalize(lent, _return_block, block).atexit = False
    return lent.data


def _take_block(nbytes: int) -> np.ndarray:
    """Take a block of exactly this size from the pool, or allocate one."""
    with suppress(IndexError):
        for _ in range(len(_freed)):
            if len(block := _freed.pop()) == nbytes:
                return block
            _freed.appendleft(block)
    return np.empty(nbytes, np.uint8)  # NumPy asks for huge pages, which fill several times faster.


def _return_block(block: np.ndarray) -> None:
    """Add a block to the pool, and drop the oldest ones if the pool is then too large."""
    _freed.append(block)
    with suppress(IndexError):
        while sum(map(len, _freed.copy())) > _MAX_KEPT_BYTES:
            _freed.popleft()
