"""Building our C++ kernels, the `.h` files in this folder, once for each kind of processor. The cache keeps them."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from shardwise import cache
from shardwise._torch import kernels
from shardwise.comm.settings import stall_seconds

_FLAGS = ["-g0", "-ffp-contract=fast", "-fno-unsafe-math-optimizations"]


@functools.cache
def few_rows_kernel() -> Callable[..., None]:
    return _library(["few_rows"], None)["few_rows"]


@functools.cache
def four_bits_kernel() -> Callable[..., None]:
    return _library(["four_bits"], None)["four_bits"]


@functools.cache
def own_kernels() -> dict[str, Callable[..., None]]:
    """The kernels that are built on `tiles.h`, by name."""
    # They need nothing of C++20, whose standard headers take twice as long to read.
    return _library(["tiled_product", "tiled_attention", "table_rows"], "tiles", ["-std=c++17"])


def _library(names: list[str], common: str | None, more_flags: Sequence[str] = ()) -> dict[str, Callable[..., None]]:
    """Load the `kernel` function of each named file, and build them first if need be. `common` is their header."""

    def read(name: str) -> str:
        return Path(__file__).with_name(f"{name}.h").read_text()

    texts = {name: read(name) for name in names}
    shared = "" if common is None else read(common)
    flags = [*_FLAGS, *more_flags]

    def build() -> bytes:
        ((library, _),) = kernels.build(texts, 0, shared, flags)
        return library

    path = cache.entry("products", texts, shared, flags, kernels.toolchain())
    return kernels.load(cache.read_or_make(path, build, stall_seconds()))
