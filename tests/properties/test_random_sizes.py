"""Our C++ kernels beside ATen, at seeded sizes from 0, with odd strides and NaN around every tensor."""

import random
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from shardwise.backends.cpu import products, tiled_attention
from shardwise.embedding import kernels

MARGIN = 80  # Elements on each side of a tensor: more than the widest tile.
# Around the widths of vectors (4, 8, 16), tiles (6 by 8, 16 or 64) and blocks of queries (24).
SIZES = [0, 0, 1, 1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 15, 16, 17, 23, 24, 25, 31, 32, 33, 63, 64, 65]
BLOCKS = [47, 48, 49, 143, 144, 145, 255, 256, 257]


class Memory:
    """Makes tensors that lie among NaN. Reading around one spoils a result, and writing around one is found."""

    def __init__(self, generator):
        self.generator, self._made = generator, []

    def blank(self, shape, order=None, gaps=None):
        """`order` has the dimensions from the outermost in, and `gaps` the unused elements after each one's items."""
        strides, span = [0] * len(shape), 1
        for dim in reversed(order or range(len(shape))):
            strides[dim] = span + (gaps[dim] if gaps else 0)
            span = strides[dim] * max(shape[dim], 1)
        if gaps is not None:  # Torch gives no meaning to the stride of a dimension that has one element or none.
            for dim in (dim for dim, size in enumerate(shape) if size <= 1):
                strides[dim] = self.generator.choice([0, 1, strides[dim], 999])
        storage = torch.full((span + 2 * MARGIN,), torch.nan)
        self._made.append((storage, tensor := storage.as_strided(shape, strides, MARGIN)))
        return tensor

    def holding(self, values):
        """A copy, with its dimensions in any order and often with gaps."""
        order = self.generator.sample(range(values.ndim), values.ndim)
        gaps = [self.generator.choice([0, 0, 0, 0, 1, 3]) for _ in order]
        return self.blank(values.shape, order, gaps).copy_(values)

    @contextmanager
    def for_results(self):
        def new_empty(like, *shape):
            return self.blank(shape if isinstance(shape[0], int) else shape[0])

        with mock.patch.object(torch.Tensor, "new_empty", new_empty):
            yield

    def assert_untouched_around(self):
        for storage, tensor in self._made:
            around = storage.clone()
            around.as_strided(tensor.shape, tensor.stride(), MARGIN).fill_(torch.nan)
            assert around.isnan().all(), f"written around a tensor of shape {list(tensor.shape)}"


def cases(count, monkeypatch):
    for seed in range(count):
        generator = random.Random(seed)
        torch.manual_seed(seed)
        threads = generator.choice([1, 1, 2, 3])
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        yield generator, (memory := Memory(generator))
        memory.assert_untouched_around()


def whole_numbers(*shape):
    """Their sums and products are exact in any order."""
    return torch.randint(-8, 8, shape).float()


@pytest.mark.parametrize("name", ["few_rows", "tiled_product", "product"])
def test_products(name, monkeypatch):
    """The last is oneDNN's kernel behind our wrapper."""
    multiply = products.PYTHON_KERNELS[getattr(torch.ops.shardwise, name).default]
    for generator, memory in cases(400, monkeypatch):
        rows, depth, columns = generator.choices(SIZES + BLOCKS, k=3)
        if name == "few_rows":
            rows = generator.choice([0, *range(18)])
        a, b = whole_numbers(rows, depth), whole_numbers(depth, columns)
        with memory.for_results():
            found = multiply(memory.holding(a), memory.holding(b))
        assert torch.equal(found, a @ b), (rows, depth, columns)


def plain_attention(query, key, value, mask, is_causal, scale):
    """ATen's own kernel for the CPU divides by zero if there are no queries or no keys."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        if is_causal:
            later = torch.full((query.shape[2], key.shape[2]), -torch.inf).triu(1)
            mask = later if mask is None else mask + later
        mask = None if mask is None else mask.double()
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)


def test_attention_and_its_gradients(monkeypatch):
    for generator, memory in cases(300, monkeypatch):
        batch, key_heads, group = generator.choice([0, 1, 1, 2, 2, 3]), *generator.choices([1, 2], k=2)
        queries, keys, width = generator.choices(SIZES, k=3)
        gradient, query = torch.randn(2, batch, key_heads * group, queries, width)
        key, value = torch.randn(2, batch, key_heads, keys, width)
        mask = torch.randn([generator.choice([size, 1]) for size in (*query.shape[:3], keys)])
        mask = generator.choice([None, mask, mask.masked_fill(mask < 0, -torch.inf)])
        options = generator.random() < 0.5, generator.choice([None, 0.3])

        given = [memory.holding(x) for x in (query, key, value)]
        placed_mask = None if mask is None else memory.holding(mask)
        with memory.for_results():
            out, log_sums = tiled_attention.attend(*given, placed_mask, *options)
            saved = [memory.holding(x) for x in (out, log_sums)]
            gradients = tiled_attention.attend_backward(memory.holding(gradient), *given, *saved, placed_mask, *options)

        exact = [x.double().requires_grad_() for x in (query, key, value)]
        result = plain_attention(*exact, mask, *options)
        expected = [result, *torch.autograd.grad(result, exact, gradient.double(), materialize_grads=True)]
        assert_close([out, *gradients], [x.float() for x in expected], rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("has_compiler", [True, False])
def test_bags_of_a_tables_rows(has_compiler, monkeypatch):
    monkeypatch.setattr(kernels, "_MIN_KERNEL_IDS", 0)
    monkeypatch.setattr(kernels, "_has_compiler", lambda: has_compiler)
    for generator, memory in cases(200, monkeypatch):
        rows, count = generator.choices(SIZES, k=2)
        width = generator.choice([*SIZES, 127, 128, 129])
        lengths = torch.randint(generator.choice([1, 2, 5]) if rows else 1, (count,), dtype=torch.int32)
        if each_id_is_a_bag := rows and generator.random() < 0.3:
            lengths.fill_(1)
        ids = torch.randint(max(rows, 1), (int(lengths.sum()),), dtype=torch.int32)
        bags = kernels.Bags(ids, None if each_id_is_a_bag else lengths)
        table, gradient, owners = whole_numbers(rows, width), whole_numbers(count, width), bags.bag_of_each_id()

        weight = memory.blank(table.shape).copy_(table)
        sums, values = (memory.blank((count, width), gaps=[generator.choice([0, 3]), 0]) for _ in range(2))
        kernels.pool_into([sums], weight, [bags])
        assert torch.equal(sums, torch.zeros(count, width).index_add(0, owners, table[ids]))
        kernels.add_to_rows(weight, [bags], [values.copy_(gradient)], -0.5)
        assert torch.equal(weight, table.index_add(0, ids, gradient[owners] * -0.5))
        sparse = kernels.sparse_gradient(weight, [bags], [gradient])
        assert torch.equal(sparse.to_dense(), torch.zeros_like(table).index_add(0, ids, gradient[owners]))
