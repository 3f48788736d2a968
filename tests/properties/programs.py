"""Random small programs: a chain of operators on a growing pool of tensors, and its gradients."""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn


def _like(other, x):
    """As many of `other`'s elements as `x` has, in its shape, so that any two tensors can meet."""
    if other.shape == x.shape:
        return other
    return other.flatten().repeat(math.ceil(x.numel() / other.numel()))[: x.numel()].reshape(x.shape)


def _reshaped(x, pick):
    rows = pick([n for n in range(1, x.numel() + 1) if x.numel() % n == 0])
    middle = pick([n for n in range(1, 4) if x.numel() // rows % n == 0])
    return x.reshape(pick([(rows, -1), (rows, middle, -1)]))


def _written(x, y, dim, pick):
    x = x.clone()
    view = x.transpose(0, dim)[pick(range(x.shape[dim])) :: pick([1, 2])]
    view.mul_(2).add_(_like(y, view))
    return x


def _indices(size, count, pick):
    return torch.tensor([pick(range(size)) for _ in range(count)])


def _loss(x, pick):
    scores = x.flatten(0, -2)
    labels = _indices(scores.shape[1], len(scores), pick)
    labels[1::3] = -100
    return x * F.cross_entropy(scores, labels)


# Each takes two tensors of at least two dimensions, one of the first's dimensions, and a way to make further choices.
# They are smooth, or compare only inputs that rounding cannot bring to a tie.
OPERATORS = [
    lambda x, y, dim, pick: x.sin() * 2 + 1,
    lambda x, y, dim, pick: x - _like(y, x),
    lambda x, y, dim, pick: x * _like(y, x).tanh(),
    lambda x, y, dim, pick: x / (_like(y, x).square().sum(dim, keepdim=True) + 1),
    lambda x, y, dim, pick: x.mean(dim, keepdim=True) * -3,
    lambda x, y, dim, pick: x + y.sum() / y.numel(),
    lambda x, y, dim, pick: x - x.logsumexp(dim, keepdim=True),
    lambda x, y, dim, pick: x.softmax(dim),
    lambda x, y, dim, pick: x.cumsum(dim).flip(dim),
    lambda x, y, dim, pick: F.layer_norm(x, x.shape[-1:], eps=0.1),
    lambda x, y, dim, pick: x.tanh() @ _like(y, x).mT,
    lambda x, y, dim, pick: x.mT @ _like(y, x).tanh(),
    lambda x, y, dim, pick: F.scaled_dot_product_attention(*(t.reshape(1, -1, *x.shape[-2:]) for t in (x, x, x)))[0],
    lambda x, y, dim, pick: x.transpose(dim, pick(range(x.ndim))),
    lambda x, y, dim, pick: _reshaped(x, pick),
    lambda x, y, dim, pick: _reshaped(x, pick),
    lambda x, y, dim, pick: pick(x.chunk(pick([2, 3]), dim)),
    lambda x, y, dim, pick: torch.cat([x, _like(y, x)], dim),
    lambda x, y, dim, pick: F.pad(x, (pick([0, 1, 2]), 2), value=pick([0.0, 1.0])),
    lambda x, y, dim, pick: x.index_select(dim, _indices(x.shape[dim], pick([2, 5]), pick)),
    lambda x, y, dim, pick: F.embedding(_indices(len(x), 5, pick), x.flatten(1)),
    lambda x, y, dim, pick: F.dropout(x, 0.3),
    lambda x, y, dim, pick: x.tril(),
    lambda x, y, dim, pick: _loss(x, pick),
    _written,
]
_MOST_ELEMENTS = 300


def random_state(seed):
    generator = random.Random(seed)
    torch.manual_seed(seed)
    shape = [generator.choice([2, 3, 4, 5, 6]) for _ in range(generator.choice([2, 3]))]
    return nn.ParameterList([torch.randn(shape), torch.randn(shape[::-1])]), torch.randn(shape)


def random_step(seed, length=7):
    generator = random.Random(seed)
    numbers = tuple(generator.getrandbits(16) for _ in range(1000))  # A step that draws by itself is not one graph.

    def step(weights, x):
        remaining = iter(numbers)

        def pick(choices):
            return choices[next(remaining) % len(choices)]

        pool = [x, weights[1], weights[0] * x]
        while len(pool) < 3 + length:
            first = pick(pool[-2:])
            result = pick(OPERATORS)(first, pick(pool), pick(range(first.ndim)), pick)
            if result.numel() <= _MOST_ELEMENTS:
                pool.append(result)
        sum(result.sin().sum() for result in pool[-3:]).backward()
        x.mul_(2)
        return pool[-1].detach()

    return step
