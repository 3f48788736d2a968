"""Our CPU kernels for matrix products are right for any shapes and strides."""

import itertools
import platform

import pytest
import torch
from plans import FREE_LINKS, program_of

import shardwise as sw
from shardwise._torch import onednn
from shardwise.backends import inductor
from shardwise.backends.cpu import building, products, tiled_attention
from shardwise.backends.cpu.choice import Kernels

FORMS = [lambda x: x, lambda x: x.t().contiguous().t(), lambda x: x.repeat(1, 2)[:, ::2], lambda x: x[:1].expand_as(x)]


def whole_numbers(*shape):
    """A random matrix of whole numbers, whose products are exact in any order of summation."""
    return torch.randint(-8, 8, shape).float()


@pytest.mark.skipif(not onednn.is_available(), reason="this torch has no oneDNN")
def test_onednn_reads_any_strides():
    for left, right in itertools.product(FORMS, repeat=2):
        a, b = left(whole_numbers(33, 70)), right(whole_numbers(70, 19))
        result = onednn.product(a, b)
        assert result.is_contiguous() and torch.equal(result, a @ b)


@pytest.mark.parametrize(("fastest", "name"), [("onednn", "product"), ("tiled", "tiled_product")])
def test_each_kernel_gives_the_product(fastest, name):
    def function(x, w):
        hidden = x @ w.t()
        return hidden.t() @ x, x[:1] @ w.repeat(3, 1).t(), x[:1] @ w[:7].t(), x[:2, :2] @ w[:2, :2]

    x, w = whole_numbers(128, 160) // 4, whole_numbers(144, 160) // 4
    graph = program_of(sw.compile(function, 1, hardware=FREE_LINKS), x, w).graph
    kernels = Kernels(fastest)
    source = inductor.generated_code(graph, False, kernels).source
    assert (source.count(f"= shardwise_{name}_default("), source.count("torch.mm(")) == (2, 1)
    results = inductor.compiler(graph, False, kernels)([x, w, torch.tensor(0)])
    torch.testing.assert_close(tuple(results), function(x, w), rtol=0, atol=0)


@pytest.mark.parametrize("threads", [1, 3])
def test_the_tiled_kernel_is_right_at_every_remainder(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    small = itertools.product([0, 1, 5, 6, 7, 13, 145], [0, 1, 3, 16, 37], [1, 15, 16, 65])
    for rows, depth, columns in [*small, (300, 523, 70), (20, 257, 3100), (150, 9, 1030)]:
        for left, right in itertools.product(FORMS, repeat=2):
            a, b = left(whole_numbers(rows, depth)), right(whole_numbers(depth, columns))
            assert torch.equal(torch.ops.shardwise.tiled_product(a, b), a @ b)


def test_the_tiled_kernel_keeps_infinities_in_their_rows_and_columns():
    a, b = whole_numbers(13, 20), whole_numbers(20, 21)
    a[6, 19], b[0, 20] = torch.inf, torch.nan
    torch.testing.assert_close(torch.ops.shardwise.tiled_product(a, b), a @ b, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("threads", [1, 2])
def test_the_kernel_for_few_rows_is_right_at_every_remainder(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    for rows, depth, columns, form in itertools.product([1, 2, 3, 4, 7, 16, 17], [1, 8, 35, 64], [1, 5, 32, 71], FORMS):
        a, b = form(whole_numbers(rows, depth)), form(whole_numbers(depth, columns))
        assert torch.equal(torch.ops.shardwise.few_rows(a, b), a @ b)


def test_a_few_rows_stream_a_large_weight():
    x, w = whole_numbers(3, 256), whole_numbers(257, 256)
    step = sw.compile(lambda x, w: (x @ w.t(), x[:1] @ w.t(), x[:1] @ w[1:]), 1, hardware=FREE_LINKS)
    source = inductor.generated_code(program_of(step, x, w).graph, False).source
    assert source.count("= shardwise_few_rows_default(") == 2
    torch.testing.assert_close(step(x, w), step.__wrapped__(x, w), rtol=0, atol=0)


@pytest.mark.full
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it forces the tiles of other x86 processors")
@pytest.mark.parametrize("flag", ["-D__AVX512F__", "-U__AVX512F__ -U__AVX__"])
def test_the_tiles_of_other_processors_are_right(flag, monkeypatch, tmp_path):
    monkeypatch.setenv("SHARDWISE_CACHE", str(tmp_path))
    monkeypatch.setattr(building, "_FLAGS", [*building._FLAGS, *flag.split(), "-O1"])
    kernels = building._loaded.__wrapped__("tiles")
    for module in (products, tiled_attention):
        monkeypatch.setattr(module, "own_kernel", kernels.__getitem__)
    for (left, right), (rows, columns) in itertools.product(itertools.product(FORMS, repeat=2), [(150, 70), (7, 1100)]):
        a, b = left(whole_numbers(rows, 270)), right(whole_numbers(270, columns))
        assert torch.equal(torch.ops.shardwise.tiled_product(a, b), a @ b)
    gradient, *given = torch.randn(4, 1, 2, 70, 20)
    found = tiled_attention.attend(*given, None, True, None)
    gradients = tiled_attention.attend_backward(gradient, *given, *found, None, True, None)
    expected = torch.nn.functional.scaled_dot_product_attention(*(x.requires_grad_() for x in given), is_causal=True)
    torch.testing.assert_close([found[0], *gradients], [expected, *torch.autograd.grad(expected, given, gradient)])
