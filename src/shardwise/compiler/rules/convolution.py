"""Rules for convolutions, and for pooling, padding and resampling, which treat each sample and channel apart.

Samples and channels may be split. The spatial dimensions of an image stay whole.
"""

import math
from typing import Any

import torch
from torch import Tensor

from shardwise.compiler.rules.rule import WHOLE, Rule, equation, equation_for, named_arguments, node_rule, rewrite
from shardwise.compiler.rules.shard import Shard
from shardwise.ir.functional import named_overloads
from shardwise.ir.graph import Node, Value

aten = torch.ops.aten


@rewrite(aten.convolution.default)
def _add_bias_separately(tensor: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    """Take the bias out, so that it is added only once when the convolution is a partial sum."""
    result = aten.convolution(tensor, weight, None, *options)
    return result if bias is None else result + bias.reshape(-1, *[1] * (tensor.ndim - 2))


@rewrite(aten.convolution_backward.default)
def _sum_bias_gradient_separately(grad: Tensor, tensor: Tensor, weight: Tensor, _: object, *options: Any) -> Any:
    *options, wanted = options  # type: ignore[assignment]
    grads = aten.convolution_backward(grad, tensor, weight, None, *options, [*wanted[:2], False])
    return (*grads[:2], grad.sum([0, *range(2, grad.ndim)]) if wanted[2] else None)


@node_rule(aten.convolution.default, aten.convolution_backward.default)
def _convolution(node: Node) -> Rule:
    """Split by sample `n`, and by input channel `i` and output channel `o`, or by group `g` if there are groups."""
    given = named_arguments(node)
    groups, weight = given["groups"], given["weight"]
    is_backward = "output_mask" in given
    space = WHOLE * (weight.ndim - 2)
    if groups > 1:
        source = result = f"n(g{WHOLE}){space}"
        kernel = f"(g{WHOLE}){WHOLE}{space}"
    else:
        source, result = f"ni{space}", f"no{space}"
        kernel = f"io{space}" if given["transposed"] else f"oi{space}"
    output: Value = given["grad_output"] if is_backward else node.values[0]
    swept = given["input"] if given["transposed"] else output
    flops = 2 * swept.numel() * math.prod(weight.shape[1:]) * len(node.values)

    def local(shard: Shard, *args: Any) -> Any:
        local_args = list(args)
        local_args[-2 if is_backward else -1] = shard.size("g", groups)  # The `groups` argument.
        return node.op(*local_args)

    if is_backward:
        grads = [term for term, value in zip((source, kernel), node.results, strict=False) if value is not None]
        terms = equation([result, source, kernel], grads)
    else:
        terms = equation([source, kernel], [result])
    return Rule(terms, sizes={"g": groups}, flops=flops, local=local if groups > 1 else None, fill=None)


_PER_CHANNEL = (
    "avg_pool{0}d _adaptive_avg_pool{0}d adaptive_max_pool{0}d max_pool{0}d_with_indices fractional_max_pool{0}d "
    "reflection_pad{0}d replication_pad{0}d upsample_nearest{0}d _upsample_nearest_exact{0}d upsample_linear{0}d "
    "upsample_bilinear{0}d upsample_bicubic{0}d upsample_trilinear{0}d _upsample_bilinear{0}d_aa "
    "_upsample_bicubic{0}d_aa _upsample_lanczos{0}d_aa"
)


def _register_per_channel(spatial: int) -> None:
    """Register the rule of the `_PER_CHANNEL` operators that have so many spatial dimensions, and their backwards."""
    names = " ".join(f"{name} {name}_backward" for name in _PER_CHANNEL.format(spatial).split())

    @node_rule(*named_overloads(names))
    def per_channel(node: Node) -> Rule | None:
        kept = "nc"[: node.operands[0].ndim - spatial]
        given = named_arguments(node)
        if "random_samples" in given and (len(kept) < 2 or given["random_samples"].shape[:2] != node.args[0].shape[:2]):
            return None

        def with_local_input_size(
            shard: Shard, grad: Tensor, output_size: list[int], _: list[int], *options: Any
        ) -> Any:
            return node.op(grad, output_size, shard.shape, *options)

        terms = equation_for(node, lambda value: kept.ljust(value.ndim, WHOLE))
        return Rule(terms, local=with_local_input_size if "input_size" in given else None)


for _spatial in (1, 2, 3):
    _register_per_channel(_spatial)


@node_rule(*named_overloads("grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward"))
def _sample_at_points(node: Node) -> Rule:
    """The image's spatial dimensions stay whole, but the grid of points may be split along any of its own."""
    space = node.operands[0].ndim - 2
    image, grid, sampled = "nc" + WHOLE * space, f"n{'xyz'[:space]}{WHOLE}", f"nc{'xyz'[:space]}"
    if len(node.operands) == 2:
        return Rule(equation([image, grid], [sampled]))
    grads = [term for term, value in zip((image, grid), node.results, strict=True) if value is not None]
    return Rule(equation([sampled, image, grid], grads))
