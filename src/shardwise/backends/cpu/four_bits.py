"""Unpacking bitsandbytes' 4-bit weights, several times faster than its own kernel does without AVX-512."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from shardwise._torch.inductor import PythonKernels
from shardwise.backends.cpu.building import own_kernel
from shardwise.ir.graph import Node

_OPERATOR = "bitsandbytes.dequantize_4bit.default"


@functools.cache
def _values_of_each_byte(kind: str) -> Tensor:
    """A [256, 2] table of the two numbers that each byte stands for, from bitsandbytes' own kernel."""
    every_byte = torch.arange(256, device="cpu").to(torch.uint8)
    one = torch.ones(1, dtype=torch.float32, device="cpu")
    values: Tensor = torch.ops.bitsandbytes.dequantize_4bit(
        every_byte[:, None], one, 512, kind, [256, 2], torch.float32
    )
    return values


def _unpacked(packed: Tensor, scales: Tensor, block: int, kind: str, shape: list[int]) -> Tensor:
    out = scales.new_empty(shape)
    own_kernel("four_bits")(
        packed, scales, _values_of_each_byte(kind), out, len(scales), block, torch.get_num_threads()
    )
    return out


_library = torch.library.Library("shardwise", "FRAGMENT")
_library.define(
    "unpacked(Tensor packed, Tensor scales, int block, str kind, int[] shape) -> Tensor",
    tags=(torch.Tag.needs_exact_strides,),
)
_library.impl("unpacked", _unpacked, "CompositeExplicitAutograd")
torch.library.register_fake("shardwise::unpacked", lambda _, scales, *rest: scales.new_empty(rest[-1]), lib=_library)
PYTHON_KERNELS: PythonKernels = {torch.ops.shardwise.unpacked.default: _unpacked}


def unpacking_kernel(node: Node) -> Callable[..., Tensor] | None:
    """If the node is a 4-bit dequantisation that our kernel can do, return a function for Inductor that calls that."""
    if str(node.op) != _OPERATOR:
        return None
    packed, scales = node.operands
    result = node.values[0]
    block = node.args[2]
    is_plain = result.device.type == "cpu" and result.dtype == scales.dtype == torch.float32
    is_in_whole_blocks = packed.dtype == torch.uint8 and 2 * packed.numel() == result.numel() == scales.numel() * block
    return _through_our_kernel if is_plain and is_in_whole_blocks and scales.ndim == 1 else None


def _through_our_kernel(packed: Tensor, scales: Tensor, block: int, kind: str, shape: list[int], _: object) -> Tensor:
    result: Tensor = torch.ops.shardwise.unpacked.default(packed.contiguous(), scales.contiguous(), block, kind, shape)
    return result
