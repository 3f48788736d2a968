"""Choosing the kernel for a matrix product on the CPU, where ATen's is not always the fastest.

For many rows, OpenBLAS and a kernel of our own measured no faster than MKL.
One product for q, k and v is no faster than three.
"""

import functools
import platform
import socket
import sysconfig
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from shardwise import cache
from shardwise._torch import kernels, onednn
from shardwise._torch.inductor import PythonKernels
from shardwise.comm.settings import stall_seconds
from shardwise.graph.ir import Node

aten = torch.ops.aten

_SMALLEST_SIDE, _FEWEST_FLOPS = 8, 2**22  # Below these, oneDNN's set-up costs more than it saves.
_STREAMS, _FEWEST_STREAMED = 4, 2**16  # Smaller weights are too short for the processor to read ahead in.
_MOST_STREAMING_ROWS = 16
_MARGIN = 1.2  # oneDNN must win clearly, since it needs some operands transposed.


def _onednn_product(a: Tensor, b: Tensor) -> Tensor:
    return onednn.product(a, b) if onednn.is_available() else a @ b


def _few_rows_product(a: Tensor, b: Tensor) -> Tensor:
    (rows, depth), columns, is_transposed = a.shape, b.shape[1], not b.is_contiguous()
    if rows > _MOST_STREAMING_ROWS or (is_transposed and b.stride() != (1, depth)):
        return a @ b
    out = a.new_empty(rows, columns)
    _few_rows_kernel()(a.contiguous(), b, out, rows, depth, columns, int(is_transposed), torch.get_num_threads())
    return out


@functools.cache
def _few_rows_kernel() -> Callable[..., None]:
    def build() -> bytes:
        return kernels.build({"few_rows": Path(__file__).with_name("few_rows.h").read_text()})[0]

    path = cache.entry("products", *built_for())
    return kernels.load(cache.made_once(path, build, stall_seconds()))["few_rows"]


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


_library = torch.library.Library("shardwise", "FRAGMENT")
_library.define("product(Tensor a, Tensor b) -> Tensor", tags=(torch.Tag.needs_exact_strides,))
_library.impl("product", _onednn_product, "CompositeExplicitAutograd")
torch.library.register_fake("shardwise::product", lambda a, b: a.new_empty(a.shape[0], b.shape[1]), lib=_library)
_library.define("few_rows(Tensor a, Tensor b) -> Tensor", tags=(torch.Tag.needs_exact_strides,))
_library.impl("few_rows", _few_rows_product, "CompositeExplicitAutograd")
torch.library.register_fake("shardwise::few_rows", lambda a, b: a.new_empty(a.shape[0], b.shape[1]), lib=_library)

PYTHON_KERNELS: PythonKernels = {
    torch.ops.shardwise.product.default: _onednn_product,
    torch.ops.shardwise.few_rows.default: _few_rows_product,
}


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


def product_kernel(node: Node, use_onednn: bool, has_compiler: bool) -> Callable[[Tensor, Tensor], Tensor] | None:
    """What to give Inductor in place of the node's operator, if anything. A package runs where there is no compiler."""
    if node.op is not aten.mm.default or node.values[0].device.type != "cpu":
        return None
    a, b = node.operands
    (rows, depth), columns = a.shape, b.shape[1]
    if rows == 1 and a.dtype == torch.float32 and b.node is not None and b.node.op is aten.permute.default:
        return _row_by_rows
    is_streamed = type(b.numel()) is int and b.numel() >= _FEWEST_STREAMED and rows <= _MOST_STREAMING_ROWS
    if has_compiler and is_streamed and a.dtype == torch.float32:
        return torch.ops.shardwise.few_rows.default
    is_large = min(rows, depth, columns) >= _SMALLEST_SIDE and 2 * rows * depth * columns >= _FEWEST_FLOPS
    return _through_onednn if use_onednn and is_large and a.dtype == torch.float32 else None


def _row_by_rows(a: Tensor, b: Tensor) -> Tensor:
    """One row is bound by reading the weight, which a plain loop does faster than BLAS.

    A core reads several distant runs of memory faster than one, and Inductor fuses equal parts into one loop.
    Software prefetch adds nothing to that.
    """
    is_long = type(b.numel()) is int and b.numel() >= _FEWEST_STREAMED and b.shape[1] >= _STREAMS
    return torch.cat([(part * a).sum(1) for part in (b.t().split(b.shape[1] // _STREAMS) if is_long else [b.t()])])[
        None
    ]


def _through_onednn(a: Tensor, b: Tensor) -> Tensor:
    result: Tensor = torch.ops.shardwise.product.default(a.contiguous(), b)
    return result
