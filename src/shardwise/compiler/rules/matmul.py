"""Rules for matrix products, and rewrites of the other products into `mm` and `bmm`."""

from typing import Any

import torch
from torch import Tensor

from shardwise.compiler.rules.rule import Rule, equation, letters, replace_at, rewrite, rule
from shardwise.ir.graph import Value

aten = torch.ops.aten


@rule(aten.mm.default)
def _mm(a: Value, b: Value) -> Rule:
    return Rule("mk,kn->mn", flops=2 * a.numel() * b.shape[-1], fill=None)


@rule(aten.bmm.default)
def _bmm(a: Value, b: Value) -> Rule:
    return Rule("bmk,bkn->bmn", flops=2 * a.numel() * b.shape[-1], fill=None)


@rewrite(aten.mv.default)
def _mv(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix @ vector[:, None])[:, 0]


@rewrite(aten.dot.default)
def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a[None] @ b[:, None]).reshape(())


@rewrite(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
def _add_product(bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """Add the bias in a separate operator, so that it is added only once when the product is a partial sum."""
    product = a @ b if alpha == 1 else (a @ b) * alpha
    if beta == 0:
        return product
    return product + (bias if beta == 1 else bias * beta)


@rewrite(aten.addbmm.default)
def _add_summed_products(bias: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
    return _add_product(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales)


@rewrite(aten._trilinear.default)
def _trilinear(a: Tensor, b: Tensor, c: Tensor, *dims: Any) -> Any:
    """Write it as an einsum. `dims` lists the dimensions that each operand lacks, and then those that are summed."""
    term = letters(a.ndim + len(dims[0]))
    *operands, result = (replace_at(term, lacked, "") for lacked in dims[:4])
    return torch.einsum(equation(operands, [result]), a, b, c)


@rule("transformers.grouped_mm_fallback.default")
def _grouped_mm(rows: Value, weights: Value, offsets: Value) -> Rule:
    """Each run of rows is multiplied by its own expert's weight. The runs' ends are data, so the rows stay whole."""
    return Rule("_k,_kn,_->_n", flops=2 * rows.numel() * weights.shape[-1])


@rule("transformers.grouped_mm_fallback_backward.default")
def _grouped_mm_backward(rows: Value, weights: Value, offsets: Value, grad: Value) -> Rule:
    return Rule("_k,_kn,_,_n->_k,_kn", flops=4 * rows.numel() * weights.shape[-1])


@rule(aten._grouped_mm.default)
def _native_grouped_mm(
    a: Value, b: Value, offs: Value | None = None, bias: Value | None = None, *_: object
) -> Rule | None:
    """The kernel wants rows aligned to 16 bytes, so dimensions are split in runs of 8 elements."""
    terms = {(2, 3): "_(k_),_(k_)(n_),_->_(n_)", (2, 2): "(k_)_,_(n_),_->_(k_)(n_)"}.get((a.ndim, b.ndim))
    inner = a.shape[1 if b.ndim == 3 else 0]
    if terms is None or offs is None or bias is not None or inner % 8 or b.shape[-1] % 8:
        return None
    sizes = {"k": inner // 8, "n": b.shape[-1] // 8}
    return Rule(terms, sizes=sizes, flops=2 * a.numel() * b.shape[-1])
