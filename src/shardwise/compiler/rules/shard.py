"""Running one rank's part of an operator.

When a size does not divide among the ranks, the last shards are padded, and padding may hold anything. So before the
operator or its rule's `local` function runs, any padding that could affect the result is filled with a harmless value.
"""

from itertools import zip_longest
from typing import Any

import torch

from shardwise._torch.symbols import traced
from shardwise.compiler.rules.factors import Factors
from shardwise.ir.layout.layout import Layout, Shape, Split
from shardwise.ir.layout.mesh import Axes, Mesh, position, ranks_along
from shardwise.trees import map_leaves

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.bmm.default)
_NEARLY_ALL = 0.9  # If this share of a product's summed dimension is real on every rank, only the rest is masked.


class Shard:
    """What a rule's `local` function may ask about its rank's part. Answers that vary by rank are tensors."""

    def __init__(self, factors: Factors, strategy: Layout, mesh: Mesh, rank: torch.Tensor) -> None:
        self._factors = factors
        self._strategy = strategy
        self._mesh = mesh
        self._rank = rank

    @property
    def shape(self) -> list[int]:
        """The shape of this rank's part of the first result."""
        layout = self._factors.result_layouts(self._strategy)[0]
        return list(traced(layout.local_shape(self._factors.result_shapes[0])))

    def size(self, factor: str, whole: int = 1) -> int:
        """A factor's length on this rank, padding included. A factor of size 1 is not kept, and gives `whole`."""
        index = self._factors.letters.get(factor)
        return traced(whole if index is None else self._strategy.local_shape(self._factors.sizes)[index])

    def whole_size(self, factor: str) -> int:
        """A factor's length in the whole call."""
        return traced(self._factors.sizes[self._factors.letters[factor]])

    def axes(self, factor: str) -> Axes:
        """The mesh axes along which a factor is split."""
        return tuple(axis for split in self._splits(factor) for axis in split.axes)

    def is_split(self, factor: str) -> bool:
        return bool(self._splits(factor))

    def positions(self, factor: str) -> torch.Tensor:
        """For each element of a factor on this rank, its index in the whole. The index of padding can be any number."""
        return self._places(factor)[0]

    def is_real(self, factor: str) -> torch.Tensor:
        """For each element of a factor on this rank, whether it is real and not padding."""
        return self._places(factor)[1]

    def locate(self, factor: str, index: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Translate indices into the whole factor to indices into this rank's part.

        Return those, with 0 for an element that another rank holds, and a mask of the elements that this rank holds.
        """
        here = torch.ones_like(index, dtype=torch.bool)
        for split in self._splits(factor):
            period, inner = traced((split.period(self._factors.sizes), split.inner))
            within = index if split.outer == 1 else index % period
            within = within - position(self._mesh, split.axes, self._rank) * inner
            here = here & (within >= 0) & (within < inner)
            index = within if split.outer == 1 else index // period * inner + within
        return torch.where(here, index, 0), here

    def _places(self, factor: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Return both `positions` and `is_real`. `spmd/positions.py` overrides this."""
        index = self._factors.letters.get(factor)
        if index is None:
            return self._rank.new_zeros(1), self._rank.new_ones(1, dtype=torch.bool)
        return whole_positions(self._strategy, self._factors.sizes, index, self._mesh, self._rank)

    def _splits(self, factor: str) -> list[Split]:
        return [split for split in self._strategy.splits if split.dim == self._factors.letters.get(factor)]


def whole_positions(
    layout: Layout, shape: Shape, dim: int, mesh: Mesh, rank: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each element along `dim` of a rank's shard, return its index in the whole, and whether it is not padding."""
    index = torch.arange(traced(layout.local_shape(shape)[dim]), device=rank.device)
    real = torch.ones_like(index, dtype=torch.bool)
    for split in reversed(layout.splits):
        if split.dim == dim:
            period, inner = traced((split.period(shape), split.inner))
            within = index if split.outer == 1 else index % inner
            within = within + position(mesh, split.axes, rank) * inner
            real = real & (within < period)
            index = within if split.outer == 1 else index // inner * period + within
    return index, real


def fill_padding(
    tensor: torch.Tensor, layout: Layout, shape: Shape, mesh: Mesh, rank: torch.Tensor, fill: float
) -> torch.Tensor:
    """Return a rank's shard with its padding set to `fill`. `shape` is that of the whole tensor."""
    for dim in sorted({split.dim for split in layout.splits if split.is_padded(shape, mesh)}):
        real = whole_positions(layout, shape, dim, mesh, rank)[1].to(tensor.device)
        real = real.reshape(-1, *[1] * (len(shape) - dim - 1))
        tensor = torch.where(real, tensor, torch.full((), fill, dtype=tensor.dtype, device=tensor.device))
    return tensor


def padding_to_fill(factors: Factors, strategy: Layout, mesh: Mesh) -> set[int]:
    """Return the factors whose padding could reach a result or upset the kernel."""
    rule = factors.rule
    padded = {split.dim for split in strategy.splits if split.is_padded(factors.sizes, mesh)}
    padded -= {factors.letters.get(letter) for letter in rule.lookup}
    return padded if rule.fill is not None else padded & set().union(*factors.reduced)


def run_local(
    op: Any,
    factors: Factors,
    strategy: Layout,
    mesh: Mesh,
    rank: torch.Tensor,
    args: Any,
    kwargs: dict[str, Any],
    zero_padded: tuple[bool, ...] = (),
) -> Any:
    """Run an operator on one rank's shards of its operands, under a strategy. The results are that rank's too.

    `zero_padded` says of each operand whether its padding is known to be zero already.
    """
    rule = factors.rule
    filled = padding_to_fill(factors, strategy, mesh)
    shard = Shard(factors, strategy, mesh, rank)
    is_product = op in _PRODUCTS and not rule.local and not any(zero_padded)
    if is_product and filled and (length := _unpadded_length(factors, strategy, mesh)):
        return _product_with_masked_end(op, args[0], args[1], shard.is_real("k")[length:])
    operands = zip_longest(factors.operands, factors.operand_shapes, zero_padded)

    def prepare(tensor: torch.Tensor) -> torch.Tensor:
        term, shape, is_zero = next(operands)
        if not any(filled.intersection(dim) for dim in term):
            return tensor
        if rule.reduce == "sum":
            fill = rule.fill or 0
            if is_zero and fill == 0:
                return tensor
        else:
            fill = extreme_value(tensor.dtype, lowest=rule.reduce == "max")
        return fill_padding(tensor, factors.layout_of(term, strategy), shape, mesh, rank, fill)

    args, kwargs = map_leaves((args, kwargs), torch.Tensor, prepare)
    return rule.local(shard, *args, **kwargs) if rule.local else op(*args, **kwargs)


def _unpadded_length(factors: Factors, strategy: Layout, mesh: Mesh) -> int:
    """Return how much of a product's summed dimension is real on every rank, if that is nearly all; otherwise 0."""
    if list(factors.operands[0][-1]) != [factors.letters.get("k")]:  # The user has replaced the product's rule.
        return 0
    split, *nested = (split for split in strategy.splits if split.dim == factors.letters["k"])
    length = split.period(factors.sizes) - (ranks_along(mesh, split.axes) - 1) * split.inner  # On the last rank.
    is_simple = split.outer == 1 and not nested and type(length) is int
    return length if is_simple and length >= _NEARLY_ALL * split.inner else 0


def _product_with_masked_end(op: Any, a: torch.Tensor, b: torch.Tensor, is_real: torch.Tensor) -> torch.Tensor:
    """Multiply `a` by `b`, masking only the end of the summed dimension, for which `is_real` is given.

    Masking all of both would copy them. For an odd vocabulary, those are the logits and the whole output layer.
    """
    length = a.shape[-1] - len(is_real)
    ends = torch.where(is_real, a[..., length:], 0), torch.where(is_real[:, None], b[..., length:, :], 0)
    product: torch.Tensor = op(a[..., :length], b[..., :length, :]) + op(*ends)
    return product


def extreme_value(dtype: torch.dtype, lowest: bool) -> float:
    """Return a dtype's lowest or highest value, which changes no maximum or no minimum."""
    if dtype == torch.bool:
        return not lowest
    if dtype.is_floating_point:
        return -torch.inf if lowest else torch.inf
    return torch.iinfo(dtype).min if lowest else torch.iinfo(dtype).max
