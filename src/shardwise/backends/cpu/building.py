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

_FILES = {
    "few_rows": ["few_rows.h"],
    "product": ["tiles.h", "tiled_product.h"],
    "attention": ["tiles.h", "tiled_attention.h"],
}
_FLAGS = ["-ffp-contract=fast", "-fno-unsafe-math-optimizations"]


@functools.cache
def own_kernel(name: str) -> Callable[..., None]:
    def build() -> bytes:
        text = "\n".join(Path(__file__).with_name(file).read_text() for file in _FILES[name])
        return kernels.build({name: text}, _FLAGS)[0]

    return kernels.load(cache.made_once(cache.entry("products", name, *built_for()), build, stall_seconds()))[name]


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
