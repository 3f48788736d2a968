"""Kernels for a float32 matrix product on the CPU, and the choice among them by its shapes.

A product of few rows, as in decoding, is limited by reading the weight, so its kernels stream that from memory. A large
product goes to whichever kernel `choice.py` has found fastest. We do not join the products for q, k and v into one,
since that is no faster than three.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise._torch import onednn
from shardwise._torch.inductor import PythonKernels
from shardwise.backends.cpu.building import own_kernel
from shardwise.ir.graph import Node, Value

aten = torch.ops.aten

_SMALLEST_SIDE, _FEWEST_FLOPS = 8, 2**22  # Below these, a call from Python costs more than it saves.
_STREAMS = 4  # How many distant parts of a weight are read at once.
_FEWEST_STREAMED = 2**16  # A weight with fewer elements is too short for the processor to read ahead in.
_MOST_STREAMING_ROWS = 16


def _onednn_product(a: Tensor, b: Tensor) -> Tensor:
    if not (a.numel() and b.numel() and onednn.is_available()):  # oneDNN refuses some empty products.
        return a @ b
    return onednn.product(a, b)


def _few_rows_product(a: Tensor, b: Tensor) -> Tensor:
    """Call `few_rows.h` if it can take these operands. `b` may be int8, if it is transposed."""
    (rows, depth), columns = a.shape, b.shape[1]
    is_transposed = not b.is_contiguous()
    is_int8 = b.dtype == torch.int8
    if rows > _MOST_STREAMING_ROWS or ((is_transposed or is_int8) and b.stride() != (1, depth)):
        return a @ b.to(a.dtype)
    out = a.new_empty(rows, columns)
    options = int(is_transposed), int(is_int8), torch.get_num_threads()
    own_kernel("few_rows")(a.contiguous(), b, out, rows, depth, columns, *options)
    return out


def _tiled_product(a: Tensor, b: Tensor) -> Tensor:
    (rows, depth), columns = a.shape, b.shape[1]
    if not (rows and depth and columns):  # A variable size may be zero.
        return a @ b
    out = a.new_empty(rows, columns)
    own_kernel("tiled_product")(a, b, out, rows, depth, columns, *a.stride(), *b.stride(), torch.get_num_threads())
    return out


MULTIPLY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "aten": torch.mm,
    "onednn": _onednn_product,
    "tiled": _tiled_product,
}
PYTHON_KERNELS: PythonKernels = {}
_library = torch.library.Library("shardwise", "FRAGMENT")
for _name, _kernel in ("product", _onednn_product), ("few_rows", _few_rows_product), ("tiled_product", _tiled_product):
    _library.define(f"{_name}(Tensor a, Tensor b) -> Tensor", tags=(torch.Tag.needs_exact_strides,))
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"shardwise::{_name}", lambda a, b: a.new_empty(a.shape[0], b.shape[1]), lib=_library)
    PYTHON_KERNELS[getattr(torch.ops.shardwise, _name).default] = _kernel


def product_kernel(node: Node, fastest: str) -> Callable[[Tensor, Tensor], Tensor] | None:
    """Return the function to give Inductor for a matrix product, or None. `fastest` names the kernel for large ones."""
    if node.op is not aten.mm.default or node.values[0].device.type != "cpu":
        return None
    a, b = node.operands
    (rows, depth), columns = a.shape, b.shape[1]
    if rows == 1 and a.dtype == torch.float32 and b.node is not None and b.node.op is aten.permute.default:
        return _single_row_product
    is_streamed = type(b.numel()) is int and b.numel() >= _FEWEST_STREAMED and rows <= _MOST_STREAMING_ROWS
    if is_streamed and a.dtype == torch.float32:
        return torch.ops.shardwise.few_rows.default
    is_large = min(rows, depth, columns) >= _SMALLEST_SIDE and 2 * rows * depth * columns >= _FEWEST_FLOPS
    choices: dict[str, Any] = {"onednn": _through_onednn, "tiled": torch.ops.shardwise.tiled_product.default}
    return choices.get(fastest) if is_large and a.dtype == torch.float32 else None


def int8_weight_of(node: Node) -> Value | None:
    """If the node multiplies a few float32 rows by an int8 weight that was cast and transposed, return that weight."""
    if node.op is not aten.mm.default or node.values[0].type[1:] != (torch.float32, torch.device("cpu")):
        return None
    rows, weight = node.operands
    steps = []
    while weight.node is not None and weight.node.op in (aten._to_copy.default, aten.permute.default):
        steps.append(weight.node.op)
        weight = weight.node.operands[0]
    is_transposed = steps.count(aten.permute.default) == 1 and weight.shape == node.operands[1].shape[::-1]
    is_suitable = is_transposed and len(steps) == 2 and weight.type[1:] == (torch.int8, rows.device)
    return weight if is_suitable and rows.shape[0] <= _MOST_STREAMING_ROWS else None


def product_by_int8(rows: Tensor, weight: Tensor) -> Tensor:
    """Multiply by a transposed int8 weight, without making a float copy of it."""
    result: Tensor = torch.ops.shardwise.few_rows.default(rows, weight.t())
    return result


def _single_row_product(a: Tensor, b: Tensor) -> Tensor:
    """Multiply one row by a transposed weight, in plain loops for Inductor, which read it faster than BLAS does.

    A core reads several distant runs of memory faster than one, and Inductor fuses equal parts into one loop.
    Software prefetch adds nothing to that.
    """
    is_long = type(b.numel()) is int and b.numel() >= _FEWEST_STREAMED and b.shape[1] >= _STREAMS
    parts = b.t().split(b.shape[1] // _STREAMS) if is_long else [b.t()]
    return torch.cat([(part * a).sum(1) for part in parts])[None]


def _through_onednn(a: Tensor, b: Tensor) -> Tensor:
    result: Tensor = torch.ops.shardwise.product.default(a.contiguous(), b)
    return result
