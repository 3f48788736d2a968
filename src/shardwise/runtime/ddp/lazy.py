"""An output of a wrapped module that is computed only when something first reads it.

Training often ignores a large output, such as the logits beside a loss. The program then gives a smaller tensor, and a
*recipe* graph says how to compute the output from that. The front end's `lazy_outputs.py` chooses such outputs.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.subclass import new_wrapper
from shardwise._torch.tracing import schema_of
from shardwise.ir.execute import plain_operators
from shardwise.ir.graph import Graph
from shardwise.ir.interpret import interpret
from shardwise.ir.layout.sizes import Sizes, at
from shardwise.tensor.base import DistributedTensorBase
from shardwise.tensor.gather import is_split, whole
from shardwise.trees import map_leaves


def lazy_output(recipe: Graph, source: Tensor, state: list[Tensor], sizes: Sizes) -> Tensor:
    """Return a tensor that runs `recipe` on `source` and `state` when it is first read.

    It keeps copies of this rank's parts of `state`, since the optimizer may have stepped by then.
    """
    inputs = [source, *(tensor.detach().clone() for tensor in state)]
    (value,) = recipe.outputs
    return LazyTensor(cache(partial(_compute, recipe, inputs, sizes)), at(value.shape, sizes), value.type)


def _compute(recipe: Graph, inputs: list[Tensor], sizes: Sizes) -> Tensor:
    with plain_operators(), torch.inference_mode(inputs[0].is_inference()):
        wholes = [whole(tensor) if is_split(tensor) else tensor for tensor in inputs]
        tensors = dict(zip(recipe.inputs, wholes, strict=True)) | recipe.constants
        interpret(recipe.nodes, tensors, sizes)
        inputs.clear()
        return tensors[recipe.outputs[0]].contiguous().detach()


class LazyTensor(DistributedTensorBase):
    """A tensor whose values `plain()` computes. Every operator but `detach` gets that plain tensor in its place."""

    plain: Callable[[], Tensor]

    @staticmethod
    def __new__(cls: Any, plain: Callable[[], Tensor], shape: Any, like: Any) -> "LazyTensor":
        tensor: LazyTensor = new_wrapper(cls, shape, like)
        tensor.plain = plain
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.aten.detach.default:
            return LazyTensor(args[0].plain, args[0].shape, args[0])
        plain_args, plain_kwargs = map_leaves((args, kwargs or {}), LazyTensor, lambda tensor: tensor.plain().detach())
        result = op(*plain_args, **plain_kwargs)
        is_in_place = schema_of(op).is_mutating and result is plain_args[0]
        return args[0] if is_in_place else result

    def raw(self, what: str) -> Tensor:
        return self.plain().detach().requires_grad_(self.requires_grad)

    def memory(self) -> Tensor:
        return self.plain()

    def tolist(self) -> Any:
        return self.plain().tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.plain().clone().requires_grad_(self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.view_as(self))
