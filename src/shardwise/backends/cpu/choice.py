"""Which kernels are the fastest on this machine. No library is so on every processor, so it is measured."""

import json
import platform
import socket
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from shardwise import cache
from shardwise._torch import onednn
from shardwise._torch.inductor import PythonKernels
from shardwise.backends.cpu import attention, products, tiled_attention
from shardwise.graph.ir import Node

PYTHON_KERNELS: PythonKernels = products.PYTHON_KERNELS | attention.PYTHON_KERNELS | tiled_attention.PYTHON_KERNELS

# In a step, oneDNN needs some operands transposed, and BLAS waits for those that are not in the cache.
_HANDICAPS = {"aten": 1.05, "onednn": 1.2, "tiled": 1}
_TURNS = 12


class Kernels(NamedTuple):
    """Replicas must round alike, so one rank chooses for all."""

    product: str = "aten"  # Or "onednn", or "tiled".
    tiles_attention: bool = False
    has_compiler: bool = False  # A package runs where there is none, and so cannot call our own C++.

    def replacement(self, node: Node) -> Callable[..., Any] | None:
        """What to give Inductor in place of the node's operator, if anything."""
        found: Callable[..., Any] | None = products.product_kernel(node, self.product, self.has_compiler)
        found = found or attention.attention_kernel(node) or attention.cache_attention(node)
        return found or (tiled_attention.tiled_attention(node) if self.tiles_attention else None)


def fastest_kernels(has_compiler: bool) -> Kernels:
    """Measured once on each machine. MKL runs at half speed on some processors that are not Intel's."""
    has_onednn = onednn.is_available() and bool(torch.backends.mkldnn.enabled)
    machine = socket.gethostname(), platform.machine(), torch.__version__, torch.get_num_threads()
    path = cache.entry("products", *machine, has_onednn, has_compiler and cache.code_version())
    if (saved := cache.read(path)) is None:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            chosen = _fastest_product(has_onednn, has_compiler), has_compiler and _tiles_attention_faster()
        cache.write(path, saved := json.dumps(chosen).encode())
    product, tiles_attention = json.loads(saved)
    return Kernels(product, tiles_attention, has_compiler)


def _fastest_product(has_onednn: bool, has_compiler: bool) -> str:
    """For the three products of a layer in training."""
    x, weight = (torch.ones(rows, 384, dtype=torch.float32, device="cpu") for rows in (128, 512))

    def layer(name: str) -> Callable[[], object]:
        multiply = products.MULTIPLY[name]
        return lambda: (y := multiply(x, weight.t()), multiply(y, weight), multiply(y.t(), x))

    names = ["aten", *["onednn"] * has_onednn, *["tiled"] * has_compiler]
    seconds = dict(zip(names, _least_seconds([*map(layer, names)]), strict=True))
    return min(names, key=lambda name: seconds[name] * _HANDICAPS[name])


def _tiles_attention_faster() -> bool:
    x = torch.ones(2, 4, 256, 64, dtype=torch.float32, device="cpu")
    ours, atens = _least_seconds(
        [
            lambda: tiled_attention.attend(x, x, x, None, True, None),
            lambda: F.scaled_dot_product_attention(x, x, x, is_causal=True),
        ]
    )
    return ours < atens


def _least_seconds(calls: list[Callable[[], object]]) -> list[float]:
    turns = [[timeit.timeit(call, number=1) for call in calls] for _ in range(_TURNS)]
    return list(map(min, zip(*turns, strict=True)))
