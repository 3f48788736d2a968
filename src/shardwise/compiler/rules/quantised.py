"""Rules and rewrites for bitsandbytes' operators, and for torch's int8 and float8 products.

A quantised weight has one scale for each block of elements, and the factors keep each block on one rank with its scale.
bitsandbytes' rules are registered by name, so the library need not be imported.
"""

import math
from typing import Any

import torch
from torch import Tensor

from shardwise.compiler.rules.rule import WHOLE, Rule, equation, letters, rewrite, rule
from shardwise.compiler.rules.shard import Shard
from shardwise.ir.graph import Value
from shardwise.ir.kernels.pure_calls import parse_call, pure_call

aten, bnb = torch.ops.aten, torch.ops.bitsandbytes

_OVER_127_SQUARED = 6.200124e-05  # As the library rounds it.
_NESTED_BLOCK = 256  # How many 8-bit scales share one scale of their own.


@rewrite("bitsandbytes.dequantize_blockwise.default")
def _dequantize_blockwise(codes: Tensor, scales: Tensor, table: Tensor, block: int, dtype: torch.dtype) -> Tensor:
    """Write it as two lookups, which can follow any split of the codes.

    It serves a weight's quantised scales, whose number need not divide into blocks or among the ranks.
    """
    blocks = torch.arange(codes.numel(), device=codes.device).reshape(codes.shape) // block
    return (table[codes.long()] * scales[blocks]).to(dtype)


def _packed_term(packed: Value, block: int, shape: list[int]) -> tuple[str, dict[str, int]] | None:
    """Return the term of a 4-bit weight's packed bytes and its factors' sizes, or None if blocks cross rows.

    The factors are the weight's rows, `n`, and the blocks of each row, `k`.
    """
    if len(shape) != 2 or shape[1] % block or tuple(packed.shape[1:]) != (1,):
        return None
    return "(nk_)_", {"n": shape[0], "k": shape[1] // block}


def _local_weight_shape(shard: Shard, block: int) -> list[int]:
    return [shard.size("n"), shard.size("k") * block]


@rule("bitsandbytes.dequantize_4bit.default")
def _dequantize_4bit(
    packed: Value, scales: Value, block: int, kind: str, shape: list[int], dtype: torch.dtype
) -> Rule | None:
    if (found := _packed_term(packed, block, shape)) is None:
        return None
    term, sizes = found

    def local(shard: Shard, packed: Tensor, scales: Tensor, *_: object) -> Any:
        return bnb.dequantize_4bit.default(packed, scales, block, kind, _local_weight_shape(shard, block), dtype)

    return Rule(f"{term},(nk)->n(k_)", sizes=sizes, local=local, fill=None)


@rewrite("bitsandbytes.gemm_4bit.default")
def _gemm_4bit_in_steps(
    rows: Tensor,
    packed: Tensor,
    shape: list[int],
    scales: Tensor,
    block: int,
    kind: str,
    bias: Tensor | None = None,
    codes: Tensor | None = None,
    table: Tensor | None = None,
    offset: Tensor | None = None,
) -> Any:
    """Dequantise nested scales first, and add the bias last, since the product may be a partial sum.

    Only a GPU has a fused kernel for the product. On the CPU the weight is dequantised too.
    """
    if codes is not None:
        scales = bnb.dequantize_blockwise.default(codes, scales, table, _NESTED_BLOCK, torch.float32) + offset
    matrix = rows.reshape(-1, rows.shape[-1])
    if rows.is_cpu:
        product = matrix @ bnb.dequantize_4bit.default(packed, scales, block, kind, shape, rows.dtype).T
    else:
        product = bnb.gemm_4bit.default(matrix, packed, shape, scales, block, kind)
    product = product.reshape(*rows.shape[:-1], shape[0])
    return product if bias is None else product + bias


@rule("bitsandbytes.gemm_4bit.default")
def _gemm_4bit(rows: Value, packed: Value, shape: list[int], scales: Value, block: int, kind: str, *_: object) -> Rule:
    flops = 2 * rows.numel() * shape[0]
    if (found := _packed_term(packed, block, shape)) is None:
        return Rule(f"m_,{WHOLE * packed.ndim},_->m_", flops=flops)
    term, sizes = found

    def local(shard: Shard, rows: Tensor, packed: Tensor, _: object, scales: Tensor, *__: object) -> Any:
        return bnb.gemm_4bit.default(rows, packed, _local_weight_shape(shard, block), scales, block, kind)

    return Rule(f"m(k_),{term},(nk)->mn", sizes=sizes, local=local, flops=flops, fill=None)


@rule("bitsandbytes.int8_vectorwise_quant.default")
def _quantise_rows(rows: Value, threshold: float = 0.0) -> Rule | None:
    if threshold:  # Which columns are outliers depends on all rows.
        return None
    leading = letters(rows.ndim - 1)
    return Rule(f"{leading}_->{leading}_,({leading})", fill=1)


@rewrite("bitsandbytes.int8_scaled_mm.default")
def _int8_product_in_floats(
    rows: Tensor,
    weight: Tensor,
    row_scales: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """On the CPU, write it as a product of floats, since the back end has a kernel for one with int8 weights."""
    if not rows.is_cpu or rows.ndim != 2:
        return NotImplemented
    product = (rows.float() @ weight.T.float()) * (row_scales[:, None] * weight_scales) * _OVER_127_SQUARED
    return (product if bias is None else product + bias).to(dtype or torch.float16)


@rule("bitsandbytes.int8_scaled_mm.default")
def _int8_product(
    rows: Value,
    weight: Value,
    row_scales: Value,
    weight_scales: Value,
    bias: Value | None = None,
    dtype: torch.dtype | None = None,
) -> Rule | None:
    """The summed dimension stays whole, since the kernel rounds each sum as it scales it."""
    if rows.ndim != 2:
        return None
    operands = ["m_", "n_", "m", "n"] + ([] if bias is None else ["n"])
    return Rule(equation(operands, ["mn"]), flops=2 * rows.numel() * weight.shape[0], fill=None)


@rule(pure_call)
def _pure_call(operands: list[Value], call: str) -> Rule:
    """The call brings its own equation."""
    return Rule(parse_call(call)["equation"])


@rule(aten._int_mm.default)
def _integer_product(a: Value, b: Value) -> Rule | None:
    """The GPU's kernel needs over 16 rows, so those stay whole there. The other sizes split in multiples of 8."""
    flops = 2 * a.numel() * b.shape[1]
    if a.device.type == "cpu":
        return Rule("mk,kn->mn", flops=flops, fill=None)
    sizes = {"k": a.shape[1] // 8, "n": b.shape[1] // 8}
    return Rule("_(k_),(k_)(n_)->_(n_)", sizes=sizes, flops=flops, fill=None)


@rule(aten._scaled_mm.default)
def _float8_product(a: Value, b: Value, scale_a: Value, scale_b: Value, *others: Any, **options: Any) -> Rule | None:
    """Split a product that has one scale for each tensor, or for each row and column.

    The kernel needs both sizes of `b` to be multiples of 16.
    """
    has_more = any(isinstance(x, Value) for x in [*others, *options.values()])
    if has_more or a.shape[1] % 16 or b.shape[1] % 16:
        return None
    if math.prod(scale_a.shape) == math.prod(scale_b.shape) == 1:
        scales = [WHOLE * scale_a.ndim, WHOLE * scale_b.ndim]
    elif (scale_a.shape, scale_b.shape) == ((a.shape[0], 1), (1, b.shape[1])):
        scales = ["m_", "_(n_)"]
    else:
        return None
    sizes = {"k": a.shape[1] // 16, "n": b.shape[1] // 16}
    flops = 2 * a.numel() * b.shape[1]
    return Rule(equation(["m(k_)", "(k_)(n_)", *scales], ["m(n_)"]), sizes=sizes, flops=flops, fill=None)
