"""Attention for a single query becomes plain loops on the CPU, and gives what ATen's kernel does."""

import pytest
import torch
import torch.nn.functional as F
from plans import FREE_LINKS, program_of
from torch.testing import assert_close

import shardwise as sw
from shardwise.backends import inductor
from shardwise.backends.cpu.attention import few_queries

STOCK = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
HIDDEN = torch.tensor([[0, -torch.inf, 1, 0, -torch.inf], [-torch.inf] * 5]).reshape(2, 1, 1, 5)


@pytest.mark.parametrize("key_heads", [4, 2])
@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True}, {"scale": 3.0}, {"attn_mask": HIDDEN}, {"attn_mask": HIDDEN[0, 0]}]
)
def test_one_query_gives_what_the_stock_kernel_does(key_heads, options):
    query, (key, value) = torch.randn(2, 4, 1, 8), torch.randn(2, 2, key_heads, 5, 8)
    assert_close(few_queries(query, key, value, **options), STOCK(query, key, value, **options))


@pytest.mark.full
def test_only_one_query_becomes_loops():
    def function(query, key):
        return [F.scaled_dot_product_attention(each, key, key, HIDDEN) for each in (query, query[:, :, :1])]

    args = torch.randn(2, 4, 3, 8), torch.randn(2, 4, 5, 8)
    step = sw.compile(function, 1, hardware=FREE_LINKS)
    assert_close(step(*args), function(*args))
    source = inductor.generated_code(program_of(step, *args).graph, False).source
    assert source.count("= torch.ops.aten._scaled_dot_product") == 1
