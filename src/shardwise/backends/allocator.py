"""Keeping the memory that a step frees on the CPU for the next step, as a GPU's caching allocator does.

Otherwise glibc returns it to the system, and each step pays for the page faults again.
"""

import ctypes
import os
import platform

import torch

from shardwise.comm.transports.shm import prefer_huge_pages

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's numbers for `mallopt`.
LARGEST_KEPT_BLOCK = 2**25  # glibc's own limit. Larger blocks go back to the system when they are freed.
_LEAST_KEPT, _MOST_KEPT = 2**26, 2**31 - 1

_kept = 0


def keep_freed_memory(nbytes: int) -> None:
    """Let the heap hold on to `nbytes` of free memory, unless the user has tuned it. The amount is never lowered."""
    global _kept
    if min(nbytes, _MOST_KEPT) <= _kept:
        return
    is_tuned = "GLIBC_TUNABLES" in os.environ or any(name.startswith("MALLOC_") for name in os.environ)
    if not is_tuned and platform.libc_ver()[0] == "glibc":
        _kept = min(max(nbytes, _LEAST_KEPT), _MOST_KEPT)
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK)
        libc.mallopt(_TRIM_THRESHOLD, _kept)


def empty_huge(sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Allocate on huge pages a block that is too large for the heap to keep, and so is faulted in at every step.

    Huge pages for the rest of the heap gain nothing that can be measured.
    """
    tensor = torch.empty_strided(sizes, strides, dtype=dtype, device="cpu")
    prefer_huge_pages(tensor)
    return tensor
