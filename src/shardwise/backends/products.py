"""Choosing the kernel for a matrix product on the CPU, where ATen's is not always the fastest.

OpenBLAS and a kernel of our own measured no faster than MKL, and one product for q, k and v no faster than three.
"""

import math
import platform
import socket
import timeit
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from shardwise import cache
from shardwise._torch import onednn
from shardwise._torch.inductor import PythonKernels
from shardwise.graph.ir import Node

aten = torch.ops.aten

_SMALLEST_SIDE, _FEWEST_FLOPS = 8, 2**22  # Below these, oneDNN's set-up costs more than it saves.
_STREAMS, _FEWEST_STREAMED = 4, 2**16  # Smaller weights are too short for the processor to read ahead in.
_MARGIN = 1.2  # oneDNN must win clearly, since it needs some operands transposed.


def _onednn_product(a: Tensor, b: Tensor) -> Tensor:
    return onednn.product(a, b) if onednn.is_available() else a @ b


_library = torch.library.Library("shardwise", "FRAGMENT")
_library.define("product(Tensor a, Tensor b) -> Tensor", tags=(torch.Tag.needs_exact_strides,))
_library.impl("product", _onednn_product, "CompositeExplicitAutograd")
torch.library.register_fake("shardwise::product", lambda a, b: a.new_empty(a.shape[0], b.shape[1]), lib=_library)

PYTHON_KERNELS: PythonKernels = {torch.ops.shardwise.product.default: _onednn_product}


def prefers_onednn() -> bool:
    return bool(torch.backends.mkldnn.enabled) and onednn_is_faster()


def onednn_is_faster() -> bool:
    """Measured once on each machine. MKL runs at half speed on some processors that are not Intel's."""
    if not onednn.is_available():
        return False
    path = cache.entry("products", socket.gethostname(), platform.machine(), torch.__version__, torch.get_num_threads())
    if (saved := cache.read(path)) is None:
        matrix = torch.ones(384, 384, dtype=torch.float32, device="cpu")
        calls = [partial(kernel, matrix, matrix) for kernel in (torch.mm, onednn.product)]
        turns = [[timeit.timeit(call, number=1) for call in calls] for _ in range(20)]
        plain, other = map(min, zip(*turns, strict=True))
        cache.write(path, saved := bytes([other * _MARGIN < plain]))
    return bool(saved[0])


def product_kernel(node: Node, use_onednn: bool) -> Callable[[Tensor, Tensor], Tensor] | None:
    """What to give Inductor in place of the node's operator, if anything."""
    if node.op is not aten.mm.default or node.values[0].device.type != "cpu":
        return None
    a, b = node.operands
    (rows, depth), columns = a.shape, b.shape[1]
    if rows == 1 and a.dtype == torch.float32 and b.node is not None and b.node.op is aten.permute.default:
        return _row_by_rows
    is_large = min(rows, depth, columns) >= _SMALLEST_SIDE and 2 * rows * depth * columns >= _FEWEST_FLOPS
    return _through_onednn if use_onednn and is_large and a.dtype == torch.float32 else None


def _row_by_rows(a: Tensor, b: Tensor) -> Tensor:
    """One row is bound by reading the weight, which a plain loop does faster than BLAS.

    A core reads several distant runs of memory faster than one, and Inductor fuses equal parts into one loop.
    Software prefetch adds nothing to that.
    """
    streams = math.gcd(b.shape[1], _STREAMS) if type(b.numel()) is int and b.numel() >= _FEWEST_STREAMED else 1
    return torch.cat([(part * a).sum(1) for part in b.t().chunk(streams)])[None]


def _through_onednn(a: Tensor, b: Tensor) -> Tensor:
    result: Tensor = torch.ops.shardwise.product.default(a.contiguous(), b)
    return result
