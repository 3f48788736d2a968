"""Every strategy of the rules for fused attention, against the whole operator."""

from unittest import mock

import pytest
import torch
from rules.calls import floats, with_gradients
from rules.strategies import strategies_tried
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.attention.varlen import varlen_attn

import shardwise as sw
from shardwise.ir.kernels import flex


def with_a_bias(query, key, value, slopes):
    return flex_attention(query, key, value, lambda score, row, head, q, k: score + slopes[head] * (k - q))


def packed(query, key, value, bounds):
    return varlen_attn(query, key, value, bounds, bounds, 4, 4)


BOUNDS = torch.tensor([0, 3, 7], dtype=torch.int32)
ATTENTION_CALLS = {
    "_flex_attention": (with_gradients(with_a_bias), *(floats(5, 4, 7, 16) for _ in range(3)), floats(4)),
    "_varlen_attention": (with_gradients(packed), *(floats(7, 4, 16).half() for _ in range(3)), BOUNDS),
}


@pytest.mark.full
@pytest.mark.skipif(bool(torch.version.cuda), reason="only the CPU build of torch can imitate GPUs")
@pytest.mark.parametrize("name", ATTENTION_CALLS)
def test_every_strategy_of_attention_gives_the_whole_result(gpu_ranks, name):
    function, *args = ATTENTION_CALLS[name]

    def run():
        # The fused kernel needs a real GPU. The unfused one takes the same arguments.
        with mock.patch.object(flex, "has_triton", lambda: False):
            return strategies_tried(name, function, *(x.to(sw.device()) for x in args))

    tried = gpu_ranks(run)[0]
    assert any("backward" in strategy and "split and padded" in strategy for strategy in tried)
