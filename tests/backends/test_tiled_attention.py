"""Our CPU kernel for attention gives the results and gradients of ATen's."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from plans import FREE_LINKS, program_of
from torch.testing import assert_close

import shardwise as sw
from shardwise.backends import inductor
from shardwise.backends.cpu.choice import Kernels
from shardwise.compiler import compilation

aten, ours = torch.ops.aten, torch.ops.shardwise
FORMS = [lambda x: x, lambda x: x.transpose(1, 2).contiguous().transpose(1, 2), lambda x: x.mT.contiguous().mT]
TILED = Kernels(tiles_attention=True)


def masks(queries, keys):
    holes = torch.zeros(2, 1, queries, keys).masked_fill(torch.rand(2, 1, queries, keys) < 0.4, -torch.inf)
    holes[0, 0, 0] = -torch.inf  # A query that sees no key.
    return [None, holes, torch.randn(1, 4, 1, keys), torch.randn(keys, queries).t(), torch.randn(queries, 1)]


def in_double(gradient, query, key, value, mask, is_causal, scale):
    gradient, query, key, value = (x.double().contiguous() for x in (gradient, query, key, value))
    mask = None if mask is None else mask.double().expand(*query.shape[:3], key.shape[2]).contiguous()
    options = {"is_causal": is_causal, "attn_mask": mask, "scale": scale}
    found = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, **options)
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return [x.float() for x in (*found, *backward(gradient, query, key, value, *found, 0.0, **options))]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("queries", "keys", "width"), [(1, 1, 1), (24, 16, 16), (25, 70, 20), (67, 9, 64), (50, 50, 7)]
)
def test_it_gives_atens_results_and_gradients(threads, queries, keys, width, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    torch.manual_seed(0)
    for form, key_heads, is_causal, mask in itertools.product(FORMS, [4, 2], [False, True], masks(queries, keys)):
        gradient, query = (form(torch.randn(2, 4, queries, width)) for _ in range(2))
        key, value = (form(torch.randn(2, key_heads, keys, width)) for _ in range(2))
        rest = mask, is_causal, 0.3 if is_causal else None
        found = ours.tiled_attention(query, key, value, *rest)
        gradients = ours.tiled_attention_backward(gradient, query, key, value, *found, *rest)
        assert_close([*found, *gradients], in_double(gradient, query, key, value, *rest), rtol=1e-5, atol=2e-5)


def test_scores_far_apart_and_values_that_are_not_numbers():
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 1, 2, 30, 8)
    assert_close(
        ours.tiled_attention(query, key, value, None, False, 1e4)[0],
        F.scaled_dot_product_attention(query, key, value, scale=1e4),
    )
    query[0, 0, 3, 0] = torch.nan
    spoilt = ours.tiled_attention(query, key, value, None, True, None)[0].isnan().any(-1)
    assert spoilt.nonzero().tolist() == [[0, 0, 3]]


def attention_step(query, key, value, mask):
    causal = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    masked = F.scaled_dot_product_attention(query, key, value, mask, scale=0.2, enable_gqa=True)
    return causal, *torch.autograd.grad((causal * masked).sum(), (query, key, value))


def operands(length):
    return *(torch.randn(2, heads, length, 16, requires_grad=True) for heads in (4, 2, 2)), torch.rand(
        length, length
    ) < 0.7


@pytest.mark.full
def test_a_step_calls_it_at_any_length(monkeypatch):
    monkeypatch.setattr(compilation, "fastest_kernels", lambda: TILED)
    step = sw.compile(attention_step, 1, hardware=FREE_LINKS)
    source = inductor.generated_code(program_of(step, *operands(40)).graph, False, TILED).source
    assert source.count("= shardwise_tiled_attention_default(") == 2
    assert source.count("= shardwise_tiled_attention_backward_default(") == 2
    for length in (40, 33, 3):
        given = operands(length)
        assert_close(step(*given), attention_step(*given), rtol=1e-5, atol=2e-5)
