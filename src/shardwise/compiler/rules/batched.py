"""Rules for operators that treat each matrix or vector of a batch alike: factorisations, solvers and searches.

The batch dimensions may be split. The last dimensions, which make up one item of the batch, stay whole.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.compiler.rules.rule import WHOLE, Rule, aligned, equation, letters, node_rule, rewrite, rule
from shardwise.ir.functional import named_overloads
from shardwise.ir.graph import Node, Value
from shardwise.ir.layout.layout import Shape

aten = torch.ops.aten

# Each digit says how many of the last dimensions of one operand or result make up an item: 2 for a matrix.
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
    """Make the rule of a batched operator from the two sides of a key of `_ITEM_DIMENSIONS`."""
    operands = _batch_shapes(node.operands, operand_items)
    results = _batch_shapes(node.results, result_items)
    ndim = max(len(shape) for _, shape in operands)
    padded = [(1,) * (ndim - len(shape)) + shape for _, shape in operands]
    broadcast = tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*padded, strict=True))
    # A result may lack part of the batch, as the LU factors of a broadcast matrix do. A rule would take it for a sum.
    if any(value.numel() and shape != broadcast for value, shape in results):
        return None

    def term(value: Value, batch_shape: Shape) -> str:
        return aligned(letters(ndim), len(batch_shape)).ljust(value.ndim, WHOLE)

    operand_terms = [term(value, shape) for value, shape in operands]
    result_terms = [term(value, shape) if value.numel() else "*" for value, shape in results]  # Empty if not asked for.
    rows, columns = node.operands[0].shape[-2:]
    flops = math.prod(broadcast) * rows * columns * min(rows, columns)
    # Padding is filled with ones, which are valid pivots and make a triangle that can be inverted.
    return Rule(equation(operand_terms, result_terms), flops=flops, fill=1)


def _batch_shapes(values: Sequence[Value | None], items: str) -> list[tuple[Value, Shape]]:
    """Pair each tensor with the shape of its batch dimensions."""
    pairs = zip(values, items, strict=False)
    return [(value, value.shape[: value.ndim - int(item)]) for value, item in pairs if value is not None]


def _register(items: str, names: str) -> None:
    @node_rule(*named_overloads(names))
    def batched(node: Node) -> Rule | None:
        return _batched(node, *items.split("->"))


for _items, _names in _ITEM_DIMENSIONS.items():
    _register(_items, _names)


@rewrite("aten.cholesky.default")  # By name, since newer releases lack it.
def _cholesky(matrices: Tensor, upper: bool = False) -> Tensor:
    """Use `linalg.cholesky`, whose check is a separate operator. This one's kernel would raise on padding."""
    return torch.linalg.cholesky(matrices, upper=upper)


@rewrite(aten._linalg_solve_ex.default)
def _solve_for_matrices(a: Tensor, b: Tensor, **options: Any) -> Any:
    """Always pass `b` as matrices. The kernel tells vectors from matrices by their sizes, which a split changes."""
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
    first, second = node.operands[1:3] if is_backward else node.operands[:2]
    if first.shape[:-2] != second.shape[:-2]:
        return None
    batch = letters(first.ndim - 2)
    points = [f"{batch}P{WHOLE}", f"{batch}R{WHOLE}"]
    pairs = f"{batch}PR"
    terms = equation([pairs, *points, pairs], points[:1]) if is_backward else equation(points, [pairs])
    return Rule(terms, flops=2 * first.numel() * second.shape[-2])


@node_rule(aten.searchsorted.Tensor)
def _search_rows(node: Node) -> Rule:
    """Each sorted row stays whole, as does its `sorter`, if there is one. The values to look for may be split."""
    ordered, values = node.operands[:2]
    term = letters(values.ndim)
    rows = term[: ordered.ndim - 1] + WHOLE
    return Rule(equation([rows, term, rows][: len(node.operands)], [term]))


@rule(aten.bucketize.Tensor, aten.isin.Tensor_Tensor)
def _search_each(values: Value, table: Value, **_: object) -> Rule:
    term = letters(values.ndim)
    return Rule(f"{term},{WHOLE * table.ndim}->{term}")
