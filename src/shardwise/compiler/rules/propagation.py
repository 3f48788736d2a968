"""Carrying a cut of one dimension through an operator, to the other dimensions that are the same index.

A cut says how a dimension would be divided, without saying into how many pieces. If the rows of `a` are cut in
`a @ b`, the rule `mk,kn->mn` shows that the cut is one of the factor `m`, and therefore of the result's rows too. So
there are two steps: `to_factor` goes from a tensor to the rule's factor, and `to_tensors` from there to every tensor
that has the factor. Operands and results are treated alike, so a cut travels backward as well as forward.

Three analyses repeat these steps across a graph. Each has its own answer to two cuts that meet at one node:

- `search/cuts.py` keeps both, as candidates for the search.
- `spmd/cutting.py` keeps the one that came through larger tensors, since a loop cuts each node in one way only.
- `compiler/rows.py` keeps both, and also follows the batch through operators at which a cut would stop.
"""

from typing import NamedTuple

from shardwise.compiler.rules.factors import Factors


class DimCut(NamedTuple):
    """A dimension of a tensor, or a factor of a rule, seen as (outer, units, unit) and divided between the units.

    The dimension is `outer` equal blocks, which are all divided alike. Runs of `unit` elements stay together. To cut a
    fused QKV weight by heads, `outer` is 3 and `unit` is the size of a head.
    """

    dim: int  # The index of the dimension, or of the factor.
    outer: int = 1
    unit: int = 1


def to_factor(factors: Factors, place: int, cut: DimCut) -> DimCut | None:
    """Express a cut of one of a node's tensors as a cut of a factor. Return None if the rule does not allow the cut.

    `place` is the tensor's index among the node's operands followed by its results.
    """
    found = factors.factor_of(factors.terms[place][cut.dim], cut.outer, cut.unit)
    return None if found is None else DimCut(*found)


def to_tensors(factors: Factors, cut: DimCut) -> list[tuple[int, DimCut]]:
    """Return the place and the cut of each of a node's tensors that has the factor which `cut` divides."""
    return [
        (place, DimCut(dim, outside * cut.outer, cut.unit * inside))
        for place, dim, outside, inside in factors.occurrences[cut.dim]
    ]
