"""Convolutions, and other operators that treat each sample and channel apart."""

import math
from typing import Any

import torch
from torch import Tensor

from shardwise.graph.functional import named_overloads
from shardwise.graph.ir import Node, Value
from shardwise.rules.rule import WHOLE, Rule, equation, named_arguments, node_rule, rewrite
from shardwise.rules.shard import Shard

aten = torch.ops.aten


@rewrite(aten.convolution.default)
def _bias_apart(tensor: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    result = aten.convolution(tensor, weight, None, *options)
    return result if bias is None else result + bias.reshape(-1, *[1] * (tensor.ndim - 2))


@rewrite(aten.convolution_backward.default)
def _bias_gradient_apart(grad: Tensor, tensor: Tensor, weight: Tensor, _: Any, *options: Any) -> Any:
    *options, wanted = options  # type: ignore[assignment]
    grads = aten.convolution_backward(grad, tensor, weight, None, *options, [*wanted[:2], False])
    return (*grads[:2], grad.sum([0, *range(2, grad.ndim)]) if wanted[2] else None)


@node_rule(aten.convolution.default, aten.convolution_backward.default)
def _convolution(node: Node) -> Rule:
    given = named_arguments(node)
    groups, weight, is_backward = given["groups"], given["weight"], "output_mask" in given
    space = WHOLE * (weight.ndim - 2)
    if groups > 1:
        source = result = f"n(g{WHOLE}){space}"
        kernel = f"(g{WHOLE}){WHOLE}{space}"
    else:
        source, result, kernel = f"ni{space}", f"no{space}", ("io" if given["transposed"] else "oi") + space
    output: Value = given["grad_output"] if is_backward else node.values[0]
    swept = given["input"] if given["transposed"] else output
    flops = 2 * swept.numel() * math.prod(weight.shape[1:]) * len(node.values)

    def local(shard: Shard, *args: Any) -> Any:
        at = -2 if is_backward else -1
        return node.op(*args[:at], shard.size("g", groups), *args[len(args) + at + 1 :])

    if is_backward:
        grads = [term for term, value in zip((source, kernel), node.results, strict=False) if value is not None]
        terms = equation([result, source, kernel], grads)
    else:
        terms = equation([source, kernel], [result])
    return Rule(terms, sizes={"g": groups}, flops=flops, local=local if groups > 1 else None, fill=None)


_PER_CHANNEL = "avg_pool{0}d _adaptive_avg_pool{0}d adaptive_max_pool{0}d reflection_pad{0}d replication_pad{0}d"


def _per_channel(spatial: int) -> None:
    names = _PER_CHANNEL.format(spatial).split()
    names += [f"{name}_backward" for name in names]
    names += [f"max_pool{spatial}d_with_indices", f"max_pool{spatial}d_with_indices_backward"]

    @node_rule(*named_overloads(" ".join(names)))
    def per_channel(node: Node) -> Rule:
        term = "nc"[: node.operands[0].ndim - spatial] + WHOLE * spatial
        return Rule(equation([term] * len(node.operands), [term] * len(node.values)))


for _spatial in (1, 2, 3):
    _per_channel(_spatial)
