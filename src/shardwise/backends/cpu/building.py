"""Building our own C++ kernels, once for each kind of processor."""

import functools
import platform
import sysconfig
from collections.abc import Callable
from pathlib import Path

import torch

from shardwise import cache
from shardwise._torch import kernels
from shardwise.comm.settings import stall_seconds

_FLAGS = ["-g0", "-ffp-contract=fast", "-fno-unsafe-math-optimizations"]


@functools.cache
def few_rows_kernel() -> Callable[..., None]:
    return _library(["few_rows"], None)["few_rows"]


@functools.cache
def own_kernels() -> dict[str, Callable[..., None]]:
    return _library(["tiled_product", "tiled_attention", "table_rows"], "tiles")


def _library(names: list[str], common: str | None) -> dict[str, Callable[..., None]]:
    def text(name: str | None) -> str:
        return Path(__file__).with_name(f"{name}.h").read_text() if name else ""

    def build() -> bytes:
        return kernels.build({name: text(name) for name in names}, 0, text(common), _FLAGS)[0]

    return kernels.load(cache.made_once(cache.entry("products", names, *built_for()), build, stall_seconds()))


def built_for() -> list[object]:
    """What C++ kernels depend on, besides their text. They are built for this very processor."""
    processor = sorted(torch.cpu.get_capabilities().items()), torch.backends.cpu.get_cpu_capability()
    return [
        cache.code_version(),
        torch.__version__,
        processor,
        sysconfig.get_config_var("EXT_SUFFIX"),
        platform.libc_ver(),
    ]
