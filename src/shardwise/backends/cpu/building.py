"""Building our C++ kernels, the `.h` files in this folder, once for each kind of processor. The cache keeps them.

A package holds the libraries that it needs, since it runs where there is no compiler.
"""

import functools
import hashlib
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from shardwise import cache
from shardwise._torch import kernels
from shardwise.comm.settings import stall_seconds

KernelsByName = Mapping[str, Callable[..., None]]

# With Python's limited API, a package's libraries load in every Python that we support.
_FLAGS = ["-g0", "-ffp-contract=fast", "-fno-unsafe-math-optimizations", "-DPy_LIMITED_API=0x030A0000"]


class _Recipe(NamedTuple):
    """One library. Each name is that of a file, which defines a function `kernel`."""

    names: tuple[str, ...]
    common: str | None = None  # The name of their header.
    flags: tuple[str, ...] = ()


_RECIPES = {
    # They need nothing of C++20, whose standard headers take longer to read.
    "tiles": _Recipe(("tiled_product", "tiled_attention", "table_rows"), "tiles", ("-std=c++17",)),
    "few_rows": _Recipe(("few_rows",)),
    "four_bits": _Recipe(("four_bits",)),
}
_LIBRARY_OF = {name: library for library, recipe in _RECIPES.items() for name in recipe.names}

# While a package's code runs, the kernels that came with it. Its ranks must round alike, whatever each has built.
packaged: ContextVar[KernelsByName] = ContextVar("packaged", default=MappingProxyType({}))


def own_kernel(name: str) -> Callable[..., None]:
    """Return the kernel in the file of this name, and build its library first if need be."""
    return packaged.get().get(name) or _loaded(_LIBRARY_OF[name])[name]


def built_library(library: str) -> bytes:
    """Return a library from the cache, and build it first if no process has."""
    names, common, own_flags = _RECIPES[library]
    texts, shared, flags = {name: _text(name) for name in names}, _text(common), [*_FLAGS, *own_flags]

    def build() -> bytes:
        ((binary, _),) = kernels.build(texts, 0, shared, flags)
        return binary

    return cache.read_or_make(
        cache.entry("products", texts, shared, flags, kernels.toolchain()), build, stall_seconds()
    )


def source_hash(library: str) -> str | None:
    """Return a hash of a library's source, or None if there is no such library."""
    if library not in _RECIPES:
        return None
    names, common, _ = _RECIPES[library]
    return hashlib.sha256("".join(map(_text, [*names, common])).encode()).hexdigest()[:16]


@functools.cache
def _loaded(library: str) -> KernelsByName:
    return kernels.load(built_library(library))


def _text(name: str | None) -> str:
    return "" if name is None else Path(__file__).with_name(f"{name}.h").read_text()
