"""Operators that do the same to each of a batch of matrices or vectors: factorisations, solvers and searches."""

import math
from typing import Any

import torch
from torch import Tensor

from shardwise.compiler.rules.rule import WHOLE, Rule, aligned, equation, letters, node_rule, rewrite, rule
from shardwise.ir.functional import named_overloads
from shardwise.ir.graph import Node, Value

aten = torch.ops.aten

# For each tensor of a call, how many of its last dimensions make one item of the batch.
_ITEM_DIMENSIONS = {
    "2->2": "cholesky_inverse linalg_matrix_exp",
    "2->21": "geqrf",
    "2->20": "linalg_cholesky_ex linalg_inv_ex",
    "2->22": "linalg_qr",
    "2->12": "_linalg_eigh linalg_eig",
    "2->1": "_linalg_eigvals",
    "2->021": "_linalg_det",
    "2->0021": "_linalg_slogdet",
    "2->210": "linalg_lu_factor_ex linalg_ldl_factor_ex",
    "2->212": "_linalg_svd",
    "2->222": "linalg_lu",
    "200->2": "linalg_pinv",
    "21->2": "linalg_householder_product",
    "21->222": "lu_unpack",
    "212->2": "linalg_lu_solve linalg_ldl_solve ormqr",
    "22->2": "cholesky_solve linalg_solve_triangular",
    "22->22": "triangular_solve",
}


def _batched(node: Node, operand_items: str, result_items: str) -> Rule | None:
    sides = [
        [(value, int(item)) for value, item in zip(values, items, strict=False) if value is not None]
        for values, items in ((node.operands, operand_items), (node.results, result_items))
    ]
    batch = letters(max(value.ndim - item for value, item in sides[0]))

    def term(value: Value, item: int) -> str:
        return aligned(batch, value.ndim - item) + WHOLE * item

    # A result that does not span the batch, as the factors of a broadcast matrix do not, is not a sum over it.
    batches = [(1,) * (len(batch) - value.ndim + item) + value.shape[: value.ndim - item] for value, item in sides[0]]
    spanned = tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*batches, strict=True))
    if any(value.numel() and value.shape[: value.ndim - item] != spanned for value, item in sides[1]):
        return None
    rows, columns = node.operands[0].shape[-2:]
    operands = [term(value, item) for value, item in sides[0]]
    results = [term(value, item) if value.numel() else "*" for value, item in sides[1]]  # One not asked for is empty.
    # Ones are valid pivots, and make a triangle that can be inverted.
    return Rule(equation(operands, results), flops=math.prod(spanned) * rows * columns * min(rows, columns), fill=1)


def _register(items: str, names: str) -> None:
    @node_rule(*named_overloads(names))
    def batched(node: Node) -> Rule | None:
        return _batched(node, *items.split("->"))


for _items, _names in _ITEM_DIMENSIONS.items():
    _register(_items, _names)


@rewrite("aten.cholesky.default")  # By name, since newer releases lack it.
def _cholesky(matrices: Tensor, upper: bool = False) -> Tensor:
    """The old form raises inside its kernel, where padding would upset it."""
    return torch.linalg.cholesky(matrices, upper=upper)


@rewrite(aten._linalg_solve_ex.default)
def _solve_for_matrices(a: Tensor, b: Tensor, **options: Any) -> Any:
    """The kernel tells vectors from matrices by comparing sizes, which a split would change."""
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    b = b[..., None] if is_vector else b
    if b.ndim < a.ndim:
        b = b.expand(*a.shape[: a.ndim - b.ndim], *b.shape)
    solution, *factors = aten._linalg_solve_ex(a, b, **options)
    return solution[..., 0] if is_vector else solution, *factors


@node_rule(aten._linalg_solve_ex.default)
def _solve(node: Node) -> Rule | None:
    return _batched(node, "22", "2210")


@rule(aten._fft_c2c.default, aten._fft_r2c.default, aten._fft_c2r.default)
def _fourier(signal: Value, dims: list[int], *_: object) -> Rule:
    term = "".join(WHOLE if dim in dims else letter for dim, letter in enumerate(letters(signal.ndim)))
    return Rule(f"{term}->{term}")


@node_rule(aten._cdist_forward.default, aten._cdist_backward.default)
def _distances(node: Node) -> Rule | None:
    is_backward = len(node.operands) == 4
    first, second = node.operands[is_backward:][:2]
    if first.shape[:-2] != second.shape[:-2]:
        return None
    batch = letters(first.ndim - 2)
    points, pairs = [f"{batch}P{WHOLE}", f"{batch}R{WHOLE}"], f"{batch}PR"
    terms = equation([pairs, *points, pairs], points[:1]) if is_backward else equation(points, [pairs])
    return Rule(terms, flops=2 * first.numel() * second.shape[-2])


@node_rule(aten.searchsorted.Tensor)
def _search_rows(node: Node) -> Rule:
    ordered, values = node.operands[:2]
    term = letters(values.ndim)
    rows = term[: ordered.ndim - 1] + WHOLE
    return Rule(equation([rows, term, rows][: len(node.operands)], [term]))


@rule(aten.bucketize.Tensor, aten.isin.Tensor_Tensor)
def _search_each(values: Value, table: Value, **_: object) -> Rule:
    term = letters(values.ndim)
    return Rule(f"{term},{WHOLE * table.ndim}->{term}")
