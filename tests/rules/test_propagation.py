import pytest
import torch

from shardwise.compiler.rules.factors import Factors, rule_of
from shardwise.compiler.rules.propagation import DimCut, to_factor, to_tensors
from shardwise.ir.builder import trace
from shardwise.ir.graph import TensorType, Value


def factors_for(function, *shapes):
    operands = [Value(TensorType(shape, torch.float32, torch.device("cpu"))) for shape in shapes]
    (node,) = trace(function, operands, {})[0].nodes
    return Factors(node, rule_of(node))


@pytest.mark.parametrize("place", [0, 1])
def test_a_cut_by_heads_crosses_a_reshape_in_both_directions(place):
    factors = factors_for(lambda x: x.reshape(5, 3, 4, 8), (5, 96))
    cuts = [(0, DimCut(1, outer=3, unit=8)), (1, DimCut(2))]
    assert to_tensors(factors, to_factor(factors, *cuts[place])) == cuts


def test_a_cut_of_a_summed_dimension_reaches_only_the_other_operand():
    factors = factors_for(torch.mm, (4, 6), (6, 2))
    assert to_tensors(factors, to_factor(factors, 0, DimCut(1))) == [(0, DimCut(1)), (1, DimCut(0))]


def test_a_cut_stops_at_a_dimension_that_stays_whole():
    assert to_factor(factors_for(lambda x: x.cumsum(1), (4, 6)), 0, DimCut(1)) is None
