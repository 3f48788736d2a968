"""Operators that raise for some values of their operands, such as an index that is out of range.

A captured graph keeps them even if nothing uses their results, since eager would raise. Normalising rewrites each into
a run-time check and the operator itself, and then drops the operator if it is unused. So only the check costs time.
"""

import torch

from shardwise.ir.functional import named_overloads
from shardwise.ir.graph import Node

aten = torch.ops.aten

_TAKE_INDICES = named_overloads(
    "embedding gather index index_add index_copy index_fill index_put _index_put_impl index_reduce index_select put "
    "take scatter scatter_add scatter_reduce max_unpool2d max_unpool3d"
)
_TAKE_LABELS = named_overloads("nll_loss_forward nll_loss2d_forward multi_margin_loss multilabel_margin_loss_forward")
_TAKE_PROBABILITIES = {
    aten.binary_cross_entropy.default,
    aten.multinomial.default,
    aten.bernoulli.default,
    aten.bernoulli.Tensor,
}
_TAKE_DEVIATIONS = {aten.normal.float_Tensor, aten.normal.Tensor_Tensor}
_CHECKED = _TAKE_INDICES | _TAKE_LABELS | _TAKE_PROBABILITIES | _TAKE_DEVIATIONS

CHECKED_DIVISIONS = (aten.div.Tensor_mode, aten.floor_divide.default, aten.remainder.Tensor, aten.fmod.Tensor)


def checks_its_operands(node: Node) -> bool:
    """Whether eager looks at the values of this call's operands, and raises if they are invalid."""
    if node.op in CHECKED_DIVISIONS:
        return len(node.operands) == 2 and not node.values[0].dtype.is_floating_point
    return node.op in _CHECKED
